"""The one FLOP count: against torch's counter, in `budget` and `train`, as a limit, and for stored runs."""

import signal
import tarfile
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY_SETTINGS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tinychess.api.budget import budget
from tinychess.api.new import new
from tinychess.api.train import build_recipe, train
from tinychess.artifacts import runs
from tinychess.artifacts.checkpoints import load_checkpoint
from tinychess.artifacts.run_tables import read_rows, read_run_tables
from tinychess.errors import ConfigError
from tinychess.games.mix import GameMixer
from tinychess.models import flop_counting
from tinychess.models.registry import compute_flop_rates
from tinychess.training.initialization import build_objective
from tinychess.training.progress import require_free_column_names

FAMILY_NAMES = ("board", "transformer")


def get_move_flops(preset, settings=None):
    return budget(preset=preset, settings=settings, trust_remote_code=True)[0]["flops_per_move"]


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_training_flops_match_torch_on_a_batch_of_the_preset(family_name):
    # Four games of 40 tokens need no padding. Without its fast paths, a transformer's probe runs the model again.
    recipe = build_recipe(family_name, {"data.min_plies": 40, "data.max_plies": 40, "loss.probe": 0}, {})
    objective = build_objective(recipe)
    for fast_path in objective.fast_paths:
        fast_path.is_enabled = False
    sample = GameMixer(recipe.data, None, "train", 0, 4).sample_games(0)
    batch = objective.build_batch(sample, np.random.default_rng(0))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        objective(batch).loss.backward()
    flops = compute_flop_rates(recipe.model, recipe.tokenizer).count_training(
        batch.trained_move_count, batch.token_count
    )
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.03)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_custom_model_is_measured_with_or_without_weights(tmp_path, monkeypatch, family_name):
    new(tmp_path / "custom", family=family_name)
    model_file = tmp_path / "custom/model.py"
    recipe = build_recipe(tmp_path / "custom", {}, {})
    random_state = torch.get_rng_state()
    rates = compute_flop_rates(recipe.model, recipe.tokenizer)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert astuple(rates) == pytest.approx(
        astuple(recipe.family.estimate_cost(recipe.model, recipe.tokenizer).flop_rates)
    )

    # A second call of a layer adds FLOPs and no parameter.
    unedited_flops = get_move_flops(tmp_path / "custom")
    model_file.write_text(model_file.read_text().replace("self.down(hidden)", "self.down(hidden) + self.down(hidden)"))
    rows_per_move = 64 if family_name == "board" else recipe.tokenizer.tokens_per_move
    added_flops = 2 * rows_per_move * recipe.model.layers * recipe.model.feed_forward * recipe.model.width
    assert get_move_flops(tmp_path / "custom") == pytest.approx(unedited_flops + added_flops, abs=1)
    monkeypatch.setattr(flop_counting, "_MAX_ALLOCATED_PARAMETERS", 0)
    assert get_move_flops(tmp_path / "custom") == pytest.approx(unedited_flops + added_flops, abs=1)


def test_fused_recurrent_and_attention_layers_are_counted():
    x = torch.zeros(1, 5, 8)
    lstm = torch.nn.LSTM(8, 8, batch_first=True).eval()
    attention = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval()
    with torch.no_grad(), flop_counting.count_flops() as counter:
        lstm(x)
        attention(x, x, x, need_weights=False)
    assert counter.get_total_flops() == 2 * 5 * (2 * 4 * 8 * 8 + 4 * 8 * 8 + 2 * 5 * 8)


def send_interrupt(row):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("family_name", "limit_name", "limit"), [("transformer", "tokens", 1500), ("board", "flops", 3e9)]
)
def test_run_stops_at_its_limit_and_resumes_to_identical_weights(tmp_path, family_name, limit_name, limit):
    settings = TINY_SETTINGS[family_name] | {f"stop.{limit_name}": limit, "schedule.validations": 2}
    result = train(family_name, out=tmp_path / "uninterrupted", settings=settings)
    assert result["stop_reason"] == limit_name
    *_, previous_row, last_row = curves = read_rows(tmp_path / "uninterrupted" / runs.CURVES_FILE)
    assert previous_row[limit_name] < limit <= last_row[limit_name]
    assert last_row["step"] == len(curves) > 5
    # The presets anneal linearly over the last 80%.
    assert last_row["rate_factor"] == pytest.approx((1 - previous_row[limit_name] / limit) / 0.8)
    assert all(row["gradient_norm"] > 0 for row in curves)
    move_flops = get_move_flops(family_name, {key: value for key, value in settings.items() if key.startswith("model")})
    assert (
        last_row["flops"]
        == result["validation"]["flops"]
        == pytest.approx(3 * move_flops * last_row["moves"], rel=0.05)
    )

    with pytest.raises(KeyboardInterrupt):
        train(family_name, out=tmp_path / "resumed", settings=settings, on_validation=send_interrupt)
    assert not runs.read_run_record(tmp_path / "resumed").is_finished
    train(family_name, out=tmp_path / "resumed", settings=settings)
    expected, actual = (
        load_checkpoint(tmp_path / name / runs.LAST_CHECKPOINT, "model").sections["model"]
        for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_custom_metrics_are_logged_and_a_nan_does_not_end_the_run(tmp_path):
    new(tmp_path / "custom")
    (tmp_path / "custom/training.py").write_text(
        "import torch\n"
        "def compute_metrics(model, batch, outputs, settings):\n"
        "    return {'constant': torch.tensor(2.5), 'undefined': torch.tensor(torch.nan)}\n"
    )
    result = train(tmp_path / "custom", steps=2, out=tmp_path / "run", settings=TINY_SETTINGS["transformer"])
    assert result["stop_reason"] == "steps"
    curves = read_run_tables(tmp_path / "run").curves
    assert [(row["constant"], row.get("undefined")) for row in curves] == [(2.5, None)] * 2


def test_metric_cannot_replace_a_logged_column():
    require_free_column_names(["balance"])
    with pytest.raises(ConfigError, match="cannot be named 'flops'"):
        require_free_column_names(["balance", "flops"])


def test_released_runs_are_read_with_the_current_count_and_stay_unchanged(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "assets/v1/artifacts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "runs/finished-board"
    tables = read_run_tables(directory)
    recipe = tables.record.parse_recipe()
    stored_row = read_rows(directory / runs.METRICS_FILE)[-1]
    expected = compute_flop_rates(recipe.model, recipe.tokenizer).count_training(
        stored_row["moves"], stored_row["tokens"]
    )
    assert stored_row["flops"] == 6 * stored_row["params"] * stored_row["tokens"] != expected
    assert tables.metrics[-1]["flops"] == tables.curves[-1]["flops"] == tables.record.validation["flops"] == expected
    assert not tables.has_estimated_flops
    assert runs.verify_index(directory) == []
    assert read_run_tables(tmp_path / "runs/custom-transformer").has_estimated_flops  # its code is not trusted
