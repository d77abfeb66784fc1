"""The class of each kind of illegal move, in hand-worked positions."""

import chess
import plain_arena
import pytest

from tinychess.evaluation.mistakes import classify_text


@pytest.mark.parametrize(
    ("moves", "text", "expected"),
    [
        ("", "e4", "unreadable"),
        ("", "e4e5", "no piece"),
        ("", "e7e5", "wrong colour"),
        ("", "g1g3", "wrong shape"),
        ("", "e2d3", "wrong shape"),
        ("", "e2e2", "wrong shape"),
        ("", "f1c4", "blocked"),
        ("", "g1e2", "blocked"),
        ("", "e1g1", "blocked"),
        ("", "e2e4 b8c6", "bad promotion"),
        ("e2e4 e7e5", "e4e5", "blocked"),
        ("g1f3 e7e5", "f2f4", "blocked"),
        ("e2e4 a7a6 e4e5 d7d5 a2a3 a6a5", "e5d6", "wrong shape"),
        ("d2d4 e7e6 b1c3 f8b4", "c3e4", "leaves check"),
        ("e2e4 b7b6 g2g3 c8a6 f1g2 h7h6 g1f3 h6h5", "e1g1", "leaves check"),
        ("e2e4 e7e5 g1f3 g8f6 f1c4 f8c5", "e1h1", "wrong shape"),
        ("e2e4 e7e5 g1f3 g8f6 f1c4 f8c5 h1g1 h7h6 g1h1 h6h5", "e1g1", "wrong shape"),
        ("a2a4 b7b5 a4b5 a7a6 b5a6 c8b7 a6b7 h7h6", "b7a8", "bad promotion"),
    ],
)
def test_illegal_move_is_classified(moves, text, expected):
    assert classify_text(plain_arena.build_board(moves.split()), text).mistake_class == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Bc4", "blocked"), ("e5", "wrong shape"), ("Nce4", "no piece"), ("O-O", "blocked"), ("?", "unreadable")],
)
def test_illegal_san_move_is_classified(text, expected):
    assert classify_text(chess.Board(), text, "san").mistake_class == expected
