"""`tinychess analyse` and its Python function."""

import io
import json
import math

import chess
import chess.pgn
import pytest
from eval_models import call_main, write_builtin_entry
from play_support import get_value_model

import tinychess
from tinychess.submission.model_files import write_model_files

FEN = "4k3/8/8/8/8/8/4P3/4K2R b K - 0 30"
PGN = f"""[White "H\xfcbner\x1b[2J"]

1. f3 {{weak}} e5 (1... d5) 2. g4 $4 Qh4# 0-1

[White "B"]

1. e5 *

[FEN "{FEN}"]

30... Kd7 *
""".encode("latin-1")


@pytest.fixture(scope="module")
def value_entry(tmp_path_factory):
    directory = tmp_path_factory.mktemp("analyse") / "value"
    write_model_files(*get_value_model(), directory)
    return directory


def test_json_and_annotated_pgn_hold_the_players_probabilities(value_entry, tmp_path, monkeypatch, capsys):
    (tmp_path / "in.pgn").write_bytes(PGN)
    arguments = value_entry, tmp_path / "in.pgn", "--json", "--pgn", tmp_path / "out.pgn", "--rating", 1900, "--top", 2
    status, output, error = call_main(monkeypatch, capsys, "analyse", *arguments)
    result = json.loads(output)
    assert status == 0
    assert "game 2 (line 5): 1.e5 is not legal." in error
    assert (result["game_count"], result["position_count"], len(result["skipped"])) == (2, 7, 1)
    assert [position["value"] for position in result["games"][0]["positions"]][-1] == 0
    position = result["games"][1]["positions"][0]
    player = tinychess.load(value_entry)
    expected = player.probabilities(FEN, rating=1900)
    assert (position["move_number"], position["turn"]) == (30, "black")
    assert [move["uci"] for move in position["top"]] == [move.uci() for move in expected][:2]
    assert position["played"]["probability"] == pytest.approx(expected[chess.Move.from_uci("e8d7")], abs=1e-5)
    (analysis,) = player.analyser.analyse_positions([chess.Board(FEN)], 1900)
    assert position["value"] == pytest.approx(1 - analysis.expected_score, abs=1e-5)

    text = (tmp_path / "out.pgn").read_text("latin-1")
    for original_text in ("H\xfcbner", "weak", "1... d5", "$4"):
        assert original_text in text
    file = io.StringIO(text)
    assert chess.pgn.read_game(file).end().board().is_checkmate()
    node = chess.pgn.read_game(file).end()
    assert f"played {position['played']['probability']:.1%}" in str(node.parent)
    white_score = result["games"][1]["positions"][1]["value"]
    assert node.eval().white().score() == pytest.approx(200 * math.log(white_score / (1 - white_score)), abs=1)


def test_the_table_omits_what_a_model_lacks_and_shows_names_as_text(tmp_path, monkeypatch, capsys):
    (tmp_path / "in.pgn").write_bytes(PGN)
    entry = write_builtin_entry(tmp_path / "plain")
    status, output, error = call_main(monkeypatch, capsys, "analyse", entry, tmp_path / "in.pgn")
    assert status == 0
    assert "2... Qh4#" in output
    assert "score" not in output
    assert "\x1b" not in output
    assert "cannot read a set-up position" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["e4 e4"], "'e4' is not a legal move"),
        ([""], "has no game"),
        (["missing.pgn"], "No such file"),
        (["in.pgn", "--pgn", "in.pgn", "--force"], "is the input"),
        (["e4", "--pgn", "in.pgn"], "already exists"),
        (["in.pgn", "--pgn", "out.pgn", "--strict"], "1.e5 is not legal"),
        (["e4", "--top", "-1"], "--top"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(arguments, message, value_entry, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.pgn").write_bytes(PGN)
    status, output, error = call_main(monkeypatch, capsys, "analyse", value_entry, *arguments)
    assert (status, output, error.count("\n")) == (1, "", 1)
    assert message in error
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [PGN]


def test_the_python_function_takes_a_board(value_entry):
    (game,) = tinychess.analyse(value_entry, chess.Board(FEN), top=256)["games"]
    assert game["fen"] == FEN
    assert sum(move["probability"] for move in game["positions"][0]["top"]) == pytest.approx(1)
