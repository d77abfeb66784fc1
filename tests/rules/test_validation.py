"""Which boards are the standard start position."""

import chess
import pytest

from tinychess.rules.validation import is_start_position


@pytest.mark.parametrize(
    ("fen", "expected"),
    [
        (chess.STARTING_FEN, True),
        (f"{chess.STARTING_BOARD_FEN} w KQkq - 4 3", True),
        (f"{chess.STARTING_BOARD_FEN} b KQkq - 0 1", False),
        (f"{chess.STARTING_BOARD_FEN} w KQk - 0 1", False),
        ("rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RBNQKBNR w KQkq - 0 1", False),
    ],
)
def test_start_position_depends_on_pieces_turn_and_castling_rights(fen, expected):
    assert is_start_position(chess.Board(fen)) is expected
