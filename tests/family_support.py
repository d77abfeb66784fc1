"""Tiny recipes, objectives and batches for any model family."""

import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from support import SHORT_RUN_SETTINGS, generate_varied_games

from tinychess.api.train import build_recipe
from tinychess.games.mix import GameSample
from tinychess.models.objective import map_batch_tensors
from tinychess.models.registry import FAMILIES_VARIABLE
from tinychess.training.initialization import build_objective


def register_window_family(monkeypatch):
    """Register tests/window_family, in this process and in its children."""
    monkeypatch.setenv(FAMILIES_VARIABLE, "window=window_family")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def get_tiny_settings(family_name):
    """Return the dotted settings that shrink the family's preset to one layer of width 16."""
    recipe = build_recipe(family_name, {}, {})
    preset_values = asdict(recipe.model)
    tiny_values = asdict(recipe.family.scale_settings(recipe.model, 1, 16))
    changes = {f"model.{key}": value for key, value in tiny_values.items() if value != preset_values[key]}
    return SHORT_RUN_SETTINGS | changes


def build_tiny_objective(family_name, settings=None):
    """Every weight is perturbed, so that layers that are initialised to zero have an effect."""
    objective = build_objective(build_recipe(family_name, get_tiny_settings(family_name) | (settings or {}), {}))
    for parameter in objective.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return objective


def build_varied_batch(objective, games_per_style=1, max_plies=150, seed=0):
    """The first two games count as human games."""
    games = generate_varied_games(games_per_style, max_plies)
    sample = GameSample(games, np.arange(len(games)) < 2, np.zeros(len(games), bool))
    return objective.build_batch(sample, np.random.default_rng(seed))


def move_batch(batch, device):
    return map_batch_tensors(batch, lambda tensor: tensor.to(device))


def compute_loss_and_gradients(objective, batch):
    loss, components = objective(batch)
    return [loss, components, *torch.autograd.grad(loss, list(objective.parameters()))]


def assert_norms_close(actual_tensors, expected_tensors, tolerance=1e-3, absolute_tolerance=1e-7):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual.cpu() - expected).norm() <= tolerance * expected.norm() + absolute_tolerance


def assert_parts_sum_to_batch(objective, batch, part_count):
    parts = objective.batch_layout.split_batch(batch, part_count)
    assert 1 < len(parts) <= part_count
    assert sum(part.loss_weight for part in parts) == batch.loss_weight
    shares = [part.loss_weight / batch.loss_weight for part in parts]
    part_results = zip(*(compute_loss_and_gradients(objective, part) for part in parts), strict=True)
    actual = [sum(share * tensor for share, tensor in zip(shares, each, strict=True)) for each in part_results]
    assert_norms_close(actual, compute_loss_and_gradients(objective, batch))
