"""The GPU's operations against their definitions in modeling.py. They are plain torch, so they run on the CPU."""

import pytest
import torch
from family_support import assert_norms_close, build_tiny_objective, build_varied_batch, compute_loss_and_gradients
from torch.nn import functional

from tinychess.kernels import gpu_operations
from tinychess.kernels.tracing import get_rule
from tinychess.models.board import modeling
from tinychess.models.transformer.packing import attend_with_padded_heads


def assert_same_values_and_gradients(operation, definition, shapes, *other_arguments):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    results = []
    for function in (operation, definition):
        output = function(*inputs, *other_arguments)
        grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad(output, inputs, grad_output)])
    assert_norms_close(*results, 1e-4)


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize(("head_count", "head_size"), [(1, 4), (3, 8), (2, 16)])
def test_pair_scores_and_attention_match_their_definitions(head_count, head_size, is_compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    activations = 3, head_count * head_size, 64
    tables = head_count, 64, 64
    pairs = 3, 64, 64
    assert_same_values_and_gradients(
        gpu_operations.compute_pair_scores,
        lambda query, key, tables, addend: modeling.compute_pair_scores(query, key, tables) + addend,
        [activations, activations, tables, pairs],
    )
    assert_same_values_and_gradients(gpu_operations.apply_attention, modeling.mix_values, [pairs, tables, activations])


@pytest.mark.parametrize("game_lengths", [(1,), (4, 1, 5), (16, 16, 17, 15), (15, 66, 3, 130)])
def test_memory_scan_matches_its_definition_at_every_move(game_lengths):
    lengths = torch.tensor(game_lengths)
    first_moves = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    move_count = len(first_moves)

    def shift_gates(scan):
        """With gates that are nearly closed, a game's first move still affects its last."""
        return lambda gates, *arguments: scan(gates - 6, *arguments)

    assert_same_values_and_gradients(
        shift_gates(gpu_operations.scan_memory),
        shift_gates(modeling.scan_memory),
        [(move_count, 3, 64), (move_count, 2, 5), (5, 64)],
        first_moves,
        torch.arange(move_count),
        max(game_lengths),
    )


def test_padded_heads_give_the_same_attention():
    assert_same_values_and_gradients(
        lambda *inputs: attend_with_padded_heads(*inputs, 0.0),
        lambda *inputs: functional.scaled_dot_product_attention(*inputs, is_causal=True),
        [(2, 3, 9, 28)] * 3,
    )


def test_traced_board_model_uses_every_operation_and_compiles_as_one_graph():
    objective = build_tiny_objective("board", {"batch.positions": 1, "model.relative_tables": True})
    batch = build_varied_batch(objective, max_plies=20)
    expected = compute_loss_and_gradients(objective, batch)
    objective.enable_fast_paths(torch.device("cuda"), "fp32", is_compiled=True)
    replacements = [rule.replacement for rule in map(get_rule, objective.traced_model.prepare(objective).nodes) if rule]
    assert {getattr(each, "func", each).__name__ for each in replacements} == {
        "scan_memory",
        "apply_linear",
        "apply_rms_norm",
        "compute_pair_scores",
        "apply_attention",
    }
    compiled = torch.compile(objective, fullgraph=True, dynamic=False, backend="eager")
    assert_norms_close(compute_loss_and_gradients(compiled, batch), expected)
