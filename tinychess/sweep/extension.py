"""A finished sweep that was given more time: which trials may win, and whether its entry is replaced."""

from pathlib import Path

import torch
from optuna.trial import FrozenTrial

from tinychess.artifacts.ancestry import read_stages
from tinychess.artifacts.recipe import parse_stored_recipe
from tinychess.artifacts.runs import BEST_CHECKPOINT
from tinychess.games.corpus import Corpus
from tinychess.sweep.finalists import load_scoring_inputs
from tinychess.sweep.records import ObjectiveName, Winner
from tinychess.sweep.scoring import measure_model
from tinychess.sweep.selection import find_leader
from tinychess.sweep.space import MAX_RESCORING_ROUNDS
from tinychess.sweep.study import read_trial_attributes

# Another model starts from a trial's weights, so it needs this multiple of the previous winner's training time.
_MIN_RESTART_TIME_RATIO = 2


def has_same_model(trial: FrozenTrial, winner: Winner) -> bool:
    """Whether the weights of `winner` can be trained further with the settings of `trial`."""
    trial_recipe = parse_stored_recipe(read_trial_attributes(trial).recipe)
    winner_recipe = parse_stored_recipe(winner.recipe)
    return (trial_recipe.model, trial_recipe.tokenizer) == (winner_recipe.model, winner_recipe.tokenizer)


def select_competitive_trials(
    trials: list[FrozenTrial], previous_winner: Winner, sweep_directory: Path, remaining_seconds: float
) -> list[FrozenTrial]:
    """Return the trials whose long run could overtake `previous_winner` in `remaining_seconds`."""
    stages = read_stages(previous_winner.run_path, sweep_directory / previous_winner.run_path)
    trained_seconds = sum(stage.totals.seconds for stage in stages if stage.totals)
    if remaining_seconds >= _MIN_RESTART_TIME_RATIO * trained_seconds:
        return trials
    return [trial for trial in trials if has_same_model(trial, previous_winner)]


def is_run_better(
    new_run: Path,
    old_run: Path,
    *,
    corpus: Corpus | None,
    device: torch.device,
    objective_name: ObjectiveName,
    position_count: int,
    number: int,
) -> bool:
    """Compare two runs by the rule that ranks trials, on validation positions that only extension `number` uses."""
    measurements = {}
    for index, run_directory in enumerate((old_run, new_run)):  # the lower index wins a tie
        engine, inputs = load_scoring_inputs(run_directory, BEST_CHECKPOINT, corpus, device, objective_name)
        measurements[index], _ = measure_model(engine, inputs, position_count, MAX_RESCORING_ROUNDS + number)
    return find_leader(measurements) == 1
