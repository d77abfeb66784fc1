"""A family that tinychess does not ship, tests/window_family, goes through every command."""

import json
import sys

import chess
import chess.engine
import pytest
from family_support import register_window_family
from support import SHORT_RUN_SETTINGS

from tinychess.api.evaluate import evaluate
from tinychess.api.package import package
from tinychess.api.sweep import sweep
from tinychess.api.train import train

SEARCH_SPACE = """
trial_share = 0.05
trial_positions = 10
final_positions = 10

[[candidates]]
preset = "window"
first = [{}]

[candidates.search]
params = { low = 3_000, high = 20_000 }
model.window = [3, 6]
loss.label_smoothing = [0.01, 0.02]
"""


@pytest.fixture(scope="module", autouse=True)
def window_family():
    with pytest.MonkeyPatch.context() as monkeypatch:
        register_window_family(monkeypatch)
        yield


@pytest.fixture(scope="module")
def run_result(tmp_path_factory):
    settings = SHORT_RUN_SETTINGS | {"model.window": 5, "loss.label_smoothing": 0.01, "schedule.scored_positions": 10}
    return train("window", steps=150, out=tmp_path_factory.mktemp("window") / "run", settings=settings)


@pytest.fixture(scope="module")
def entry_directory(run_result, tmp_path_factory):
    directory = tmp_path_factory.mktemp("window") / "entry"
    package(run_result["run"], out=directory, positions=10)
    return directory


def test_budget_lists_it_with_the_built_in_families(run_cli):
    rows = json.loads(run_cli("budget", "--json").stdout)
    assert {row["family"] for row in rows} == {"board", "transformer", "window"}
    assert all(980_000 <= row["params"] <= 1_000_000 for row in rows)
    assert {(row["tokenizer"], row["window"]) for row in rows if row["family"] == "window"} == {("square-pair", 4)}


def test_train_records_its_settings_and_losses(run_result):
    assert run_result["recipe"]["model"]["window"] == 5
    assert run_result["recipe"]["loss"]["label_smoothing"] == 0.01
    assert run_result["validation"]["validation_next_token"] < 3.5  # a uniform guess has a loss of 4.3
    assert "diverse" in run_result["validation"]


def test_package_ships_its_model_and_describes_it(entry_directory):
    config = json.loads((entry_directory / "config.json").read_text())
    assert config["auto_map"]["AutoModelForCausalLM"] == "model.WindowModel"
    assert "An MLP over the last 5 tokens" in (entry_directory / "README.md").read_text()


def test_eval_scores_its_run_and_its_entry_equally_without_trust(run_result, entry_directory):
    ranking = evaluate([run_result["run"], entry_directory], suites=["diverse"], positions=20)
    run_figures, entry_figures = (result.scores["diverse"].figures for result in ranking.scored)
    assert run_figures["positions"] == 20
    assert entry_figures == run_figures


def test_uci_plays_a_legal_move(entry_directory):
    board = chess.Board()
    board.push_uci("e2e4")
    command = [sys.executable, "-m", "tinychess", "uci", str(entry_directory)]
    with chess.engine.SimpleEngine.popen_uci(command, timeout=300) as engine:
        assert engine.play(board, chess.engine.Limit(nodes=1)).move in board.legal_moves


def test_sweep_searches_its_settings_in_worker_processes(tmp_path):
    (tmp_path / "space.toml").write_text(SEARCH_SPACE)
    result = sweep(tmp_path / "space.toml", time=15, out=tmp_path / "entry", settings={"batch.games": 4})
    config = json.loads((tmp_path / "entry" / "config.json").read_text())
    assert config["model_type"] == "tinychess-window"
    assert config["window"] in (3, 6)
    assert result["params"] <= 20_000
    assert not [trial for trial in result["trials"] if trial["failure"]]
