"""The typed records of runs and checkpoints, against JSON in the stored formats."""

import json

import pytest
import torch
from safetensors import safe_open

from tinychess.artifacts import runs
from tinychess.artifacts.checkpoints import load_checkpoint, save_checkpoint
from tinychess.artifacts.records import CheckpointRecord, Totals
from tinychess.errors import FormatError

MACHINE = {"device": "cuda:0", "precision": "bf16", "compile": False, "threads": 4, "rank": 0, "processes": 1}
LABELS = {"engine": "Stockfish 17", "depth": 6, "playout_plies": 80, "games": 3, "positions": 200}
TOTALS = {"step": 2, "moves": 30, "tokens": 90, "seconds": 1.5}


def build_run_json(version, loss):
    """Return a finished run on engine labels, whose recipe and whose parent's recipe have the table `loss`."""
    recipe = {
        "model": {"family": "board", "own": {}},
        "tokenizer": {"name": "piece-square"},
        "data": {"styles": {"uniform": 1.0}},
        "loss": loss,
    }
    return {
        "format": "tinychess-run",
        "version": version,
        "recipe": recipe,
        "params": 1000,
        "data": {"fingerprint": "ab", "sources": ["a.pgn"], "games": 3, "corpus": "/corpus", "labels": LABELS},
        "ancestors": [
            {"name": "gpt2", "recipe": None, "data": None, "totals": None, "machine": None},
            {"name": "parent", "recipe": recipe, "data": None, "totals": TOTALS, "machine": MACHINE},
        ],
        "code": {"tinychess": "0.1.0", "sha256": "cd", "torch": "2.8.0"},
        "machine": MACHINE | {"device_name": "NVIDIA H100"},
        "stop_reason": "steps",
        **TOTALS,
        "step_seconds": 1.0,
        "progress": 1.0,
        "moves_per_second": 30.0,
        "validation": {"step": 2, "validation_loss": 4.5},
    }


def test_migration_from_version_1_changes_only_the_other_familys_keys(tmp_path):
    path = tmp_path / "run.json"
    path.write_text(json.dumps(build_run_json(1, {"mates": 2.0, "end_token": False})))
    record = runs.read_run_record(tmp_path)
    assert record.data.labels.positions == 200
    assert record.parse_recipe().loss.mates == 2.0
    runs.write_run_record(tmp_path, record)
    assert json.loads(path.read_text()) == build_run_json(2, {"mates": 2.0})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": "many"}, "is damaged: params must be a whole number"),
        ({"recipe": 7}, "is damaged: recipe must be a table"),
        ({"data": {"games": 3}}, r"is damaged: The key data\.fingerprint is missing"),
        ({"version": 3}, "Upgrade"),
    ],
)
def test_a_damaged_or_newer_run_record_is_refused_with_the_cause(tmp_path, changes, message):
    (tmp_path / "run.json").write_text(json.dumps(build_run_json(1, {}) | changes))
    with pytest.raises(FormatError, match=message):
        runs.read_run_record(tmp_path)


def test_a_checkpoint_stores_its_metrics_inside_its_totals(tmp_path):
    path = tmp_path / "best.safetensors"
    record = CheckpointRecord(totals=Totals(**TOTALS), metrics={"validation_loss": 4.5})
    save_checkpoint(path, {"model": {"weight": torch.ones(2)}}, record)
    with safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["tinychess"])
    expected_totals = TOTALS | {"step_seconds": 0.0, "progress": 0.0, "validation_loss": 4.5}
    assert stored == {"format": "tinychess-checkpoint", "version": 1, "totals": expected_totals}
    assert load_checkpoint(path).record == record
