"""CPU kernels on activations of shape (positions, channels, 64 slots). The slots of one channel are one SIMD row.

An optional array argument is omitted by passing an empty array. `sum0` to `sum3` are the accumulators of one register
tile.
"""

import numpy as np

from tinychess.kernels.simd import (
    HAS_AVX512,
    REGISTER_SIZE,
    STRIP_SIZE,
    TILE,
    Vector,
    add_dot_products,
    add_outer_product,
    add_tile_sums,
    broadcast_item,
    broadcast_scalar,
    broadcast_strip,
    create_zero_quad,
    create_zero_tile,
    fma,
    get_tile_indices,
    load_item,
    load_quad,
    load_row,
    load_strip,
    maximum,
    reduce_sum,
    sigmoid,
    sqrt,
    store_quad_sums,
    store_row,
)
from tinychess.utils.jit import jit, jit_inner, jit_loop

Array = np.ndarray
SLOT_COUNT = 64
HEAD_SIZE = 4  # channels per head in the pair kernels
CHUNK_SIZE = 8 if HAS_AVX512 else 4  # the number of positions whose activations stay in the cache together
_BAND_SIZE = 8  # the number of rows of all the tables that stay in the L1 cache together

_Head = tuple[Vector, Vector, Vector, Vector]  # a strip of each channel
_Slot = tuple[float, float, float, float]  # one slot of each channel


@jit_inner
def _load_optional_strip(array: Array, offset: int) -> Vector:
    return load_strip(array, offset) if len(array) else broadcast_strip(0)


@jit_inner
def add_arrays(x: Array, addend: Array, output: Array) -> None:
    """output = x + addend. `addend` is optional, and may be `output`."""
    for offset in range(0, x.size, STRIP_SIZE):
        store_row(output, offset, load_strip(x, offset) + _load_optional_strip(addend, offset))


@jit_inner
def _initialize_sum(bias: Array, addend: Array, offset: int, channel: int) -> Vector:
    strip = _load_optional_strip(addend, offset + 64 * channel)
    return strip + load_item(bias, channel) if len(bias) else strip


@jit_inner
def _square_relu(x: Vector) -> Vector:
    return maximum(x, 0) * x


@jit_loop
def apply_linear(
    x: Array, weight: Array, strides: tuple[int, int], bias: Array, addend: Array, has_activation: bool, output: Array
) -> None:
    """output = weight @ x + bias + addend, followed by a squared ReLU if `has_activation`.

    The flat `weight` has `strides` for outputs and inputs. `bias` and `addend` are optional; `addend` may be `output`.
    """
    output_count = output.shape[1]
    input_count = x.shape[1]
    output_stride, input_stride = strides
    for position in range(len(x)):
        for channel0 in range(0, output_count, 4):
            channel1, channel2, channel3 = get_tile_indices(channel0, output_count)
            for lane in range(0, 64, STRIP_SIZE):
                offset = position * output_count * 64 + lane
                sum0 = _initialize_sum(bias, addend, offset, channel0)
                sum1 = _initialize_sum(bias, addend, offset, channel1)
                sum2 = _initialize_sum(bias, addend, offset, channel2)
                sum3 = _initialize_sum(bias, addend, offset, channel3)
                for input_index in range(input_count):
                    strip = load_strip(x, (position * input_count + input_index) * 64 + lane)
                    weight_offset = input_index * input_stride
                    sum0 = fma(load_item(weight, channel0 * output_stride + weight_offset), strip, sum0)
                    sum1 = fma(load_item(weight, channel1 * output_stride + weight_offset), strip, sum1)
                    sum2 = fma(load_item(weight, channel2 * output_stride + weight_offset), strip, sum2)
                    sum3 = fma(load_item(weight, channel3 * output_stride + weight_offset), strip, sum3)
                if has_activation:
                    sum0 = _square_relu(sum0)
                    sum1 = _square_relu(sum1)
                    sum2 = _square_relu(sum2)
                    sum3 = _square_relu(sum3)
                store_row(output, offset + 64 * channel0, sum0)
                store_row(output, offset + 64 * channel1, sum1)
                store_row(output, offset + 64 * channel2, sum2)
                store_row(output, offset + 64 * channel3, sum3)


@jit_loop
def add_linear_gradients(x: Array, grad_output: Array, grad_weight: Array, grad_bias: Array) -> None:
    """Add to the flat `grad_weight`, one tile of outputs by four inputs at a time, and to `grad_bias`."""
    output_count = grad_output.shape[1]
    input_count = x.shape[1]
    for start in range(0, len(x), CHUNK_SIZE):
        positions = range(start, min(start + CHUNK_SIZE, len(x)))
        for input0 in range(0, input_count, 4):
            column_count = input_count - input0
            for output0 in range(0, output_count, TILE):
                row_count = output_count - output0
                tile = create_zero_tile()
                for position in positions:
                    input_offset = (position * input_count + input0) * 64
                    output_offset = (position * output_count + output0) * 64
                    for lane in range(0, 64, REGISTER_SIZE):
                        gradients = load_quad(grad_output, output_offset + lane, 64, row_count)
                        tile = add_outer_product(tile, gradients, load_quad(x, input_offset + lane, 64, column_count))
                add_tile_sums(grad_weight, output0 * input_count + input0, input_count, row_count, column_count, tile)
        for channel in range(output_count):
            bias_sum = broadcast_scalar(0)
            for position in positions:
                bias_sum += load_row(grad_output, (position * output_count + channel) * 64)
            grad_bias[channel] += reduce_sum(bias_sum)


@jit_inner
def backpropagate_squared_relu(output: Array, gradient: Array) -> None:
    """Turn the gradient of the activation's output into that of its input, in place."""
    for offset in range(0, output.size, STRIP_SIZE):
        store_row(gradient, offset, 2 * sqrt(load_strip(output, offset)) * load_strip(gradient, offset))


@jit_inner
def backpropagate_sigmoid(output: Array, gradient: Array) -> None:
    """As `backpropagate_squared_relu`."""
    for offset in range(0, output.size, STRIP_SIZE):
        probabilities = load_strip(output, offset)
        store_row(gradient, offset, probabilities * (1 - probabilities) * load_strip(gradient, offset))


@jit_loop
def add_sparse_product(counts: Array, table: Array, output: Array, is_backward: bool) -> None:
    """Add `counts @ table` to `output`, or if `is_backward` add `counts.T @ output` to `table`. `counts` is sparse."""
    for row in range(len(counts)):
        for column in range(len(table)):
            if counts[row, column]:
                source, target = (output[row], table[column]) if is_backward else (table[column], output[row])
                for index in range(len(target)):
                    target[index] += counts[row, column] * source[index]


@jit_loop
def multiply_matrices(left: Array, strides: tuple[int, int], right: Array, output: Array) -> None:
    """output = left @ right. The flat `left` has `strides`, and the width of `right` is a multiple of 64."""
    row_count, width = output.shape
    row_stride, column_stride = strides
    for start in range(0, len(right), 64):  # a 64 x 64 block of `right` stays in the L1 cache
        for column in range(0, width, STRIP_SIZE):
            for row0 in range(0, row_count, 4):
                row1, row2, row3 = get_tile_indices(row0, row_count)
                partial_output = output[: row_count * (start > 0)]
                sum0 = _load_optional_strip(partial_output, row0 * width + column)
                sum1 = _load_optional_strip(partial_output, row1 * width + column)
                sum2 = _load_optional_strip(partial_output, row2 * width + column)
                sum3 = _load_optional_strip(partial_output, row3 * width + column)
                for inner_index in range(start, min(start + 64, len(right))):
                    strip = load_strip(right, inner_index * width + column)
                    offset = inner_index * column_stride
                    sum0 = fma(load_item(left, row0 * row_stride + offset), strip, sum0)
                    sum1 = fma(load_item(left, row1 * row_stride + offset), strip, sum1)
                    sum2 = fma(load_item(left, row2 * row_stride + offset), strip, sum2)
                    sum3 = fma(load_item(left, row3 * row_stride + offset), strip, sum3)
                store_row(output, row0 * width + column, sum0)
                store_row(output, row1 * width + column, sum1)
                store_row(output, row2 * width + column, sum2)
                store_row(output, row3 * width + column, sum3)


@jit_inner
def apply_rms_norm(x: Array, output: Array, scales: Array) -> None:
    """Also store each slot's scale factor, for the backward pass."""
    size = x.shape[1] * 64
    for position in range(len(x)):
        squares = broadcast_scalar(0)
        for offset in range(position * size, (position + 1) * size, 64):
            squares = fma(load_row(x, offset), load_row(x, offset), squares)
        scale = 1 / sqrt(squares / x.shape[1] + 1e-5)
        store_row(scales, position * 64, scale)
        for offset in range(position * size, (position + 1) * size, 64):
            store_row(output, offset, load_row(x, offset) * scale)


@jit_inner
def backpropagate_rms_norm(output: Array, scales: Array, grad_output: Array, addend: Array, grad_x: Array) -> None:
    """`addend` is optional, and may be `grad_x`."""
    size = output.shape[1] * 64
    for position in range(len(output)):
        projection = broadcast_scalar(0)
        for offset in range(position * size, (position + 1) * size, 64):
            projection = fma(load_row(output, offset), load_row(grad_output, offset), projection)
        projection = projection / output.shape[1]
        for offset in range(position * size, (position + 1) * size, 64):
            orthogonal = load_row(grad_output, offset) - load_row(output, offset) * projection
            gradient = orthogonal * load_row(scales, position * 64)
            store_row(grad_x, offset, gradient + load_row(addend, offset) if len(addend) else gradient)


@jit_loop
def reflect_slots(x: Array, gates: Array, reflects_channels: bool, addend: Array, output: Array) -> None:
    """Reverse the rows of the 8 x 8 grid where a position's first gate is positive. It is its own backward pass.

    `addend` is optional, and may be `output`.
    """
    for position in range(len(x)):
        slot_mask = 56 if gates[position, 0, 0] > 0 else 0
        channel_mask = slot_mask if reflects_channels else 0
        for channel in range(x.shape[1]):
            source = x[position, channel ^ channel_mask]
            target = output[position, channel]
            for slot in range(64):
                target[slot] = source[slot ^ slot_mask] + (addend[position, channel, slot] if len(addend) else 0)


# The next three kernels are the partial derivatives of one sum, over all indices, of
#     weights[p, i, j] * tables[h, i, j] * left[p, h, c, i] * right[p, h, c, j].
# Together they are the forward and backward passes of both the pair scores and the attention.


@jit_loop
def mix_values(weights: Array, tables: Array, left: Array, right: Array) -> None:
    """Write the derivative with respect to `right`, which is the attention over `left`, to `right`."""
    for position in range(len(left)):
        for head in range(len(tables)):
            offset = (position * len(tables) + head) * 256
            for lane in range(0, 64, STRIP_SIZE):
                sum0 = sum1 = sum2 = sum3 = broadcast_strip(0)
                for slot in range(64):
                    strip = load_strip(weights, (position * 64 + slot) * 64 + lane)
                    strip *= load_strip(tables, (head * 64 + slot) * 64 + lane)
                    sum0 = fma(load_item(left, offset + slot), strip, sum0)
                    sum1 = fma(load_item(left, offset + 64 + slot), strip, sum1)
                    sum2 = fma(load_item(left, offset + 128 + slot), strip, sum2)
                    sum3 = fma(load_item(left, offset + 192 + slot), strip, sum3)
                store_row(right, offset + lane, sum0)
                store_row(right, offset + 64 + lane, sum1)
                store_row(right, offset + 128 + lane, sum2)
                store_row(right, offset + 192 + lane, sum3)


@jit_inner
def _load_head(x: Array, offset: int) -> _Head:
    return load_strip(x, offset), load_strip(x, offset + 64), load_strip(x, offset + 128), load_strip(x, offset + 192)


@jit_inner
def _load_slot(x: Array, offset: int) -> _Slot:
    return load_item(x, offset), load_item(x, offset + 64), load_item(x, offset + 128), load_item(x, offset + 192)


@jit_inner
def _multiply_slot(channels: _Slot, head_strips: _Head) -> Vector:
    """The dot product, over one head's channels, of one slot with every slot of `head_strips`."""
    products = fma(channels[0], head_strips[0], channels[1] * head_strips[1])
    products = fma(channels[3], head_strips[3], products)
    return fma(channels[2], head_strips[2], products)


@jit_loop
def compute_pair_scores(
    weights: Array, tables: Array, left: Array, right: Array, addend: Array, has_activation: bool
) -> None:
    """Write the derivative with respect to `weights`, plus the optional `addend`, to `weights`.

    With `has_activation`, a sigmoid follows.
    """
    for band_start in range(0, 64, _BAND_SIZE):
        for position in range(len(left)):
            for head in range(len(tables)):
                offset = (position * len(tables) + head) * 256
                partial_sums = weights if head else addend
                for lane in range(0, 64, STRIP_SIZE):
                    head_strips = _load_head(right, offset + lane)
                    for slot in range(band_start, band_start + _BAND_SIZE):
                        pair_offset = (position * 64 + slot) * 64 + lane
                        products = _multiply_slot(_load_slot(left, offset + slot), head_strips)
                        table_strip = load_strip(tables, (head * 64 + slot) * 64 + lane)
                        partial_sum = _load_optional_strip(partial_sums, pair_offset)
                        store_row(weights, pair_offset, fma(products, table_strip, partial_sum))
            band_offset = (position * 64 + band_start) * 64
            for pair_offset in range(band_offset, band_offset + _BAND_SIZE * has_activation * 64, STRIP_SIZE):
                store_row(weights, pair_offset, sigmoid(load_strip(weights, pair_offset)))


@jit_loop
def compute_pair_gradients(
    weights: Array, tables: Array, left: Array, right: Array, gradients: tuple[Array, Array, Array]
) -> None:
    """The derivatives with respect to `weights` (optional), `tables` (accumulated) and `left`."""
    grad_weights, grad_tables, grad_left = gradients
    for band_start in range(0, 64, _BAND_SIZE):
        for position in range(len(left)):
            for head in range(len(tables)):
                offset = (position * len(tables) + head) * 256
                head_strips = _load_head(right, offset)
                for slot in range(band_start, band_start + _BAND_SIZE):
                    channels = _load_slot(left, offset + slot)
                    sums = create_zero_quad()
                    for lane in range(0, 64, STRIP_SIZE):
                        if STRIP_SIZE < 64:  # otherwise the whole head stays in registers
                            head_strips = _load_head(right, offset + lane)
                        pair_offset = (position * 64 + slot) * 64 + lane
                        table_offset = (head * 64 + slot) * 64 + lane
                        products = _multiply_slot(channels, head_strips)
                        weight = load_strip(weights, pair_offset)
                        table = load_strip(tables, table_offset)
                        sums = add_dot_products(sums, weight * table, head_strips)
                        store_row(
                            grad_tables, table_offset, fma(products, weight, load_strip(grad_tables, table_offset))
                        )
                        if len(grad_weights):
                            partial_sum = load_strip(grad_weights, pair_offset) if head else broadcast_strip(0)
                            store_row(grad_weights, pair_offset, fma(products, table, partial_sum))
                    store_quad_sums(grad_left, offset + slot, 64, sums)


# The memory scan. `gates` is (moves, erase + 2 writes, 64), and `values` is (moves, 2, size).


@jit_inner
def _update_state(gates: Array, values: Array, move: int, states: Array, source_index: int, target_index: int) -> None:
    size = values.shape[2]
    write0 = sigmoid(load_row(gates, move * 192 + 64))
    write1 = sigmoid(load_row(gates, move * 192 + 128))
    decay = sigmoid(0 - load_row(gates, move * 192)) * (1 - write0) * (1 - write1)
    for channel in range(size):
        value0 = broadcast_item(values, move * 2 * size + channel)
        value1 = broadcast_item(values, (move * 2 + 1) * size + channel)
        state = load_row(states, (source_index * size + channel) * 64)
        store_row(states, (target_index * size + channel) * 64, fma(state, decay, fma(write0, value0, write1 * value1)))


@jit_inner
def _is_continuation(first: Array, last: Array, position: int) -> bool:
    return position > 0 and first[position] == first[position - 1] and last[position] >= last[position - 1]


@jit_loop
def scan_memory(gates: Array, values: Array, initial_state: Array, first: Array, last: Array, memory: Array) -> None:
    """Consecutive positions of one game, in order, share one pass over its moves."""
    size = initial_state.size
    for position in range(len(first)):
        is_continuation = _is_continuation(first, last, position)
        for offset in range(0, size, 64):
            if is_continuation:
                state = load_row(memory, (position - 1) * size + offset)
            else:
                state = load_row(initial_state, offset)
            store_row(memory, position * size + offset, state)
        for move in range(last[position - 1] + 1 if is_continuation else first[position], last[position] + 1):
            _update_state(gates, values, move, memory, position, position)


@jit_inner
def _add_row(array: Array, offset: int, row: Vector) -> None:
    store_row(array, offset, load_row(array, offset) + row)


@jit
def backpropagate_memory_scan(
    inputs: tuple[Array, Array, Array, Array, Array],
    span: int,
    grad_memory: Array,
    gradients: tuple[Array, Array, Array],
) -> None:
    """Add to the gradients of the first three of `scan_memory`'s inputs. It recomputes each game's states."""
    gates, values, initial_state, first, last = inputs
    grad_gates, grad_values, grad_initial_state = gradients
    size = len(initial_state)
    states = np.empty((span + 1, size, 64), np.float32)
    grad_state = np.empty((1, size, 64), np.float32)
    position = len(first) - 1
    while position >= 0:
        first_move = first[position]
        last_move = last[position]
        is_same_game = True
        for channel in range(size):
            store_row(states, channel * 64, load_row(initial_state, channel * 64))
            store_row(grad_state, channel * 64, broadcast_scalar(0))
        for move in range(first_move, last_move):
            _update_state(gates, values, move, states, move - first_move, move - first_move + 1)
        for move in range(last_move, first_move - 1, -1):
            while is_same_game and last[position] == move:
                for channel in range(size):
                    _add_row(grad_state, channel * 64, load_row(grad_memory, (position * size + channel) * 64))
                is_same_game = _is_continuation(first, last, position)
                position -= 1
            offset = move * 192
            erase = sigmoid(load_row(gates, offset))
            write0 = sigmoid(load_row(gates, offset + 64))
            write1 = sigmoid(load_row(gates, offset + 128))
            decay = (1 - erase) * (1 - write0) * (1 - write1)
            grad_decay = grad_write0 = grad_write1 = broadcast_scalar(0)
            for channel in range(size):
                gradient = load_row(grad_state, channel * 64)
                grad_decay = fma(gradient, load_row(states, ((move - first_move) * size + channel) * 64), grad_decay)
                grad_write0 = fma(gradient, broadcast_item(values, move * 2 * size + channel), grad_write0)
                grad_write1 = fma(gradient, broadcast_item(values, (move * 2 + 1) * size + channel), grad_write1)
                grad_values[move, 0, channel] += reduce_sum(gradient * write0)
                grad_values[move, 1, channel] += reduce_sum(gradient * write1)
                store_row(grad_state, channel * 64, gradient * decay)
            grad_log_decay = grad_decay * decay
            store_row(grad_gates, offset, load_row(grad_gates, offset) - grad_log_decay * erase)
            _add_row(grad_gates, offset + 64, (grad_write0 * (1 - write0) - grad_log_decay) * write0)
            _add_row(grad_gates, offset + 128, (grad_write1 * (1 - write1) - grad_log_decay) * write1)
        for channel in range(size):
            _add_row(grad_initial_state, channel * 64, load_row(grad_state, channel * 64))
