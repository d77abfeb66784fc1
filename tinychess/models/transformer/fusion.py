"""The CPU fast path: trace a model's `hidden`, and replace the operations that have kernels. The rest runs in torch.

Matrix products stay in torch. The bias of each one moves into the kernel that reads its result:

- residual + linear, then a norm
- linear, then an activation of modeling.py
- linear, then attention
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, fx
from torch.nn import functional
from transformers import PreTrainedModel

from tinychess.kernels import block_kernels
from tinychess.kernels.block_operations import NormOptions, add_and_normalize, apply_biased_activation
from tinychess.kernels.packed_attention import KernelAttention
from tinychess.kernels.tracing import (
    Rule,
    TracedFunction,
    apply_rules,
    get_dtype,
    get_rule,
    get_shape,
    insert_call,
    may_mutate,
)
from tinychess.models.transformer import modeling
from tinychess.models.transformer.training_path import prepare_sample_inputs

_EXAMPLE_LENGTHS = [4, 7]


def _is_call(node: object, function: Callable[..., object]) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target is function


def _is_vector_or_none(node: object, size: int) -> bool:
    return node is None or get_shape(node) == (size,)


def _is_linear_layer(x: object, weight: object, bias: object) -> bool:
    shape = get_shape(weight) or ()
    return get_dtype(x) == torch.float32 and len(shape) == 2 and _is_vector_or_none(bias, shape[0])


def _remove_inactive_dropout(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if _is_call(node, functional.dropout) and (node.kwargs["p"] == 0 or node.kwargs["training"] is False):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


# Activations


def _build_activation_rule(definition: Callable[[Tensor], Tensor], activation: int) -> Rule:
    return Rule(
        lambda x, weight, bias: definition(functional.linear(x, weight, bias)),
        lambda x, weight, bias: apply_biased_activation(functional.linear(x, weight), bias, activation),
        _is_linear_layer,
    )


_ACTIVATION_RULES = (
    _build_activation_rule(modeling.apply_gelu, block_kernels.GELU),
    _build_activation_rule(modeling.apply_swiglu, block_kernels.SWIGLU),
    _build_activation_rule(modeling.apply_squared_relu, block_kernels.SQUARED_RELU),
)


# Attention


def _project_and_attend(
    attention: KernelAttention,
    layer: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
    rotary_embedding: Tensor | None,
    dropout: float,
) -> Tensor:
    qkv = functional.linear(x, weight).unflatten(-1, shape)
    return attention(layer, qkv, rotary_embedding, dropout, bias=bias, overwrites_qkv=True)


def _is_attention_call(attention: object, layer: object, x: object, weight: object, bias: object, *_: object) -> bool:
    return isinstance(attention, fx.Node) and attention.op == "placeholder" and _is_linear_layer(x, weight, bias)


_ATTENTION_RULE = Rule(
    lambda attention, layer, x, weight, bias, shape, rotary_embedding, dropout: attention(
        layer, functional.linear(x, weight, bias).unflatten(-1, shape), rotary_embedding, dropout
    ),
    _project_and_attend,
    _is_attention_call,
)


# Norms. The sum is also the next residual, so it has a second user, which a `Rule` does not allow.


class _ResidualSum(NamedTuple):
    addition: fx.Node
    residual: fx.Node
    branch: fx.Node  # a linear layer


def _add_and_normalize(
    residual: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    gain: Tensor,
    shift: Tensor | None,
    *,
    options: NormOptions,
    is_linear_input: bool,
) -> tuple[Tensor, Tensor]:
    """Return the dtypes that torch would, except that the input of a matrix product is already in autocast's dtype."""
    dtype = residual.dtype if branch is None else torch.promote_types(residual.dtype, branch.dtype)
    is_cast_early = is_linear_input and torch.is_autocast_enabled("cpu")
    output_dtype = torch.get_autocast_dtype("cpu") if is_cast_early else dtype
    total, output = add_and_normalize(residual, branch, bias, gain, shift, options, output_dtype)
    return total.to(dtype), output


def _is_supported_norm(node: fx.Node) -> bool:
    if not (_is_call(node, functional.layer_norm) or _is_call(node, functional.rms_norm)):
        return False
    x, normalized_shape = node.args
    shape = get_shape(x) or ()
    return (
        get_dtype(x) == torch.float32
        and normalized_shape == shape[-1:]
        and get_shape(node.kwargs["weight"]) == shape[-1:]
        and _is_vector_or_none(node.kwargs.get("bias"), shape[-1])
        and bool(node.kwargs["eps"] == block_kernels.NORM_EPSILON)
    )


def _starts_with_linear(node: fx.Node) -> bool:
    return _is_call(node, functional.linear) or get_rule(node) is not None


def _is_linear_branch(node: object, addition: fx.Node) -> TypeGuard[fx.Node]:
    if not _is_call(node, functional.linear) or len(node.args) != 3 or len(node.users) != 1:
        return False
    return get_shape(node) == get_shape(addition) and _is_linear_layer(*node.args)


def _find_residual_sum(norm: fx.Node) -> _ResidualSum | None:
    """Return the norm's input if it is a residual plus a linear layer, and the addition can be delayed to the norm."""
    addition = norm.args[0]
    if not _is_call(addition, operator.add) or len(addition.all_input_nodes) != 2 or min(addition.users) is not norm:
        return None
    node = addition.next
    while node is not norm:
        if may_mutate(node):
            return None
        node = node.next
    left, right = addition.all_input_nodes
    for residual, branch in ((left, right), (right, left)):
        if _is_linear_branch(branch, addition) and get_shape(residual) == get_shape(addition):
            return _ResidualSum(addition, residual, branch)
    return None


def _replace_with_item(node: fx.Node, results: fx.Node, index: int) -> None:
    item = node.graph.call_function(operator.getitem, (results, index))
    item.meta = node.meta
    node.replace_all_uses_with(item)


def _fuse_norm(norm: fx.Node, residual_sum: _ResidualSum | None, options: NormOptions) -> None:
    graph = norm.graph
    # The objective multiplies the graph's output by `output_weights`.
    is_linear_input = all(_starts_with_linear(user) or user.op == "output" for user in norm.users)
    function = partial(_add_and_normalize, options=options, is_linear_input=is_linear_input)
    vectors = norm.kwargs["weight"], norm.kwargs.get("bias")
    with graph.inserting_before(norm):
        if residual_sum is None:
            results = insert_call(graph, function, norm.args[0], None, None, *vectors)
        else:
            addition, residual, branch = residual_sum
            results = insert_call(graph, function, residual, branch, branch.args[2], *vectors)
            branch.args = branch.args[:2]
            _replace_with_item(addition, results, 0)
            graph.erase_node(addition)
        _replace_with_item(norm, results, 1)
    graph.erase_node(norm)


def _fuse_norms(graph: fx.Graph) -> None:
    norms = [node for node in graph.nodes if _is_supported_norm(node)]
    sums = {norm: residual_sum for norm in norms if (residual_sum := _find_residual_sum(norm))}
    additions = {residual_sum.addition for residual_sum in sums.values()}
    # Only their own norm and the next fused addition read these sums, so the kernels can update them in place.
    private_sums = {
        each.residual for each in sums.values() if each.residual in additions and len(each.residual.users) == 2
    }
    options = {
        norm: NormOptions(
            is_centered=norm.target is functional.layer_norm,
            overwrites_residual=norm in sums and sums[norm].residual in private_sums,
            overwrites_grad_total=norm in sums and sums[norm].addition in private_sums,
            overwrites_grad_output=all(map(_starts_with_linear, norm.users)),  # a matrix product's gradient is new
        )
        for norm in norms
    }
    for norm in reversed(norms):  # fusing a norm erases nodes that the later entries of `sums` refer to
        _fuse_norm(norm, sums.get(norm), options[norm])


def _fuse_operations(graph: fx.Graph) -> None:
    _remove_inactive_dropout(graph)
    apply_rules(graph, [*_ACTIVATION_RULES, _ATTENTION_RULE])
    _fuse_norms(graph)


def _call_hidden(model: PreTrainedModel, ids: Tensor, position_ids: Tensor, attention: object) -> Tensor:
    return model.hidden(ids, position_ids, attention)


def build_fused_hidden(model: PreTrainedModel) -> TracedFunction:
    """Return a function of (model, ids, position_ids, attention) that computes `model.hidden` with the kernels.

    It serves only `model`, which it traces on the first call. `attention` must be a `KernelAttention`.
    """
    ids = torch.zeros(sum(_EXAMPLE_LENGTHS), dtype=torch.long)
    return TracedFunction(_call_hidden, prepare_sample_inputs(model, ids, _EXAMPLE_LENGTHS), _fuse_operations)
