"""Vectors of floats for numba, which LLVM splits into whatever vector registers the processor has.

A row has 64 lanes. That is half of all registers without AVX-512, so a loop with several live values takes each row in
strips of `STRIP_SIZE` lanes. A quad is four registers, which accumulate four dot products. Arithmetic takes all three.

Arrays are C-contiguous, and float32 unless a function says otherwise. An `offset` counts elements from the start of an
array, and is not checked against its bounds.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

from tinychess.utils.jit import (
    Intrinsic,
    IRBuilder,
    IRType,
    IRValue,
    NumbaContext,
    NumbaType,
    call_llvm_function,
    get_element_pointer,
    has_cpu_feature,
    jit_inner,
)
from tinychess.utils.jit import broadcast_scalar as broadcast_to_vector

HAS_AVX512 = has_cpu_feature("avx512f")
REGISTER_SIZE = 16 if HAS_AVX512 else 8
STRIP_SIZE = 64 if HAS_AVX512 else 16  # four strips fill half of the registers
TILE = 4 if HAS_AVX512 else 3  # the number of quads that fit in registers beside their operands
_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_ROW = ir.VectorType(_FLOAT, 64)
_HALF = ir.VectorType(_FLOAT, 32)
_QUARTER = ir.VectorType(_FLOAT, 16)
_REGISTER = ir.VectorType(_FLOAT, REGISTER_SIZE)
_INT_ROW = ir.VectorType(_INT, 64)
_BF16_ROW = ir.VectorType(ir.IntType(16), 64)

_Values = Sequence[IRValue]
_CodeGenerator = Callable[[NumbaContext, IRBuilder, Signature, _Values], IRValue]


class Vector(Protocol):
    """The annotation for a vector in compiled code. A scalar operand is broadcast."""

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __radd__(self, other: float) -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __rsub__(self, other: float) -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __rmul__(self, other: float) -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...
    def __rtruediv__(self, other: float) -> "Vector": ...


class _BfloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


class _VectorType(types.Type):
    def __init__(self, lane_count: int) -> None:
        super().__init__(f"Vector{lane_count}")
        self.lane_count = lane_count

    @property
    def llvm_type(self) -> IRType:
        return ir.VectorType(_FLOAT, self.lane_count)


Row = _VectorType(64)
Strip = _VectorType(STRIP_SIZE)
Quad = _VectorType(4 * REGISTER_SIZE)
Tile = types.UniTuple(Quad, TILE)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def _find_vector_type(argument_types: Iterable[NumbaType]) -> _VectorType | None:
    return next((each for each in argument_types if isinstance(each, _VectorType)), None)


@jit_inner
def get_tile_indices(first: int, count: int) -> tuple[int, int, int]:
    """The three indices after `first`. Past `count` they repeat the last, whose work is redone or dropped."""
    return min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


# Helpers that emit LLVM instructions


def _shuffle_lanes(builder: IRBuilder, left: IRValue, right: IRValue, lanes: Sequence[int]) -> IRValue:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


def _slice_lanes(builder: IRBuilder, vector: IRValue, start: int, count: int) -> IRValue:
    return _shuffle_lanes(builder, vector, vector, range(start, start + count))


def _join_registers(builder: IRBuilder, registers: _Values) -> IRValue:
    """Return the quad of four `registers`."""
    low = _shuffle_lanes(builder, registers[0], registers[1], range(2 * REGISTER_SIZE))
    high = _shuffle_lanes(builder, registers[2], registers[3], range(2 * REGISTER_SIZE))
    return _shuffle_lanes(builder, low, high, range(4 * REGISTER_SIZE))


def _split_registers(builder: IRBuilder, vector: IRValue) -> list[IRValue]:
    starts = range(0, vector.type.count, REGISTER_SIZE)
    return [_slice_lanes(builder, vector, start, REGISTER_SIZE) for start in starts]


def _sum_registers(builder: IRBuilder, registers: list[IRValue]) -> list[IRValue]:
    """Return a vector of four sums for each four `registers`. Each step folds two vectors into one."""
    vectors = registers
    for group_size in (size for size in (16, 8, 4, 2) if size <= REGISTER_SIZE):
        if len(vectors) % 2:
            vectors = [*vectors, vectors[-1]]
        low_lanes = [lane for lane in range(2 * REGISTER_SIZE) if lane % group_size < group_size // 2]
        high_lanes = [lane + group_size // 2 for lane in low_lanes]
        vectors = [
            builder.fadd(
                _shuffle_lanes(builder, left, right, low_lanes), _shuffle_lanes(builder, left, right, high_lanes)
            )
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    locations = [divmod(index, REGISTER_SIZE) for index in range(0, len(registers), 4)]
    return [_slice_lanes(builder, vectors[index], start, 4) for index, start in locations]


def _call_vector_function(builder: IRBuilder, name: str, *vectors: IRValue) -> IRValue:
    return call_llvm_function(builder, f"llvm.{name}.v{vectors[0].type.count}f32", vectors[0].type, *vectors)


def _emit_fma(builder: IRBuilder, *vectors: IRValue) -> IRValue:
    return _call_vector_function(builder, "fmuladd", *vectors)


def _create_constant(value: float, like: IRValue) -> IRValue:
    return ir.Constant(like.type, [_FLOAT(value)] * like.type.count)


def _add_strides(builder: IRBuilder, offset: IRValue, stride: IRValue, count: int) -> IRValue:
    return builder.add(offset, builder.mul(stride, offset.type(count)))


def _select_maximum(builder: IRBuilder, left: IRValue, right: IRValue) -> IRValue:
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)  # a NaN in `left` propagates


def _round_to_bf16(builder: IRBuilder, vector: IRValue) -> IRValue:
    """Integers whose upper halves are the nearest bf16."""
    return builder.add(builder.bitcast(vector, _INT_ROW), _INT_ROW(1 << 15))


def _evaluate_polynomial(builder: IRBuilder, x: IRValue, coefficients: Sequence[float]) -> IRValue:
    result = _create_constant(coefficients[-1], x)
    for coefficient in coefficients[-2::-1]:
        result = _emit_fma(builder, result, x, _create_constant(coefficient, x))
    return result


def _broadcast_arguments(emit: Callable[..., IRValue]) -> _CodeGenerator:
    """Return a code generator that calls `emit(builder, *rows)`, with each scalar argument broadcast to a vector."""

    def generate_code(context: NumbaContext, builder: IRBuilder, signature: Signature, values: _Values) -> IRValue:
        llvm_type = (_find_vector_type([*signature.args, signature.return_type]) or Row).llvm_type
        rows = [
            value
            if isinstance(numba_type, _VectorType)
            else broadcast_to_vector(builder, context.cast(builder, value, numba_type, types.float32), llvm_type)
            for numba_type, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *rows)

    return generate_code


def _define_lane_operation(emit: Callable[..., IRValue], *argument_types: NumbaType) -> Intrinsic:
    """The result has the type of the vectors among the arguments, or is a row if all are scalars."""
    return (_find_vector_type(argument_types) or Row)(*argument_types), _broadcast_arguments(emit)


class _ArrayAccess:
    """Emits loads and stores on one array argument of an intrinsic."""

    def __init__(self, context: NumbaContext, builder: IRBuilder, array_type: NumbaType, array: IRValue) -> None:
        self._context = context
        self._builder = builder
        self._array_type = array_type
        self._array = array

    def get_pointer(self, offset: IRValue, value_type: IRType) -> IRValue:
        return get_element_pointer(self._context, self._builder, self._array_type, self._array, offset, value_type)

    def load_value(self, offset: IRValue, value_type: IRType) -> IRValue:
        return self._builder.load(self.get_pointer(offset, value_type), align=4)

    def store_value(self, offset: IRValue, value: IRValue) -> None:
        self._builder.store(value, self.get_pointer(offset, value.type), align=4)

    def add_value(self, offset: IRValue, value: IRValue) -> None:
        self.store_value(offset, self._builder.fadd(self.load_value(offset, value.type), value))


def _access_array(emit: Callable[..., IRValue]) -> _CodeGenerator:
    """Return a code generator that calls `emit(builder, access, *values)`. The first argument is the array."""

    def generate_code(context: NumbaContext, builder: IRBuilder, signature: Signature, values: _Values) -> IRValue:
        return emit(builder, _ArrayAccess(context, builder, signature.args[0], values[0]), *values[1:])

    return generate_code


# Loads and stores. The first parameter of an intrinsic is numba's typing context, which callers do not pass.


@intrinsic
def load_row(_: object, array: NumbaType, offset: NumbaType) -> Intrinsic:
    return Row(array, types.intp), _access_array(lambda _, access, offset: access.load_value(offset, _ROW))


@intrinsic
def load_strip(_: object, array: NumbaType, offset: NumbaType) -> Intrinsic:
    signature = Strip(array, types.intp)
    return signature, _access_array(lambda _, access, offset: access.load_value(offset, Strip.llvm_type))


@intrinsic
def load_item(_: object, array: NumbaType, offset: NumbaType) -> Intrinsic:
    signature = types.float32(array, types.intp)
    return signature, _access_array(lambda _, access, offset: access.load_value(offset, _FLOAT))


@intrinsic
def store_row(_: object, array: NumbaType, offset: NumbaType, row: NumbaType) -> Intrinsic:
    """Store a row or a strip."""
    signature = types.void(array, types.intp, row)
    return signature, _access_array(lambda _, access, offset, row: access.store_value(offset, row))


@intrinsic
def broadcast_item(_: object, array: NumbaType, offset: NumbaType) -> Intrinsic:
    """One float, repeated across a row."""

    def emit_load(builder: IRBuilder, access: _ArrayAccess, offset: IRValue) -> IRValue:
        return broadcast_to_vector(builder, access.load_value(offset, _FLOAT), _ROW)

    return Row(array, types.intp), _access_array(emit_load)


@intrinsic
def load_quad(_: object, array: NumbaType, offset: NumbaType, stride: NumbaType, count: NumbaType) -> Intrinsic:
    """Four registers, `stride` apart. Past `count` they repeat the last."""

    def emit_loads(builder: IRBuilder, access: _ArrayAccess, *values: IRValue) -> IRValue:
        offset, stride, count = values
        offsets = [offset]
        for index in range(1, 4):
            is_present = builder.icmp_signed(">", count, count.type(index))
            offsets.append(builder.add(offsets[-1], builder.select(is_present, stride, stride.type(0))))
        return _join_registers(builder, [access.load_value(offset, _REGISTER) for offset in offsets])

    return Quad(array, *[types.intp] * 3), _access_array(emit_loads)


@intrinsic
def load_halves(_: object, array: NumbaType, low_offset: NumbaType, high_offset: NumbaType) -> Intrinsic:
    """A row of 32 floats from each of two offsets."""

    def emit_loads(builder: IRBuilder, access: _ArrayAccess, *offsets: IRValue) -> IRValue:
        low, high = (access.load_value(offset, _HALF) for offset in offsets)
        return _shuffle_lanes(builder, low, high, range(64))

    return Row(array, types.intp, types.intp), _access_array(emit_loads)


@intrinsic
def store_halves(
    _: object, array: NumbaType, low_offset: NumbaType, high_offset: NumbaType, row: NumbaType
) -> Intrinsic:
    def emit_stores(
        builder: IRBuilder, access: _ArrayAccess, low_offset: IRValue, high_offset: IRValue, row: IRValue
    ) -> None:
        access.store_value(low_offset, _slice_lanes(builder, row, 0, 32))
        access.store_value(high_offset, _slice_lanes(builder, row, 32, 32))

    return types.void(array, types.intp, types.intp, Row), _access_array(emit_stores)


@intrinsic
def broadcast_halves(_: object, array: NumbaType, low_offset: NumbaType, high_offset: NumbaType) -> Intrinsic:
    """Two floats, each repeated across half a row."""

    def emit_loads(builder: IRBuilder, access: _ArrayAccess, *offsets: IRValue) -> IRValue:
        low, high = (broadcast_to_vector(builder, access.load_value(offset, _FLOAT), _HALF) for offset in offsets)
        return _shuffle_lanes(builder, low, high, range(64))

    return Row(array, types.intp, types.intp), _access_array(emit_loads)


@intrinsic
def transpose_block(
    _: object,
    source: NumbaType,
    source_offset: NumbaType,
    source_stride: NumbaType,
    target: NumbaType,
    target_offset: NumbaType,
    target_stride: NumbaType,
) -> Intrinsic:
    """Copy the transpose of a block of 16 x 16 floats."""

    def generate_code(context: NumbaContext, builder: IRBuilder, _: Signature, values: _Values) -> None:
        def list_offsets(offset: IRValue, stride: IRValue) -> list[IRValue]:
            return [_add_strides(builder, offset, stride, index) for index in range(16)]

        source_access = _ArrayAccess(context, builder, source, values[0])
        target_access = _ArrayAccess(context, builder, target, values[3])
        vectors = [source_access.load_value(offset, _QUARTER) for offset in list_offsets(values[1], values[2])]
        interleavings = [[start + lane // 2 + 16 * (lane % 2) for lane in range(16)] for start in (0, 8)]
        for _round in range(4):
            vectors = [
                _shuffle_lanes(builder, vectors[index], vectors[index + 8], lanes)
                for index in range(8)
                for lanes in interleavings
            ]
        for offset, vector in zip(list_offsets(values[4], values[5]), vectors, strict=True):
            target_access.store_value(offset, vector)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate_code


def _mask_first_lanes(builder: IRBuilder, count: IRValue, lanes: range = range(64)) -> IRValue:
    mask_type = ir.VectorType(_INT, len(lanes))
    counts = broadcast_to_vector(builder, builder.trunc(count, _INT), mask_type)
    return builder.icmp_signed("<", mask_type(list(lanes)), counts)


def _get_storage_type(array: NumbaType) -> tuple[IRType, str]:
    """The type of a row in `array`, and its name in LLVM's functions. An array of int16 holds bf16."""
    return (_ROW, "v64f32") if array.dtype == types.float32 else (_BF16_ROW, "v64i16")


@intrinsic
def load_masked(_: object, array: NumbaType, offset: NumbaType, count: NumbaType) -> Intrinsic:
    """As `load_row`, with zeros after the first `count` lanes. An array of int16 holds bf16."""

    def emit_load(builder: IRBuilder, access: _ArrayAccess, offset: IRValue, count: IRValue) -> IRValue:
        storage_type, type_name = _get_storage_type(array)
        arguments = access.get_pointer(offset, storage_type), _INT(1), _mask_first_lanes(builder, count)
        name = f"llvm.masked.load.{type_name}.p0"
        row = call_llvm_function(builder, name, storage_type, *arguments, storage_type(None))
        if storage_type == _ROW:
            return row
        return builder.bitcast(builder.shl(builder.zext(row, _INT_ROW), _INT_ROW(16)), _ROW)

    return Row(array, types.intp, types.intp), _access_array(emit_load)


def _store_first_strips(
    builder: IRBuilder, access: _ArrayAccess, offset: IRValue, count: IRValue, row: IRValue
) -> None:
    """Mask only a partial strip: AMD processors run an AVX2 masked store in microcode, which is slow."""
    for start in range(0, 64, STRIP_SIZE):
        strip = _slice_lanes(builder, row, start, STRIP_SIZE)
        pointer = access.get_pointer(builder.add(offset, offset.type(start)), strip.type)
        is_whole = builder.icmp_signed(">=", count, count.type(start + STRIP_SIZE))
        with builder.if_else(is_whole, likely=True) as (whole_strip, partial_strip):
            with whole_strip:
                builder.store(strip, pointer, align=4)
            with partial_strip, builder.if_then(builder.icmp_signed(">", count, count.type(start)), likely=False):
                arguments = strip, pointer, _INT(1), _mask_first_lanes(builder, count, range(start, start + STRIP_SIZE))
                call_llvm_function(builder, f"llvm.masked.store.v{STRIP_SIZE}f32.p0", ir.VoidType(), *arguments)


@intrinsic
def store_masked(_: object, array: NumbaType, offset: NumbaType, count: NumbaType, row: NumbaType) -> Intrinsic:
    """As `store_row`, for at most the first `count` lanes. An array of int16 holds bf16."""

    def emit_store(builder: IRBuilder, access: _ArrayAccess, offset: IRValue, count: IRValue, row: IRValue) -> None:
        storage_type, type_name = _get_storage_type(array)
        if storage_type == _ROW and not HAS_AVX512:
            _store_first_strips(builder, access, offset, count, row)
            return
        arguments = access.get_pointer(offset, storage_type), _INT(1), _mask_first_lanes(builder, count)
        if storage_type != _ROW:
            row = builder.trunc(builder.lshr(_round_to_bf16(builder, row), _INT_ROW(16)), _BF16_ROW)
        call_llvm_function(builder, f"llvm.masked.store.{type_name}.p0", ir.VoidType(), row, *arguments)

    return types.void(array, types.intp, types.intp, Row), _access_array(emit_store)


@intrinsic
def store_quad_sums(_: object, array: NumbaType, offset: NumbaType, stride: NumbaType, quad: NumbaType) -> Intrinsic:
    """Store the sum of each register of `quad`, `stride` apart."""

    def emit_stores(builder: IRBuilder, access: _ArrayAccess, offset: IRValue, stride: IRValue, quad: IRValue) -> None:
        (sums,) = _sum_registers(builder, _split_registers(builder, quad))
        for index in range(4):
            access.store_value(_add_strides(builder, offset, stride, index), builder.extract_element(sums, _INT(index)))

    return types.void(array, types.intp, types.intp, Quad), _access_array(emit_stores)


def _add_first_lanes(builder: IRBuilder, access: _ArrayAccess, offset: IRValue, count: IRValue, sums: IRValue) -> None:
    """Add the first `count` of four `sums` to the array."""
    with builder.if_else(builder.icmp_signed(">=", count, offset.type(4)), likely=True) as (all_lanes, some_lanes):
        with all_lanes:
            access.add_value(offset, sums)
        with some_lanes, cgutils.for_range(builder, count) as loop:
            access.add_value(builder.add(offset, loop.index), builder.extract_element(sums, loop.index))


@intrinsic
def add_tile_sums(
    _: object,
    array: NumbaType,
    offset: NumbaType,
    stride: NumbaType,
    row_count: NumbaType,
    column_count: NumbaType,
    tile: NumbaType,
) -> Intrinsic:
    """Add the sum of each register of a tile's quads to a TILE x 4 block, clipped to `row_count` x `column_count`."""

    def emit_additions(builder: IRBuilder, access: _ArrayAccess, *values: IRValue) -> None:
        offset, stride, row_count, column_count, tile = values
        quads = cgutils.unpack_tuple(builder, tile)
        registers = [register for quad in quads for register in _split_registers(builder, quad)]
        for index, row_sums in enumerate(_sum_registers(builder, registers)):
            row_offset = _add_strides(builder, offset, stride, index)
            with builder.if_then(builder.icmp_signed(">", row_count, offset.type(index)), likely=True):
                _add_first_lanes(builder, access, row_offset, column_count, row_sums)

    return types.void(array, *[types.intp] * 4, tile), _access_array(emit_additions)


# Creating and rearranging rows


@intrinsic
def broadcast_scalar(_: object, value: NumbaType) -> Intrinsic:
    return Row(value), _broadcast_arguments(lambda _, row: row)


@intrinsic
def broadcast_strip(_: object, value: NumbaType) -> Intrinsic:
    return Strip(value), _broadcast_arguments(lambda _, strip: strip)


@intrinsic
def create_zero_quad(_: object) -> Intrinsic:
    return Quad(), lambda *_: Quad.llvm_type(None)


@intrinsic
def create_zero_tile(_: object) -> Intrinsic:
    return Tile(), lambda context, *_: context.get_constant_null(Tile)


@intrinsic
def get_lane_indices(_: object) -> Intrinsic:
    """0, 1, ..., 63"""
    return Row(), lambda *_: ir.Constant(_ROW, [_FLOAT(lane) for lane in range(64)])


@intrinsic
def unpack_bits(_: object, bitboard: NumbaType) -> Intrinsic:
    """0 or 1 for each bit of an integer."""

    def generate_code(_context: NumbaContext, builder: IRBuilder, _: Signature, values: _Values) -> IRValue:
        return builder.uitofp(builder.bitcast(values[0], ir.VectorType(ir.IntType(1), 64)), _ROW)

    return Row(types.int64), generate_code


@intrinsic
def generate_noise(_: object, key: NumbaType) -> Intrinsic:
    """Uniform numbers from 0 to 1 that depend only on `key` and the lane."""

    def generate_code(_context: NumbaContext, builder: IRBuilder, _: Signature, values: _Values) -> IRValue:
        first_counter = builder.mul(builder.trunc(values[0], _INT), _INT(64))
        hashes = builder.add(broadcast_to_vector(builder, first_counter, _INT_ROW), _INT_ROW(list(range(64))))
        for shift, factor in ((16, 0x7FEB352D), (15, 0x46CA68B5)):
            hashes = builder.xor(hashes, builder.lshr(hashes, _INT_ROW(shift)))
            hashes = builder.mul(hashes, _INT_ROW(factor))
        integers = builder.sitofp(builder.lshr(hashes, _INT_ROW(8)), _ROW)
        return builder.fmul(integers, _create_constant(2**-24, integers))

    return Row(types.int64), generate_code


@intrinsic
def swap_halves(_: object, row: NumbaType) -> Intrinsic:
    lanes = [lane ^ 32 for lane in range(64)]
    return Row(row), _broadcast_arguments(lambda builder, row: _shuffle_lanes(builder, row, row, lanes))


@intrinsic
def pack_bf16_pairs(_: object, low: NumbaType, high: NumbaType) -> Intrinsic:
    """Each lane holds both numbers, as bf16."""

    def emit_pack(builder: IRBuilder, low: IRValue, high: IRValue) -> IRValue:
        low_bits = builder.lshr(_round_to_bf16(builder, low), _INT_ROW(16))
        high_bits = builder.and_(_round_to_bf16(builder, high), _INT_ROW(-(1 << 16)))
        return builder.bitcast(builder.or_(low_bits, high_bits), _ROW)

    return Row(low, high), _broadcast_arguments(emit_pack)


# Arithmetic


def _reduce_lanes(combine: Callable[[IRBuilder, IRValue, IRValue], IRValue]) -> _CodeGenerator:
    def emit_reduction(builder: IRBuilder, vector: IRValue) -> IRValue:
        while (half := vector.type.count // 2) > 0:
            vector = combine(builder, _slice_lanes(builder, vector, 0, half), _slice_lanes(builder, vector, half, half))
        return builder.extract_element(vector, _INT(0))

    return _broadcast_arguments(emit_reduction)


@intrinsic
def reduce_sum(_: object, row: NumbaType) -> Intrinsic:
    return types.float32(row), _reduce_lanes(lambda builder, left, right: builder.fadd(left, right))


@intrinsic
def reduce_max(_: object, row: NumbaType) -> Intrinsic:
    return types.float32(row), _reduce_lanes(_select_maximum)


@intrinsic
def fma(_: object, left: NumbaType, right: NumbaType, addend: NumbaType) -> Intrinsic:
    """left * right + addend"""
    return _define_lane_operation(_emit_fma, left, right, addend)


@intrinsic
def add_outer_product(_: object, tile: NumbaType, left: NumbaType, right: NumbaType) -> Intrinsic:
    """Add the product of register i of the quad `left` and register j of `right` to register j of `tile[i]`."""

    def generate_code(context: NumbaContext, builder: IRBuilder, _: Signature, values: _Values) -> IRValue:
        sums = [_split_registers(builder, quad) for quad in cgutils.unpack_tuple(builder, values[0])]
        left_registers = _split_registers(builder, values[1])[:TILE]
        # In this order only one register of `right` is live, so that the AVX2 tile needs exactly 16 registers.
        for column, right_register in enumerate(_split_registers(builder, values[2])):
            for row, left_register in enumerate(left_registers):
                sums[row][column] = _emit_fma(builder, left_register, right_register, sums[row][column])
        return context.make_tuple(builder, Tile, [_join_registers(builder, registers) for registers in sums])

    return Tile(Tile, Quad, Quad), generate_code


@intrinsic
def add_dot_products(_: object, sums: NumbaType, strip: NumbaType, other_strips: NumbaType) -> Intrinsic:
    """Add the products of `strip` with each of four `other_strips` to one register of the quad `sums`."""

    def generate_code(_context: NumbaContext, builder: IRBuilder, _: Signature, values: _Values) -> IRValue:
        registers = _split_registers(builder, values[0])
        left_registers = _split_registers(builder, values[1])
        for index, other_strip in enumerate(cgutils.unpack_tuple(builder, values[2])):
            for left, right in zip(left_registers, _split_registers(builder, other_strip), strict=True):
                registers[index] = _emit_fma(builder, left, right, registers[index])
        return _join_registers(builder, registers)

    return Quad(Quad, Strip, other_strips), generate_code


@intrinsic
def fma_bf16_pairs(_: object, left: NumbaType, right: NumbaType, addend: NumbaType) -> Intrinsic:
    """As `fma`, summed over both numbers of `pack_bf16_pairs`. It needs AVX-512 BF16."""

    def emit_products(builder: IRBuilder, *rows: IRValue) -> IRValue:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        pairs_type = ir.VectorType(_BfloatType(), 32)
        sums = []
        for left, right, addend in zip(*(_split_registers(builder, row) for row in rows), strict=True):
            factors = builder.bitcast(left, pairs_type), builder.bitcast(right, pairs_type)
            sums.append(call_llvm_function(builder, name, _QUARTER, addend, *factors))
        return _join_registers(builder, sums)

    return Row(left, right, addend), _broadcast_arguments(emit_products)


@intrinsic
def maximum(_: object, left: NumbaType, right: NumbaType) -> Intrinsic:
    return _define_lane_operation(_select_maximum, left, right)


@intrinsic
def select_if_less(_: object, left: NumbaType, right: NumbaType, if_true: NumbaType, if_false: NumbaType) -> Intrinsic:
    def emit_select(builder: IRBuilder, left: IRValue, right: IRValue, *choices: IRValue) -> IRValue:
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return _define_lane_operation(emit_select, left, right, if_true, if_false)


@intrinsic
def sqrt(_: object, value: NumbaType) -> Intrinsic:
    return _define_lane_operation(lambda builder, row: _call_vector_function(builder, "sqrt", row), value)


@intrinsic
def exp(_: object, value: NumbaType) -> Intrinsic:
    """For values up to 0. The result is at least e^-40, so that products are never denormal, which is slow."""

    def emit_exp(builder: IRBuilder, x: IRValue) -> IRValue:
        x = _select_maximum(builder, x, _create_constant(-40, x))
        exponent = _call_vector_function(builder, "rint", builder.fmul(x, _create_constant(1.4426950408889634, x)))
        remainder = _emit_fma(builder, exponent, _create_constant(-0.6931471805599453, x), x)
        integer_type = ir.VectorType(_INT, x.type.count)
        biased_exponent = builder.fptosi(builder.fadd(exponent, _create_constant(127, x)), integer_type)
        power = builder.bitcast(builder.shl(biased_exponent, integer_type(23)), x.type)
        taylor_coefficients = [1, 1, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720]
        return builder.fmul(power, _evaluate_polynomial(builder, remainder, taylor_coefficients))

    return _define_lane_operation(emit_exp, value)


@intrinsic
def log1p(_: object, value: NumbaType) -> Intrinsic:
    """For values from 0 to 1, as 2 atanh(x / (2 + x))."""

    def emit_log1p(builder: IRBuilder, x: IRValue) -> IRValue:
        ratio = builder.fdiv(x, builder.fadd(x, _create_constant(2, x)))
        square = builder.fmul(ratio, ratio)
        return builder.fmul(ratio, _evaluate_polynomial(builder, square, [2 / power for power in (1, 3, 5, 7, 9, 11)]))

    return _define_lane_operation(emit_log1p, value)


@jit_inner
def sigmoid(x: Vector) -> Vector:
    exponential = exp(0 - maximum(x, 0 - x))
    return select_if_less(x, 0, exponential, 1) / (1 + exponential)


def _overload_operators(python_operators: Iterable[Callable[..., object]], instruction: str) -> None:
    def emit_instruction(builder: IRBuilder, left: IRValue, right: IRValue) -> IRValue:
        return getattr(builder, instruction)(left, right)

    apply_instruction = intrinsic(lambda _, left, right: _define_lane_operation(emit_instruction, left, right))
    for python_operator in python_operators:
        overload(python_operator)(
            lambda left, right: (
                _find_vector_type((left, right)) and (lambda left, right: apply_instruction(left, right))
            )
        )


_overload_operators([operator.add, operator.iadd], "fadd")
_overload_operators([operator.sub, operator.isub], "fsub")
_overload_operators([operator.mul, operator.imul], "fmul")
_overload_operators([operator.truediv], "fdiv")
