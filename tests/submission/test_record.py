"""The committed entries keep their scores, on samples small enough for every test run."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
from support import run_arena_probe

from tinychess.api.evaluate import check_directory, evaluate
from tinychess.artifacts.loading import load_builtin_model
from tinychess.evaluation.score import compute_validation_scores
from tinychess.models.engines import create_engine

SUBMISSIONS = Path(__file__).parents[2] / "submissions"
MIN_LEGAL_RATES = {
    "record": {"official": 1.0, "diverse": 0.9999, "deep": 0.9997, "in-check": 0.998, "both-colors": 0.9995},
    "record-human": {"official": 1.0, "diverse": 0.9999, "in-check": 0.9997},
    "record-transformer": {"official": 1.0, "diverse": 0.999, "deep": 0.98, "in-check": 0.94},
}


@pytest.mark.parametrize("name", MIN_LEGAL_RATES)
def test_entry_reaches_its_minimum_legal_move_rates(name):
    suites = [suite for suite in MIN_LEGAL_RATES[name] if suite != "official"]
    (result,) = evaluate([SUBMISSIONS / name], suites=suites, positions=5000).scored
    (official,) = evaluate([SUBMISSIONS / name], suites=["official"]).scored
    for suite, min_rate in MIN_LEGAL_RATES[name].items():
        figures = (result.scores | official.scores)[suite].figures
        assert figures["first_try"] >= min_rate * figures["positions"] > 0, suite


@pytest.mark.parametrize(("name", "min_percentage"), [("record", 43), ("record-human", 47)])
def test_entry_matches_human_moves(name, min_percentage, shared_directory):
    games = [str(shared_directory / "data" / "lichess" / "test.pgn.zst")]
    (result,) = evaluate([SUBMISSIONS / name], suites=["move-match"], positions=5000, data=games).scored
    figures = result.scores["move-match"].figures
    assert figures["top1_move_match_pct"] >= min_percentage
    assert figures["games_left_out"] == 0


@pytest.mark.parametrize("name", MIN_LEGAL_RATES)
def test_entry_passes_check_and_scores_at_chance_with_random_weights(name):
    assert not [finding for finding in check_directory(SUBMISSIONS / name) if finding.severity == "error"]
    model, tokenizer = load_builtin_model(SUBMISSIONS / name)
    torch.manual_seed(0)
    untrained_model = type(model)(copy.deepcopy(model.config)).eval()
    scores = compute_validation_scores(create_engine(untrained_model, tokenizer), position_count=300, human_games=None)
    assert scores["diverse"] < 0.05


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("TINYCHESS_ARENA_PYTHON")], ids=["here", "arena"])
def test_entries_load_without_tinychess_and_give_the_same_logits(python, tmp_path):
    entries = [SUBMISSIONS / name for name in MIN_LEGAL_RATES]
    histories = ["WPe2e4 BPf7f6 WQd1h5(+)"]
    for entry, probe_result in run_arena_probe(python, histories, entries, tmp_path):
        (answer,) = probe_result["answers"]
        model, _ = load_builtin_model(entry)
        expected = model(torch.tensor([answer["ids"]])).logits[0, -1]
        torch.testing.assert_close(torch.tensor(answer["logits"]), expected, atol=1e-3, rtol=1e-3)
