"""The log-probabilities of a few target tokens under a factored output layer, on a CPU, without storing the logits.

The logit of token v is the sum over k of `coefficients[v, k] * projections[vector_indices[v, k]]`. A SIMD row holds one
value for each of 64 inputs, which make up a block.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinychess.kernels.parallel import view_as_array
from tinychess.kernels.simd import (
    Vector,
    broadcast_scalar,
    exp,
    fma,
    load_row,
    maximum,
    reduce_max,
    reduce_sum,
    store_row,
)
from tinychess.utils.jit import jit_inner, jit_loop

_BLOCK_SIZE = 64
_MIN_LOG_PROBABILITY = -18.0  # a token that is less likely for every input of a block is omitted from its sums


class _Head(NamedTuple):
    projections: np.ndarray  # (block_count, vector_count, 64)
    vector_indices: np.ndarray  # (vocabulary_size, term_count)
    coefficients: np.ndarray  # (vocabulary_size, term_count)


@jit_inner
def _compute_logits(head: _Head, block: int, token_id: int) -> Vector:
    logits = broadcast_scalar(0)
    for term in range(head.coefficients.shape[1]):
        offset = (block * head.projections.shape[1] + head.vector_indices[token_id, term]) * _BLOCK_SIZE
        logits = fma(head.coefficients[token_id, term], load_row(head.projections, offset), logits)
    return logits


@jit_loop
def _sum_exponentials(
    head: _Head, maxima: np.ndarray, sums: np.ndarray, is_used: np.ndarray, logits: np.ndarray
) -> None:
    """Write each input's maximum logit and softmax divisor, and each block's used tokens. `logits` is scratch."""
    for block in range(len(head.projections)):
        block_maxima = broadcast_scalar(-1e30)
        for token_id in range(len(head.coefficients)):
            token_logits = _compute_logits(head, block, token_id)
            store_row(logits, token_id * _BLOCK_SIZE, token_logits)
            block_maxima = maximum(token_logits, block_maxima)
        block_sums = broadcast_scalar(0)
        for token_id in range(len(head.coefficients)):
            shifted_logits = load_row(logits, token_id * _BLOCK_SIZE) - block_maxima
            is_used[block, token_id] = reduce_max(shifted_logits) > _MIN_LOG_PROBABILITY
            if is_used[block, token_id]:
                block_sums += exp(shifted_logits)
        store_row(maxima, block * _BLOCK_SIZE, block_maxima)
        store_row(sums, block * _BLOCK_SIZE, block_sums)


@jit_loop
def _backpropagate_sums(head: _Head, maxima: np.ndarray, scales: np.ndarray, is_used: np.ndarray, grad: _Head) -> None:
    """Add to `grad` for a gradient of each logit that is its exponential, shifted by `maxima`, times `scales`."""
    for block in range(len(head.projections)):
        for token_id in range(len(head.coefficients)):
            if not is_used[block, token_id]:
                continue
            shifted_logits = _compute_logits(head, block, token_id) - load_row(maxima, block * _BLOCK_SIZE)
            grad_logits = exp(shifted_logits) * load_row(scales, block * _BLOCK_SIZE)
            for term in range(head.coefficients.shape[1]):
                offset = (block * head.projections.shape[1] + head.vector_indices[token_id, term]) * _BLOCK_SIZE
                grad.coefficients[token_id, term] += reduce_sum(grad_logits * load_row(head.projections, offset))
                total = fma(head.coefficients[token_id, term], grad_logits, load_row(grad.projections, offset))
                store_row(grad.projections, offset, total)


@jit_loop
def _compute_target_logits(head: _Head, input_indices: np.ndarray, token_ids: np.ndarray, logits: np.ndarray) -> None:
    for target, token_id in enumerate(token_ids):
        block, lane = divmod(input_indices[target], _BLOCK_SIZE)
        logit = np.float32(0)
        for term in range(head.coefficients.shape[1]):
            projection = head.projections[block, head.vector_indices[token_id, term], lane]
            logit += head.coefficients[token_id, term] * projection
        logits[target] = logit


@jit_loop
def _backpropagate_targets(
    head: _Head, input_indices: np.ndarray, token_ids: np.ndarray, grad_logits: np.ndarray, grad: _Head
) -> None:
    for target, token_id in enumerate(token_ids):
        block, lane = divmod(input_indices[target], _BLOCK_SIZE)
        for term in range(head.coefficients.shape[1]):
            vector_index = head.vector_indices[token_id, term]
            grad.coefficients[token_id, term] += grad_logits[target] * head.projections[block, vector_index, lane]
            grad.projections[block, vector_index, lane] += grad_logits[target] * head.coefficients[token_id, term]


class _TargetLogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projections: Tensor, indices: Tensor, coefficients: Tensor, input_indices: Tensor, token_ids: Tensor
    ) -> Tensor:
        head = _Head(*map(view_as_array, (projections, indices, coefficients)))
        maxima, sums = torch.empty(2, len(projections) * _BLOCK_SIZE)
        is_used = np.empty((len(projections), len(coefficients)), bool)
        scratch = torch.empty(len(coefficients), _BLOCK_SIZE)
        _sum_exponentials(head, maxima.numpy(), sums.numpy(), is_used, scratch.numpy())
        logits = torch.empty(len(token_ids))
        _compute_target_logits(head, view_as_array(input_indices), view_as_array(token_ids), logits.numpy())
        ctx.save_for_backward(projections, indices, coefficients, input_indices, token_ids, maxima, sums)
        ctx.is_used = is_used
        return logits - (maxima + sums.log())[input_indices]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, Tensor, None, None]:
        projections, indices, coefficients, input_indices, token_ids, maxima, sums = ctx.saved_tensors
        head = _Head(*map(view_as_array, (projections, indices, coefficients)))
        grad_projections = torch.zeros(projections.shape)
        grad_coefficients = torch.zeros(coefficients.shape)
        grad = _Head(grad_projections.numpy(), head.vector_indices, grad_coefficients.numpy())
        scales = -torch.zeros_like(sums).index_add(0, input_indices, grad_output) / sums
        _backpropagate_sums(head, maxima.numpy(), scales.numpy(), ctx.is_used, grad)
        grad_logits = view_as_array(grad_output)
        _backpropagate_targets(head, view_as_array(input_indices), view_as_array(token_ids), grad_logits, grad)
        return grad_projections, None, grad_coefficients, None, None


def compute_target_log_probabilities(
    hidden: Tensor, vectors: Tensor, vector_indices: Tensor, coefficients: Tensor, targets: tuple[Tensor, Tensor]
) -> Tensor:
    """`hidden` is (input_count, width). `targets` holds indices into it, and the token id of each."""
    blocks = functional.pad(hidden, (0, 0, 0, -len(hidden) % _BLOCK_SIZE)).unflatten(0, (-1, _BLOCK_SIZE))
    projections = torch.bmm(vectors.expand(len(blocks), -1, -1), blocks.mT).float()
    return _TargetLogProbabilities.apply(projections, vector_indices, coefficients, *targets)
