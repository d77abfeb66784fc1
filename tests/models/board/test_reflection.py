"""`model.reflection` and `model.recent_moves`."""

import chess
import pytest
import torch
from board_support import assert_kernels_match_plain_torch, build_batch, build_board_objective

from tinychess.errors import ConfigError
from tinychess.kernels.slot_fusion import get_program
from tinychess.models.board.modeling import reflect_pairs, reflect_slots

SETTINGS = {"model.reflection": True, "model.recent_moves": 3, "loss.gates": 1.0}


def test_only_positions_with_a_positive_gate_have_their_ranks_reversed():
    pairs = torch.randn(2, 64, 64)
    gates = torch.tensor([1.0, 0.0])[:, None, None].expand(-1, 1, 64)
    mirrored_squares = [chess.square_mirror(square) for square in chess.SQUARES]
    reflected_targets = pairs[0][:, mirrored_squares]
    assert reflect_slots(pairs, gates).equal(torch.stack([reflected_targets, pairs[1]]))
    assert reflect_pairs(pairs, gates).equal(torch.stack([reflected_targets[mirrored_squares], pairs[1]]))


def test_reflection_is_fused_with_the_trunk_and_matches_plain_torch():
    objective = build_board_objective(SETTINGS)
    batch = build_batch(objective)
    model = objective.model
    embeddings = model.embed_moves(batch.ids, batch.move_indices, batch.move_count).embedding[batch.last_moves]
    model.reflection.bias.data -= model.reflection(embeddings).mean().detach()
    assert 0.2 < (model.reflection(embeddings) > 0).float().mean() < 0.8
    assert_kernels_match_plain_torch(objective, batch)
    last_program_call = [node for node in objective.traced_model.prepare(objective).nodes if get_program(node)][-1]
    assert last_program_call.meta["includes_loss"]
    assert len(get_program(last_program_call).steps) > 10 * model.config.layers


def test_gate_learns_to_reflect_when_black_is_to_move():
    objective = build_board_objective(SETTINGS | {"batch.positions": 4})
    model = objective.model
    batch = build_batch(objective)
    optimizer = torch.optim.Adam([*model.reflection.parameters(), model.embedding.weight], lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        objective(batch).loss.backward()
        optimizer.step()
    embeddings = model.embed_moves(batch.ids, batch.move_indices, batch.move_count).embedding[batch.last_moves]
    assert (model.reflection(embeddings)[:, 0] > 0).equal(batch.is_black_turn)


def test_latent_fields_refuse_more_than_one_recent_move():
    with pytest.raises(ConfigError, match=r"model\.recent_moves must be 1 with the uci tokenizer"):
        build_board_objective(SETTINGS | {"tokenizer.name": "uci"})
