"""Reading the input of `tinychess analyse`."""

import gzip

import pytest

from tinychess.analysis.inputs import InputGame, parse_games, read_games
from tinychess.errors import DataError

FEN = "4k3/8/8/8/8/8/4P3/4K2R w K - 0 1"
PGN = '[White "A"]\n\n1. e4 {first\n\n[%clk 0:01:00]} e5 (1... c5) 2. Nf3 1-0\n\n[White "B"]\n\n1. d4 d5 *\n'
PGN_MOVES = ["e2e4 e7e5 g1f3", "d2d4 d7d5"]


def summarize_games(games):
    return [" ".join(map(str, game.board.move_stack)) if isinstance(game, InputGame) else game.reason for game in games]


@pytest.mark.parametrize(
    "text",
    [
        PGN,
        PGN.replace("\n\n", "\n"),
        PGN.replace("\n", "\r\n\r\n  "),
        PGN.replace("\n", "\r"),
        PGN.replace("Nf3", "♘f3").replace('"A"', "\u201cA\u201d"),
        '[White "A"] [Black "C"] 1.e4 e5 2.Nf3\n[White "B"] 1.d4 d5',
        "1. e4 e5\n2. nf3\n1. d4 d5",
        "e2e4 e7e5 g1f3 1-0\nd4 d5",
    ],
)
def test_every_layout_gives_the_same_games(text):
    assert summarize_games(parse_games(text)) == PGN_MOVES


def test_lines_of_fen_and_epd_are_positions():
    games = list(parse_games(f'{FEN}\n{FEN[:-4]} bm e4; id "x";\n{FEN} moves e4 Kd7\n[FEN "{FEN}"]\n1. O-O *'))
    assert summarize_games(games) == ["", "", "e2e4 e8d7", "e1g1"]
    assert {game.board.root().fen() for game in games} == {FEN}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1. e4 e5 2. Ke3 *", "2.Ke3 is not legal."),
        ("1. e4 (1. e5) e5 *", "1.e5 is not legal in a variation."),
        ("1. Sf3 d5 *", "'Sf3' cannot be read."),
        ("1. e4 -- 2. d4 *", "null move"),
        ("1. e4 { e5 2. d4 *", "comment is never closed"),
        ("1. e4 (1. d4 e5 *", "variation is never closed"),
        ('[Variant "Atomic"]\n1. e4 *', "not Atomic"),
        ('[FEN "8/8/8/8/8/8/8/8 w - - 0 1"]\n*', "is not valid"),
        ('[FEN "nonsense"]\n1. e4 *', "FEN tag is not valid"),
        (f"[FEN {FEN}]\n1. e4 *", "cannot be read"),
        ("1. e4 e5 1-0 1. d4 d5 *", "Moves follow its result"),
        ("", "no moves"),
    ],
)
def test_an_invalid_game_is_skipped_whole_and_the_next_is_read(text, reason):
    first, second = summarize_games(parse_games(f'[Event "a"]\n{text}\n[Event "b"]\n1. c4 *'))
    assert reason in first
    assert second == "c2c4"


def test_a_file_may_be_compressed_or_utf16_and_a_missing_or_truncated_one_is_an_error(tmp_path):
    path = tmp_path / "games.pgn"
    for content in (gzip.compress(PGN.encode()), PGN.encode("utf-16"), PGN.encode("utf-8-sig")):
        path.write_bytes(content)
        assert summarize_games(read_games(str(path))) == PGN_MOVES
    path.write_bytes(gzip.compress(PGN.encode())[:-12])
    with pytest.raises(DataError, match="truncated"):
        list(read_games(path))
    with pytest.raises(DataError, match="No such file"):
        read_games("missing.pgn")


@pytest.mark.parametrize(
    ("name", "game_count"),
    [("chessbase-latin1-annotated", 15), ("chesscom-no-blank-line-between-games", 17), ("lichess-study-fen-setups", 9)],
)
def test_real_files_give_their_standard_games(name, game_count, shared_directory):
    games = read_games(shared_directory / "data" / "pgn-samples" / f"{name}.pgn")
    assert sum(isinstance(game, InputGame) for game in games) == game_count
