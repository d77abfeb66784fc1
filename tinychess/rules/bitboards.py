"""Bitboards: bit 0 is a1, bit 7 is h1, bit 63 is h8. They are signed, because numba promotes mixed signs to float."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import boolean, int64, uint64, void
from numba.extending import intrinsic

from tinychess.utils.jit import (
    Intrinsic,
    IRBuilder,
    IRValue,
    NumbaContext,
    NumbaType,
    broadcast_scalar,
    call_llvm_function,
    get_element_pointer,
    has_cpu_feature,
    jit_inner,
)

_Step = tuple[int, int]  # files, ranks


@intrinsic
def find_lowest_square(_: NumbaContext, bitboard: NumbaType) -> Intrinsic:
    """Return the lowest square of `bitboard`, or 64 if it is empty."""

    def generate_code(context: NumbaContext, builder: IRBuilder, _: NumbaType, arguments: Sequence[IRValue]) -> IRValue:
        return builder.cttz(arguments[0], context.get_constant(boolean, False))

    return int64(int64), generate_code


@intrinsic
def find_highest_square(_: NumbaContext, bitboard: NumbaType) -> Intrinsic:
    """Return the highest square of `bitboard`, which must not be empty."""

    def generate_code(context: NumbaContext, builder: IRBuilder, _: NumbaType, arguments: Sequence[IRValue]) -> IRValue:
        return builder.sub(arguments[0].type(63), builder.ctlz(arguments[0], context.get_constant(boolean, False)))

    return int64(int64), generate_code


@intrinsic
def count_bits(_: NumbaContext, bitboard: NumbaType) -> Intrinsic:
    def generate_code(context: NumbaContext, builder: IRBuilder, _: NumbaType, arguments: Sequence[IRValue]) -> IRValue:
        return builder.ctpop(arguments[0])

    return int64(int64), generate_code


@intrinsic
def clear_lowest_bit(_: NumbaContext, bitboard: NumbaType) -> Intrinsic:
    def generate_code(context: NumbaContext, builder: IRBuilder, _: NumbaType, arguments: Sequence[IRValue]) -> IRValue:
        return builder.and_(arguments[0], builder.sub(arguments[0], arguments[0].type(1)))

    return int64(int64), generate_code


CAN_COMPRESS = has_cpu_feature("avx512vbmi2")


@intrinsic
def write_squares(
    _: NumbaContext, array: NumbaType, offset: NumbaType, bitboard: NumbaType, shift: NumbaType, low_bits: NumbaType
) -> Intrinsic:
    """Write 32 values from `array[offset]`: `square << shift | low_bits` for each set square, then undefined ones."""

    def generate_code(context: NumbaContext, builder: IRBuilder, _: NumbaType, arguments: Sequence[IRValue]) -> None:
        squares_type = ir.VectorType(ir.IntType(8), 64)
        output_type = ir.VectorType(context.get_data_type(array.dtype), 32)
        mask = builder.bitcast(arguments[2], ir.VectorType(ir.IntType(1), 64))
        operands = squares_type(list(range(64))), mask, squares_type(ir.Undefined)
        squares = call_llvm_function(builder, "llvm.experimental.vector.compress.v64i8", squares_type, *operands)
        first_lanes = ir.VectorType(ir.IntType(32), 32)(list(range(32)))
        squares = builder.zext(builder.shuffle_vector(squares, squares, first_lanes), output_type)
        shift_vector, low_vector = (
            broadcast_scalar(builder, context.cast(builder, value, int64, array.dtype), output_type)
            for value in arguments[3:]
        )
        pointer = get_element_pointer(context, builder, array, arguments[0], arguments[1], output_type)
        builder.store(builder.or_(builder.shl(squares, shift_vector), low_vector), pointer, align=1)

    return void(array, int64, int64, int64, int64), generate_code


def _build_step_table(steps: Sequence[_Step], max_distance: int) -> np.ndarray:
    """For each square, the bitboard of the squares that 1 to `max_distance` repetitions of one step reach."""
    table = np.zeros(64, np.uint64)
    for square in range(64):
        for file_step, rank_step in steps:
            for distance in range(1, max_distance + 1):
                file = square % 8 + distance * file_step
                rank = square // 8 + distance * rank_step
                if 0 <= file < 8 and 0 <= rank < 8:
                    table[square] |= np.uint64(1 << (8 * rank + file))
    return table.view(np.int64)


# Rays 0-3 run towards higher squares, and ray n + 4 is opposite to ray n.
_RAY_STEPS = [(1, 0), (0, 1), (1, 1), (-1, 1), (-1, 0), (0, -1), (-1, -1), (1, -1)]
_KNIGHT_STEPS = [(files, ranks) for files in (-2, -1, 1, 2) for ranks in (-2, -1, 1, 2) if abs(files) != abs(ranks)]
RAYS = np.stack([_build_step_table([step], 7) for step in _RAY_STEPS])
KING_ATTACKS = _build_step_table(_RAY_STEPS, 1)
KNIGHT_ATTACKS = _build_step_table(_KNIGHT_STEPS, 1)
# (black, square)
PAWN_ATTACKS = np.stack([_build_step_table([(-1, direction), (1, direction)], 1) for direction in (1, -1)])
# (black, single or double step, square)
PAWN_STEPS = np.array([[_build_step_table([(0, ranks * direction)], 1) for ranks in (1, 2)] for direction in (1, -1)])
ROOK_LINES = RAYS[0] | RAYS[1] | RAYS[4] | RAYS[5]
BISHOP_LINES = RAYS[2] | RAYS[3] | RAYS[6] | RAYS[7]

_IS_ON_RAY = (RAYS[:, :, None] >> np.arange(64)) & 1  # (ray, from, to)
_OPPOSITE_RAYS = np.roll(RAYS, 4, axis=0)
BETWEEN = (_IS_ON_RAY * (RAYS[:, :, None] & _OPPOSITE_RAYS[:, None, :])).sum(0)  # (from, to)
RAY_THROUGH = (_IS_ON_RAY * RAYS[:, :, None]).sum(0)  # (from, to): the ray that leaves `from` towards `to`

LAST_RANKS = -(1 << 56) | 0xFF
LIGHT_SQUARES = 0x55AA55AA55AA55AA
FILE_A = 0x0101010101010101
FILE_H = (FILE_A << 7) - (1 << 64)

# Kindergarten bitboards: one multiplication gathers the six inner squares of a line into an index.
_FILE_B = FILE_A << 1
_DIAGONAL_C2_H7 = 0x0080402010080400
_RANKS, _DIAGONALS, _ANTIDIAGONALS = (RAYS[ray] | RAYS[ray + 4] for ray in (0, 2, 3))


def _build_slider_table(stride: int, multiplier: int) -> np.ndarray:
    """(index on the line, occupancy index): a slider's targets on the line from a1 with squares `stride` apart."""
    table = np.zeros((8, 64), np.int64)
    for inner_occupancy in range(64):
        blockers = [bit + 1 for bit in range(6) if inner_occupancy >> bit & 1]
        occupancy_index = sum(1 << stride * blocker for blocker in blockers) * multiplier >> 58 & 63
        for source in range(8):
            first = max([0, *(blocker for blocker in blockers if blocker < source)])
            last = min([7, *(blocker for blocker in blockers if blocker > source)])
            targets = (target for target in range(first, last + 1) if target != source)
            table[source, occupancy_index] = sum(1 << stride * target for target in targets)
    return table


_LINE_ATTACKS = _build_slider_table(1, _FILE_B) * FILE_A
_FILE_ATTACKS = _build_slider_table(8, _DIAGONAL_C2_H7)


@jit_inner
def _get_line_attacks(line: int, square: int, occupied: int) -> int:
    """Return a slider's attacks along `line`, which has at most one square in each file."""
    return _LINE_ATTACKS[square & 7, uint64(line & occupied) * uint64(_FILE_B) >> uint64(58)] & line


@jit_inner
def get_rook_attacks(square: int, occupied: int) -> int:
    file = square & 7
    occupancy_index = uint64(occupied >> file & FILE_A) * uint64(_DIAGONAL_C2_H7) >> uint64(58)
    return _FILE_ATTACKS[square >> 3, occupancy_index] << file | _get_line_attacks(_RANKS[square], square, occupied)


@jit_inner
def get_bishop_attacks(square: int, occupied: int) -> int:
    diagonal_attacks = _get_line_attacks(_DIAGONALS[square], square, occupied)
    return diagonal_attacks | _get_line_attacks(_ANTIDIAGONALS[square], square, occupied)


@jit_inner
def advance_pawns(pawns: int, black: int) -> int:
    """Shift `pawns` forward by one rank. No pawn may be on a last rank."""
    return pawns >> 8 if black else pawns << 8


@intrinsic
def compute_piece_attacks(
    _: NumbaContext, orthogonal_sliders: NumbaType, diagonal_sliders: NumbaType, knights: NumbaType, empty: NumbaType
) -> Intrinsic:
    """Return all squares that the pieces attack: a Kogge-Stone fill, with one direction in each vector lane."""
    vector_type = ir.VectorType(ir.IntType(64), 8)

    def generate_code(context: NumbaContext, builder: IRBuilder, _: NumbaType, arguments: Sequence[IRValue]) -> IRValue:
        def rotate_lanes(bitboards: IRValue, steps: Sequence[_Step], distance: int = 1) -> IRValue:
            rotations = vector_type([distance * (file + 8 * rank) % 64 for file, rank in steps])
            return call_llvm_function(builder, "llvm.fshl.v8i64", vector_type, bitboards, bitboards, rotations)

        def clear_wrapped_squares(bitboards: IRValue, steps: Sequence[_Step]) -> IRValue:
            masks = [int(np.bitwise_or.reduce(_build_step_table([step], 1))) for step in steps]
            return builder.and_(bitboards, vector_type(masks))

        orthogonal, diagonal, knights, empty = (broadcast_scalar(builder, value, vector_type) for value in arguments)
        is_orthogonal = ir.VectorType(ir.IntType(1), 8)([0 in step for step in _RAY_STEPS])
        filled = builder.select(is_orthogonal, orthogonal, diagonal)
        propagator = clear_wrapped_squares(empty, _RAY_STEPS)
        for distance in (1, 2, 4):
            filled = builder.or_(filled, builder.and_(propagator, rotate_lanes(filled, _RAY_STEPS, distance)))
            propagator = builder.and_(propagator, rotate_lanes(propagator, _RAY_STEPS, distance))
        slider_attacks = clear_wrapped_squares(rotate_lanes(filled, _RAY_STEPS), _RAY_STEPS)
        knight_attacks = clear_wrapped_squares(rotate_lanes(knights, _KNIGHT_STEPS), _KNIGHT_STEPS)
        attacks = builder.or_(slider_attacks, knight_attacks)
        return call_llvm_function(builder, "llvm.vector.reduce.or.v8i64", vector_type.element, attacks)

    return int64(int64, int64, int64, int64), generate_code
