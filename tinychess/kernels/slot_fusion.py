"""Fuse each run of recognised slot operations in a traced graph into one `slot_program.Program`.

A run ends where a torch operation reads one of its results. That operation runs in torch, and a new run begins.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, fx

from tinychess.kernels import slot_operations
from tinychess.kernels.parallel import require_shape, view_as_array
from tinychess.kernels.slot_kernels import CHUNK_SIZE, HEAD_SIZE, SLOT_COUNT
from tinychess.kernels.slot_operations import AutogradContext
from tinychess.kernels.slot_program import (
    EMPTY_ACTIVATION,
    LINEAR,
    MIX_VALUES,
    NORM,
    PAIR_SCORES,
    Arrays,
    Gradients,
    Program,
    run_backward,
    run_forward,
)
from tinychess.kernels.tracing import Rule, get_rule, get_shape, insert_call, may_mutate


class StepType(NamedTuple):
    """The arguments of each kind, in order:

    LINEAR: x, weight, bias, optional addend. NORM: x. PAIR_SCORES: query, key, tables, optional addend.
    MIX_VALUES: weights, tables, values. REFLECT_SLOTS and REFLECT_PAIRS: x, gates.
    """

    kind: int
    has_activation: bool = False  # a squared ReLU after LINEAR, or a sigmoid after PAIR_SCORES


def view_as_arrays(tensors: Sequence[Tensor]) -> Arrays:
    return tuple(map(view_as_array, tensors))


@dataclass(eq=False)
class FusedProgram:
    """A program without its weights. The graph calls it with its inputs, its weights and biases, and its tables."""

    steps: np.ndarray
    activations: np.ndarray
    input_indices: np.ndarray
    output_indices: np.ndarray
    table_repeat_counts: list[int]
    packed_sizes: tuple[int, int]  # of the weights and the tables
    has_frozen_weights: bool
    _packed_weights: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    def get_channel_count(self, activation_index: int) -> int:
        return int(self.activations[activation_index, 1])

    def allocate_workspace(self) -> np.ndarray:
        return view_as_array(torch.empty(int(self.activations[:, 1].sum()) * CHUNK_SIZE * SLOT_COUNT))

    def bind_weights(self, weights: Tensor, tables: Tensor) -> Program:
        indices = self.input_indices, self.output_indices
        return Program(self.steps, self.activations, *indices, view_as_array(weights), view_as_array(tables))

    def require_input_shapes(self, inputs: Sequence[Tensor], position_count: int) -> None:
        for tensor, index in zip(inputs, self.input_indices, strict=True):
            require_shape(tensor, position_count, self.get_channel_count(index), SLOT_COUNT)

    def pack_weights(self, weights: Sequence[Tensor], tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Concatenate the weights and the tables, differentiably."""
        if self._packed_weights is not None:
            return self._packed_weights
        # The kernels have heads of HEAD_SIZE channels. A larger head is several of those with the same table.
        repeated_tables = [
            table.repeat_interleave(count, 0) if count > 1 else table
            for table, count in zip(tables, self.table_repeat_counts, strict=True)
        ]
        packed_weights = torch.cat([weight.flatten() for weight in weights]) if weights else torch.empty(0)
        packed_tables = torch.cat(repeated_tables) if tables else torch.empty(0, SLOT_COUNT, SLOT_COUNT)
        require_shape(packed_weights, self.packed_sizes[0])
        require_shape(packed_tables, self.packed_sizes[1], SLOT_COUNT, SLOT_COUNT)
        if self.has_frozen_weights:
            self._packed_weights = packed_weights, packed_tables
        return packed_weights, packed_tables

    def __call__(
        self, inputs: Sequence[Tensor], weights: Sequence[Tensor], tables: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        self.require_input_shapes(inputs, len(inputs[0]))
        return _RunProgram.apply(self, *self.pack_weights(weights, tables), *inputs)


def allocate_gradients(weights: Tensor, tables: Tensor, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Gradients]:
    """Return zero gradients in the order of the arguments, and the same memory as arrays."""
    tensors = [torch.zeros(tensor.shape) for tensor in (weights, tables, *inputs)]
    return tensors, Gradients(view_as_arrays(tensors[2:]), view_as_array(tensors[0]), view_as_array(tensors[1]))


class _ProgramContext(AutogradContext):
    program: FusedProgram


class _RunProgram(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _ProgramContext, program: FusedProgram, weights: Tensor, tables: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.program = program
        ctx.save_for_backward(weights, tables, *inputs)
        outputs = tuple(
            torch.empty(len(inputs[0]), program.get_channel_count(index), SLOT_COUNT)
            for index in program.output_indices
        )
        bound_program = program.bind_weights(weights, tables)
        run_forward(bound_program, view_as_arrays(inputs), program.allocate_workspace(), view_as_arrays(outputs))
        return outputs

    @staticmethod
    def backward(ctx: _ProgramContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        weights, tables, *inputs = ctx.saved_tensors
        gradient_tensors, gradients = allocate_gradients(weights, tables, inputs)
        workspaces = ctx.program.allocate_workspace(), ctx.program.allocate_workspace()
        bound_program = ctx.program.bind_weights(weights, tables)
        run_backward(bound_program, view_as_arrays(inputs), view_as_arrays(grad_outputs), workspaces, gradients)
        return None, *gradient_tensors


class _Operands(NamedTuple):
    x: fx.Node
    other: fx.Node | None = None
    addend: fx.Node | None = None
    weights: tuple[fx.Node, ...] = ()
    tables: fx.Node | None = None


def _get_operands(node: fx.Node, kind: int) -> _Operands:
    arguments = cast(tuple[fx.Node, ...], node.args)
    addend = arguments[3] if len(arguments) > 3 else None
    if kind == LINEAR:
        return _Operands(arguments[0], addend=addend, weights=arguments[1:3])
    if kind == PAIR_SCORES:
        return _Operands(arguments[0], arguments[1], addend, tables=arguments[2])
    if kind == MIX_VALUES:
        return _Operands(arguments[2], arguments[0], tables=arguments[1])
    return _Operands(arguments[0]) if kind == NORM else _Operands(arguments[0], arguments[1])


def _get_size(node: fx.Node, dimension: int) -> int:
    return cast(tuple[int, ...], get_shape(node))[dimension]


class _ProgramBuilder:
    """Collects the steps of one run."""

    def __init__(self) -> None:
        self.step_nodes: list[fx.Node] = []
        self._steps: list[tuple[int, ...]] = []
        self._channel_counts = [0]  # EMPTY_ACTIVATION
        self._activation_indices: dict[fx.Node, int] = {}
        self._inputs: list[fx.Node] = []
        self._weights: list[fx.Node] = []
        self._tables: list[fx.Node] = []
        self._table_repeat_counts: list[int] = []
        self._weight_count = 0
        self._head_count = 0

    def accepts_step(self, node: fx.Node, step_type: StepType) -> bool:
        """All steps must have the same positions, and the weights must be known before the program starts."""
        operands = _get_operands(node, step_type.kind)
        has_same_positions = not self.step_nodes or _get_size(node, 0) == _get_size(self.step_nodes[0], 0)
        return has_same_positions and not any(each in self.step_nodes for each in (*operands.weights, operands.tables))

    def _add_activation(self, channel_count: int) -> int:
        self._channel_counts.append(channel_count)
        return len(self._channel_counts) - 1

    def _resolve_operand(self, node: fx.Node | None) -> int:
        """Return the index of an operand's activation. One that no step produced becomes an input."""
        if node is None:
            return EMPTY_ACTIVATION
        if node not in self._activation_indices:
            self._inputs.append(node)
            self._activation_indices[node] = self._add_activation(_get_size(node, 1))
        return self._activation_indices[node]

    def _add_weights(self, operands: _Operands) -> int:
        """Return the offset of the step's weights or tables in the packed ones."""
        if operands.tables is not None:
            offset = self._head_count
            head_count = _get_size(operands.x, 1) // HEAD_SIZE
            self._tables.append(operands.tables)
            self._table_repeat_counts.append(head_count // _get_size(operands.tables, 0))
            self._head_count += head_count
            return offset
        offset = self._weight_count
        self._weights += operands.weights
        self._weight_count += sum(int(np.prod(get_shape(weight) or ())) for weight in operands.weights)
        return offset

    def add_step(self, node: fx.Node, step_type: StepType) -> None:
        operands = _get_operands(node, step_type.kind)
        x = self._resolve_operand(operands.x)
        other = self._add_activation(1) if step_type.kind == NORM else self._resolve_operand(operands.other)
        addend = self._resolve_operand(operands.addend)
        output = self._activation_indices[node] = self._add_activation(_get_size(node, 1))
        offset = self._add_weights(operands)
        self._steps.append((step_type.kind, output, x, other, addend, offset, step_type.has_activation))
        self.step_nodes.append(node)

    def _build_program(self, outputs: list[fx.Node], has_frozen_weights: bool) -> FusedProgram:
        channel_counts = np.array(self._channel_counts)
        offsets = (channel_counts.cumsum() - channel_counts) * CHUNK_SIZE * SLOT_COUNT
        return FusedProgram(
            steps=np.array(self._steps),
            activations=np.stack([offsets, channel_counts], 1),
            input_indices=np.array([self._activation_indices[node] for node in self._inputs]),
            output_indices=np.array([self._activation_indices[node] for node in outputs]),
            table_repeat_counts=self._table_repeat_counts,
            packed_sizes=(self._weight_count, self._head_count),
            has_frozen_weights=has_frozen_weights,
        )

    def _is_plain_linear_layer(self) -> bool:
        kind, *_, has_activation = self._steps[0]
        return len(self._steps) == 1 and kind == LINEAR and not has_activation and len(self.step_nodes[0].args) == 3

    def replace_steps(self, next_node: fx.Node, has_frozen_weights: bool) -> None:
        """Replace the steps with one call before `next_node`."""
        graph = next_node.graph
        outputs = [node for node in self.step_nodes if node.users.keys() - self.step_nodes]
        replacements: list[fx.Node] = []
        with graph.inserting_before(next_node):
            if outputs and self._is_plain_linear_layer():  # it needs no workspace and no recomputation
                replacements = [insert_call(graph, slot_operations.apply_linear, *self.step_nodes[0].args)]
            elif outputs:
                program = self._build_program(outputs, has_frozen_weights)
                call = insert_call(graph, program, self._inputs, self._weights, self._tables)
                call.meta["program"] = program
                replacements = [graph.call_function(operator.getitem, (call, index)) for index in range(len(outputs))]
        for node, replacement in zip(outputs, replacements, strict=True):
            replacement.meta = {key: value for key, value in node.meta.items() if key != "rule"}
            node.replace_all_uses_with(replacement)
        for node in reversed(self.step_nodes):
            graph.erase_node(node)


def get_program(node: object) -> FusedProgram | None:
    """Return the program that `node` calls, if any."""
    return node.meta.get("program") if isinstance(node, fx.Node) else None


def fuse_slot_steps(graph: fx.Graph, step_types: Mapping[Rule, StepType], *, has_frozen_weights: bool = False) -> None:
    """Fuse the nodes that the rules in `step_types` created. Those rules must have checked the operands' shapes.

    With `has_frozen_weights`, each program packs its weights only on its first call.
    """
    builder = _ProgramBuilder()
    for node in list(graph.nodes):
        rule = get_rule(node)
        step_type = step_types.get(rule) if rule else None
        if step_type is not None:
            ends_run = not builder.accepts_step(node, step_type)
        else:
            reads_step = any(argument in builder.step_nodes for argument in node.all_input_nodes)
            ends_run = reads_step or may_mutate(node) or node.op == "output"
        if ends_run and builder.step_nodes:
            builder.replace_steps(node, has_frozen_weights)
            builder = _ProgramBuilder()
        if step_type is not None:
            builder.add_step(node, step_type)
