"""Causal attention over packed games, with RoPE and dropout, on a CPU.

Queries are taken in blocks of 32, and a SIMD row holds their scores for two keys, so the softmax is lane by lane.
`qkv` is (token_count, 3, head_count, head_size), in fp32 or bf16; sums are fp32. Each of `thread_count` threads takes
every `thread_count`-th pair of a game and a head.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import boolean, int64

from tinychess.kernels.simd import (
    HAS_AVX512,
    Vector,
    broadcast_halves,
    broadcast_scalar,
    exp,
    fma,
    fma_bf16_pairs,
    generate_noise,
    get_lane_indices,
    load_halves,
    load_masked,
    load_row,
    maximum,
    pack_bf16_pairs,
    select_if_less,
    store_halves,
    store_masked,
    store_row,
    swap_halves,
    transpose_block,
)
from tinychess.utils.jit import has_cpu_feature, jit, jit_inner, jit_loop

Array = np.ndarray
Strides = tuple[int, int]  # of a matrix: between its rows, and between its columns
PairBuffers = tuple[Array, Array, Array]  # for a product's left factor, the same memory as bf16, and its right factor
# Products of bf16 pairs are twice as fast as fp32 on AMD, which alone has SSE4a, and no faster on Intel.
_HAS_FAST_BF16_PAIRS = has_cpu_feature("avx512bf16") and has_cpu_feature("sse4a")
_MASKED_SCORE = -1e30


class AttentionOptions(NamedTuple):
    offsets: Array  # (game_count + 1,): the first token of each game
    max_length: int
    rotary_embedding: Array  # (token_count, head_size), or empty without RoPE
    dropout: float
    seed: int
    expiries: Array  # float32 (token_count + 32,): the index in its game of the last query that sees a key; or empty


@jit_inner
def _multiply_add(a: Vector, b: Vector, c: Vector, is_paired: bool) -> Vector:
    return fma_bf16_pairs(a, b, c) if _HAS_FAST_BF16_PAIRS and is_paired else fma(a, b, c)


@jit_inner
def _multiply_tiles(
    a: Array, strides: Strides, row_count: int, inner_size: int, b: Array, out: Array, accumulate: bool, is_paired: bool
) -> None:
    row_stride, column_stride = strides
    width = out.shape[1]
    for column in range(0, width, 32):
        for row in range(0, row_count, 8 if HAS_AVX512 else 2):
            sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0)  # each holds two rows of `out`
            target = row * width + column
            if accumulate:
                sum0 = load_halves(out, target, target + width)
                sum1 = load_halves(out, target + 2 * width, target + 3 * width)
                sum2 = load_halves(out, target + 4 * width, target + 5 * width)
                sum3 = load_halves(out, target + 6 * width, target + 7 * width)
            for i in range(inner_size):
                right = load_halves(b, i * width + column, i * width + column)
                source = row * row_stride + i * column_stride
                left = broadcast_halves(a, source, source + row_stride)
                sum0 = _multiply_add(left, right, sum0, is_paired)
                left = broadcast_halves(a, source + 2 * row_stride, source + 3 * row_stride)
                sum1 = _multiply_add(left, right, sum1, is_paired)
                left = broadcast_halves(a, source + 4 * row_stride, source + 5 * row_stride)
                sum2 = _multiply_add(left, right, sum2, is_paired)
                left = broadcast_halves(a, source + 6 * row_stride, source + 7 * row_stride)
                sum3 = _multiply_add(left, right, sum3, is_paired)
            store_halves(out, target, target + width, sum0)
            if HAS_AVX512:  # otherwise the compiler eliminates these three sums
                store_halves(out, target + 2 * width, target + 3 * width, sum1)
                store_halves(out, target + 4 * width, target + 5 * width, sum2)
                store_halves(out, target + 6 * width, target + 7 * width, sum3)


@jit_inner
def _pack_row_pairs(x: Array, row_count: int, out: Array) -> None:
    """Row i of `out` receives rows 2i and 2i + 1 of `x`, as bf16 pairs. Rows from `row_count` count as zeros."""
    width = x.shape[1]
    for column in range(0, width, 32):
        for row in range(0, row_count, 4):
            source = row * width + column
            target = row // 2 * width + column
            even_rows = load_halves(x, source, source + 2 * width)
            odd_rows = load_halves(x, source + width, source + 3 * width)
            if row + 4 > row_count:
                odd_rows = select_if_less(get_lane_indices(), 32 * ((row_count - row) // 2), odd_rows, 0)
            store_halves(out, target, target + width, pack_bf16_pairs(even_rows, odd_rows))


@jit_loop
def _multiply_matrices(
    a: Array,
    strides: Strides,
    row_count: int,
    inner_size: int,
    b: Array,
    out: Array,
    accumulate: bool,
    pairs: PairBuffers,
) -> None:
    """Compute out = a @ b for `row_count` rows, rounded up to at most a multiple of 8. One of `strides` must be 1.

    Unless `pairs` is empty, round both factors to bf16 and take two terms of each sum at a time.
    """
    row_stride, column_stride = strides
    paired_a, paired_a_as_bf16, paired_b = pairs
    if not (_HAS_FAST_BF16_PAIRS and len(paired_a)):
        _multiply_tiles(a, strides, row_count, inner_size, b, out, accumulate, False)
        return
    if column_stride == 1:
        for offset in range(0, (row_count + 7) // 8 * 8 * row_stride, 64):
            store_masked(paired_a_as_bf16, offset, 64, load_row(a, offset))
        row_stride //= 2
    else:
        _pack_row_pairs(a, inner_size, paired_a)
    _pack_row_pairs(b, inner_size, paired_b)
    pair_count = (inner_size + 1) // 2
    _multiply_tiles(paired_a, (row_stride, column_stride), row_count, pair_count, paired_b, out, accumulate, True)


@jit_loop
def _transpose_matrix(x: Array, out: Array) -> None:
    """Transpose as much of `x` as `out` holds."""
    for i in range(0, out.shape[1], 16):
        for j in range(0, len(out), 16):
            transpose_block(x, i * x.shape[1] + j, x.shape[1], out, j * out.shape[1] + i, out.shape[1])


@jit_loop
def _rotate_vectors(x: Array, rotary_embedding: Array, start: int, length: int, sign: float) -> None:
    """Apply RoPE in place to a game that begins at token `start`. A `sign` of -1 is the inverse rotation."""
    half = rotary_embedding.shape[1] // 2
    for channel in range(0, half, 64):
        count = half - channel
        for token in range(length):
            offset = token * x.shape[1] + channel
            angle_offset = (start + token) * 2 * half + channel
            cos = load_masked(rotary_embedding, angle_offset, count)
            sin = load_masked(rotary_embedding, angle_offset + half, count) * sign
            low = load_masked(x, offset, count)
            high = load_masked(x, offset + half, count)
            store_masked(x, offset, count, low * cos - high * sin)
            store_masked(x, offset + half, count, high * cos + low * sin)


@jit_loop
def _load_head(
    source: Array, offset: int, stride: int, length: int, head_size: int, bias: Array, scale: float, out: Array
) -> None:
    """Copy one head's (vectors + bias) * scale to the rows of `out`. `bias` is (stride,) or empty."""
    for channel in range(0, head_size, 32):
        count = min(32, head_size - channel)
        head_bias = load_masked(bias, offset % stride + channel, count if len(bias) else 0)
        for token in range(length):
            vector = load_masked(source, offset + token * stride + channel, count) + head_bias
            store_masked(out, token * out.shape[1] + channel, 32, vector * scale)


@jit_loop
def _store_head(
    x: Array, length: int, head_size: int, scale: float, out: Array, offset: int, stride: int, sums: Array
) -> None:
    """The transpose of `_load_head`. The sum of the vectors is added to `sums`, which is (stride,) or empty."""
    for channel in range(0, head_size, 32):
        count = min(32, head_size - channel)
        total = load_masked(sums, offset % stride + channel, count if len(sums) else 0)
        for token in range(length):
            vector = load_masked(x, token * x.shape[1] + channel, 32) * scale
            store_masked(out, offset + token * stride + channel, count, vector)
            total += vector
        store_masked(sums, offset % stride + channel, count if len(sums) else 0, total)


@jit_loop
def _load_qkv(qkv: Array, bias: Array, rotary_embedding: Array, start: int, length: int, head: int, out: Array) -> None:
    """Copy one head's scaled queries, keys and values to `out`, and apply RoPE to the first two."""
    _, _, head_count, head_size = qkv.shape
    for index in range(3):
        offset = ((start * 3 + index) * head_count + head) * head_size
        scale = head_size**-0.5 if index == 0 else 1.0
        _load_head(qkv, offset, 3 * head_count * head_size, length, head_size, bias, scale, out[index])
        if index < 2:
            _rotate_vectors(out[index], rotary_embedding, start, length, 1.0)


@jit_inner
def _get_dropout_mask(options: AttentionOptions, counter: int) -> Vector:
    if not options.dropout:
        return broadcast_scalar(1)
    return select_if_less(generate_noise(options.seed + counter), options.dropout, 0, 1 / (1 - options.dropout))


@jit_inner
def _mask_future_keys(values: Vector, relative_key: int, masked_value: float) -> Vector:
    """The halves of `values` are for `relative_key` and the next key, counted from the block's first query."""
    lanes = get_lane_indices()
    last_visible_keys = select_if_less(lanes, 32, lanes, lanes - 33)
    return select_if_less(last_visible_keys, relative_key, masked_value, values)


@jit_loop
def _mask_expired_keys(scores: Array, key_count: int, first_query: int, expiries: Array, start: int) -> None:
    """`start` is the first token of the game."""
    lanes = get_lane_indices()
    queries = select_if_less(lanes, 32, lanes, lanes - 32) + first_query
    for key in range(0, key_count if len(expiries) else 0, 2):
        last_queries = broadcast_halves(expiries, start + key, start + key + 1)
        store_row(scores, key * 32, select_if_less(last_queries, queries, _MASKED_SCORE, load_row(scores, key * 32)))


@jit
def _allocate_aligned(shape: tuple[int, int, int]) -> Array:
    """Return zeros that start on a cache line."""
    size = shape[0] * shape[1] * shape[2]
    zeros = np.zeros(size + 16, np.float32)
    start = -int64(zeros.ctypes.data) % 64 // 4
    return zeros[start : start + size].reshape(shape)


@jit
def _allocate_pair_buffers(qkv: Array, row_count: int, width: int) -> PairBuffers:
    """The buffers are empty unless `qkv` is bf16."""
    buffers = _allocate_aligned((2, max(row_count, width) if qkv.itemsize == 2 else 0, width))
    return buffers[0], buffers[0].view(np.int16), buffers[1]


@jit_loop
def _exponentiate_scores(
    scores: Array, key_count: int, first_query: int, options: AttentionOptions, counter: int, statistics: Array
) -> None:
    """An in-place softmax without the division. `statistics` receives each query's maximum score and its divisor."""
    maxima = broadcast_scalar(_MASKED_SCORE)
    for key in range(0, key_count, 2):
        maxima = maximum(_mask_future_keys(load_row(scores, key * 32), key - first_query, _MASKED_SCORE), maxima)
    maxima = maximum(maxima, swap_halves(maxima))
    sums = broadcast_scalar(0)
    for key in range(0, key_count, 2):
        exponentials = _mask_future_keys(exp(load_row(scores, key * 32) - maxima), key - first_query, 0.0)
        sums += exponentials
        store_row(scores, key * 32, exponentials * _get_dropout_mask(options, counter + key))
    store_row(statistics, 0, maxima)
    store_row(statistics, 64, sums + swap_halves(sums))


@jit
def compute_attention(
    qkv: Array,
    bias: Array,
    options: AttentionOptions,
    output: Array,
    log_sum_exps: Array,
    thread_index: int,
    thread_count: int,
) -> None:
    """`bias` is added to `qkv` unless it is empty. The backward pass reads `log_sum_exps`, (token_count, heads)."""
    _, _, head_count, head_size = qkv.shape
    offsets = options.offsets
    # Typed values, because numba compiles a function again for each literal that it is called with.
    one = int64(1)
    overwrite = boolean(0)
    row_count = options.max_length + 32
    width = (head_size + 31) // 32 * 32
    vectors = _allocate_aligned((4, row_count, width))
    queries, keys, values, head_output = vectors[0], vectors[1], vectors[2], vectors[3]
    scores = _allocate_aligned((1, row_count, 32))[0]
    block = _allocate_aligned((1, width, 32))[0]
    statistics = _allocate_aligned((1, 2, 64))[0]
    pairs = _allocate_pair_buffers(qkv, row_count, width)
    for job in range(thread_index, (len(offsets) - 1) * head_count, thread_count):
        game, head = divmod(job, head_count)
        start = offsets[game]
        length = offsets[game + 1] - start
        _load_qkv(qkv, bias, options.rotary_embedding, start, length, head, vectors)
        # The partial block of queries is the first, since it has the fewest keys.
        for key_count in range((length - 1) % 32 + 1, length + 1, 32):
            first_query = max(0, key_count - 32)
            counter = ((start + first_query) * head_count + head) * row_count
            _transpose_matrix(queries[first_query:], block)
            _multiply_matrices(keys, (width, one), key_count, head_size, block, scores, overwrite, pairs)
            _mask_expired_keys(scores, key_count, first_query, options.expiries, start)
            _exponentiate_scores(scores, key_count, first_query, options, counter, statistics)
            _multiply_matrices(values, (one, width), head_size, key_count, scores, block, overwrite, pairs)
            inverse_sums = 1 / load_row(statistics, 64)
            for offset in range(0, head_size * 32, 64):
                store_row(block, offset, load_row(block, offset) * inverse_sums)
            _transpose_matrix(block, head_output[first_query : first_query + 32])
            for query in range(key_count - first_query):
                log_sum_exps[start + first_query + query, head] = statistics[0, query] + math.log(statistics[1, query])
        offset = (start * head_count + head) * head_size
        _store_head(head_output, length, head_size, 1.0, output, offset, head_count * head_size, bias[:0])


@jit_loop
def _backpropagate_softmax(
    weights: Array,
    gradients: Array,
    key_count: int,
    first_query: int,
    options: AttentionOptions,
    counter: int,
    block_log_sum_exps: Array,
) -> None:
    """In place: `weights` goes from scores to attention weights, and `gradients` from the latter's to the former's."""
    log_sum_exps = load_halves(block_log_sum_exps, 0, 0)
    padded_key_count = (key_count + 7) // 8 * 8  # all that `_multiply_matrices` reads
    sums = broadcast_scalar(0)
    for key in range(0, padded_key_count, 2):
        weight = exp(0 - maximum(log_sum_exps - load_row(weights, key * 32), 0))
        weight = _mask_future_keys(weight, key - first_query, 0.0)
        weighted_gradient = weight * load_row(gradients, key * 32) * _get_dropout_mask(options, counter + key)
        sums += weighted_gradient
        store_row(weights, key * 32, weight)
        store_row(gradients, key * 32, weighted_gradient)
    sums += swap_halves(sums)
    for key in range(0, padded_key_count, 2):
        store_row(gradients, key * 32, load_row(gradients, key * 32) - load_row(weights, key * 32) * sums)
        if options.dropout:
            store_row(weights, key * 32, load_row(weights, key * 32) * _get_dropout_mask(options, counter + key))


@jit
def backpropagate_attention(
    qkv: Array,
    bias: Array,
    options: AttentionOptions,
    grad_output: Array,
    log_sum_exps: Array,
    grad_bias: Array,
    grad_qkv: Array,
    thread_index: int,
    thread_count: int,
) -> None:
    """`grad_bias` is (thread_count, len(bias)), and is added to. `grad_qkv` may be `qkv`."""
    _, _, head_count, head_size = qkv.shape
    offsets = options.offsets
    # Typed values, as in `compute_attention`.
    one = int64(1)
    score_strides = int64(32), one
    overwrite = boolean(0)
    row_count = options.max_length + 32
    width = (head_size + 31) // 32 * 32
    vectors = _allocate_aligned((4, row_count, width))
    queries, keys, values, grad_head = vectors[0], vectors[1], vectors[2], vectors[3]
    gradients = _allocate_aligned((3, row_count, width))  # of the queries, keys and values
    scores = _allocate_aligned((2, row_count, 32))
    weights, grad_scores = scores[0], scores[1]
    block = _allocate_aligned((1, width, 32))[0]
    grad_queries = _allocate_aligned((1, 32, width))[0]
    block_log_sum_exps = _allocate_aligned((1, 1, 32))[0]
    pairs = _allocate_pair_buffers(qkv, row_count, width)
    for job in range(thread_index, (len(offsets) - 1) * head_count, thread_count):
        game, head = divmod(job, head_count)
        start = offsets[game]
        length = offsets[game + 1] - start
        _load_qkv(qkv, bias, options.rotary_embedding, start, length, head, vectors)
        offset = (start * head_count + head) * head_size
        _load_head(grad_output, offset, head_count * head_size, length, head_size, bias[:0], 1.0, grad_head)
        for key_count in range(length, 0, -32):
            first_query = max(0, key_count - 32)
            query_count = key_count - first_query
            counter = ((start + first_query) * head_count + head) * row_count
            accumulate = key_count < length  # the first block reaches every key, so nothing needs to be cleared
            for query in range(query_count):
                block_log_sum_exps[0, query] = log_sum_exps[start + first_query + query, head]
            block_queries = queries[first_query:]
            block_grads = grad_head[first_query:]
            _transpose_matrix(block_queries, block)
            _multiply_matrices(keys, (width, one), key_count, head_size, block, weights, overwrite, pairs)
            _mask_expired_keys(weights, key_count, first_query, options.expiries, start)
            _transpose_matrix(block_grads, block)
            _multiply_matrices(values, (width, one), key_count, head_size, block, grad_scores, overwrite, pairs)
            _backpropagate_softmax(weights, grad_scores, key_count, first_query, options, counter, block_log_sum_exps)
            _multiply_matrices(
                grad_scores, score_strides, key_count, query_count, block_queries, gradients[1], accumulate, pairs
            )
            _multiply_matrices(
                weights, score_strides, key_count, query_count, block_grads, gradients[2], accumulate, pairs
            )
            _multiply_matrices(keys, (one, width), head_size, key_count, grad_scores, block, overwrite, pairs)
            _transpose_matrix(block, grad_queries)
            # A partial block must not overwrite the queries of the next block.
            for offset in range(first_query * width, key_count * width, 32):
                store_masked(gradients, offset, 32, load_masked(grad_queries, offset - first_query * width, 32))
        for index in range(3):
            if index < 2:
                _rotate_vectors(gradients[index], options.rotary_embedding, start, length, -1.0)
            offset = ((start * 3 + index) * head_count + head) * head_size
            scale = head_size**-0.5 if index == 0 else 1.0
            stride = 3 * head_count * head_size
            _store_head(gradients[index], length, head_size, scale, grad_qkv, offset, stride, grad_bias[thread_index])
