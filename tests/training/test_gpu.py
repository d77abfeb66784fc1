"""The CUDA path against the CPU's. These tests are skipped on a machine with no GPU."""

import pytest
import torch
from family_support import (
    assert_norms_close,
    build_tiny_objective,
    build_varied_batch,
    compute_loss_and_gradients,
    get_tiny_settings,
    move_batch,
)

from tinychess.api.package import package
from tinychess.api.train import train
from tinychess.models.registry import list_family_names

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.parametrize("family_name", list_family_names()),
]


def test_loss_matches_the_cpu_and_never_synchronises(family_name):
    objective = build_tiny_objective(family_name)
    batch = build_varied_batch(objective)
    expected = compute_loss_and_gradients(objective, batch)
    batch = move_batch(batch, "cuda")
    objective.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_loss_and_gradients(objective, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_norms_close(actual, expected, 0.02, absolute_tolerance=1e-5)


@pytest.mark.parametrize(("precision", "compile"), [("auto", False), ("fp16", False), ("auto", True)])
def test_run_learns_and_is_packaged(tmp_path, family_name, precision, compile, caplog):
    options = {"device": "cuda", "precision": precision, "compile": compile, "settings": get_tiny_settings(family_name)}
    short_run = train(family_name, steps=1, out=tmp_path / "short", **options)
    long_run = train(family_name, steps=60, out=tmp_path / "long", **options)
    assert long_run["validation"]["validation_loss"] < short_run["validation"]["validation_loss"]
    assert not any("Training continues without" in message for message in caplog.messages)
    result = package(tmp_path / "long", out=tmp_path / "entry", positions=20, device="cuda")
    assert result["params"] == long_run["params"]


def test_run_continues_on_a_device_with_little_memory(tmp_path, family_name, request):
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    settings = {"batch.games": 512, "schedule.validations": 1, "schedule.scored_positions": 0}
    assert train(family_name, steps=3, out=tmp_path, device="cuda", settings=settings)["step"] == 3
