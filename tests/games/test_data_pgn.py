"""The PGN parser: notations, invalid games, tags, block boundaries and real samples."""

import json
import random
import re
from pathlib import Path

import chess
import chess.pgn
import numpy as np
import pytest

from tinychess.errors import DataError
from tinychess.games.games import Games
from tinychess.games.reading import text

RUY_LOPEZ = "e2e4 e7e5 g1f3 b8c6 f1b5 g8f6 e1g1"
NEXT_GAME = '[Event "next"]\n\n1. d4 d5 *\n'
BEFORE_PROMOTION = "1. h4 g5 2. hxg5 h6 3. gxh6 Nf6 4. h7 Rg8 5. "


@pytest.mark.parametrize(
    "movetext",
    [
        "1. e4 e5 2. Nf3 Nc6 3. Bb5 Nf6 4. O-O 1-0",
        "1.e4 e5 2.Nf3 Nc6 3.Bb5 Nf6 4.0-0",
        "1 e4 e5 2 Nf3 Nc6 3 Bb5 Nf6 4 O-O *",
        "1. e2-e4 e7-e5 2. Ng1-f3 Nb8-c6 3. Bf1-b5 Ng8-f6 4. Ke1-g1 1/2-1/2",
        "e2e4 e7e5 g1f3 b8c6 f1b5 g8f6 e1h1",
        "1. e4! $1 1... e5?! 2. Nf3 +- Nc6 = 3. Bb5$14 Nf6 +/- 4. O-O!! 0-1",
        "1. e4 (1. d4 d5 (1... Nf6 {a ) b} 2. c4 1-0) 2. Qxh8) 1. ... e5 2. Nf3(2. f4)Nc6 3. Bb5 Nf6 4. O-O *",
        '{first} 1. e4 {one\n\n[Event "quoted"]\n\n1. d4 ( ; 1-0} e5 2. Nf3 Nc6 3. Bb5 Nf6 4. O-O * {last}',
        "1. e4 ; a { here\n% 1. d4\ne5 2. Nf3 Nc6 3. Bb5 Nf6 4. O-O *",
        "1. e4 {an { inside} e5 2. Nf3 Nc6 3.\nBb5 Nf6 4. O-O 1-0 1-0",
        "1.\xa0e4 1… e5 2. ♘f3 ♞c6 ± 3. ♗b5 Nf6 4. O\u2013O ½\u2013½",
        "1. e4 e5\r2. Nf3 Nc6 ; note\r3. Bb5 Nf6\r\n4. O-O *",
    ],
)
@pytest.mark.parametrize("separator", ["\n\n", "\n", "\n\ufeff"])
def test_movetext_notations_parse_to_the_same_game(import_games, movetext, separator):
    imported = import_games(
        f'\ufeff[Event "a \\"b\\" "c""] [Site "C:\\"]\n\n[Round "1"]\n{movetext}{separator}{NEXT_GAME}'
    )
    assert (imported.moves, imported.skipped) == ([RUY_LOPEZ, "d2d4 d7d5"], {})


@pytest.mark.parametrize("move", ["hxg8=Q", "hxg8Q", "hg8Q", "h7g8q", "h7xg8=q+", "hxg8/Q", "WPh7g8(Q)(x)"])
def test_promotion_notations_parse_to_the_same_move(import_games, move):
    assert import_games(BEFORE_PROMOTION + move).moves[0].endswith("h7g8q")


@pytest.mark.parametrize(
    ("game", "reason", "problem"),
    [
        ("1. e4 e5 2. Nf3 Nf3 *", "illegal_move", "2...Nf3 is not legal"),
        ("1. e4 e5 2. O-O *", "illegal_move", "2.O-O is not legal"),
        ("1. e4 d5 2. d5 *", "illegal_move", "2.d5 is not legal"),
        ("1. e4=Q *", "illegal_move", "1.e4=Q is not legal"),
        (BEFORE_PROMOTION + "hxg8 *", "illegal_move", "5.hxg8 is not legal"),
        ("1. WNe2e4 *", "illegal_move", "1.WNe2e4 is not legal"),
        ("1. BPe2e4 *", "illegal_move", "1.BPe2e4 is not legal"),
        ("1. d4 d5 2. Nf3 Nf6 3. Nd2 *", "ambiguous_move", "3.Nd2 could be more than one move"),
        ("1. e4 -- 2. d4 *", "null_move", "1...-- is a null move"),
        ("1. e4 Z0 *", "null_move", "1...Z0 is a null move"),
        ("e2e4 0000", "null_move", "1...0000 is a null move"),
        ("1. e4 e5 2. Sf3 *", "unreadable", "'Sf3' cannot be read"),
        ("1. e4 e5 2. P@f3 *", "unreadable", "'P@f3' cannot be read"),
        ("1. e4 e5) 2. Nf3 *", "unreadable", "')' cannot be read"),
        ("1. e4 e5 1-0 2. Nf3 *", "unreadable", "'2.' cannot be read"),
        ("23. Nf3 Nf6 *", "unreadable", "'23.' cannot be read"),
        ("1. e4 {never closed e5 *", "unreadable", "A comment is never closed"),
        ("1. e4 (1. d4 e5 *", "unreadable", "A variation is never closed"),
        ('[Variant "Atomic"] 1. e4 *', "variant", "It is not standard chess"),
        ('[FEN "4k3/8/8/8/8/8/4P3/4K3 w - - 0 1"] 1. e4 *', "setup_position", "It starts from a set-up position"),
        ("Nf3 Nf6 Ng1 Ng8 " * 5001, "too_long", "It has more than 20,000 plies"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_game_is_skipped_and_its_location_is_reported(import_games, tmp_path, game, reason, problem):
    pgn = f'[Event "a"]\n1. c4 *\n\n[Event "b"] {game}\n\n[Event "c"]\n1. d4 {{note}} d5 *\n'
    imported = import_games(pgn)
    location = f"{tmp_path / 'games.pgn'}, game 2 (line 4): {problem}."
    assert (imported.moves, imported.counts.locations) == (["c2c4", "d2d4 d7d5"], {reason: [location]})
    with pytest.raises(DataError, match=re.escape(location)):
        import_games(pgn, strict=True)


def test_pinned_piece_does_not_make_a_move_ambiguous(import_games):
    assert import_games("1. e4 e5 2. d4 Bb4+ 3. Nc3 d6 4. Ne2").moves[0].endswith("g1e2")


def test_start_position_as_a_fen_is_standard(import_games):
    assert import_games(f'[SetUp "1"]\n[FEN "{chess.STARTING_FEN}"]\n\n1. e4 *').moves == ["e2e4"]


def test_game_boundaries_are_detected_without_tags_results_or_moves(import_games):
    imported = import_games(
        '[Event "a"]\n[Variant "Horde"]\n[Event "b"]\n1. e4\ne5\n1. d4\nd5 2. c4 1-0 1. c4 *\n[Event "c"]'
    )
    assert imported.moves == ["e2e4 e7e5", "d2d4 d7d5 c2c4", "c2c4"]
    assert imported.skipped == {"variant": 1, "no_moves": 1}


def test_tags_and_clocks_are_stored(import_games):
    tags = {"WhiteElo": "1850", "BlackElo": "?", "TimeControl": "180+2", "Date": "2020.01.01", "UTCDate": "2019.12.31"}
    header = "".join(f'[{name} "{value}"]\n' for name, value in tags.items())
    movetext = "1. e4 {[%eval 0.2] [%clk 0:02:57.7]} (1. d4 {[%clk 0:00:01]}) e5 2. Nf3 {x} {[%clk 1:30:05]} Nc6"
    games = import_games(f"{header}{movetext} {{[%clk 71:59:00]}} 0-1\n{NEXT_GAME}".encode("latin-1") + b"{\xe9}").games
    assert games.info.tolist() == [(1850, 0, 180, 2, 2, 20191231), (0,) * 6]
    np.testing.assert_allclose(games.clocks, [177.7, np.nan, 5405, 259_140, np.nan, np.nan], rtol=1e-6)


def test_value_that_cannot_be_read_is_unknown_and_reported(import_games):
    tags = '[Date "01/02/2020"] [WhiteElo "1.5e3"] [TimeControl "slow"] 1. e4 * [Date "????.??.??"] [WhiteElo "-"] d4'
    imported = import_games(tags)
    assert imported.games.info.tolist() == [(0,) * 6] * 2
    assert imported.counts.unread == {"unread_date": 1, "unread_rating": 1, "unread_time_control": 1}


def test_result_that_contradicts_its_tag_is_unknown(import_games):
    assert import_games('[Result "1-0"]\n1. e4 0-1\n[Result "1-0"]\n1. d4').games.info["result"].tolist() == [0, 1]


def format_challenge_move(board, move, rng):
    """Format a move as the challenge's data set does: its marks in any order, in one or several parentheses."""
    marks = []
    if board.is_capture(move):
        marks.append("xE" if board.is_en_passant(move) else "x")
    if board.is_castling(move):
        marks.append("o" if board.is_kingside_castling(move) else "O")
    marks += [chess.piece_symbol(move.promotion).upper()] if move.promotion else []
    marks += {"+": ["+"], "#": ["+*"]}.get(board.san(move)[-1], [])
    rng.shuffle(marks)
    suffix = f"({rng.choice(['', ')(']).join(marks)})" if marks else ""
    return "BW"[board.turn] + board.piece_at(move.from_square).symbol().upper() + move.uci()[:4] + suffix


@pytest.mark.parametrize(
    "format_move",
    [
        lambda board, move, rng: board.san(move),
        lambda board, move, rng: board.lan(move),
        lambda board, move, rng: move.uci(),
        format_challenge_move,
    ],
    ids=["san", "long", "uci", "challenge"],
)
def test_rows_in_each_notation_match_python_chess(import_games, final_boards, uci_games, format_move):
    rng = random.Random(1)
    rows = []
    for final_board in final_boards:
        board = chess.Board()
        words = []
        for move in final_board.move_stack:
            words.append(format_move(board, move, rng))
            board.push(move)
        rows.append(" ".join(words))
    assert import_games("\n".join(rows), "rows.txt").moves == uci_games


def test_recorded_arena_histories_parse_to_their_moves(import_games):
    lines = (Path(__file__).parents[1] / "arena" / "histories.jsonl").read_text()
    expected = [json.loads(line)["moves"] for line in lines.splitlines()]
    assert import_games(lines, "histories.jsonl", column="history").moves == expected


def test_any_san_is_accepted_exactly_when_python_chess_accepts_it(import_games, final_boards):
    rng = random.Random(2)
    rows = []
    expected = []
    for final_board in final_boards:
        board = final_board.copy()
        for _ in range(rng.randrange(len(board.move_stack))):
            board.pop()
        prefix_moves = [move.uci() for move in board.move_stack]
        pseudo_legal_moves = [move.uci() for move in board.pseudo_legal_moves]
        words = ["O-O", "O-O-O", *pseudo_legal_moves]
        for move in pseudo_legal_moves:
            piece = rng.choice([board.piece_at(chess.parse_square(move[:2])).symbol().upper()] * 3 + list("NBRQK"))
            source = rng.choice(["", "", move[0], move[1], rng.choice("abcdefgh")])
            pawn_word = move[2:] if move[0] == move[2] else move[0] + move[2:]
            words.append(pawn_word if piece == "P" else piece + source + move[2:4])
        for word in words:
            rows.append(" ".join([*prefix_moves, word]))
            try:
                expected.append(" ".join([*prefix_moves, board.parse_san(word).uci()]))
            except ValueError:
                continue
    assert 0.4 < len(expected) / len(rows) < 0.9
    assert import_games("\n".join(rows), "rows.txt", keep_duplicates=True).moves == expected


def test_invalid_row_does_not_affect_adjacent_rows(import_games):
    imported = import_games("e4 {open\n\nd4 (\nc4 e5 * Nf3\nhello\nNf3}\n1. g3 d5 1-0\n", "rows.txt")
    assert (imported.moves, imported.skipped) == (["g2g3 d7d5"], {"unreadable": 5})


def test_numbered_games_over_several_lines_are_not_rows(import_games):
    assert import_games("1. e4 e5 2. Nf3\nNc6 3. Bb5 Nf6\n4. O-O\n\n1. d4", "games.txt").moves == [RUY_LOPEZ, "d2d4"]
    assert import_games("1. e4 e5 2. Nf3\nNc6", "games.txt").moves == ["e2e4 e7e5 g1f3 b8c6"]
    assert import_games("1. e4 e5\nNf3 Nc6\nd2d4\nBad row", "games.txt").moves == ["e2e4 e7e5", "g1f3 b8c6", "d2d4"]


@pytest.mark.parametrize("workers", [1, 3])
def test_blocks_and_workers_do_not_change_the_corpus(import_games, pgn_games, uci_games, monkeypatch, workers):
    quoted_games = " {\n\n" + '[Event "quoted"]\n\n1. a3 *\n\n' * 30 + "} "
    pgn = "".join(game.replace(" 3.", quoted_games + "3.") + game + '[Event "bad"]\n1. e5 *\n' for game in pgn_games)
    single_block = import_games(pgn)
    monkeypatch.setattr(text, "BLOCK_BYTES", 5000)
    many_blocks = import_games(pgn, workers=workers)
    assert many_blocks.moves == uci_games
    assert (many_blocks.corpus.fingerprint, many_blocks.counts) == (
        single_block.corpus.fingerprint,
        single_block.counts,
    )


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.pgn", '[Event "a"]\n1. e4 {', "x"),
        ("a.pgn", '[Event "', "x"),
        ("a.pgn", '[Event "a"]\n1. e4 ', "("),
        ("a.pgn", '[Event "a"]\n1. e4 * ', "x "),
        ("a.txt", "", "e4 "),
        ("a.csv", "text\n", "e4 "),
        ("a.jsonl", '{"text": "', "e4 "),
    ],
)
def test_game_above_max_game_bytes_is_rejected(import_games, name, start, filler):
    ending = '"}' if name.endswith(".jsonl") else ""
    with pytest.raises(DataError, match="at most 1,048,576 bytes"):
        import_games(start + filler * 1_100_000 + ending, name)


def test_pgn_samples_match_expected_counts_and_python_chess(import_games, shared_directory):
    directory = shared_directory / "data" / "pgn-samples"
    table = re.findall(r"^\| `(.+?\.pgn)` .* \| (\d+) \|$", (directory / "SOURCES.md").read_text(), re.MULTILINE)
    assert len(table) == len(list(directory.glob("*.pgn")))
    for name, legal_count in table:
        imported = import_games(directory / name, keep_duplicates=True)
        assert imported.counts.kept == int(legal_count), name
        if int(legal_count) and "no-blank-line" not in name:  # python-chess requires the blank lines
            with (directory / name).open(encoding="latin-1") as file:
                games = [game for game in iter(lambda: chess.pgn.read_game(file), None) if "FEN" not in game.headers]
            standard_games = [game for game in games if game.headers.get("Variant", "Standard") == "Standard"]
            moves = [" ".join(move.uci() for move in game.mainline_moves()) for game in standard_games]
            assert imported.moves == list(filter(None, moves)), name


def test_real_games_are_all_read_with_their_clocks(import_games, shared_directory):
    imported = import_games(shared_directory / "data" / "lichess" / "blitz-with-clocks.pgn.zst", keep_duplicates=True)
    assert (imported.counts.kept, imported.skipped) == (3299, {})
    assert not np.isnan(imported.games.clocks).any()
    assert len(Games.from_uci(game.split() for game in imported.moves[:200])) == 200
