"""Run a sequence of slot kernels forward and backward, one chunk of positions at a time.

A chunk's activations stay in the processor's cache from the first step to the last. `slot_fusion` builds the programs.
"""

from typing import NamedTuple

import numpy as np
from numba import boolean, int64

from tinychess.kernels import slot_kernels as kernels
from tinychess.kernels.slot_kernels import CHUNK_SIZE, HEAD_SIZE, add_arrays
from tinychess.utils.jit import jit

Array = np.ndarray
Arrays = tuple[Array, ...]

# The kinds of step. `other` is unused by LINEAR, the scale factors of NORM, the key of PAIR_SCORES, the attention
# weights of MIX_VALUES and the gates of the two reflections.
LINEAR, NORM, PAIR_SCORES, MIX_VALUES, REFLECT_SLOTS, REFLECT_PAIRS = range(6)
# The columns of a step. OUTPUT to ADDEND are indices of activations; WEIGHT_OFFSET is into the weights or the tables.
_KIND, _OUTPUT, _X, _OTHER, _ADDEND, _WEIGHT_OFFSET, _HAS_ACTIVATION = range(7)
EMPTY_ACTIVATION = 0  # the index of the activation with no channels, which stands for an absent operand


class Program(NamedTuple):
    """Activations are (CHUNK_SIZE, channels, 64), concatenated in a flat workspace. Their gradients have a second."""

    steps: Array  # (steps, 7)
    activations: Array  # (activations, 2): the offset in the workspace, and the number of channels
    input_indices: Array  # the activation of each input
    output_indices: Array
    weights: Array  # each linear layer's weight and bias, flat
    tables: Array  # (heads, 64, 64)


class Gradients(NamedTuple):
    """Filled with zeros by the caller."""

    inputs: Arrays
    weights: Array
    tables: Array


@jit
def get_activation(program: Program, workspace: Array, index: int, position_count: int) -> Array:
    offset = program.activations[index, 0]
    channel_count = program.activations[index, 1]
    values = workspace[offset : offset + position_count * channel_count * 64]
    return values.reshape(position_count if channel_count else 0, channel_count, 64)


@jit
def _load_chunk(program: Program, workspace: Array, indices: Array, arrays: Arrays, start: int, count: int) -> None:
    for number in range(len(arrays)):
        activation = get_activation(program, workspace, indices[number], count)
        add_arrays(arrays[number][start : start + count], activation[:0], activation)


@jit
def forward_chunk(program: Program, inputs: Arrays, start: int, count: int, workspace: Array) -> None:
    _load_chunk(program, workspace, program.input_indices, inputs, start, count)
    for step in program.steps:
        output = get_activation(program, workspace, step[_OUTPUT], count)
        x = get_activation(program, workspace, step[_X], count)
        other = get_activation(program, workspace, step[_OTHER], count)
        addend = get_activation(program, workspace, step[_ADDEND], count)
        offset = step[_WEIGHT_OFFSET]
        has_activation = step[_HAS_ACTIVATION] != 0
        if step[_KIND] == LINEAR:
            weight = program.weights[offset:]
            bias = weight[output.shape[1] * x.shape[1] :]
            kernels.apply_linear(x, weight, (x.shape[1], int64(1)), bias, addend, has_activation, output)
        elif step[_KIND] == NORM:
            kernels.apply_rms_norm(x, output, other)
        elif step[_KIND] in (REFLECT_SLOTS, REFLECT_PAIRS):
            kernels.reflect_slots(x, other, step[_KIND] == REFLECT_PAIRS, addend, output)
        else:
            tables = program.tables[offset : offset + x.shape[1] // HEAD_SIZE]
            if step[_KIND] == PAIR_SCORES:
                kernels.compute_pair_scores(output, tables, x, other, addend, has_activation)
            else:
                kernels.mix_values(other, tables, x, output)


@jit
def _claim_gradient(gradient: Array, has_gradient: Array, index: int) -> Array:
    """Mark a gradient as written. Return it if an earlier step wrote it, for the caller to add to, or else nothing."""
    previous_gradient = gradient if has_gradient[index] else gradient[:0]
    has_gradient[index] = True
    return previous_gradient


@jit
def backward_chunk(
    program: Program, start: int, count: int, workspace: Array, grad_workspace: Array, gradients: Gradients
) -> None:
    """`workspace` holds the chunk's activations, and `grad_workspace` the gradients of the program's outputs.

    Any number of steps may read an activation: the first to reach its gradient writes it, and the others add to it.
    """
    has_gradient = np.zeros(len(program.activations), np.bool_)
    for index in program.output_indices:
        has_gradient[index] = True
    for step in program.steps[::-1]:
        if not has_gradient[step[_OUTPUT]]:  # no output depends on this step
            continue
        output = get_activation(program, workspace, step[_OUTPUT], count)
        x = get_activation(program, workspace, step[_X], count)
        other = get_activation(program, workspace, step[_OTHER], count)
        grad_output = get_activation(program, grad_workspace, step[_OUTPUT], count)
        grad_x = get_activation(program, grad_workspace, step[_X], count)
        previous_grad_x = _claim_gradient(grad_x, has_gradient, step[_X])
        offset = step[_WEIGHT_OFFSET]
        if step[_KIND] == LINEAR:
            if step[_HAS_ACTIVATION]:
                kernels.backpropagate_squared_relu(output, grad_output)
            weight = program.weights[offset:]
            transposed_strides = int64(1), x.shape[1]
            kernels.apply_linear(
                grad_output, weight, transposed_strides, weight[:0], previous_grad_x, boolean(0), grad_x
            )
            grad_weight = gradients.weights[offset:]
            kernels.add_linear_gradients(x, grad_output, grad_weight, grad_weight[output.shape[1] * x.shape[1] :])
        elif step[_KIND] == NORM:
            kernels.backpropagate_rms_norm(output, other, grad_output, previous_grad_x, grad_x)
        elif step[_KIND] in (REFLECT_SLOTS, REFLECT_PAIRS):
            kernels.reflect_slots(grad_output, other, step[_KIND] == REFLECT_PAIRS, previous_grad_x, grad_x)
        else:
            grad_other = get_activation(program, grad_workspace, step[_OTHER], count)
            previous_grad_other = _claim_gradient(grad_other, has_gradient, step[_OTHER])
            # These kernels overwrite their outputs, so a gradient that is already written needs a temporary buffer.
            new_grad_x = np.empty(grad_x.shape, np.float32) if len(previous_grad_x) else grad_x
            new_grad_other = np.empty(grad_other.shape, np.float32) if len(previous_grad_other) else grad_other
            tables = program.tables[offset : offset + x.shape[1] // HEAD_SIZE]
            grad_tables = gradients.tables[offset:]
            if step[_KIND] == PAIR_SCORES:
                if step[_HAS_ACTIVATION]:
                    kernels.backpropagate_sigmoid(output, grad_output)
                kernels.compute_pair_gradients(grad_output, tables, x, other, (grad_x[:0], grad_tables, new_grad_x))
                kernels.mix_values(grad_output, tables, x, new_grad_other)
            else:
                kernels.compute_pair_gradients(other, tables, x, grad_output, (new_grad_other, grad_tables, new_grad_x))
            add_arrays(previous_grad_x, new_grad_x, grad_x)
            add_arrays(previous_grad_other, new_grad_other, grad_other)
        if step[_ADDEND] != EMPTY_ACTIVATION:
            grad_addend = get_activation(program, grad_workspace, step[_ADDEND], count)
            add_arrays(grad_output, _claim_gradient(grad_addend, has_gradient, step[_ADDEND]), grad_addend)
    for number in range(len(gradients.inputs)):
        if has_gradient[program.input_indices[number]]:
            grad_input = get_activation(program, grad_workspace, program.input_indices[number], count)
            add_arrays(grad_input, grad_input[:0], gradients.inputs[number][start : start + count])


@jit
def run_forward(program: Program, inputs: Arrays, workspace: Array, outputs: Arrays) -> None:
    for start in range(0, len(inputs[0]), CHUNK_SIZE):
        count = min(CHUNK_SIZE, len(inputs[0]) - start)
        forward_chunk(program, inputs, start, count, workspace)
        for number in range(len(outputs)):
            activation = get_activation(program, workspace, program.output_indices[number], count)
            add_arrays(activation, activation[:0], outputs[number][start : start + count])


@jit
def run_backward(
    program: Program, inputs: Arrays, grad_outputs: Arrays, workspaces: tuple[Array, Array], gradients: Gradients
) -> None:
    """Recompute each chunk's activations, so that the forward pass stores none."""
    workspace, grad_workspace = workspaces
    for start in range(0, len(inputs[0]), CHUNK_SIZE):
        count = min(CHUNK_SIZE, len(inputs[0]) - start)
        forward_chunk(program, inputs, start, count, workspace)
        _load_chunk(program, grad_workspace, program.output_indices, grad_outputs, start, count)
        backward_chunk(program, start, count, workspace, grad_workspace, gradients)
