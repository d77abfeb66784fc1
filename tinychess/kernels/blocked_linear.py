"""A faster `functional.linear` for a few rows and a large weight on a CPU, as when a large model plays one game.

BLAS repacks the weight on every call, which dominates for a few rows. This kernel reads it in place, once.
"""

from collections.abc import Callable

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.typing import Signature
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tinychess.kernels.parallel import run_parallel
from tinychess.kernels.simd import (
    REGISTER_SIZE,
    TILE,
    add_outer_product,
    add_tile_sums,
    create_zero_tile,
    load_quad,
)
from tinychess.utils.jit import (
    Intrinsic,
    IRBuilder,
    IRValue,
    NumbaContext,
    NumbaType,
    call_llvm_function,
    get_element_pointer,
    jit_loop,
)

_BLOCK_SIZE = 4  # output features
_CACHE_LINE_SIZE = 16  # in floats
_ROW_COUNTS = range(2, 17)  # one row already runs at memory bandwidth, and many rows amortise the packing
_MIN_WEIGHT_SIZE = 500_000


@intrinsic
def _prefetch_quad(_: object, array: NumbaType, offset: NumbaType) -> Intrinsic:
    """Start loading four registers into the CPU cache. They may lie outside `array`."""

    def generate_code(context: NumbaContext, builder: IRBuilder, _: Signature, values: list[IRValue]) -> None:
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # a read, with high locality, of data
        for lane in range(0, 4 * REGISTER_SIZE, _CACHE_LINE_SIZE):
            index = builder.add(values[1], values[1].type(lane))
            pointer = get_element_pointer(context, builder, array, values[0], index, ir.FloatType())
            call_llvm_function(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *flags)

    return types.void(array, types.intp), generate_code


@jit_loop
def _add_products(x: np.ndarray, weight: np.ndarray, outputs: np.ndarray, thread_index: int, thread_count: int) -> None:
    """Add `x @ weight.T` to `outputs`. The input size is a multiple of `_CACHE_LINE_SIZE`."""
    output_size, input_size = weight.shape
    row_count = len(x)
    block_count = (output_size + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    # Prefetches of the next block are spread evenly over the row tiles of this one.
    prefetch_interval = (row_count + TILE - 1) // TILE
    prefetch_countdown = 0
    for block in range(block_count * thread_index // thread_count, block_count * (thread_index + 1) // thread_count):
        column = block * _BLOCK_SIZE
        block_offset = column * input_size
        prefetch_offset = block_offset + _BLOCK_SIZE * input_size
        for row0 in range(0, row_count, TILE):
            tile = create_zero_tile()
            for index in range(0, input_size, REGISTER_SIZE):
                if prefetch_countdown == 0:
                    _prefetch_quad(weight, prefetch_offset)
                    prefetch_offset += 4 * REGISTER_SIZE
                    prefetch_countdown = prefetch_interval
                prefetch_countdown -= 1
                inputs = load_quad(x, row0 * input_size + index, input_size, row_count - row0)
                weights = load_quad(weight, block_offset + index, input_size, output_size - column)
                tile = add_outer_product(tile, inputs, weights)
            output_offset = row0 * output_size + column
            add_tile_sums(outputs, output_offset, output_size, row_count - row0, output_size - column, tile)


def _is_kernel_applicable(x: Tensor, weight: Tensor) -> bool:
    if weight.ndim != 2 or weight.numel() < _MIN_WEIGHT_SIZE or torch.is_grad_enabled():
        return False
    input_size = weight.shape[1]
    has_layout = weight.is_cpu and weight.is_contiguous() and x.dtype == weight.dtype == torch.float32
    has_shape = x.shape[-1] == input_size and input_size % _CACHE_LINE_SIZE == 0
    return has_layout and has_shape and x.numel() // input_size in _ROW_COUNTS


def apply_blocked_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_kernel_applicable(x, weight):
        return functional.linear(x, weight, bias)
    rows = x.flatten(0, -2)
    outputs = rows.new_zeros(len(rows), len(weight))
    run_parallel(_add_products, rows, weight, outputs)
    if bias is not None:
        outputs += bias
    return outputs.view(*x.shape[:-1], len(weight))


class BlockedLinearMode(TorchFunctionMode):
    """Inside this context, the current thread's linear layers run as `apply_blocked_linear`."""

    def __init__(self) -> None:
        super().__init__()
        empty = np.empty((0, 0), np.float32)
        _add_products(empty, empty, empty, 0, 1)  # compiles now, so that no later move is delayed

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is functional.linear and not kwargs:
            return apply_blocked_linear(*args)
        return func(*args, **(kwargs or {}))
