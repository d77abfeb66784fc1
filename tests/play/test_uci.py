"""The UCI engine, line by line and through real clients."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from functools import cache

import chess
import chess.engine
import pytest
from eval_models import get_trained_model, write_builtin_entry
from play_support import build_board, get_game_prefix, get_value_model

from tinychess.api.play import _load_without_compiling, _read_model_features
from tinychess.errors import EntryError
from tinychess.play import uci
from tinychess.play.player import Player
from tinychess.play.sampling import SamplingSettings
from tinychess.play.time_control import parse_search_limits
from tinychess.play.uci_options import UciOptions
from tinychess.submission.model_files import write_model_files

POLYGLOT = shutil.which("polyglot") or shutil.which("polyglot", path="/usr/games")
LICHESS_BOT_OPTIONS = {"Move Overhead": 100, "Threads": 4, "Hash": 512, "SyzygyPath": "./syzygy/", "UCI_ShowWDL": True}


def create_player():
    return Player(*get_trained_model("board"))


get_reference_player = cache(create_player)


def get_expected_move(game=()):
    return get_reference_player().move(game).uci()


def send_commands(*commands, load_player=create_player):
    """For each command, all the lines that the server has sent by the time it reads the next one."""
    lines = []
    transcripts = []

    def read_commands():
        for command in commands:
            yield command
            transcripts.append(list(lines))

    uci.UciServer("test", load_player, lines.append, SamplingSettings()).serve_commands(read_commands())
    return transcripts


def list_best_moves(lines):
    return [line.split()[1] for line in lines if line.startswith("bestmove")]


def test_go_gives_the_best_legal_move_after_takebacks_and_in_a_very_long_game():
    games = [get_game_prefix(ply_count) for ply_count in (0, 3, 1000, 2)]
    commands = [command for game in games for command in (f"position startpos moves {' '.join(game)}", "go depth 1")]
    assert list_best_moves(send_commands(*commands)[-1]) == [get_expected_move(game) for game in games]


@pytest.mark.parametrize(
    ("go_command", "end_command"),
    [("go infinite", "stop"), ("go ponder", "stop"), ("go ponder wtime 90000", "ponderhit")],
)
def test_bestmove_is_sent_once_after_stop_or_ponderhit(go_command, end_command):
    transcripts = send_commands("go", go_command, "isready", end_command, "stop", "ponderhit")
    assert "readyok" in transcripts[2]
    assert len(list_best_moves(transcripts[2])) == 1
    assert list_best_moves(transcripts[3]) == list_best_moves(transcripts[5]) == [get_expected_move()] * 2


def test_searchmoves_limits_the_choice():
    *_, second_worst, worst = (move.uci() for move in get_reference_player().probabilities())
    lines = send_commands(f"go searchmoves {worst} e2e5 {second_worst} wtime 90000", "go searchmoves e2e5")[-1]
    assert list_best_moves(lines) == [second_worst, get_expected_move()]


@pytest.mark.parametrize(
    ("position", "message"),
    [
        ("fen 4k3/8/8/8/8/8/4r3/4K2R w K - 0 1", "cannot read a set-up position"),
        ("startpos moves e2e4 e2e4", "not a legal move"),
        ("moves e2e4", "takes `startpos` or `fen`"),
    ],
)
def test_an_invalid_position_gives_no_move(position, message):
    lines = send_commands(f"position {position}", "go", f"position fen {chess.STARTING_FEN} moves e2e4", "go")[-1]
    assert any(line.startswith("info string") and message in line for line in lines)
    assert list_best_moves(lines) == ["(none)", get_expected_move("e4")]


def test_a_model_that_raises_gives_no_move():
    broken_player = create_player()
    broken_player.move = lambda *arguments, **options: 1 / 0
    lines = send_commands("go", load_player=lambda: broken_player)[-1]
    assert "ZeroDivisionError" in lines[-2]
    assert list_best_moves(lines) == ["(none)"]


def test_invalid_commands_are_reported_and_the_server_continues():
    lines = send_commands(
        *("", "xyzzy", "joho isready", "setoption", "setoption name Threads value many", "setoption name TopP value 7"),
        *("setoption name Rating value 1500", "position fen nonsense", "go", "position startpos moves e2e4"),
        *("setoption name MultiPV value 257", "setoption name SyzygyPath value ./syzygy"),
        *("go wtime nan btime", "position startpos moves f2f3 e7e5 g2g4 d8h4", "go"),
    )[-1]
    assert list_best_moves(lines) == ["(none)", get_expected_move("e4"), "(none)"]
    assert "readyok" in lines
    for message in (
        "Unknown",
        "Threads is unchanged",
        "top_p must",
        "not a FEN",
        "is reset",
        "1 and 256",
        "not support",
    ):
        assert any(line.startswith("info string") and message in line for line in lines)


@pytest.mark.parametrize("commands", [["go wtime 1 btime 1"], ["go movetime 1"], ["go infinite", "stop"]])
def test_go_waits_for_a_model_that_is_still_loading(commands):
    def load_slowly():
        time.sleep(0.1)
        return create_player()

    assert list_best_moves(send_commands(*commands, load_player=load_slowly)[-1]) == [get_expected_move()]


@cache
def get_value_player():
    return Player(*get_value_model())


def run_value_engine(*commands):
    """All the lines, once the end of the input has let any search finish."""
    lines = []
    uci.UciServer("test", get_value_player, lines.append, SamplingSettings()).serve_commands(commands)
    return lines


def parse_info(line):
    pattern = r"info depth (\d+) multipv \d+ score (\w+ -?\d+) wdl (\d+ \d+ \d+) nodes (\d+) nps \d+ time \d+ pv (.+)"
    depth, score, wdl, node_count, variation = re.fullmatch(pattern, line).groups()
    assert int(depth) >= 1
    assert sum(map(int, wdl.split())) == 1000
    return score, int(node_count), variation.split()


def test_a_model_with_no_value_head_reports_the_material_balance():
    *notes, info, best_move = send_commands("position startpos moves e2e4 d7d5 e4d5", "go")[-1]
    assert "material balance" in notes[0]
    assert parse_info(info) == ("cp -100", 1, [best_move.split()[1]])


def test_the_score_is_the_value_after_the_move_and_a_fen_is_read():
    fen = "r3k3/6p1/8/8/8/8/P7/4K2R b Kq - 3 20"
    *infos, best_move = run_value_engine("setoption name MultiPV value 2", f"position fen {fen} moves g7g6", "go")
    player = get_value_player()
    moves = list(player.probabilities(f"{fen} moves g6"))[:2]
    assert best_move == f"bestmove {moves[0]}"
    for info, move in zip(infos, moves, strict=True):
        board = chess.Board(fen)
        board.push_uci("g7g6")
        board.push(move)
        (analysis,) = player.analyser.analyse_positions([board])
        score, _, variation = parse_info(info)
        assert variation[0] == move.uci()
        assert 1 / (1 + math.exp(int(score.split()[1]) / 200)) == pytest.approx(analysis.expected_score, abs=2e-3)


def test_uci_elo_is_the_rating_only_with_uci_limit_strength():
    options = UciOptions().apply_assignment("name UCI_Elo value 1100")
    assert options.build_settings().rating is None
    assert options.apply_assignment("name uci_limitstrength value true").build_settings().rating == 1100
    limits = "setoption name UCI_LimitStrength value true", "setoption name UCI_Elo value 1100"
    note, *infos, _ = run_value_engine(
        *limits, "setoption name MultiPV value 20", "setoption name Search value true", "go"
    )
    assert "Search is off" in note
    ranking = [chess.Move.from_uci(parse_info(info)[2][0]) for info in infos]
    assert ranking == list(get_value_player().probabilities(rating=1100)) != list(get_value_player().probabilities())


def test_a_search_obeys_its_node_limit_and_reports_a_mate():
    search = "setoption name Search value true"
    *_, info, best_move = run_value_engine(search, "go nodes 40")
    _, node_count, variation = parse_info(info)
    assert node_count == 40
    assert best_move == f"bestmove {variation[0]} ponder {variation[1]}"
    *_, info, _ = run_value_engine(search, "position fen 6k1/5ppp/8/8/8/8/8/3R2K1 w - - 0 1", "go wtime 1 btime 1")
    assert parse_info(info) == ("mate 1", 1, ["d1d8"])
    *_, info, _ = run_value_engine(search, "setoption name Hash value 1", "go depth 200")
    assert parse_info(info)[1] < 500


@pytest.mark.parametrize(
    "commands", [["go infinite", "stop"], ["go ponder wtime 1", "ponderhit"], ["go infinite", "go"]]
)
def test_a_search_answers_isready_and_sends_one_bestmove_for_each_go(commands):
    go_command, end_command = commands[0], commands[1].replace("go", "go nodes 2")
    lines = run_value_engine("setoption name Search value true", go_command, "isready", end_command, "stop")
    assert not list_best_moves(lines[: lines.index("readyok")])
    assert len(list_best_moves(lines)) == 1 + end_command.startswith("go")
    assert parse_info(lines[-2])[2][0] == list_best_moves(lines)[-1]


@pytest.mark.parametrize(
    ("command", "expected_seconds"),
    [
        ("wtime 5 btime 60000 winc 9000 binc 1000", 2 + 0.8 - 0.01),
        ("btime 100 binc 5000", 0.05 - 0.01),
        ("btime 8000 movestogo 1", 4 - 0.01),
        ("btime -30", -0.01),
        ("movetime 500 btime 600000", 0.49),
        ("btime nan", 1),
    ],
)
def test_a_move_gets_a_share_of_its_own_clock(command, expected_seconds):
    assert parse_search_limits(command.split(), chess.BLACK, 0.01).seconds == pytest.approx(expected_seconds)


def test_options_that_a_model_cannot_use_are_not_declared(tmp_path):
    write_model_files(*get_value_model(), tmp_path / "value")
    value_options, plain_options = (
        {line.split()[2] for line in UciOptions().list_declarations(_read_model_features(str(directory)))}
        for directory in (tmp_path / "value", write_builtin_entry(tmp_path / "plain"))
    )
    assert value_options - plain_options == {"UCI_LimitStrength", "UCI_Elo", "Rating", "Search", "Ponder"}


def test_readyok_precedes_a_slow_load_and_no_command_is_read_during_it(monkeypatch):
    monkeypatch.setattr(uci, "_READY_TIMEOUT_SECONDS", 0.01)
    events = []
    ready_event = threading.Event()

    def read_commands():
        for command in ("isready", "isready"):
            events.append(command)
            yield command

    def send_line(line):
        events.append(line)
        ready_event.set()

    def load_slowly():
        assert ready_event.wait(30)
        time.sleep(0.1)
        events.append("loaded")

    uci.UciServer("test", load_slowly, send_line, SamplingSettings()).serve_commands(read_commands())
    assert events == ["isready", "readyok", "loaded", "isready", "readyok"]


def test_a_load_error_ends_the_server():
    def load_damaged_entry():
        raise EntryError("The entry is damaged.")

    with pytest.raises(EntryError, match="damaged"):
        send_commands("uci", "go", load_player=load_damaged_entry)


@pytest.fixture(scope="module")
def engine_command(tmp_path_factory):
    get_expected_move()  # compiles the kernels that the engine will load
    entry_directory = write_builtin_entry(tmp_path_factory.mktemp("uci") / "entry")
    return [sys.executable, "-m", "tinychess", "uci", str(entry_directory)]


def test_an_empty_jit_cache_gives_the_models_move_without_compiling(engine_command, tmp_path):
    environment = os.environ | {"TINYCHESS_CACHE": str(tmp_path / "cache")}
    commands = "uci\nposition startpos moves e2e4\ngo wtime 1 btime 1\nquit\n"
    process = subprocess.run(
        engine_command, input=commands, env=environment, capture_output=True, text=True, check=True
    )
    assert list_best_moves(process.stdout.splitlines()) == [get_expected_move("e4")]
    assert not list(tmp_path.rglob("*.nbc"))


def test_cached_kernels_are_used(engine_command):
    assert _load_without_compiling(engine_command[-1], None).engine.use_kernels


def test_python_chess_runs_the_engine_as_lichess_bot_does(engine_command):
    reference_player = get_reference_player()
    board = chess.Board()
    with chess.engine.SimpleEngine.popen_uci(engine_command, timeout=60) as engine:
        engine.configure(LICHESS_BOT_OPTIONS)
        lines = engine.analyse(board, chess.engine.Limit(depth=1), multipv=3)
        assert [line["pv"][0] for line in lines] == list(reference_player.probabilities())[:3]
        for _ in range(12):
            clocks = chess.engine.Limit(white_clock=60, black_clock=60, white_inc=1, black_inc=1)
            move = engine.play(board, clocks, info=chess.engine.INFO_ALL, ponder=True).move
            assert move == reference_player.move(board)
            board.push(move)
        with engine.analysis(board) as analysis:
            assert analysis.get()["pv"] == [reference_player.move(board)]
        engine.quit()
        assert engine.returncode.result() == 0


@pytest.mark.skipif(not POLYGLOT, reason="polyglot is not installed")
def test_polyglot_runs_the_engine_over_xboard(engine_command, tmp_path):
    adapter_command = [POLYGLOT, "-noini", "-ec", shlex.join(engine_command)]
    with chess.engine.SimpleEngine.popen_xboard(adapter_command, timeout=60, cwd=tmp_path) as engine:
        board = build_board("e2e4")
        for _ in range(4):
            move = engine.play(board, chess.engine.Limit(time=30)).move
            assert move.uci() == get_expected_move(board)
            board.push(move)
            board.push(next(iter(board.legal_moves)))
        engine.quit()


def test_uciok_needs_no_heavy_import():
    script = "import sys, tinychess.cli, tinychess.api.play, tinychess.play.uci; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numba", "numpy", "transformers"} & set(modules)


def test_a_missing_model_fails_before_uciok(run_cli):
    process = run_cli("uci", "missing", input="uci\n")
    assert process.returncode == 1
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1
