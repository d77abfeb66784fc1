"""Board batches with engine labels, colour flips and set-up positions, against python-chess."""

import re

import chess
import numpy as np
import pytest
import torch
from board_support import (
    assert_all_close,
    assert_kernels_match_plain_torch,
    build_board_objective,
    compute_loss_and_gradients,
)
from family_support import assert_parts_sum_to_batch
from support import generate_varied_games

from tinychess.games.games import BLACK_WINS
from tinychess.games.mix import GameSample
from tinychess.labels.targets import LABEL_DTYPE
from tinychess.models.board.field_losses import compute_gate_loss

GAME_COUNT = 15
HUMAN_GAME_COUNT = 3
LABELLED_GAME_COUNT = 8
SETTINGS = {
    "model.feed_forward": 8,
    "data.labelled": 0.4,
    "data.human": 0.3,
    "data.color_flips": 0.5,
    "data.setups": 0.5,
}
LATENT_FIELD_SETTINGS = {"tokenizer.setups": False, "data.setups": 0.0, "model.recent_moves": 1}


def build_objective_and_batch(changes, seed=0):
    """Each label's best move is the move that was played, with a score of 200."""
    objective = build_board_objective(SETTINGS | changes, preset="record-human")
    games = generate_varied_games(3, max_plies=90, seed=seed)
    games.info["white_rating"][: HUMAN_GAME_COUNT - 1] = 1500
    games.info["result"][:HUMAN_GAME_COUNT] = BLACK_WINS
    labels = np.zeros(len(games.moves), LABEL_DTYPE)
    labels["moves"][:, 0] = games.moves
    labels["scores"][:, 0] = 200
    game_indices = np.arange(GAME_COUNT)
    is_labelled = game_indices >= GAME_COUNT - LABELLED_GAME_COUNT
    label_offsets = np.where(is_labelled, games.offsets[:-1], -1)
    sample = GameSample(games, game_indices < HUMAN_GAME_COUNT, np.zeros(GAME_COUNT, bool), labels, label_offsets)
    return objective, objective.build_batch(sample, np.random.default_rng(seed))


def replay_tokens(tokens):
    """Return the position that a prompt describes, without any code of tinychess."""
    board = chess.Board(None) if "<setup>" in tokens else chess.Board()
    words = "".join(token for token in tokens if token[0] not in "<[").split()
    for word in words:
        color, piece, source, target, promotion = re.match(r"(.)(.)(..)(..)(?:=(.))?", word).groups()
        if source == target:
            square = chess.parse_square(source)
            board.set_piece_at(square, chess.Piece.from_symbol(piece if color == "W" else piece.lower()))
            if word.endswith("(+)"):
                board.castling_rights |= chess.BB_SQUARES[square]
            board.turn = color == "B"
        else:
            board.turn = color == "W"
            board.push_uci(source + target + (promotion or "").lower())
    return board


def list_pairs(bitboards):
    return {64 * source + target for source in range(64) for target in range(64) if bitboards[source] >> target & 1}


@pytest.mark.parametrize(("seed", "by_length"), [(0, True), (1, False)])
def test_every_prompt_describes_the_position_of_its_labels(seed, by_length):
    objective, batch = build_objective_and_batch({"batch.by_length": by_length}, seed)
    tokens = np.array(objective.settings.tokenizer.tokens)[batch.ids]
    expected_opening_tokens = {"<setup>", "<white:1500>", "WP", "BP"}
    opening_tokens = set()
    for index, (first_move, last_move) in enumerate(zip(batch.first_moves, batch.last_moves, strict=True)):
        prompt = tokens[(batch.move_indices >= first_move) & (batch.move_indices <= last_move)].tolist()
        board = replay_tokens(prompt)
        legal_pairs = {64 * move.from_square + move.to_square for move in board.legal_moves}
        assert list_pairs(batch.legal_targets[index].tolist()) == legal_pairs
        assert batch.is_black_turn[index] == (board.turn == chess.BLACK)
        if batch.played_moves[index] >= 0:
            assert int(batch.target_pairs[index, 0]) in legal_pairs
            assert batch.target_probabilities[index].sum() == pytest.approx(1)
        if "<white:1500>" in prompt:
            assert batch.expected_scores[index] == (board.turn == chess.BLACK)
        elif batch.played_moves[index] >= 0:  # with no rating, only the engine's move is a target
            assert batch.expected_scores[index] == pytest.approx(1 / (1 + np.exp(-1)))
        opening_tokens.update(expected_opening_tokens.intersection(prompt[1:3]))
    assert opening_tokens == expected_opening_tokens
    assert len(batch.first_moves) == GAME_COUNT * objective.settings.batch.positions


def test_cpu_kernels_match_plain_torch_with_relative_tables_large_heads_and_engine_targets():
    objective, batch = build_objective_and_batch({"batch.positions": 4})
    assert_kernels_match_plain_torch(objective, batch)
    assert sum(parameter.numel() for parameter in objective.model.parameters()) == objective.settings.parameter_count


def test_padding_changes_neither_the_loss_nor_the_gradients():
    objective, batch = build_objective_and_batch({"batch.positions": 2})
    layout = objective.batch_layout
    padded = layout.pad_batch(batch, tuple(size + 20 for size in layout.measure_batch(batch)))
    assert len(padded.ids) > len(batch.ids)
    assert_all_close(compute_loss_and_gradients(objective, padded), compute_loss_and_gradients(objective, batch))


def test_parts_with_set_up_positions_and_engine_targets_sum_to_the_batch():
    assert_parts_sum_to_batch(*build_objective_and_batch({"batch.positions": 2}), 3)


def test_san_labels_are_legal_moves_of_the_side_to_move_after_color_flips():
    _, batch = build_objective_and_batch(LATENT_FIELD_SETTINGS | {"tokenizer.name": "san"})
    sources, targets, parities = batch.san_moves[:, :, :3].unbind(2)
    assert (batch.legal_targets.gather(1, sources) >> targets & 1).all()
    is_black = np.isin(batch.pieces.gather(1, sources), [*range(7, 13), 14])
    assert parities.tolist() == is_black.tolist()
    assert (parities[:, 0] != (batch.last_moves - batch.first_moves) % 2).any()


def test_gate_loss_opens_the_erase_gate_at_the_source_and_a_write_gate_at_the_target():
    objective, batch = build_objective_and_batch(LATENT_FIELD_SETTINGS | {"tokenizer.name": "square-pair"})
    gates = torch.zeros(batch.move_count, 3, 64, requires_grad=True)
    compute_gate_loss(objective.model, gates, batch).backward()
    moves = batch.last_moves[batch.last_moves > batch.first_moves]
    is_opened = gates.grad[moves] < 0
    assert is_opened.sum(2).unique(dim=0).tolist() == [[1, 1, 0]]
    pieces = batch.pieces[batch.last_moves > batch.first_moves]
    assert (pieces[is_opened[:, 0]] == 0).all()
    assert (pieces[is_opened[:, 1]] > 0).all()
