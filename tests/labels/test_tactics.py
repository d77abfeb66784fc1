"""Tactical labels, against hand-worked positions and python-chess."""

import chess
import numpy as np
import pytest
from support import generate_varied_games, iterate_boards

from tinychess.games.games import Games
from tinychess.labels.position_labels import compute_position_labels


def decode_move_mask(target_bitboards):
    return {
        chess.Move(source, target).uci()
        for source, targets in enumerate(target_bitboards.tolist())
        for target in range(64)
        if targets >> target & 1
    }


def find_best_moves_by_material(history):
    positions = Games.from_uci([history.split()]).list_positions()
    return decode_move_mask(compute_position_labels(positions, with_tactics=True).best_move_masks[-1, 0])


@pytest.mark.parametrize(
    ("history", "expected_moves"),
    [
        ("e2e4 d7d5 d1g4", {"c8g4"}),  # an undefended queen, not a pawn
        ("e2e4 e7e5 g1f3 a7a6", {"f3e5"}),
        ("f2f3 e7e5 g2g4", {"d8h4"}),  # mate
    ],
)
def test_best_move_wins_most_material(history, expected_moves):
    assert find_best_moves_by_material(history) == expected_moves


def test_best_moves_avoid_defended_pawn_and_save_attacked_piece():
    assert "f3e5" not in find_best_moves_by_material("e2e4 e7e5 g1f3 b8c6")
    assert find_best_moves_by_material("g1f3 e7e5 a2a3 e5e4") == {"f3g1", "f3d4", "f3e5"}


def has_mate_in_one(board):
    for move in list(board.legal_moves):
        board.push(move)
        is_checkmate = board.is_checkmate()
        board.pop()
        if is_checkmate:
            return True
    return False


def test_mates_given_and_allowed_match_python_chess():
    games = generate_varied_games(2, max_plies=120, seed=2)
    labels = compute_position_labels(games.list_positions(), with_tactics=True)
    material_masks = labels.best_move_masks[:, 0]
    mate_masks = labels.best_move_masks[:, 1]
    decisive_position_count = 0
    for index, board in enumerate(iterate_boards(games)):
        if index % 4 and np.array_equal(mate_masks[index], labels.legal_targets[index]):
            continue
        scored_moves = []
        for move in list(board.legal_moves):
            board.push(move)
            scored_moves.append((board.is_checkmate() - has_mate_in_one(board), move.uci()[:4]))
            board.pop()
        values = {value for value, _ in scored_moves}
        assert decode_move_mask(mate_masks[index]) == {move for value, move in scored_moves if value == max(values)}
        decisive_position_count += len(values) > 1
    assert decisive_position_count > 10
    assert not (material_masks & ~mate_masks).any()
