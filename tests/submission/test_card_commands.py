"""The commands on a model card repeat the training."""

import shlex
import shutil
import sys

import pytest
import torch
from eval_models import call_main
from support import TINY_SETTINGS, write_pgn

from tinychess.api.data import prepare
from tinychess.api.label import label_games
from tinychess.api.package import package
from tinychess.api.train import train
from tinychess.artifacts.loading import load_run
from tinychess.artifacts.records import DataRecord, Stage
from tinychess.games.filters import Filters
from tinychess.labels.records import LabelSummary
from tinychess.submission.reproduction import list_training_commands

# A UCI engine that plays the alphabetically first legal move.
ENGINE_SOURCE = """
import sys, chess
for line in sys.stdin:
    command, *arguments = line.split()
    if command == "uci":
        print("id name Scripted\\nuciok", flush=True)
    elif command == "isready":
        print("readyok", flush=True)
    elif command == "position":
        board = chess.Board()
        for move in arguments[2:]:
            board.push_uci(move)
    elif command == "go":
        move = min((move.uci() for move in board.legal_moves), default="(none)")
        print(f"info depth 1 score cp 300 pv {move}\\nbestmove {move}", flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="the engine is a script with a shebang line")
def test_card_commands_repeat_every_stage_with_its_engine_labels(tmp_path, monkeypatch, capsys):
    engine = tmp_path / "engine"
    engine.write_text(f"#!{sys.executable}\n{ENGINE_SOURCE}")
    engine.chmod(0o755)
    games = write_pgn(tmp_path / "games.pgn", 20, max_plies=8)
    corpus = prepare([str(games)], tmp_path / "corpus", Filters(validation_share=0.25))
    label_games(corpus.path, engine=str(engine), depth=2, playout_plies=3, workers=1)
    settings = TINY_SETTINGS["board"] | {"batch.positions": 2}
    train("board", steps=1, settings=settings, out=tmp_path / "first")
    settings |= {"data.human": 0.25, "data.labelled": 0.5, "data.filters.validation_share": 0.25}
    train("board", data=corpus.path, steps=2, settings=settings, init=tmp_path / "first", out=tmp_path / "second")
    entry = tmp_path / "entry"
    package(tmp_path / "second", out=entry, positions=2, human_suites=False)

    card_lines = (entry / "README.md").read_text().splitlines()
    commands = [shlex.split(line)[1:] for line in card_lines if line.startswith("    tinychess ")]
    assert [command[:2] for command in commands] == [
        ["train", "recipe-stage-1.toml"],
        ["data", "prepare"],
        ["data", "label"],
        ["train", "recipe.toml"],
    ]
    commands[2] += ["--engine", engine, "--workers", "1"]
    working_directory = shutil.copytree(entry, tmp_path / "copy")
    shutil.copy(games, working_directory)
    monkeypatch.chdir(working_directory)
    for command in commands:
        status, _, error_output = call_main(monkeypatch, capsys, *command)
        assert status == 0, error_output
    expected = load_run(tmp_path / "second").model.state_dict()
    torch.testing.assert_close(load_run("runs/stage-2").model.state_dict(), expected, atol=0, rtol=0)

    package(tmp_path / "first", out=entry, positions=2, force=True)
    assert [path.name for path in entry.glob("*.toml")] == ["recipe.toml"]
    assert "    tinychess train recipe.toml --out runs/again\n" in (entry / "README.md").read_text()


def test_stages_share_one_labelled_corpus_and_an_unrecorded_stage_has_no_command():
    labels = LabelSummary(engine="Stockfish 17", depth=6, playout_plies=80, games=500, positions=40_000)
    data = DataRecord(fingerprint="ab", sources=["my games.pgn"], games=900, labels=labels)
    stages = [Stage(name="unrecorded"), *(Stage(name=name, recipe={"seed": 0}, data=data) for name in ("a", "b"))]
    assert list_training_commands(stages) == [
        "tinychess data prepare 'my games.pgn' --filters recipe-stage-2.toml --out data/stage-2",
        "tinychess data label data/stage-2 --depth 6 --playout-plies 80 --games 500",
        "tinychess train recipe-stage-2.toml --data data/stage-2 --out runs/stage-2",
        "tinychess train recipe.toml --data data/stage-2 --init runs/stage-2 --out runs/stage-3",
    ]
