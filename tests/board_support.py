"""Small board objectives with perturbed weights, and comparisons of their losses and gradients."""

import numpy as np
import torch
from support import TINY_SETTINGS, generate_varied_games

from tinychess.artifacts.presets import read_preset
from tinychess.artifacts.recipe import apply_recipe_changes, parse_recipe
from tinychess.games.mix import GameSample
from tinychess.models.building import build_model
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.utils import custom_code

CPU = torch.device("cpu")


def build_board_objective(changes=None, preset="board"):
    with custom_code.temporary_trust():
        recipe = parse_recipe(apply_recipe_changes(read_preset(preset), TINY_SETTINGS["board"] | (changes or {})))
        torch.manual_seed(0)
        model = build_model(recipe.model, recipe.tokenizer)
        objective = recipe.family.build_objective(model, get_move_encoder(recipe.tokenizer.get_tokenizer()), recipe)
    for parameter in objective.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return objective


def build_batch(objective, games=None, human_game_count=2):
    games = generate_varied_games(1, max_plies=150) if games is None else games
    sample = GameSample(games, np.arange(len(games)) < human_game_count, np.zeros(len(games), bool))
    return objective.build_batch(sample, np.random.default_rng(0))


def compute_loss_and_gradients(objective, batch):
    loss, components = objective(batch)
    return [loss, components, *torch.autograd.grad(loss, list(objective.parameters()), materialize_grads=True)]


def assert_all_close(actual_tensors, expected_tensors, tolerance=1e-3):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-7


def assert_kernels_match_plain_torch(objective, batch):
    expected = compute_loss_and_gradients(objective, batch)
    objective.enable_fast_paths(CPU, "fp32", is_compiled=False)
    assert objective.kernels.is_enabled
    assert_all_close(compute_loss_and_gradients(objective, batch), expected)
