"""Tables as chess.com, Lichess, Kaggle, pandas and language model projects write them."""

import csv
import io
import json

import chess
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tinychess.errors import DataError
from tinychess.games.reading import json_rows

SAN_GAMES = ["e4 e5 Nf3 Nc6 Bb5", "d4 d5 c4"]
UCI_GAMES = ["e2e4 e7e5 g1f3 b8c6 f1b5", "d2d4 d7d5 c2c4"]
KNIGHT_ODDS_FEN = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/R1BQKBNR w KQkq - 0 1"
UNKNOWN, WHITE_WINS, BLACK_WINS, DRAW = range(4)


def format_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def format_csv(rows):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def format_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), buffer)
    return buffer.getvalue()


def format_arrow(rows, create_writer=pa.ipc.new_stream):
    buffer = io.BytesIO()
    table = pa.Table.from_struct_array(pa.array(rows))
    with create_writer(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def flatten_object(row, prefix=""):
    """Flatten nested objects into dotted keys, as `pandas.json_normalize` does."""
    flat_row = {}
    for key, value in row.items():
        flat_row |= flatten_object(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat_row


FORMATTERS = {
    "a.ndjson": format_jsonl,
    "a.json": lambda rows: json.dumps({"games": rows}),
    "nested.csv": format_csv,
    "flat.csv": lambda rows: format_csv([flatten_object(row) for row in rows]),
    "a.parquet": format_parquet,
    "a.arrow": format_arrow,
    "file.arrow": lambda rows: format_arrow(rows, pa.ipc.new_file),
}


def compute_final_fen(san_moves):
    board = chess.Board()
    for move in san_moves.split():
        board.push_san(move)
    return board.fen()


def get_info(imported, *fields):
    return imported.games.info[list(fields) if len(fields) > 1 else fields[0]].tolist()


def create_lichess_row(index, moves, *, black_title="FM", **fields):
    players = {
        "white": {"user": {"name": "a", "id": "a"}, "rating": 1900 + index},
        "black": {"user": {"name": "b", "id": "b", "title": black_title}, "rating": 1500},
    }
    row = {"id": f"aBcDeFg{index}", "rated": True, "variant": "standard", "speed": "blitz", "perf": "blitz"}
    return row | {"createdAt": 1709661600000, "status": "resign", "players": players, "moves": moves, **fields}


@pytest.mark.parametrize("name", FORMATTERS)
def test_lichess_api_fields_are_read(import_games, name):
    clock = {"initial": 300, "increment": 3}
    rows = [
        create_lichess_row(0, "e4 e5", winner="black", clock=clock, clocks=[30003, 29950, 29000]),
        create_lichess_row(1, "d4", status="outoftime", clock={"initial": 15, "increment": 0}, black_title="BOT"),
        create_lichess_row(2, "c4", status="started", speed="correspondence", daysPerTurn=2, rated=False),
        create_lichess_row(3, "f4", variant="atomic"),
        create_lichess_row(4, "g4", variant="fromPosition", initialFen=KNIGHT_ODDS_FEN),
    ]
    content = FORMATTERS[name](rows)
    imported = import_games(content, name)
    assert imported.skipped == {"variant": 1, "setup_position": 1}
    assert imported.games.info.tolist() == [
        (1900, 1500, 300, 3, BLACK_WINS, 20240305),
        (1901, 1500, 15, 0, DRAW, 20240305),
        (1902, 1500, 0, 0, UNKNOWN, 20240305),
    ]
    assert imported.games.clocks[:2].tolist() == [300.0, 299.5]
    assert import_games(content, name, no_bots=True, rated=True).moves == ["e2e4 e7e5"]
    assert import_games(content, name, terminations=("time_forfeit",)).moves == ["d2d4"]
    assert import_games(content, name, speeds=("correspondence",)).moves == ["c2c4"]


def test_lichess_game_stream_is_read(import_games):
    row = {"id": "aBcDeFgH", "perf": {"name": "Blitz"}, "variant": {"key": "standard"}, "initialFen": "startpos"}
    row |= {"clock": {"initial": 180_000, "increment": 2000}, "white": {"rating": 1700}, "black": {"aiLevel": 3}}
    rows = [row | {"state": {"moves": "e2e4", "status": "resign", "winner": "white"}}]
    rows.append(row | {"id": "hGfEdCbA", "variant": {"key": "antichess"}, "state": {"moves": "d2d4"}})
    imported = import_games(format_jsonl(rows), "a.ndjson")
    assert (imported.games.info.tolist(), imported.skipped) == ([(1700, 0, 180, 2, WHITE_WINS, 0)], {"variant": 1})
    assert import_games(format_jsonl(rows), "a.ndjson", no_bots=True).moves == []


@pytest.mark.parametrize("name", FORMATTERS)
def test_chesscom_fen_is_the_final_position(import_games, name):
    def create_row(moves, white_result, black_result, **fields):
        row = {"pgn": f'[Event "Live Chess"]\n\n{moves}', "fen": compute_final_fen(moves), "time_control": "180+2"}
        row |= {"white": {"rating": 1600, "result": white_result}, "black": {"rating": 1700, "result": black_result}}
        return row | {"rated": True, "rules": "chess", "initial_setup": "", **fields}

    rows = [
        create_row("e4", "timeout", "win"),
        create_row("d4", "agreed", "agreed", rated=False),
        create_row("c4", "win", "resigned", initial_setup=KNIGHT_ODDS_FEN),
        create_row("f4", "win", "resigned", rules="kingofthehill"),
    ]
    imported = import_games(FORMATTERS[name](rows), name)
    assert imported.skipped == {"variant": 1, "setup_position": 1}
    assert imported.games.info.tolist() == [(1600, 1700, 180, 2, BLACK_WINS, 0), (1600, 1700, 180, 2, DRAW, 0)]
    assert import_games(FORMATTERS[name](rows), name, rated=True).moves == ["e2e4"]


def test_fen_column_is_final_only_if_the_moves_reach_it(import_games):
    final_rows = [{"fen": compute_final_fen(moves), "moves": moves} for moves in SAN_GAMES]
    assert import_games(format_csv(final_rows), "a.csv").moves == UCI_GAMES
    start_rows = [{"FEN": KNIGHT_ODDS_FEN, "Moves": "e2e4 e7e5"}, {"FEN": chess.STARTING_FEN, "Moves": "d2d4"}]
    imported = import_games(format_csv(start_rows), "a.csv")
    assert (imported.moves, imported.skipped) == (["d2d4"], {"setup_position": 1})


ROWS = [{"white_elo": 1500 + index, "moves": moves} for index, moves in enumerate(SAN_GAMES)]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS, indent=2),
        "".join(json.dumps(row, indent=2) for row in ROWS),
        format_jsonl([{"games": ROWS[:1]}, {"games": []}, {"games": ROWS[1:]}]),
        format_jsonl(ROWS).replace("\n", ",\n"),
        json.dumps([{"games": [row]} for row in ROWS]),
        json.dumps({"count": 2, "tags": ["a"], "data": {"games": ROWS}}),
        json.dumps({"2024-01": ROWS[:1], "2024-02": ROWS[1:]}),
        json.dumps({"first": ROWS[0], "second": ROWS[1]}),
        json.dumps([f'[WhiteElo "{row["white_elo"]}"]\n\n{row["moves"]}' for row in ROWS]),
        json.dumps([{"headers": {"WhiteElo": row["white_elo"]}, "moves": row["moves"].split()} for row in ROWS]),
        json.dumps([row | {"moves": [{"san": move} for move in row["moves"].split()]} for row in ROWS]),
        json.dumps({key: {index: row[key] for index, row in enumerate(ROWS)} for key in ROWS[0]}),
        json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
        json.dumps({"columns": list(ROWS[0]), "index": [0, 1], "data": [list(row.values()) for row in ROWS]}),
    ],
)
def test_json_layouts_give_the_same_games(import_games, content):
    imported = import_games(content, "a.json")
    assert (imported.moves, imported.skipped, get_info(imported, "white_rating")) == (UCI_GAMES, {}, [1500, 1501])


def test_list_of_move_pairs_is_one_game(import_games):
    assert import_games('{"moves": ["1. d4 d5", "2. c4"]}', "a.json").moves == UCI_GAMES[1:]


def test_long_json_is_parsed_one_game_at_a_time(import_games, uci_games, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_VALUE_LENGTH", 2000)
    monkeypatch.setattr(json_rows, "CHUNK_BYTES", 7)
    rows = [{"name": "é\n", "rating": 1.5e-3, "rated": True, "moves": moves} for moves in uci_games]
    for document in (rows, {"count": 1234567890, "games": rows, "next": None}, dict(enumerate(rows))):
        imported = import_games(json.dumps(document, indent=1), "a.json")
        assert (imported.moves, imported.skipped) == (uci_games, {})
    with pytest.raises(DataError, match="at most 2,000 characters"):
        import_games(json.dumps({"moves": dict(enumerate(uci_games))}), "a.json")


def test_nested_move_column_can_be_named(import_games):
    rows = [{"id": index, "record": {"line": moves}} for index, moves in enumerate(SAN_GAMES)]
    assert import_games(format_jsonl(rows), "a.jsonl", column="record.line").moves == UCI_GAMES


def test_directory_reads_json_games_and_ignores_json_metadata(import_games, tmp_path):
    directory = tmp_path / "archives"
    directory.mkdir()
    documents = {"01.json": {"games": ROWS}, "02.json": {"games": []}, "vocab.json": ["e2e4"], "n.json": {"moves": 9}}
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document))
    imported = import_games(directory)
    assert (imported.moves, imported.skipped) == (UCI_GAMES, {})


@pytest.mark.parametrize(
    ("columns", "expected_result"),
    [
        ({"winner": "White"}, WHITE_WINS),
        ({"winner": "draw", "victory_status": "outoftime"}, DRAW),
        ({"winner": "bo", "white": "Al", "black": "Bo"}, BLACK_WINS),
        ({"winner": "w", "white": "b", "black": "w"}, UNKNOWN),
        ({"winner": "someone"}, UNKNOWN),
        ({"winner": ""}, UNKNOWN),
        ({"winner": "", "end_type": "draw_agreement"}, DRAW),
        ({"victory_status": "outoftime"}, UNKNOWN),
        ({"result": "Black wins"}, BLACK_WINS),
        ({"result": "1-0", "winner": "black"}, UNKNOWN),
    ],
)
def test_result_is_derived_from_columns(import_games, columns, expected_result):
    assert get_info(import_games(format_csv([columns | {"moves": "e4"}]), "a.csv"), "result") == [expected_result]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("increment_code", ["15+10", "1+0"], [(900, 10), (60, 0)]),
        ("time_increment", ["180+0", "0.5+0"], [(10_800, 0), (30, 0)]),
        ("time_control", ["5+3", "30+0"], [(300, 3), (1800, 0)]),
        ("time_control", ["300+3", "180+0"], [(300, 3), (180, 0)]),
    ],
)
def test_time_control_unit_follows_the_column(import_games, column, values, expected):
    rows = [{column: value, "moves": moves} for value, moves in zip(values, SAN_GAMES, strict=True)]
    assert get_info(import_games(format_csv(rows), "a.csv"), "base_seconds", "increment_seconds") == expected


@pytest.mark.parametrize(
    ("column", "ids", "is_game_id"),
    [
        ("id", ["00000001", "00000002"], False),
        ("id", ["20000001", "31415926"], False),
        ("id", ["Magnus99", "hikaru12"], False),
        ("id", ["0f8fad5b-d9cb-469f-a165-70867728950e", "7c9e6679-7425-40de-944b-e07fc1f90ae7"], False),
        ("id", ["TZJHLljE", "TZJHLljE"], False),
        ("game_id", ["game_00001", "game_00002"], False),
        ("GameId", ["00000001", "00000002"], False),
        ("id", ["TZJHLljE", "l1NXvwaE"], True),
        ("game_id", ["TZJHLljE", "l1NXvwaE"], True),
        ("GameId", ["92345671", "81234567"], True),
    ],
)
def test_only_game_ids_make_duplicates(import_games, tmp_path, column, ids, is_game_id):
    directory = tmp_path / "tables"
    directory.mkdir()
    for name, games in {"a.csv": ["e4", "d4"], "b.csv": ["c4", "f4"]}.items():
        rows = [{column: row_id, "moves": moves} for row_id, moves in zip(ids, games, strict=True)]
        (directory / name).write_text(format_csv(rows))
    assert import_games(directory).moves == ["e2e4", "d2d4", "c2c4", "f2f4"][: 2 if is_game_id else 4]


@pytest.mark.parametrize(
    "cells",
    [
        [";1.e4 e5 2.Nf3 Nc6 3.Bb5", ";1.d4 d5 2.c4"],
        [";1.e4 e5 2.Nf3 Nc6 3.Bb5 ;1.d4 d5 2.c4"],
        [f"<|startoftext|>{moves} <|endoftext|>" for moves in SAN_GAMES],
        [f"[BOS] {moves} [EOS]" for moves in UCI_GAMES],
        ["".join(f"<s> {moves} </s> " for moves in SAN_GAMES)],
    ],
)
def test_language_model_markers_are_removed(import_games, cells):
    for name, content in {"a.csv": "\n".join(["transcript", *cells]), "a.txt": "\n".join(cells)}.items():
        imported = import_games(content, name)
        assert (imported.moves, imported.skipped) == (UCI_GAMES, {})


@pytest.mark.parametrize("name", ["a.txt", "a.pgn", "a"])
def test_game_after_semicolon_may_be_wrapped(import_games, name):
    imported = import_games(";1.e4 e5\n2.Nf3 Nc6\n3.Bb5\n\n;1.d4 d5\n2.c4\n", name)
    assert (imported.moves, imported.skipped) == (UCI_GAMES, {})
    assert import_games(';1. e4 is not played here\n[Event "a"]\n\n1. d4 d5 2. c4 *', name).moves == UCI_GAMES[1:]


@pytest.mark.parametrize(
    ("name", "content", "game_count"),
    [
        ("a.txt", ";1.e4 e5\n2.Nf3 Nc6\n3.Bb5", 1),
        ("a.pgn", ";1.e4 e5 2.Nf3\r\nNc6 3.Bb5\r\n;1.d4 d5 2.\r\nc4\r\n", 2),
        ("a.txt", ";1.e4 e5 2.Nf3\nNc6 3.Bb5 ;1.d4\nd5 2.c4", 2),
        ("a.csv", 'transcript\n";1.e4 e5\n2.Nf3 Nc6\n3.Bb5"\n";1.d4 d5\n2.c4"\n', 2),
        ("a.jsonl", json.dumps({"text": ";1.e4 e5\n2.Nf3 Nc6\n3.Bb5"}), 1),
    ],
)
def test_wrapped_training_text_keeps_the_moves_after_its_first_line(import_games, name, content, game_count):
    imported = import_games(content, name)
    assert (imported.moves, imported.skipped) == (UCI_GAMES[:game_count], {})


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (["05/03/2024", "16/03/2024"], [20240305, 20240316]),
        (["3/5/2024 18:00", "3/16/2024 9:30"], [20240305, 20240316]),
        (["5 Mar 2024", "1 May 2024"], [20240305, 20240501]),
        (["45356", "45367"], [20240305, 20240316]),
        (["1709596800000", "1710547200000"], [20240305, 20240316]),
        (["20240305", "2024"], [20240305, 20240000]),
        (["05/03/2024", "06/03/2024"], [0, 0]),
    ],
)
def test_date_format_is_inferred_unless_ambiguous(import_games, dates, expected):
    rows = [{"date": date, "moves": moves} for date, moves in zip(dates, SAN_GAMES, strict=True)]
    assert get_info(import_games(format_csv(rows), "a.csv"), "date") == expected


def test_title_line_is_removed_and_pgn_comment_is_kept(import_games):
    cells = ["Stockfish 0 vs. Stockfish 3\n\n1.e4 e5 2.Nf3 Nc6 3.Bb5", "1. d4 d5 ;1. e4 is sharper\n2. c4"]
    assert import_games(format_csv([{"transcript": cell} for cell in cells]), "a.csv").moves == UCI_GAMES


@pytest.mark.parametrize(("name", "header"), [("a.csv", "transcript\n"), ("a.txt", "")])
def test_last_game_of_fixed_length_row_is_skipped(import_games, name, header):
    rows = [";1.e4 e5 2.Nf3 Nc6 3.Bb5;1.c4 e5 2.Nc3 ", ";1.d4 d5 2.c4;1.f4 d5 2.Nf3 Nf6 3.e3 g6", ";1.g3"]
    imported = import_games(header + "\n".join(rows), name)
    assert (imported.moves, sum(imported.skipped.values())) == ([*UCI_GAMES, "g2g3"], 2)
