"""The puzzle suites: the reader of Lichess's CSV, the rule for a solution, and the puzzle rating."""

import gzip
import json
import random
from types import SimpleNamespace

import chess
import numpy as np
import pytest
from eval_models import call_main, get_trained_model, write_builtin_entry

from tinychess.api.evaluate import evaluate
from tinychess.errors import TinychessError
from tinychess.evaluation.puzzle_file import is_puzzle_file, read_puzzles
from tinychess.evaluation.puzzles import ask_puzzles, summarize_puzzles
from tinychess.inference.position_analysis import FirstTry
from tinychess.play.player import Player

HEADER = "PuzzleId,FEN,Moves,Rating,RatingDeviation,Popularity,NbPlays,Themes,GameUrl,OpeningTags"
# After Black's move, either rook mates on the last rank.
MATE_FEN = "6k1/2p2ppp/8/8/8/8/8/R3R1K1 b - - 0 1"
MATE_ROW = f"00001,{MATE_FEN},c7c6 a1a8,612,75,90,100,backRankMate mateIn1,https://example.org/1,"
LINE_ROW = f"00002,{MATE_FEN},h7h6 a1a8 g8h7 e1e7,1850,75,90,100,short,https://example.org/2,"


def write_lines(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return str(path)


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER}\n{MATE_ROW}\n".encode(),
        f"{MATE_ROW}\n".encode(),
        gzip.compress(f"{HEADER}\r\n\r\n{MATE_ROW}".encode("utf-8-sig")),
        f"My puzzles\n{HEADER.upper()}\n{MATE_ROW}\n".replace(",", ";").encode("utf-16"),
    ],
    ids=["published", "no header", "compressed", "spreadsheet"],
)
def test_reader_accepts_the_published_layouts(tmp_path, content):
    (tmp_path / "puzzles").write_bytes(content)
    assert is_puzzle_file(str(tmp_path / "puzzles"))
    (puzzle,) = read_puzzles([str(tmp_path / "puzzles")], 10, 0)
    assert (puzzle.fen, puzzle.moves, puzzle.rating) == (MATE_FEN, ("c7c6", "a1a8"), 612)
    assert (puzzle.themes, puzzle.history) == (("backRankMate", "mateIn1"), None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (f"{MATE_FEN},c7c6 a1b8,600,", "line 2: 'a1b8' in Moves is not a legal move"),
        (f"{MATE_FEN},c7c6,600,", "end with the solver's"),
        (f"{MATE_FEN},c7c6 a1a8,nan,", "Rating must be a number"),
        (f"{MATE_FEN},c7c6 a1a8,1.828,", "Rating must be a number"),
        (f"{MATE_FEN},c7c6 a1a8,600,e2e4", "History does not lead"),
        ("8/8/8/8/8/8/8/8 w - - 0 1,c7c6 a1a8,600,", "not valid"),
        ("oops", "is not a FEN"),
        ("", "no puzzle"),
    ],
)
def test_reader_names_the_line_of_an_invalid_puzzle(tmp_path, row, message):
    with pytest.raises(TinychessError, match=message):
        read_puzzles([write_lines(tmp_path / "a.csv", "FEN,Moves,Rating,History", row)], 10, 0)


def test_larger_sample_extends_a_smaller_one_and_a_truncated_file_is_refused(tmp_path):
    rows = [f"{MATE_FEN[:-1]}{number},c7c6 a1a8,{number}" for number in range(1, 3001)]
    path = write_lines(tmp_path / "a.csv", "FEN,Moves,Rating", *rows)
    small, large, other = (
        {puzzle.rating for puzzle in read_puzzles([path], count, seed)} for count, seed in ((20, 0), (50, 0), (20, 1))
    )
    assert small < large
    assert other != small
    assert min(large) < 500 and max(large) > 2500
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress((tmp_path / "a.csv").read_bytes())[:-100])
    with pytest.raises(TinychessError, match="truncated"):
        read_puzzles([str(tmp_path / "a.csv.gz")], 20, 0)
    assert len(read_puzzles([str(tmp_path / "a.csv.gz")], 20, 0, allow_truncated=True)) == 20


@pytest.mark.parametrize(
    ("moves", "expected_solved", "expected_first"),
    [
        (["a1a8", "a1a8", "e1e7"], [True, True], [True, True]),
        (["e1e8", "a1a8", "e1e8"], [True, False], [True, True]),
        (["a1a7", "e1e8", "e1e7"], [False, False], [False, False]),
    ],
)
def test_puzzle_needs_every_move_or_any_mate(tmp_path, moves, expected_solved, expected_first):
    analyses = [
        SimpleNamespace(best_move=chess.Move.from_uci(move), first_try=FirstTry(move, None, True)) for move in moves
    ]
    analyser = SimpleNamespace(analyse_positions=lambda boards, details: analyses)
    answers = ask_puzzles(analyser, read_puzzles([write_lines(tmp_path / "a.csv", MATE_ROW, LINE_ROW)], 10, 0))
    assert answers.is_solved.tolist() == expected_solved
    assert answers.is_first_move_right.tolist() == expected_first


def test_puzzle_rating_recovers_a_simulated_players():
    generator = np.random.default_rng(0)
    ratings = generator.uniform(600, 2600, 500)
    probabilities = 1 / (1 + 10 ** ((ratings - 1700) / 400))
    groups = [summarize_puzzles(ratings, generator.random(500) < probabilities) for _ in range(100)]
    assert np.mean([group.rating for group in groups]) == pytest.approx(1700, abs=10)
    assert np.mean([low < 1700 < high for low, high in (group.rating_interval for group in groups)]) >= 0.9
    unsolved = summarize_puzzles(ratings, np.zeros(500, bool))
    assert (unsolved.rating, unsolved.rating_interval[0]) == (None, None)


def write_puzzles_with_history(path, player):
    """The solution of each even puzzle is the player's move, and that of each odd one is another move."""
    generator = random.Random(0)
    rows = []
    for index in range(10):
        board = chess.Board()
        for _ in range(4 + index):
            fen = board.fen()
            board.push(generator.choice(list(board.legal_moves)))
        *history, last_move = map(chess.Move.uci, board.move_stack)
        solution = list(player.probabilities(board))[index % 2]
        rows.append(f"{fen},{last_move} {solution},{1000 + 500 * (index % 2)},theme{index % 2},{' '.join(history)}")
    return write_lines(path, "FEN,Moves,Rating,Themes,History", *rows)


def test_eval_reports_by_rating_and_theme(tmp_path, monkeypatch, capsys):
    entry = write_builtin_entry(tmp_path / "entry", "square-pair")
    path = write_puzzles_with_history(tmp_path / "a.csv", Player(*get_trained_model("square-pair")))
    arguments = ["eval", entry, "--suite", "puzzles", "--data", path]
    outputs = ["--report", tmp_path / "a.html", "--csv", tmp_path / "scores.csv"]
    status, output, _ = call_main(monkeypatch, capsys, *arguments, *outputs, "--json")
    figures = json.loads(output)["suites"]["puzzles"]
    assert (status, figures["puzzles"], figures["solved"], figures["from_fen"]) == (0, 10, 5, 0)
    assert figures["puzzle_rating"] == pytest.approx(1250)
    assert {name: group["solved"] for name, group in figures["by_rating"].items()} == {"1000-1199": 5, "1400-1599": 0}
    assert {name: group["solved"] for name, group in figures["by_theme"].items()} == {"theme0": 5, "theme1": 0}
    assert "puzzles by theme" in (tmp_path / "a.html").read_text()
    (failure,) = evaluate([entry], suites=["puzzles-fen"], data=[path]).failed
    assert "cannot read a set-up position" in failure.error
    with pytest.raises(TinychessError, match="Add --suite puzzles"):
        evaluate([entry], suites=["diverse"], data=[path])
    with pytest.raises(TinychessError, match="columns FEN, Moves and Rating"):
        evaluate([entry], suites=["puzzles"], data=[write_lines(tmp_path / "b.csv", "a,b", "1,2")])
