"""Slot kernels as differentiable torch functions, for fp32 on a CPU.

The kernels take any size, so unlike torch.compile they need no compilation for each new model, and no C++ compiler.
"""

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from tinychess.kernels import slot_kernels as kernels
from tinychess.kernels.parallel import require_shape, view_as_array
from tinychess.kernels.simd import HAS_AVX512
from tinychess.kernels.slot_kernels import SLOT_COUNT

_NO_ADDEND = np.empty((0, 0, 0), np.float32)
_NO_BIAS = np.empty(0, np.float32)


class AutogradContext(FunctionCtx):
    """The annotation for `ctx`, with the attributes that torch adds at run time."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


class _MemoryScan(Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, gates: Tensor, values: Tensor, initial_state: Tensor, first: Tensor, last: Tensor
    ) -> Tensor:
        ctx.save_for_backward(gates, values, initial_state, first, last)
        memory = initial_state.new_empty(len(first), *initial_state.shape)
        kernels.scan_memory(*map(view_as_array, (gates, values, initial_state, first, last, memory)))
        return memory

    @staticmethod
    def backward(ctx: AutogradContext, grad_memory: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gates, values, initial_state, first, last = map(view_as_array, ctx.saved_tensors)
        gradients = [torch.zeros(array.shape) for array in (gates, values, initial_state)]
        grad_gates, grad_values, grad_initial_state = map(view_as_array, gradients)
        span = int((last - first).max(initial=0)) + 1
        kernels.backpropagate_memory_scan(
            (gates, values, initial_state, first, last),
            span,
            view_as_array(grad_memory),
            (grad_gates, grad_values, grad_initial_state),
        )
        return *gradients, None, None


def scan_memory(
    gates: Tensor, values: Tensor, initial_state: Tensor, first_moves: Tensor, last_moves: Tensor, span: int
) -> Tensor:
    """`span` must cover the longest game. The kernel does not need it."""
    require_shape(gates, len(gates), 3, SLOT_COUNT)
    require_shape(values, len(gates), 2, len(initial_state))
    require_shape(initial_state, len(initial_state), SLOT_COUNT)
    return _MemoryScan.apply(gates, values, initial_state, first_moves, last_moves)


class _Linear(Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        output = x.new_empty(len(x), len(weight), SLOT_COUNT)
        x_array, weight_array, bias_array, output_array = map(view_as_array, (x, weight, bias, output))
        strides = weight.shape[1], 1
        kernels.apply_linear(x_array, weight_array.ravel(), strides, bias_array, _NO_ADDEND, False, output_array)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        x, weight = map(view_as_array, ctx.saved_tensors)
        gradients = torch.empty(x.shape), torch.zeros(weight.shape), torch.zeros(len(weight))
        grad_x, grad_weight, grad_bias = map(view_as_array, gradients)
        grad_array = view_as_array(grad_output)
        transposed_strides = 1, weight.shape[1]
        kernels.apply_linear(grad_array, weight.ravel(), transposed_strides, _NO_BIAS, _NO_ADDEND, False, grad_x)
        kernels.add_linear_gradients(x, grad_array, grad_weight.ravel(), grad_bias)
        return gradients


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    require_shape(x, len(x), weight.shape[1], SLOT_COUNT)
    require_shape(bias, len(weight))
    return _Linear.apply(x, weight, bias)


def _compute_product(left: Tensor, right: Tensor) -> Tensor:
    if right.shape[1] % 64 or not HAS_AVX512:
        return left @ right
    require_shape(right, left.shape[1], right.shape[1])
    left = left if left.T.is_contiguous() else left.contiguous()
    output = torch.empty(len(left), right.shape[1])
    strides = left.stride(0), left.stride(1)
    kernels.multiply_matrices(left.detach().numpy().ravel("K"), strides, view_as_array(right), view_as_array(output))
    return output


class _MatrixProduct(Function):
    @staticmethod
    def forward(ctx: AutogradContext, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _compute_product(left, right)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        left, right = ctx.saved_tensors
        return _compute_product(grad_output, right.T), _compute_product(left.T, grad_output)


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """On AMD processors with AVX-512, over twice as fast as the library that torch calls for fp32."""
    return _MatrixProduct.apply(left, right)


class _SparseProduct(Function):
    @staticmethod
    def forward(ctx: AutogradContext, counts: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(counts, table)
        output = torch.zeros(len(counts), table.shape[1])
        kernels.add_sparse_product(view_as_array(counts), view_as_array(table), view_as_array(output), False)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, Tensor]:  # type: ignore[override]
        counts, table = ctx.saved_tensors
        grad_table = torch.zeros(table.shape)
        kernels.add_sparse_product(view_as_array(counts), view_as_array(grad_table), view_as_array(grad_output), True)
        return grad_output @ table.T if ctx.needs_input_grad[0] else None, grad_table


def multiply_sparse_matrix(counts: Tensor, table: Tensor) -> Tensor:
    """`counts @ table`. It is fast if most of `counts` is zero."""
    require_shape(counts, len(counts), len(table))
    return _SparseProduct.apply(counts, table)
