"""Parsing moves as users type them."""

import chess
import pytest

from tinychess.errors import TinychessError
from tinychess.play.move_text import parse_move

FEN = "1n2k3/P7/8/3pP3/2p5/1P1B4/8/RN2K2R w KQ d6 0 9"


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ("b1c3", ["nc3", "NC3", "Nc3!", "Nc3?!", "9. Nc3", "♘c3", "Nb1-c3", "b1-c3", "B1C3"]),
        ("e1g1", ["0-0", "o-o", "O-O!", "00", "E1G1"]),
        ("e5d6", ["exd6 e.p.", "ed6", "EXD6", "Pe5xd6"]),
        ("a7a8q", ["a8q", "a8=q", "A8=Q", "a7a8Q"]),
        ("a7b8n", ["axb8n", "axb8=N!!"]),
        ("b3c4", ["bxc4", "b3c4"]),
        ("d3c4", ["Bc4", "Bxc4"]),
        ("d3e2", ["be2", "BE2"]),
        ("b3b4", ["b4", "B4"]),
    ],
)
def test_typed_moves_are_parsed(expected, texts):
    assert {parse_move(chess.Board(FEN), text).uci() for text in texts} == {expected}


@pytest.mark.parametrize(
    ("text", "message"), [("bc4", "bxc4 or Bxc4"), ("b1e2", "not a legal"), ("bb4", "not a legal"), ("!", "not a")]
)
def test_an_ambiguous_or_illegal_typed_move_is_rejected(text, message):
    with pytest.raises(TinychessError, match=message):
        parse_move(chess.Board(FEN), text)
