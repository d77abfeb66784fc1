"""Attention on a CPU over packed games: they are concatenated into one row, and no game attends to another."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinychess.kernels import attention_kernels
from tinychess.kernels.attention_kernels import AttentionOptions
from tinychess.kernels.parallel import require_shape, run_parallel, view_as_array, view_vector

_SEED_LIMIT = 1 << 26


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor | None, options: AttentionOptions, overwrites_qkv: bool) -> Tensor:
        _, token_count, _, head_count, head_size = qkv.shape
        output = qkv.new_empty(1, token_count, head_count * head_size)
        log_sum_exps = torch.empty(token_count, head_count)
        bias_array = view_vector(bias, 3 * head_count * head_size)
        run_parallel(attention_kernels.compute_attention, qkv[0], bias_array, options, output[0], log_sum_exps)
        ctx.options = options
        ctx.overwrites_qkv = overwrites_qkv
        ctx.save_for_backward(qkv, bias, log_sum_exps)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        qkv, bias, log_sum_exps = ctx.saved_tensors
        bias_array = view_vector(bias, qkv.shape[2:].numel())
        grad_qkv = qkv.detach() if ctx.overwrites_qkv else torch.empty_like(qkv)
        torch.autograd.graph.increment_version(grad_qkv)  # so that autograd refuses to read an overwritten `qkv`
        grad_bias = torch.zeros(torch.get_num_threads(), len(bias_array))
        run_parallel(
            attention_kernels.backpropagate_attention,
            *(qkv[0], bias_array, ctx.options, grad_output[0], log_sum_exps, grad_bias, grad_qkv[0]),
        )
        return grad_qkv, None if bias is None else grad_bias.sum(0), None, None


class KernelAttention:
    """Replaces a causal `Attention`, whose backward pass in torch is several times slower for small heads."""

    mask = None  # as in a causal `Attention`

    def __init__(self, offsets: Tensor, max_length: int, expiries: Tensor | None = None) -> None:
        """`expiries` is that of `AttentionOptions`."""
        self.expiries = np.empty(0, np.float32) if expiries is None else view_as_array(expiries)
        self.offsets = view_as_array(offsets)
        self.max_length = max_length

    def __call__(
        self,
        layer: int,
        qkv: Tensor,
        turn: Tensor | None,
        dropout: float,
        *,
        bias: Tensor | None = None,
        overwrites_qkv: bool = False,
    ) -> Tensor:
        """Map `qkv`, (1, token_count, 3, head_count, head_size), to (1, token_count, width).

        `turn` is the rotary embedding. `bias`, (3 * width,), is added to `qkv` first. With `overwrites_qkv`, the
        backward pass writes the gradient over `qkv`, which avoids cache misses.
        """
        token_count = int(self.offsets[-1])
        head_count, head_size = qkv.shape[-2:]
        require_shape(qkv, 1, token_count, 3, head_count, head_size)
        if turn is None:
            rotary_embedding = np.empty((0, 0), np.float32)
        else:
            require_shape(turn, 1, token_count, head_size)
            rotary_embedding = view_as_array(turn[0].float())
        seed = int(torch.randint(_SEED_LIMIT, ())) if dropout else 0
        options = AttentionOptions(self.offsets, self.max_length, rotary_embedding, float(dropout), seed, self.expiries)
        qkv = qkv if qkv.dtype == torch.bfloat16 else qkv.float()
        return _PackedAttention.apply(qkv.contiguous(), bias, options, overwrites_qkv)
