"""Tracing reproduces a module exactly or declines to, and rules match operations by their primitives."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from tinychess.kernels.slot_fusion import StepType, fuse_slot_steps
from tinychess.kernels.slot_program import NORM
from tinychess.kernels.tracing import Rule, TracedFunction, apply_rules, get_rule, get_shape

EXAMPLE = torch.ones(3, 4)


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(4.0))
        self.function = function
        self.call_count = 0

    def forward(self, x):
        return self.function(self, x)


def scale_and_shift(x, weight):
    return x * weight + 1


def trace_model(model, rules=()):
    return TracedFunction(lambda module, x: module(x), [EXAMPLE], lambda graph: apply_rules(graph, rules))


def count_matches(function, rule):
    model = FunctionLayer(function)
    traced = trace_model(model, [rule])
    x = torch.randn(5, 4)
    torch.testing.assert_close(traced(model, x), model(x))
    return sum(get_rule(node) is rule for node in traced.prepare(model).nodes)


@pytest.mark.parametrize(
    ("function", "expected_count"),
    [
        (lambda layer, x: x * layer.weight + 1, 1),
        (lambda layer, x: 1 + layer.weight * x, 1),
        (lambda layer, x: scale_and_shift(scale_and_shift(x, layer.weight).relu(), 3), 2),
        (lambda layer, x: x * layer.weight + 2, 0),
        (lambda layer, x: x * layer.weight - 1, 0),
        (lambda layer, x: ((product := x * layer.weight) + 1) / (product.exp()), 0),
    ],
    ids=["inlined", "commuted", "twice", "other constant", "other operator", "intermediate result in use"],
)
def test_rule_matches_only_the_primitives_of_its_definition(function, expected_count):
    assert count_matches(function, Rule(scale_and_shift, scale_and_shift)) == expected_count


def test_rule_sees_example_shapes_and_calls_its_replacement():
    model = FunctionLayer(lambda layer, x: scale_and_shift(x, layer.weight))
    rule = Rule(scale_and_shift, lambda x, weight: x - weight, lambda x, weight: get_shape(x) == (4,))
    torch.testing.assert_close(trace_model(model, [rule])(model, EXAMPLE), model.weight - EXAMPLE)


def test_traced_function_reads_the_weights_of_its_argument():
    model = FunctionLayer(lambda layer, x: x * layer.weight)
    traced = trace_model(model)
    traced.prepare(model)
    other_model, other_traced = copy.deepcopy((model, traced))
    other_model.weight.data += 1
    torch.testing.assert_close(other_traced(other_model, EXAMPLE), other_model(EXAMPLE))


def update_alias(layer, x):
    hidden = x * layer.weight
    alias = hidden
    hidden += 1
    hidden[:, 0] = 7
    return alias


def count_calls(layer, x):
    layer.call_count += 1
    return x * layer.weight * (layer.call_count > 3)


def stop_gradient(layer, x):
    with torch.no_grad():
        scale = layer.weight * 2
    return x * scale * layer.weight


@pytest.mark.parametrize(
    ("function", "is_opaque"),
    [
        (update_alias, False),
        (lambda layer, x: x * layer.weight + torch.arange(4), False),
        (lambda layer, x: x * layer.weight * len(x), True),
        (lambda layer, x: x * layer.weight if x.sum() > 15 else -x * layer.weight, True),
        (stop_gradient, True),
    ],
)
def test_untraceable_submodule_runs_in_torch_and_the_rest_is_matched(function, is_opaque):
    model = nn.Sequential(FunctionLayer(function), FunctionLayer(lambda layer, x: scale_and_shift(x, layer.weight)))
    traced = trace_model(model, [Rule(scale_and_shift, scale_and_shift)])
    nodes = traced.prepare(model).nodes
    assert any(node.target == "forward" for node in nodes) == is_opaque
    assert any(map(get_rule, nodes))
    x = torch.ones(5, 4)
    actual, expected = (
        [output, *torch.autograd.grad(output.sum(), list(model.parameters()))]
        for output in (traced(model, x), model(x))
    )
    torch.testing.assert_close(actual, expected)


def test_module_that_assigns_an_attribute_keeps_its_state():
    model = nn.Sequential(FunctionLayer(count_calls))
    traced = trace_model(model)
    assert [bool(traced(model, EXAMPLE).any()) for _ in range(5)][::4] == [False, True]


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: x * torch.rand(4),
        lambda layer, x: x * random.random(),
        lambda layer, x: x * np.random.rand(),
    ],
)
def test_random_draw_is_not_baked_into_a_graph(function):
    model = FunctionLayer(function)
    traced = trace_model(model)
    assert traced.prepare(model) is None
    assert not torch.equal(traced(model, EXAMPLE), traced(model, EXAMPLE))


def test_tracing_follows_the_training_mode_and_has_no_side_effects():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
    state = copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    traced = trace_model(model)
    assert traced.prepare(model) is not None
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)
    x = torch.randn(50, 4)
    assert (traced(model, x) == 0).any()
    torch.testing.assert_close(traced(model.eval(), x), model(x))


@torch.no_grad()
def test_fused_step_is_not_moved_past_an_in_place_update_of_its_input():
    def normalize(x):
        return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()

    def normalize_then_update(module, x):
        x = x.clone()
        normalized = normalize(x)
        x.add_(1)
        return normalized + x

    def fuse_norms(graph):
        rule = Rule(normalize, normalize)
        apply_rules(graph, [rule])
        fuse_slot_steps(graph, {rule: StepType(NORM)})

    model = nn.Linear(1, 1)
    x = torch.randn(9, 4, 64)
    traced = TracedFunction(normalize_then_update, [x], fuse_norms)
    torch.testing.assert_close(traced(model, x), normalize_then_update(model, x))
