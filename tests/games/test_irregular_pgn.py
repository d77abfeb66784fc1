"""PGN as people type it, as word processors change it, and as interrupted writers leave it."""

import re

import chess
import numpy as np
import pytest

from tinychess.errors import DataError
from tinychess.games.filters import Filters
from tinychess.games.reading import text
from tinychess.games.reading.time_controls import parse_time_control

RUY_LOPEZ = "e2e4 e7e5 g1f3 b8c6 f1b5 g8f6 e1g1"
FIRST_GAME = '[Event "a"]\n[Result "1-0"]\n\n1. c4 c5 1-0\n\n'
LAST_GAME = '[Event "Rated c"]\n[Result "0-1"]\n\n1. d4 {note} d5 0-1\n'
KNIGHT_ODDS = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/R1BQKBNR w KQkq - 0 1"


def parse_games(pgn):
    """Return the records of the games that the parser keeps, without writing a corpus."""
    batches = text.parse_text("games.pgn", [pgn.encode()], text.Layout.PGN, Filters(), 1)
    return np.concatenate([batch.records[(batch.statuses == 0) & (batch.records["plies"] > 0)] for batch in batches])


@pytest.mark.parametrize(
    "movetext",
    [
        "1. e4↑ e5 → 2. Nf3□ Nc6⇆ 3. Bb5!⩲ Nf6 ⨀ ○ ⊕ ⟳ 4. O-O† =/∞ +\u2212 1-0",
        "1. e4‼ e5⁈ 2. Nf3² Nc6 µ 3. Bb5 -> Nf6 <=> 4. O-O [] +\u2014 1-0",
        "1. e2\u2014e4 e5 2. Nf3 Nc6 3. Bb5 Nf6 4. 0\u20140 1\u20140",
        "1. e4 e5 2. Nf3 Nc6 3. Bb5 Nf6 4. O--O 1 \u2014 0",
        "1. e4 e5 2. Nf3 ± Nc6 3. Bb5 Nf6 4. O\u2014O 1\u20130".encode("cp1252"),
        "1. e4N e5 N 2. Nf3!N Nc6N! 3. Bb5 N Nf6TN 4. O-ON TN 1-0",
        "1. e4 e5 2. nf3 nc6 3. bb5 ng8-f6 4. o-o 1-0",
        "1. E4 E5 2. NF3 NC6 3. BB5 NF6 4. O-O 1-0",
        "E2E4 E7E5 G1F3 B8C6 F1B5 G8F6 E1G1 1-0",
    ],
)
def test_irregular_movetext_gives_the_same_game(import_games, movetext):
    imported = import_games(movetext)
    assert (imported.moves, imported.skipped) == ([RUY_LOPEZ], {})
    assert imported.games.info["result"].tolist() == [1]


@pytest.mark.parametrize(
    ("movetext", "expected"),
    [
        ("1. e4 e5 2. bc4", "f1c4"),
        ("1. e4 d5 2. e4\xd7d5", "e4d5"),
        ("1. e4 c5 2. b3 c4 3. bxc4", "b3c4"),
        ("1. e4 c5 2. b3 c4 3. Nf3 h6 4. bxc4", "b3c4"),
        ("1. e4 c5 2. b3 c4 3. nf3 h6 4. bxc4", "ambiguous_move"),
        ("1. e4 c5 2. b3 c4 3. bxc4 nf6", "ambiguous_move"),
        ("1. E4 C5 2. B3 C4 3. BXC4", "ambiguous_move"),
        ("1. e4 c5 2. Nf3 c4 3. bxc4", "illegal_move"),
        ("1. e4 h6 2. b4 h5 3. bb5", "f1b5"),
        ("1. e4 e5 2. sf3", "unreadable"),
        ("1. e4 e5 2. Dh5", "unreadable"),
        ("1. e4 Nf6 2. N f3", "unreadable"),
        ("e4 e5 N f3 N c6", "unreadable"),
        ("1. e4 \u2014 2. d4", "null_move"),
        ("1. e4=N", "illegal_move"),
        ("1. h4 g5 2. hxg5 h6 3. gxh6 Nf6 4. h7 Rg8N 5. hxg8N", "h7g8n"),
        ("1. h4 g5 2. hxg5 h6 3. gxh6 Nf6 4. h7 Rg8 5. hxg8=QN", "h7g8q"),
    ],
)
def test_context_decides_the_last_move_or_the_skip_reason(import_games, movetext, expected):
    imported = import_games(movetext)
    assert [*(moves.split()[-1] for moves in imported.moves), *imported.skipped] == [expected]


def test_lower_case_games_are_read_unless_python_chess_finds_two_moves(import_games, final_boards, uci_games):
    rows = []
    expected = []
    for final_board, moves in zip(final_boards, uci_games, strict=True):
        board = chess.Board()
        words = []
        is_ambiguous = False
        for move in final_board.move_stack:
            words.append(board.san(move).lower())
            if re.fullmatch(r"bx?[ac][2-7][+#]?", words[-1]):
                candidates = board.generate_legal_moves(
                    board.bishops | board.pawns & chess.BB_FILE_B, 1 << move.to_square
                )
                is_ambiguous |= len({board.piece_type_at(candidate.from_square) for candidate in candidates}) > 1
            board.push(move)
        if any(re.match(r"b[1-8]x?[a-h]", word) for word in words):  # `B5c3` in lower case is a UCI move
            continue
        rows.append(" ".join(words))
        expected += [] if is_ambiguous else [moves]
    imported = import_games("\n".join(rows), "rows.txt")
    assert imported.moves == expected
    assert imported.skipped == {"ambiguous_move": len(rows) - len(expected)}


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["1:0", "1 - 0", "1.0-0.0", "1--0"], 1),
        (["0:1", "0 : 1", "0.0-1.0", "0\u20141"], 2),
        (["0.5-0.5", "0,5-0,5", "0.5:0.5", "0.5 - 0.5", "½ - ½", "½:½", "1/2"], 3),
    ],
)
def test_result_spellings_are_read_as_markers_and_as_tags(spellings, expected):
    pgn = "".join(f'[Result "{spelling}"]\n1. e4\n\n[Event "b"]\n1. e4 {spelling}\n\n' for spelling in spellings)
    assert parse_games(pgn)["info"]["result"].tolist() == [expected] * 2 * len(spellings)


def test_unreadable_and_contradictory_results_are_counted(import_games):
    imported = import_games(
        '[Result "1"]\n1. e4\n\n[Result "1-0"]\n1. d4 0-1\n\n[Result "Draw"]\n1. c4\n\n[Result "?"]\n1. f4'
    )
    assert imported.games.info["result"].tolist() == [0, 0, 3, 0]
    assert imported.counts.unread == {"unread_result": 2}


@pytest.mark.parametrize(
    "template",
    [
        "[{name} {value}]",
        '[{name}"{value}"]',
        '[{name}{value}"]',
        '[{name} "{value}]',
        "[{name} \"{value}']",
        "[{name} '{value}']",
        '[{name} ""{value}""]',
        '[{name} \\"{value}\\"]',
        '[{name}: "{value}"]',
        "[{name}={value}]",
        '[{name} "{value}"',
        '[{name} "{value}',
        '{name} "{value}"]',
        "{name}: {value}",
        '[{name}\n"{value}"]',
        "[{name}\n{value}]",
        '[\n{name} "{value}"\n]',
        '[{name} "{value}"]]',
    ],
)
def test_malformed_tags_keep_their_values_and_their_game(import_games, template):
    def format_game(movetext, **tags):
        header = "\n".join(template.format(name=name, value=value) for name, value in tags.items())
        return f'[Event "b"]\n[BlackElo "1700"]\n{header}\n[ECO "A00"]\n\n{movetext} *\n\n'

    pgn = format_game("1. e4", WhiteElo=1900, Board=3, TimeControl="40/5400:1800", Variant="Standard")
    pgn += format_game("1. e3", Variant="Antichess") + format_game("1. g3", FEN=KNIGHT_ODDS)
    imported = import_games(pgn)
    assert (imported.moves, imported.skipped) == (["e2e4"], {"setup_position": 1, "variant": 1})
    assert imported.games.info.tolist() == [(1900, 1700, 5400, 0, 0, 0)]


def test_tag_names_with_spaces_and_wrapped_values_are_read(import_games):
    fen = chess.STARTING_FEN.replace(" ", "\n", 1)
    header = f'[White Elo "1900"]\n[Event Date "2020"]\n[Black Elo 1700]\n[Player 1 "a [b] c"]\n[FEN "{fen}"]\n'
    imported = import_games(
        f'[Event Open]\n{header}[Opening "Sicilian [B20],\nopen"]\n1. e4 *\n[Event Open]\n1. d4 *', "a.txt"
    )
    assert (imported.moves, imported.skipped) == (["e2e4", "d2d4"], {})
    assert imported.games.info.tolist()[0] == (1900, 1700, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("line", "expected"), [("A fine game\nby Ann\n", ["e2e4"]), ('"quoted"', []), ("-----", ["e2e4"]), ("12:30", [])]
)
@pytest.mark.parametrize("following_tags", ["", '[ECO "A00"]\n'])
def test_text_in_a_header_does_not_separate_the_moves_from_their_tags(import_games, line, following_tags, expected):
    template = '[Event "b"]\n[Variant "{}"]\n' + f"{line}\n{following_tags}\n"
    imported = import_games(template.format("Antichess") + "1. e3 *\n\n" + template.format("Standard") + "1. e4 *\n")
    assert (imported.moves, imported.counts.read) == (expected, 2)


@pytest.mark.parametrize("annotation", ["[Bc4 is better]", '[1"]'])
def test_bracketed_annotation_does_not_end_a_game(import_games, annotation):
    imported = import_games(f'[Event "b"]\n1. e4 e5\n\n{annotation}\n\n2. Nf3 *\n\n' + LAST_GAME)
    assert (imported.moves, imported.skipped) == (["d2d4 d7d5"], {"unreadable": 1})


@pytest.mark.parametrize("suffix", ["", "\n", LAST_GAME, "\n" + LAST_GAME])
def test_game_truncated_at_any_byte_is_skipped_without_affecting_adjacent_games(suffix):
    header = '[Event "b"]\n[Result "1-0"]\n[WhiteElo "2400"]\n[TimeControl "60+0"]\n\n'
    game = header + "1. e4 {[%clk 0:01:00]} e5 (1... c5) 2. Nf3 Nc6 3. Bb5 $1 Nf6 4. O-O 1-0"
    expected = parse_games(FIRST_GAME + suffix)
    for length in range(len(game)):
        assert parse_games(FIRST_GAME + game[:length] + suffix).tolist() == expected.tolist(), game[:length]


@pytest.mark.parametrize(
    ("pgn", "expected_plies"),
    [
        ('[Result "1-0"]\n1. e4 e5\n[Result "0-1"]\n1. d4', [2, 1]),
        (FIRST_GAME + '[Result "1-0"]\n1. e4 e5 2. d4\n\n' + LAST_GAME, [2, 3, 2]),
        (FIRST_GAME + '[Result "0-1"]\n1. f3 e5 2. g4 Qh4#', [2, 4]),
        (FIRST_GAME + '[Result "1-0"]\n[PlyCount "3"]\n1. e4 e5 2. d4', [2, 3]),
        ('[PlyCount "30"]\n1. e4 e5 2. d4 *', [3]),
        ('[PlyCount "30"]\n1. e4 e5 2. d4\n\n' + LAST_GAME, [2]),
        ("1. e4 e5 1-0\n1. d4\n1. c4 c5 2. g3 0-1\n1. f4", [2, 1, 3]),
    ],
)
def test_missing_marker_needs_other_evidence_of_truncation(pgn, expected_plies):
    assert parse_games(pgn)["plies"].tolist() == expected_plies


def test_truncation_is_reported_and_detected_across_blocks(import_games, monkeypatch):
    pgn = FIRST_GAME + '[Event "b"]\n[Result "1-0"]\n\n1. e4 e5 2. Nf3'
    monkeypatch.setattr(text, "BLOCK_BYTES", len(FIRST_GAME) - 1)
    assert import_games(pgn).skipped == {"truncated": 1}
    with pytest.raises(DataError, match=r"game 2 \(line 6\): It is truncated: it stops after 3 plies"):
        import_games(pgn, strict=True)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_clock_is_parsed_across_a_line_wrap_and_a_block_boundary_at_any_byte(monkeypatch, line_ending):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1)
    comment = "{ [%eval 0.2] [%clk 0:12:57.7] }"
    for offset in range(len(comment)):
        for remainder in (comment[offset:], comment[offset:].lstrip()):
            blocks = [f"1. e4 {comment[:offset]}{line_ending}".encode(), f"{remainder} e5\n".encode()]
            layout = text.detect_layout(b"".join(blocks), ".txt" if offset else ".pgn")
            batch = next(text.parse_text("games", blocks, layout, Filters(), 1))
            assert (len(batch.moves), batch.clocks[0]) == (2, 7777), blocks


TIME_CONTROLS = {
    (5400, 30): "5400+30|40/5400+30:1800+30|5400/40+30:1800+30|90min+30sec|90 minutes +30 seconds increment|"
    "90'+30\\\"|90'+30''|1h30m + 30s|1h 30min+30|1.5 hours + 30 sec|1,5 h + 30 s|1:30:00+30|G/90+30|G/90; +30|"
    "G90 inc 30|40/90, SD30; +30|5400+30s|90 min/40 moves + 30 min + 30 sec/move|Classical: 90 mins + 30 secs|"
    "90 minutes for 40 moves, then 30 minutes, with 30 seconds per move from move 1",
    (7200, 0): "7200/40:3600|40/7200:20/3600:900+30|2 hours|120 Mins.|40 moves in 2 hours|Game in 120|G/120;d5|"
    "40/120, SD/60 d10|120 min + 5 sec delay|120 min/40 moves + 15 min + 30 sec/move from move 41",
    (300, 0): "300|*300|5 mins|5m|5'|5:00|300 sec|5 min (blitz)|40/300",
    (180, 2): "180 + 2|3 min + 2|3+2 min|3m+2s",
    (90, 30): "90s+30s",
    (60, 30): "60+30",
    (15, 0): "15+0",
    (10, 0): "10+0.1|10|40/10",
}
AMBIGUOUS_TIME_CONTROLS = "3+2|10+0|90+30|90/40|5/3|40/90+30|40/120:60|1:30|1h+30|2 min 30 sec|30 sec/move|5 0|Blitz"


def test_time_controls_are_read_or_rejected_as_ambiguous():
    expected = {value: (*seconds, False) for seconds, values in TIME_CONTROLS.items() for value in values.split("|")}
    expected |= {"3|2": (180, 2, False), "15 | 10": (900, 10, False), "0.5|0": (30, 0, False), "300|2": None}
    expected |= dict.fromkeys(["-", "1/259200", "1 in 3 days", "3 days per move", "Correspondence"], (0, 0, True))
    expected |= dict.fromkeys([*AMBIGUOUS_TIME_CONTROLS.split("|"), "9999999 hours"])
    assert {value: parse_time_control(value.encode(), has_game_id=False) for value in expected} == expected


def test_game_id_makes_a_bare_time_control_seconds(import_games):
    site = '[Site "https://lichess.org/abcd1234"]'
    imported = import_games(
        f'[TimeControl "90+30"]{site} 1. e4 *\n[TimeControl "90+30"] 1. d4 *\n[TimeControl "5\'"] 1. c4 *'
    )
    assert imported.games.info["base_seconds"].tolist() == [90, 0, 300]
    assert imported.counts.unread == {"unread_time_control": 1}
