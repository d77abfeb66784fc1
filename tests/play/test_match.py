"""Matches, replayed from their PGN."""

import gzip
import json
import re
import shlex
import shutil
import sys

import chess.pgn
import numpy as np
import plain_arena
import pytest
from eval_models import call_main, get_trained_model, write_builtin_entry
from support import write_pgn

import tinychess
from tinychess.api.match_openings import read_opening_book
from tinychess.errors import TinychessError
from tinychess.play.match import compute_standing
from tinychess.play.match_ladder import estimate_ratings
from tinychess.play.match_players import Anchor, split_command
from tinychess.play.pgn_output import PgnOutput

STOCKFISH = shutil.which("stockfish") or shutil.which("stockfish", path="/usr/games")
# Plays its first legal move. In its third game it executes `sys.argv[1]` instead.
ENGINE_SOURCE = """
import sys, chess
game_count = 0
for words in map(str.split, sys.stdin):
    game_count += words[0] == "ucinewgame"
    if words[0] == "position":
        board = chess.Board()
        for move in words[3:]:
            board.push_uci(move)
    if words[0] == "go":
        exec(sys.argv[1]) if game_count == 3 else print("bestmove", next(iter(board.legal_moves)))
    print({"uci": "uciok", "isready": "readyok"}.get(words[0], ""), flush=True)
"""


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_games(path):
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        return list(iter(lambda: chess.pgn.read_game(file), None))


def test_the_result_matches_the_written_games():
    result = tinychess.match("arena", "random", games=6, seed=3)
    games = read_games(result["pgn"])
    assert [game.headers["White"] for game in games] == ["arena", "random"] * 3
    openings = [tuple(game.mainline_moves())[:4] for game in games]
    assert openings[::2] == openings[1::2]
    assert len(set(openings)) == 3
    first_player_wins = []
    for index, game in enumerate(games):
        outcome = game.end().board().outcome(claim_draw=True)
        assert not game.errors
        assert outcome.result() == game.headers["Result"]
        first_player_wins.append(None if outcome.winner is None else outcome.winner == (index % 2 == 0))
    assert result["wins"] == first_player_wins.count(True)
    assert result["draws"] == first_player_wins.count(None)
    assert result["losses"] == first_player_wins.count(False)
    assert result["wins"] > result["losses"]
    repeated = tinychess.match("arena", "random", games=6, seed=3)
    assert repeated["pgn"] != result["pgn"]
    assert list(map(str, read_games(repeated["pgn"]))) == list(map(str, games))


def test_elo_and_its_interval_on_hand_worked_scores():
    three_in_four = compute_standing([1, 1, 1, 0] * 25)
    assert three_in_four["elo"] == pytest.approx(190.85, abs=0.01)
    assert three_in_four["score_interval"] == pytest.approx([0.643, 0.827], abs=0.001)  # wider than on 100 games
    assert compute_standing([0.5] * 10)["elo"] == 0
    correlated = compute_standing([1, 1, 0, 0] * 25)  # each opening decides both games, so the sample size is 50
    assert correlated["score_interval"] == pytest.approx([0.365, 0.635], abs=0.002)
    all_losses = compute_standing([0] * 10)
    assert all_losses["elo"] is None
    assert all_losses["elo_interval"][0] is None
    assert all_losses["score_interval"] == pytest.approx([0, 0.4345], abs=1e-4)  # Wilson's, on 5 openings


@pytest.mark.parametrize("pair_count", [1, 50])
def test_an_interval_at_either_extreme_counts_pairs(pair_count):
    lower_bound = pair_count / (pair_count + 1.959964**2)  # Wilson's, with no failure
    assert compute_standing([1, 1] * pair_count)["score_interval"] == pytest.approx([lower_bound, 1])
    assert compute_standing([0, 0] * pair_count)["score_interval"] == pytest.approx([0, 1 - lower_bound])


def test_repeated_games_do_not_narrow_the_interval():
    short, repeated = (tinychess.match("arena", "arena", games=count, opening_plies=0) for count in (2, 9))
    assert np.ptp(repeated["score_interval"]) == pytest.approx(np.ptp(short["score_interval"]), abs=0.02)


def test_concurrent_matches_write_separate_files():
    results = []

    def run_second_match(board):
        if not results:
            results.append(tinychess.match("random", "random", games=3))
        return next(iter(board.legal_moves))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("tinychess.arena.opponent.choose_opponent_move", run_second_match)
        results.append(tinychess.match("arena", "random", games=2))
    assert [(result["pgn"], len(read_games(result["pgn"]))) for result in results] == [
        ("match-1.pgn", 3),
        ("match-2.pgn", 2),
    ]


def test_concurrent_outputs_never_mix_in_a_named_file(tmp_path):
    first = PgnOutput("a.pgn", "match")
    second = PgnOutput("a.pgn", "match")
    first.append_text("first")
    with pytest.raises(TinychessError, match="already exists"):
        second.append_text("second")
    PgnOutput("a.pgn", "match", force=True).append_text("forced")
    with pytest.raises(TinychessError, match="changed by another command"):
        first.append_text("first")
    assert (tmp_path / "a.pgn").read_text() == "forced"


def test_an_engine_command_keeps_its_backslashes():
    command = r'"C:\Program Files\sf.exe" --net \\host\nets\#1.nnue'
    assert split_command(command) == [r"C:\Program Files\sf.exe", "--net", r"\\host\nets\#1.nnue"]


def test_illegal_first_choices_match_the_arenas(tmp_path):
    entry_directory = write_builtin_entry(tmp_path / 'x"]\n[Result "1-0', "square-pair")
    result = tinychess.match(entry_directory, "arena", games=1, opening_plies=0)
    (game,) = read_games(result["pgn"])
    assert len(game.headers) == 7
    assert game.headers["White"].endswith("x'] [Result '1-0")
    boards = [node.parent.board() for node in game.mainline() if node.ply() % 2]
    is_illegal = [plain_arena.request_move(*get_trained_model("square-pair"), board)[1] > 0 for board in boards]
    summary = result["players"][0]
    assert summary["moves"] == len(boards)
    assert summary["illegal_first_choices"] == sum(is_illegal)
    assert 0 < sum(is_illegal) < len(boards)


@pytest.mark.skipif(not STOCKFISH, reason="stockfish is not installed")
def test_stockfish_beats_a_random_mover(run_cli):
    process = run_cli("match", "stockfish:skill=5,depth=4", "random", "--games", 2, "--json", "--pgn", "games/a.pgn")
    assert process.returncode == 0
    assert json.loads(process.stdout)["wins"] == len(read_games("games/a.pgn")) == 2
    with pytest.raises(TinychessError, match="refused its settings"):
        tinychess.match("stockfish:skill=99", "random")


@pytest.mark.parametrize("fault", ["sys.exit(3)", "print('bestmove a1h8')", "print('bestmove (none)')"])
def test_a_failing_engine_is_named_and_the_finished_games_are_saved(fault, tmp_path, run_cli):
    (tmp_path / "engine.py").write_text(ENGINE_SOURCE)
    process = run_cli("match", "random", f"uci:{shlex.join([sys.executable, 'engine.py', fault])}:ms=5", "--json")
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "engine.py" in process.stderr
    assert json.loads(process.stdout)["games"] == len(read_games("match-1.pgn")) == 2


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ("uci:no-such-engine", {}, "There is no program"),
        (f"uci:{shlex.quote(sys.executable)} -c pass", {}, "did not start"),
        ("uci:", {}, "not a command"),
        ("missing", {}, "not a directory"),
        ("missing:temprature=1", {}, "Did you mean temperature"),
        ("random:ms=1", {}, "takes no settings"),
        ("random", {"games": 10**9}, "at most 100,000"),
        (f"uci:{shlex.quote(sys.executable)}:depth=1000", {}, "at most 255"),
        (f"uci:{shlex.quote(sys.executable)}:skill=1,elo=1500", {}, "elo overrides skill"),
        ("missing:top_p=0.5", {}, "no effect"),
        ("random:anchor=high", {}, "anchor must be a rating"),
        ("random", {"scale": "FIDE"}, "--scale has no effect"),
        ([], {}, "opponents is empty"),
        ("random", {"games": 0}, "at least 1"),
        ("random", {"pgn": "existing.pgn"}, "exists"),
    ],
)
def test_invalid_input_is_rejected_before_any_game(second, options, message, tmp_path):
    (tmp_path / "existing.pgn").write_text("existing")
    with pytest.raises(TinychessError, match=message):
        tinychess.match("random", second, **options)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("existing.pgn", "existing")]


ENDGAME_FENS = ["8/8/8/4k3/8/8/4P3/4K3 w - -", "7k/5Q2/6K1/8/8/8/8/8 b - -", "4k3/8/8/8/8/8/r7/4K3 b - -"]


def test_epd_openings_are_played_with_each_colour_and_finished_ones_are_skipped(tmp_path):
    lines = [f'{fen} id "{index}";' for index, fen in enumerate([*ENDGAME_FENS, ENDGAME_FENS[0]])]
    (tmp_path / "book.epd.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    result = tinychess.match("arena", "random", games=6, openings="book.epd.gz")
    games = read_games(result["pgn"])
    assert [game.board().epd() for game in games] == [ENDGAME_FENS[index] for index in (0, 0, 2, 2, 0, 0)]
    assert [game.headers["White"] for game in games] == ["arena", "random"] * 3
    assert not any(game.errors for game in games)
    assert result["openings"] == {"file": "book.epd.gz", "count": 2, "plies": None}


@pytest.mark.parametrize(("max_plies", "opening_plies", "expected_plies"), [(12, None, 12), (60, None, 8), (60, 5, 5)])
def test_pgn_openings_are_whole_lines_or_the_start_of_games(tmp_path, max_plies, opening_plies, expected_plies):
    book = write_pgn(tmp_path / "book.pgn", 3, max_plies=max_plies)
    boards = read_opening_book(book, opening_plies, 2).boards
    expected = [list(game.mainline_moves())[:expected_plies] for game in read_games(book)[:2]]
    assert [board.move_stack for board in boards] == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('[Event "?"]\n\n1. e4 e4 *', {}, r"game 1 \(line 1\): 1...e4 is not legal"),
        ("", {}, "holds no opening"),
        (ENDGAME_FENS[0], {"opening_plies": 4}, "has no effect"),
        (ENDGAME_FENS[0], {"pgn": "book", "force": True}, "never replaced"),
        (ENDGAME_FENS[0], {"first": "entry"}, "cannot read a set-up position"),
    ],
)
def test_unusable_openings_are_refused_before_any_game(tmp_path, text, options, message):
    (tmp_path / "book").write_text(text)
    if "first" in options:
        write_builtin_entry(tmp_path / "entry", "square-pair")
    with pytest.raises(TinychessError, match=message):
        tinychess.match(**{"first": "random", "second": "random", "openings": "book"} | options)
    assert not list(tmp_path.glob("*.pgn"))


def test_rating_on_hand_worked_scores():
    three_in_four = compute_standing([1, 1, 1, 0] * 25)
    one_in_four = compute_standing([0, 0, 0, 1] * 25)
    (single,) = estimate_ratings([(Anchor(1500, "x"), three_in_four), (None, one_in_four)])
    assert single["elo"] == pytest.approx(1690.85, abs=0.01)
    assert single["elo_interval"] == pytest.approx([1500 + bound for bound in three_in_four["elo_interval"]])
    (pooled,) = estimate_ratings([(Anchor(1500, "x"), three_in_four), (Anchor(1900, "x"), one_in_four)])
    assert pooled["elo"] == pytest.approx(1700)
    assert np.ptp(pooled["elo_interval"]) < np.ptp(single["elo_interval"])
    unbeaten, other_scale = estimate_ratings(
        [(Anchor(1500, "x"), compute_standing([1] * 10)), (Anchor(1900, "y"), one_in_four)]
    )
    assert (unbeaten["elo"], unbeaten["elo_interval"][1], other_scale["scale"]) == (None, None, "y")
    assert unbeaten["elo_interval"][0] > 1500


def test_rating_interval_covers_a_simulated_players_rating():
    generator = np.random.default_rng(0)
    is_covered = []
    for _ in range(200):
        rungs = [
            (Anchor(anchor, "x"), compute_standing(generator.binomial(1, 1 / (1 + 10**exponent), 40).tolist()))
            for anchor, exponent in ((1400, -0.5), (1600, 0), (2000, 1))
        ]
        low, high = estimate_ratings(rungs)[0]["elo_interval"]
        is_covered.append(low < 1600 < high)
    assert np.mean(is_covered) >= 0.93


def test_ladder_prints_a_row_for_each_opponent_and_an_elo_with_its_scale(monkeypatch, capsys):
    arguments = ["random", "random:anchor=400", "arena:anchor=900", "random", "--games", 2, "--scale", "my club"]
    status, output, _ = call_main(monkeypatch, capsys, "match", *arguments)
    assert status == 0
    assert [line.split()[:2] for line in output.splitlines()[2:5]] == [
        ["random:anchor=400", "400"],
        ["arena:anchor=900", "900"],
        ["random", "-"],
    ]
    assert "on the scale of my club, from 4 games" in output
    games = read_games("match-1.pgn")
    assert len({tuple(game.mainline_moves())[:4] for game in games}) == 3


@pytest.mark.skipif(not STOCKFISH, reason="stockfish is not installed")
def test_default_ladder_is_on_stockfishs_scale():
    result = tinychess.match("random", games=1)
    assert [rung["anchor"] for rung in result["opponents"]] == [1350, 1500, 1700, 1900, 2100]
    (rating,) = result["ratings"]
    assert re.fullmatch(r"Stockfish .*'s UCI_Elo", rating["scale"])
