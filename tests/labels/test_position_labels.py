"""Position labels against python-chess, and the sampling of positions."""

import chess
import numpy as np
from support import generate_varied_games, iterate_boards

from tinychess.games.games import Games
from tinychess.labels.position_labels import compute_position_labels, compute_sampling_weights, sample_positions


def test_labels_match_python_chess():
    games = generate_varied_games(4, seed=1)
    labels = compute_position_labels(games.list_positions())
    for index, board in enumerate(iterate_boards(games)):
        own_squares = chess.SquareSet(board.occupied_co[board.turn])
        expected_pins = sum(1 << square for square in own_squares if board.is_pinned(board.turn, square))
        assert int(labels.square_maps[index, 3].view(np.uint64)) == expected_pins
        targets = labels.legal_targets[index].tolist()
        pairs = {(source, target) for source in own_squares for target in range(64) if targets[source] >> target & 1}
        assert pairs == {(move.from_square, move.to_square) for move in board.legal_moves}
        for square, piece in board.piece_map().items():
            is_black = piece.color == chess.BLACK
            can_castle = board.castling_rights >> square & 1
            assert labels.pieces[index, square] == (13 + is_black if can_castle else piece.piece_type + 6 * is_black)


def test_position_without_legal_move_is_never_sampled():
    games = Games.from_uci([["f2f3", "e7e5", "g2g4", "d8h4"]] * 3)
    weights = compute_sampling_weights(games, np.ones(3))
    positions = games.list_positions()[sample_positions(games, 50, weights, np.random.default_rng(0))]
    assert set(positions.plies) == {0, 1, 2, 3}
    assert np.bincount(positions.game_indices).tolist() == [50, 50, 50]
