"""The operations between a transformer block's matrix products, other than attention, each in one pass over memory.

Activations are (token_count, channel_count), in fp32 or bf16. The residual stream and its gradient are fp32. An empty
input counts as zeros, and an empty output is not written. Each of `thread_count` threads takes a range of the tokens,
and writes its own row of the gradient of a bias or a gain.
"""

import math

import numpy as np
from numba import int64

from tinychess.kernels.simd import (
    Vector,
    broadcast_item,
    broadcast_scalar,
    fma,
    get_lane_indices,
    load_masked,
    load_row,
    maximum,
    reduce_sum,
    select_if_less,
    sigmoid,
    store_masked,
    store_row,
)
from tinychess.utils.jit import jit, jit_inner

Array = np.ndarray
GELU, SWIGLU, SQUARED_RELU = range(3)
NORM_EPSILON = 1e-5
_GROUP_SIZE = 8  # tokens that take each step of a norm together, which hides the latency of their reductions
# GELU's tanh form is x * sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x**3)).
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@jit
def _pad_vectors(vectors: tuple[Array, ...], width: int, zero_row_count: int) -> Array:
    """Return `vectors`, then rows of zeros, padded to whole SIMD rows: a masked store is slow to read back at once."""
    padded = np.zeros((len(vectors) + zero_row_count, (width + 63) // 64 * 64), np.float32)
    for index in range(len(vectors)):
        for channel in range(len(vectors[index])):
            padded[index, channel] = vectors[index][channel]
    return padded


@jit_inner
def _get_token_range(token_count: int, thread_index: int, thread_count: int) -> tuple[int, int]:
    return token_count * thread_index // thread_count, token_count * (thread_index + 1) // thread_count


@jit_inner
def _accumulate_row(sums: Array, offset: int, value: Vector) -> None:
    store_row(sums, offset, load_row(sums, offset) + value)


@jit_inner
def _copy_prefix(source: Array, destination: Array) -> None:
    for channel in range(len(destination)):
        destination[channel] = source[channel]


@jit
def add_and_normalize(
    residual: Array,
    branch: Array,
    vectors: tuple[Array, Array, Array],
    is_centered: bool,
    outputs: tuple[Array, Array, Array, Array],
    thread_index: int,
    thread_count: int,
) -> None:
    """Normalise residual + branch + bias. `vectors` is (bias, gain, shift); `is_centered` is false for RMS norm.

    `outputs` is the sum, its norm without and with the gain and shift, and each token's inverse standard deviation.
    """
    total, standardized, output, inverse_stds = outputs
    width = residual.shape[1]
    inverse_width = np.float32(1 / width)
    padded = _pad_vectors(vectors, width, int64(_GROUP_SIZE))
    bias, gain, shift = padded[0], padded[1], padded[2]
    group = padded[3:]
    stride = padded.shape[1]
    means = np.empty(_GROUP_SIZE, np.float32)
    first, stop = _get_token_range(len(residual), thread_index, thread_count)
    for start in range(first, stop, _GROUP_SIZE):
        tokens = range(min(_GROUP_SIZE, stop - start))
        for token in tokens:
            sums = broadcast_scalar(0)
            for channel in range(0, width, 64):
                offset = (start + token) * width + channel
                count = width - channel
                value = load_masked(residual, offset, count) + load_masked(branch, offset, count if len(branch) else 0)
                value += load_row(bias, channel)
                store_row(group, token * stride + channel, value)
                sums += value
            means[token] = reduce_sum(sums) * inverse_width if is_centered else 0
        for token in tokens:
            squares = broadcast_scalar(0)
            for channel in range(0, width, 64):
                deviation = load_row(group, token * stride + channel) - broadcast_item(means, token)
                deviation = select_if_less(get_lane_indices(), width - channel, deviation, 0)
                squares = fma(deviation, deviation, squares)
            variance = reduce_sum(squares) * inverse_width
            inverse_stds[start + token] = np.float32(1) / math.sqrt(variance + np.float32(NORM_EPSILON))
        for token in tokens:
            for channel in range(0, width, 64):
                offset = (start + token) * width + channel
                count = width - channel
                value = load_row(group, token * stride + channel)
                store_masked(total, offset, count if len(total) else 0, value)
                value = (value - broadcast_item(means, token)) * broadcast_item(inverse_stds, start + token)
                store_masked(standardized, offset, count, value)
                store_masked(output, offset, count, fma(value, load_row(gain, channel), load_row(shift, channel)))


@jit
def backpropagate_add_and_normalize(
    grad_total: Array,
    grad_output: Array,
    saved: tuple[Array, Array, Array],
    is_centered: bool,
    gradients: tuple[Array, Array, Array],
    thread_index: int,
    thread_count: int,
) -> None:
    """`saved` is (standardized, inverse_stds, gain).

    `gradients` is those of the residual, of the branch, and of the vectors: (thread_count, bias + gain + shift, width).
    """
    standardized, inverse_stds, unpadded_gain = saved
    grad_residual, grad_branch, grad_vectors = gradients
    width = grad_output.shape[1]
    inverse_width = np.float32(1 / width)
    padded = _pad_vectors((unpadded_gain,), width, int64(3 + _GROUP_SIZE))
    gain, grad_bias, grad_gain, grad_shift = padded[0], padded[1], padded[2], padded[3]
    group = padded[4:]
    stride = padded.shape[1]
    # For each token: the components of its gradient along the constant vector and along `standardized`.
    corrections = np.empty(2 * _GROUP_SIZE, np.float32)
    first, stop = _get_token_range(len(grad_output), thread_index, thread_count)
    for start in range(first, stop, _GROUP_SIZE):
        tokens = range(min(_GROUP_SIZE, stop - start))
        for token in tokens:
            sums = broadcast_scalar(0)
            products = broadcast_scalar(0)
            for channel in range(0, width, 64):
                offset = (start + token) * width + channel
                count = width - channel
                gradient = load_masked(grad_output, offset, count)
                value = load_masked(standardized, offset, count)
                _accumulate_row(grad_gain, channel, gradient * value)
                _accumulate_row(grad_shift, channel, gradient)
                gradient *= load_row(gain, channel)
                skip_gradient = load_masked(grad_total, offset, count if len(grad_total) else 0)
                uncorrected = fma(gradient, broadcast_item(inverse_stds, start + token), skip_gradient)
                store_row(group, token * stride + channel, uncorrected)
                sums += gradient
                products = fma(gradient, value, products)
            scale = inverse_width * inverse_stds[start + token]
            corrections[2 * token] = reduce_sum(sums) * scale if is_centered else 0
            corrections[2 * token + 1] = reduce_sum(products) * scale
        for token in tokens:
            for channel in range(0, width, 64):
                offset = (start + token) * width + channel
                count = width - channel
                value = load_masked(standardized, offset, count)
                correction = fma(
                    value, broadcast_item(corrections, 2 * token + 1), broadcast_item(corrections, 2 * token)
                )
                gradient = load_row(group, token * stride + channel) - correction
                store_masked(grad_residual, offset, count, gradient)
                store_masked(grad_branch, offset, count if len(grad_branch) else 0, gradient)
                _accumulate_row(grad_bias, channel, gradient)
    for index in range(3):
        _copy_prefix(padded[1 + index], grad_vectors[thread_index, index])


@jit
def apply_activation(
    hidden: Array, bias: Array, activation: int, derivatives: Array, output: Array, thread_index: int, thread_count: int
) -> None:
    """Activate hidden + bias. `derivatives` receives the derivative of `output` by each value of `hidden`."""
    output_width = output.shape[1]
    width = hidden.shape[1]
    padded_bias = _pad_vectors((bias,), width, int64(1))[0]
    first, stop = _get_token_range(len(output), thread_index, thread_count)
    for token in range(first, stop):
        for channel in range(0, output_width, 64):
            offset = token * width + channel
            count = output_width - channel
            x = load_masked(hidden, offset, count) + load_row(padded_bias, channel)
            if activation == GELU:
                gate = sigmoid(x * fma(x * x, _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE))
                y = x * gate
                derivative = fma(y * (1 - gate), fma(x * x, 3 * _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE), gate)
            elif activation == SWIGLU:
                gate = sigmoid(x)
                value = load_masked(hidden, offset + output_width, count) + load_row(
                    padded_bias, output_width + channel
                )
                store_masked(derivatives, offset + output_width, count, x * gate)
                y = x * gate * value
                derivative = fma(x, 1 - gate, 1) * gate * value
            else:
                y = maximum(x, 0) * x
                derivative = maximum(x, 0) * 2
            store_masked(output, token * output_width + channel, count, y)
            store_masked(derivatives, offset, count, derivative)


@jit
def backpropagate_activation(
    derivatives: Array, grad_output: Array, grad_hidden: Array, grad_bias: Array, thread_index: int, thread_count: int
) -> None:
    """`grad_bias` is (thread_count, width)."""
    output_width = grad_output.shape[1]
    width = derivatives.shape[1]
    chunk_count = width // output_width  # 2 for SwiGLU
    sums = _pad_vectors((grad_bias[thread_index, :0],), output_width, int64(1))
    first, stop = _get_token_range(len(grad_output), thread_index, thread_count)
    for token in range(first, stop):
        for chunk in range(chunk_count):
            for channel in range(0, output_width, 64):
                offset = token * width + chunk * output_width + channel
                count = output_width - channel
                gradient = load_masked(derivatives, offset, count)
                gradient *= load_masked(grad_output, token * output_width + channel, count)
                store_masked(grad_hidden, offset, count, gradient)
                _accumulate_row(sums, chunk * sums.shape[1] + channel, gradient)
    for chunk in range(chunk_count):
        _copy_prefix(sums[chunk], grad_bias[thread_index, chunk * output_width : (chunk + 1) * output_width])
