"""Autograd functions over `block_kernels`. Tensors are fp32 or bf16 on a CPU, with channels in the last dimension."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinychess.kernels import block_kernels
from tinychess.kernels.parallel import require_shape, run_parallel, view_as_array, view_vector


def _view_matrix(tensor: Tensor) -> np.ndarray:
    return view_as_array(tensor).reshape(-1, tensor.shape[-1])


def _reuse_or_allocate(tensor: Tensor, may_overwrite: bool, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    is_reusable = may_overwrite and tensor.shape == shape and tensor.dtype == dtype
    return tensor if is_reusable else torch.empty(shape, dtype=dtype)


@dataclass(frozen=True, kw_only=True)
class NormOptions:
    """The caller may allow a tensor to be overwritten only if nothing else reads it. That avoids cache misses."""

    is_centered: bool  # false for RMS norm
    overwrites_residual: bool = False
    overwrites_grad_total: bool = False
    overwrites_grad_output: bool = False


class _AddAndNormalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        branch: Tensor | None,
        bias: Tensor | None,
        gain: Tensor,
        shift: Tensor | None,
        options: NormOptions,
        output_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        width = residual.shape[-1]
        if branch is None:
            branch = torch.empty(0, width, dtype=output_dtype)
            total = torch.empty(0, width)
        else:
            require_shape(branch, *residual.shape)
            total = residual.detach() if options.overwrites_residual else torch.empty_like(residual)
        standardized = torch.empty_like(residual, dtype=output_dtype)
        output = torch.empty_like(standardized)
        inverse_stds = torch.empty(residual.numel() // width)
        run_parallel(
            block_kernels.add_and_normalize,
            _view_matrix(residual),
            _view_matrix(branch),
            (view_vector(bias, width), view_vector(gain, width), view_vector(shift, width)),
            options.is_centered,
            (_view_matrix(total), _view_matrix(standardized), _view_matrix(output), inverse_stds.numpy()),
        )
        ctx.options = options
        ctx.branch_type = branch.shape, branch.dtype
        ctx.save_for_backward(standardized, inverse_stds, gain)
        ctx.set_materialize_grads(False)  # the last layer's sum has no gradient, and needs no tensor of zeros
        return total, output

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor | None, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        standardized, inverse_stds, gain = ctx.saved_tensors
        options: NormOptions = ctx.options
        width = standardized.shape[-1]
        grad_total = torch.empty(0, width) if grad_total is None else grad_total.contiguous()
        grad_output = torch.zeros_like(standardized) if grad_output is None else grad_output.contiguous()
        grad_residual = _reuse_or_allocate(grad_total, options.overwrites_grad_total, standardized.shape, torch.float32)
        grad_branch = _reuse_or_allocate(grad_output, options.overwrites_grad_output, *ctx.branch_type)
        grad_vectors = torch.empty(torch.get_num_threads(), 3, width)
        run_parallel(
            block_kernels.backpropagate_add_and_normalize,
            _view_matrix(grad_total),
            _view_matrix(grad_output),
            (_view_matrix(standardized), inverse_stds.numpy(), view_vector(gain, width)),
            options.is_centered,
            (_view_matrix(grad_residual), _view_matrix(grad_branch), grad_vectors.numpy()),
        )
        gradients = grad_residual, grad_branch, *grad_vectors.sum(0), None, None
        return tuple(
            gradient if is_needed else None for gradient, is_needed in zip(gradients, ctx.needs_input_grad, strict=True)
        )


class _BiasedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        width = hidden.shape[-1]
        output_width = width // 2 if activation == block_kernels.SWIGLU else width
        output = hidden.new_empty(*hidden.shape[:-1], output_width)
        derivatives = hidden.new_empty(hidden.shape)
        run_parallel(
            block_kernels.apply_activation,
            *(_view_matrix(hidden), view_vector(bias, width), activation),
            *(_view_matrix(derivatives), _view_matrix(output)),
        )
        ctx.save_for_backward(derivatives)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (derivatives,) = ctx.saved_tensors
        grad_hidden = torch.empty_like(derivatives)
        grad_bias = torch.empty(torch.get_num_threads(), derivatives.shape[-1])
        run_parallel(
            block_kernels.backpropagate_activation,
            *(_view_matrix(derivatives), _view_matrix(grad_output), _view_matrix(grad_hidden), grad_bias),
        )
        return grad_hidden, grad_bias.sum(0) if ctx.needs_input_grad[1] else None, None


def add_and_normalize(
    residual: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    gain: Tensor,
    shift: Tensor | None,
    options: NormOptions,
    output_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return residual + branch + bias in fp32, and its norm. Without a `branch`, the first result is empty."""
    return _AddAndNormalize.apply(residual.float().contiguous(), branch, bias, gain, shift, options, output_dtype)


def apply_biased_activation(hidden: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    """Return activation(hidden + bias). `activation` is one of the constants of `block_kernels`."""
    return _BiasedActivation.apply(hidden, bias, activation)
