"""Which kernel replaces each operation of modeling.py in a traced graph, and for which shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx

from tinychess.kernels import gpu_operations, slot_operations
from tinychess.kernels.slot_fusion import StepType, fuse_slot_steps
from tinychess.kernels.slot_kernels import HEAD_SIZE
from tinychess.kernels.slot_program import LINEAR, MIX_VALUES, NORM, PAIR_SCORES, REFLECT_PAIRS, REFLECT_SLOTS
from tinychess.kernels.tracing import Rule, apply_rules, get_dtype, get_shape
from tinychess.models.board.modeling import (
    SLOT_COUNT,
    apply_rms_norm,
    apply_slot_linear,
    compute_pair_scores,
    mix_values,
    reflect_pairs,
    reflect_slots,
    scan_memory,
)

# A kernel can also apply the addition and the activation that follow its operation. Larger forms come first.
_STEP_DEFINITIONS: list[tuple[StepType, Callable[..., Tensor]]] = [
    (
        StepType(LINEAR, True),
        lambda x, weight, bias, addend: (apply_slot_linear(x, weight, bias) + addend).relu().square(),
    ),
    (StepType(LINEAR, True), lambda x, weight, bias: apply_slot_linear(x, weight, bias).relu().square()),
    (StepType(LINEAR), lambda x, weight, bias, addend: apply_slot_linear(x, weight, bias) + addend),
    (StepType(LINEAR), apply_slot_linear),
    (
        StepType(PAIR_SCORES, True),
        lambda query, key, tables, addend: (compute_pair_scores(query, key, tables) + addend).sigmoid(),
    ),
    (StepType(PAIR_SCORES, True), lambda query, key, tables: compute_pair_scores(query, key, tables).sigmoid()),
    (StepType(PAIR_SCORES), lambda query, key, tables, addend: compute_pair_scores(query, key, tables) + addend),
    (StepType(PAIR_SCORES), compute_pair_scores),
    (StepType(NORM), apply_rms_norm),
    (StepType(MIX_VALUES), mix_values),
]


def _get_activation_size(node: object) -> tuple[int, ...] | None:
    """Return (positions, channels), or None if `node` is not of shape (positions, channels, slots)."""
    shape = get_shape(node)
    return shape[:2] if shape is not None and shape[2:] == (SLOT_COUNT,) else None


def _get_head_size(x: object, tables: object) -> int:
    """Return 0 unless `tables` divides the channels of `x` into heads."""
    size = _get_activation_size(x)
    table_size = _get_activation_size(tables)
    if size is None or table_size is None or table_size[1] != SLOT_COUNT or size[1] % table_size[0]:
        return 0
    return size[1] // table_size[0]


def _has_pair_shape(node: object, x: object) -> bool:
    size = _get_activation_size(x)
    return size is not None and _get_activation_size(node) == (size[0], SLOT_COUNT)


def _has_step_shapes(kind: int, accepts_head_size: Callable[[int], bool], *arguments: object) -> bool:
    """Whether no operand relies on broadcasting. `StepType` lists the arguments."""
    size = _get_activation_size(arguments[0])
    if size is None or kind == NORM:
        return size is not None
    if kind == MIX_VALUES:
        weights, tables, values = arguments
        return accepts_head_size(_get_head_size(values, tables)) and _has_pair_shape(weights, values)
    if kind == PAIR_SCORES:
        query, key, tables, *addends = arguments
        has_same_operands = _get_activation_size(key) == size and all(_has_pair_shape(each, query) for each in addends)
        return has_same_operands and accepts_head_size(_get_head_size(query, tables))
    _, weight, bias, *addends = arguments
    output_count = (get_shape(bias) or (0,))[0]
    has_layer_shapes = (get_shape(weight), get_shape(bias)) == ((output_count, size[1]), (output_count,))
    return has_layer_shapes and all(_get_activation_size(each) == (size[0], output_count) for each in addends)


def _is_fp32(*nodes: object) -> bool:
    return all(get_dtype(node) == torch.float32 for node in nodes)


def _is_cpu_step(kind: int, *arguments: object) -> bool:
    return _is_fp32(*arguments) and _has_step_shapes(kind, lambda size: size > 0 and size % HEAD_SIZE == 0, *arguments)


def _is_cpu_reflection(x: object, gates: object) -> bool:
    """The kernel reads one gate for each position, so `gates` must be an expanded view of one."""
    size = _get_activation_size(x)
    if size is None or not isinstance(gates, fx.Node) or gates.target != "expand":
        return False
    has_gate_shapes = get_shape(gates.args[0]) == (size[0], 1, 1) and _get_activation_size(gates) == (size[0], 1)
    return has_gate_shapes and _is_fp32(x, gates)


def _is_standard_scan(gates: object, values: object, initial_state: object, *move_ranges: object) -> bool:
    """The kernels rely on the caller's ranges of moves, so those must be inputs of the graph."""
    move_count = (get_shape(gates) or (0,))[0]
    size = (get_shape(initial_state) or (0,))[0]
    expected_shapes = [(move_count, 3, SLOT_COUNT), (move_count, 2, size), (size, SLOT_COUNT)]
    has_shapes = [get_shape(node) for node in (gates, values, initial_state)] == expected_shapes
    return has_shapes and all(isinstance(node, fx.Node) and node.op == "placeholder" for node in move_ranges)


def _is_cpu_scan(*arguments: object) -> bool:
    return _is_fp32(*arguments[:3]) and _is_standard_scan(*arguments)


def _is_matrix_product(left: object, right: object) -> bool:
    return _is_fp32(left, right) and all(len(get_shape(node) or ()) == 2 for node in (left, right))


def _is_embedding_product(features: object, table: object) -> bool:
    """A linear layer transposes its weight. A product with a parameter as it is stored is a multi-hot lookup."""
    return _is_matrix_product(features, table) and isinstance(table, fx.Node) and table.op == "get_attr"


# `fuse_slot_steps` takes over the nodes of these rules, so their replacements are never called.
_CPU_STEP_TYPES = {
    Rule(definition, definition, partial(_is_cpu_step, step_type.kind)): step_type
    for step_type, definition in _STEP_DEFINITIONS
} | {
    Rule(reflect_slots, reflect_slots, _is_cpu_reflection): StepType(REFLECT_SLOTS),
    Rule(reflect_pairs, reflect_pairs, _is_cpu_reflection): StepType(REFLECT_PAIRS),
}
_CPU_RULES = [
    *_CPU_STEP_TYPES,
    Rule(scan_memory, slot_operations.scan_memory, _is_cpu_scan),
    Rule(lambda features, table: features @ table, slot_operations.multiply_sparse_matrix, _is_embedding_product),
    Rule(lambda left, right: left @ right, slot_operations.multiply_matrices, _is_matrix_product),
]


def apply_cpu_kernels(graph: fx.Graph, *, has_frozen_weights: bool = False) -> None:
    apply_rules(graph, _CPU_RULES)
    fuse_slot_steps(graph, _CPU_STEP_TYPES, has_frozen_weights=has_frozen_weights)


def apply_gpu_kernels(graph: fx.Graph) -> None:
    replacements: dict[int, Callable[..., Tensor]] = {
        LINEAR: gpu_operations.apply_linear,
        NORM: gpu_operations.apply_rms_norm,
        PAIR_SCORES: gpu_operations.compute_pair_scores,
        MIX_VALUES: gpu_operations.apply_attention,
    }
    rules = [Rule(scan_memory, gpu_operations.scan_memory, _is_standard_scan)]
    for (kind, has_activation), definition in _STEP_DEFINITIONS:
        replacement = partial(replacements[kind], has_activation=True) if has_activation else replacements[kind]
        rules.append(Rule(definition, replacement, partial(_has_step_shapes, kind, bool)))
    apply_rules(graph, rules)
