"""A custom model's losses, and the losses, metrics, settings and optimizer of a user's training.py."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from custom_support import create_directory, has_same_weights, read_last_row, train_tiny
from support import TINY_SETTINGS

from tinychess.api.train import build_recipe
from tinychess.errors import ConfigError
from tinychess.games.mix import GameMixer
from tinychess.training.devices import configure_device
from tinychess.training.initialization import build_objective
from tinychess.training.job import TrainingJob
from tinychess.training.session import run_training
from tinychess.training.stepper import Stepper

FAMILIES = ["transformer", "board"]
# Each block stores a loss, whose weight is `model.own.coefficient`.
STORING_BLOCK = """
class Block(Block):
    def forward(self, *arguments):
        x = super().forward(*arguments)
        self.block_loss = x.square().mean()
        return x

def sum_block_losses(model):
    return sum(block.block_loss for block in model.blocks)

ModelClass = next(value for name, value in globals().copy().items() if name in ("TransformerModel", "BoardModel"))
base_forward = ModelClass.forward
"""
FORWARD_OVERRIDE = """
def forward(self, input_ids, labels=None, **options):
    output = base_forward(self, input_ids, labels=labels, **options)
    weight = self.config.coefficient
    {}
    return output

ModelClass.forward = forward
del ModelClass
"""
FORWARD_STATEMENTS = {
    "aux_loss": "output.aux_loss = weight * sum_block_losses(self)",
    "loss": "output['loss'] = weight * sum_block_losses(self)",
    "labelled": "if labels is not None: output.loss = output.loss + weight * sum_block_losses(self)",
    "transformers": "output.aux_loss = sum_block_losses(self)\n"
    "    if labels is not None: output.loss = output.loss + weight * output.aux_loss",
}
READING_HOOKS = """
def compute_losses(model, batch, outputs, settings):
    return {"penalty": model.config.coefficient * sum(block.block_loss for block in model.blocks)}
"""
COUNTING_OPTIMIZER = """
import torch

class CountingOptimizer(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["history"] = [*state.get("history", [])[-1:], parameter.grad.clone()]
                parameter -= group["lr"] * sum(state["history"]) / group["count"]

def build_optimizer(model, settings):
    return CountingOptimizer(model.parameters(), {"lr": RATE, "count": 0})
"""


@pytest.fixture(autouse=True)
def skip_slow_setup(monkeypatch):
    """Other tests cover causality. A stepper that is given two threads must not change torch's own count."""
    monkeypatch.setattr("tinychess.training.initialization.require_causal", lambda *_: None)
    monkeypatch.setattr("tinychess.training.initialization._causal_variants", set())
    monkeypatch.setattr(torch, "set_num_threads", lambda thread_count: None)


def create_weighted_directory(path, family, model_source, training_source=""):
    directory = create_directory(path, family, {"model.py": model_source, "training.py": training_source})
    model_file = directory / "model.py"
    source = model_file.read_text("utf-8")
    signature_end = "        **kwargs: Any,\n    ) -> None:\n"
    assert signature_end in source
    new_end = f"        coefficient: float = 1.0,\n{signature_end}        self.coefficient = coefficient\n"
    model_file.write_text(source.replace(signature_end, new_end), "utf-8")
    return directory


def build_stepper(directory, family, settings=None, threads=1):
    recipe = build_recipe(directory, TINY_SETTINGS[family] | (settings or {}), {})
    device_config = replace(configure_device(family, "cpu", "fp32", False), threads=threads)
    return Stepper(build_objective(recipe), device_config)


def run_one_step(stepper):
    """Return the step's means by name, and the model's weights after it."""
    recipe = stepper.objective.settings
    mixer = GameMixer(recipe.data, None, "train", 0, recipe.batch.games)
    with stepper.prefetch_batches(mixer, 0) as step_batches:
        weight, *sums = stepper.run_step(next(step_batches), 1.0).tolist()
    means = dict(zip(("loss", *stepper.objective.loss_names), np.array(sums) / weight, strict=True))
    return means, torch.cat([parameter.detach().flatten() for parameter in stepper.objective.model.parameters()])


def assert_coefficient_is_trained(directory, family, column):
    settings = {"batch.micro_batches": 2}
    steppers = [build_stepper(directory, family, settings | {"model.own.coefficient": c}, 2) for c in (0, 1000)]
    (zero_means, zero_weights), (means, weights) = map(run_one_step, steppers)
    assert not torch.allclose(zero_weights, weights, atol=1e-3)
    assert zero_means[column] == pytest.approx(0, abs=1e-4)
    assert means[column] > 1
    assert means["loss"] == pytest.approx(zero_means["loss"] + means[column], rel=1e-4)
    assert all(path.is_enabled for path in steppers[1].objective.fast_paths)


@pytest.mark.parametrize(
    ("family", "style"),
    [*(("transformer", style) for style in FORWARD_STATEMENTS), ("board", "aux_loss"), ("board", "transformers")],
)
def test_loss_from_forward_is_trained_once_with_its_weight(tmp_path, family, style):
    source = STORING_BLOCK + FORWARD_OVERRIDE.format(FORWARD_STATEMENTS[style])
    directory = create_weighted_directory(tmp_path / "custom", family, source)
    assert_coefficient_is_trained(directory, family, "aux_loss" if style == "aux_loss" else "model_loss")


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_from_training_file_is_trained_with_its_weight(tmp_path, family):
    directory = create_weighted_directory(tmp_path / "custom", family, STORING_BLOCK + "del ModelClass", READING_HOOKS)
    assert_coefficient_is_trained(directory, family, "penalty")


def test_loss_from_hidden_is_trained(tmp_path):
    directory = create_weighted_directory(tmp_path / "custom", "transformer", "")
    source = (directory / "model.py").read_text("utf-8")
    source = source.replace("return self.final_norm(x)", "return self.final_norm(x), self.config.coefficient * x.std()")
    (directory / "model.py").write_text(source.replace("hidden = self.hidden(", "hidden, _ = self.hidden("), "utf-8")
    assert_coefficient_is_trained(directory, "transformer", "aux_loss")


def test_loss_field_of_board_outputs_is_trained(tmp_path):
    directory = create_weighted_directory(tmp_path / "custom", "board", "")
    source = (directory / "model.py").read_text("utf-8")
    source = re.sub(r"(    value: Tensor \| None  #.*\n)", r"\1    aux_loss: Tensor\n", source)
    source = source.replace("presence, x, value)", "presence, x, value, self.config.coefficient * x.abs().mean())")
    (directory / "model.py").write_text(source, "utf-8")
    assert_coefficient_is_trained(directory, "board", "aux_loss")


def test_stored_loss_that_nothing_uses_is_refused(tmp_path):
    directory = create_weighted_directory(tmp_path / "custom", "transformer", STORING_BLOCK + "del ModelClass")
    with pytest.raises(ConfigError, match=r"computes blocks\.0\.block_loss, but nothing trains on it"):
        train_tiny(directory, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_kernels_are_disabled_if_they_skip_a_side_effect_that_a_metric_reads(tmp_path):
    model_source = """
RECORDED = {}

class Block(Block):
    def forward(self, *arguments):
        RECORDED["output"] = super().forward(*arguments)
        return RECORDED["output"]
"""
    training_source = """
from .model import RECORDED

def compute_metrics(model, batch, outputs, settings):
    return {"row_difference": RECORDED["output"].numel() / model.config.width - len(batch.ids)}
"""
    directory = create_directory(
        tmp_path / "custom", "transformer", {"model.py": model_source, "training.py": training_source}
    )
    stepper = build_stepper(directory, "transformer")
    means, _ = run_one_step(stepper)
    assert means["row_difference"] == 0
    assert [path.name for path in stepper.objective.fast_paths if path.is_enabled] == ["packing"]


@pytest.mark.parametrize("family", FAMILIES)
def test_template_changes_nothing_until_it_is_uncommented(tmp_path, family):
    directory = create_directory(tmp_path / "custom", family)
    stepper = build_stepper(directory, family)
    assert stepper.objective.settings.training.code is None
    assert stepper.objective.custom_losses is None

    training_file = directory / "training.py"
    training_file.write_text(re.sub(r"(?m)^# ?", "", training_file.read_text("utf-8")), "utf-8")
    run = train_tiny(directory, tmp_path / "run", family, {"training.own.penalty": 0.5})
    assert read_last_row(run / "curves.csv")["logit_penalty"] > 0
    assert read_last_row(run / "metrics.csv")["validation_largest_logit"] > 0
    assert (run / "training.py").read_bytes() == training_file.read_bytes()


def test_custom_optimizer_replaces_every_update_of_its_parameters(tmp_path):
    source = COUNTING_OPTIMIZER.replace("RATE", "0.0")
    stepper = build_stepper(create_directory(tmp_path / "custom", "board", {"training.py": source}), "board")
    expected = torch.cat([parameter.detach().flatten() for parameter in stepper.objective.model.parameters()])
    assert run_one_step(stepper)[1].equal(expected)


def test_custom_optimizer_resumes_with_its_state(tmp_path):
    source = COUNTING_OPTIMIZER.replace("RATE", "0.5")
    directory = create_directory(tmp_path / "custom", "transformer", {"training.py": source})
    recipe = build_recipe(directory, TINY_SETTINGS["transformer"], {"stop.steps": 6})
    paused_record = run_training(TrainingJob(recipe=recipe, corpus=None, directory=tmp_path / "resumed", pause_step=3))
    assert paused_record.step == 3
    resumed_run = train_tiny(directory, tmp_path / "resumed", steps=6)
    assert has_same_weights(resumed_run, train_tiny(directory, tmp_path / "whole", steps=6))


def test_gradient_norm_is_that_of_the_mean_loss_before_clipping():
    stepper = build_stepper("transformer", "transformer", {"optimizer.clip": 1e-3, "batch.micro_batches": 1})
    objective = stepper.objective
    (batch,) = stepper.build_batches(GameMixer(objective.settings.data, None, "train", 0, 4), 0)
    gradients = torch.autograd.grad(objective(batch).loss, list(objective.parameters()))
    stepper.run_step([batch], 1.0)
    expected = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    assert stepper.get_gradient_norm() == pytest.approx(expected.item(), rel=1e-3)


HOOK_HEADER = "def compute_losses(model, batch, outputs, settings):\n    "
SETTINGS_CLASS = "import dataclasses\n@dataclasses.dataclass\nclass Settings:\n    weight: float = 1.0\n"
VALID_HOOK = HOOK_HEADER + "return {}"


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("", {"training.own.weight": 1}, "training.file names no file that has code"),
        (VALID_HOOK, {"training.own.weight": 1}, "defines no dataclass `Settings`"),
        (SETTINGS_CLASS + VALID_HOOK, {"training.own.wieght": 1}, "Did you mean training.own.weight"),
        (SETTINGS_CLASS + VALID_HOOK, {"training.own.weight": "high"}, "training.own.weight must be a number"),
        (SETTINGS_CLASS, {}, "defines none of compute_losses"),
        ("def compute_loss(model, batch, outputs, settings): ...", {}, "but the trainer calls compute_losses"),
        ("def compute_losses(model): ...", {}, r"must be a function of \(model, batch"),
        (HOOK_HEADER + "return outputs.logits.mean()", {}, "must return a dict, not Tensor"),
        (HOOK_HEADER + "return {'all': outputs.logits}", {}, "must return one number for 'all'"),
        (HOOK_HEADER + "return {'mean': outputs.logits.mean().item()}", {}, "has no gradient"),
        (HOOK_HEADER + "return {'probe': outputs.logits.mean()}", {}, "Two losses or metrics are named 'probe'"),
        (HOOK_HEADER + "return {'=A1': outputs.logits.mean()}", {}, "cannot be named '=A1'"),
        (HOOK_HEADER + "return 1 / 0", {}, r"Your training.py, line \d+: ZeroDivisionError"),
        ("def build_optimizer(model, settings): ...", {}, "must return a torch.optim.Optimizer"),
        (COUNTING_OPTIMIZER.replace("RATE", "0.1"), {"optimizer.muon_lr": 0.5}, "optimizer.muon_lr has no effect"),
    ],
)
def test_invalid_training_file_is_refused_before_the_run_exists(tmp_path, source, settings, message):
    (tmp_path / "training.py").write_text(source)
    (tmp_path / "preset.toml").write_text('extends = "transformer"\ntraining.file = "training.py"')
    with pytest.raises(ConfigError, match=message):
        train_tiny(tmp_path, tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()
