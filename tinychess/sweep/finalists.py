"""Loads the finalists of a search, and scores them again within the sweep's time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from optuna.trial import FrozenTrial

from tinychess.artifacts.loading import load_run
from tinychess.artifacts.runs import LAST_CHECKPOINT, TRAINED_GAMES, read_hashes
from tinychess.evaluation.timed_scoring import abort_after
from tinychess.games.corpus import Corpus
from tinychess.inference.engine import InferenceEngine
from tinychess.models.engines import create_engine
from tinychess.reports.trials import Finalist
from tinychess.sweep.objective import Measurement
from tinychess.sweep.records import ObjectiveName
from tinychess.sweep.scoring import ScoringInputs, measure_model
from tinychess.sweep.selection import MAX_FINALISTS, Measurements, select_winner
from tinychess.sweep.study import read_measurement, read_trial_attributes
from tinychess.utils.compute_clock import get_compute_time
from tinychess.utils.time_limits import TimeBudget


@dataclass(frozen=True, kw_only=True)
class RescoringJob:
    corpus: Corpus | None
    objective_name: ObjectiveName
    device: torch.device
    position_count: int  # in each suite and round
    round_count: int
    budget: TimeBudget  # the first round may exceed its target
    find_run: Callable[[FrozenTrial], Path | None]  # a trial's directory, if this machine trained it
    on_scoring: Callable[[int], None]  # takes the number of the trial that is scored next


def load_scoring_inputs(
    run_directory: Path,
    checkpoint_name: str,
    corpus: Corpus | None,
    device: torch.device,
    objective_name: ObjectiveName,
) -> tuple[InferenceEngine, ScoringInputs]:
    """Return a run's engine, and the validation games that neither it nor an ancestor trained on."""
    run = load_run(run_directory, checkpoint_name)
    torch.nn.Module.to(run.model, device)
    trained_hashes = read_hashes(run_directory, TRAINED_GAMES)
    return create_engine(run.model, run.tokenizer), ScoringInputs.from_corpus(corpus, trained_hashes, objective_name)


class _TrialRescorer:
    def __init__(self, trials: list[FrozenTrial], job: RescoringJob) -> None:
        self._trials = {trial.number: trial for trial in trials}
        self._job = job
        self._start_time = get_compute_time()
        self._loaded_trials: dict[int, tuple[InferenceEngine, ScoringInputs]] = {}
        self._seconds_per_position: dict[int, float] = {}  # by trial number

    def _load_trial(self, number: int) -> tuple[InferenceEngine, ScoringInputs]:
        if number not in self._loaded_trials:
            directory = self._job.find_run(self._trials[number])
            assert directory is not None
            job = self._job
            self._loaded_trials[number] = load_scoring_inputs(
                directory, LAST_CHECKPOINT, job.corpus, job.device, job.objective_name
            )
        return self._loaded_trials[number]

    def get_scored_count(self, number: int) -> int:
        """Return the positions in each suite of the trial's last validation."""
        scores = read_trial_attributes(self._trials[number]).scores
        return int(scores.get("scored_positions", self._job.position_count))

    def measure_trial(self, number: int, position_count: int, sample_index: int) -> Measurement:
        self._job.on_scoring(number)
        engine, inputs = self._load_trial(number)
        start_time = get_compute_time()
        measurement, _ = measure_model(engine, inputs, position_count, sample_index)
        self._seconds_per_position[number] = (get_compute_time() - start_time) / position_count
        return measurement

    def _estimate_round_seconds(self, numbers: list[int]) -> float:
        for number in set(numbers) - self._seconds_per_position.keys():
            scoring_seconds = read_trial_attributes(self._trials[number]).scores["scoring_seconds"]
            self._seconds_per_position[number] = scoring_seconds / self.get_scored_count(number)
        return self._job.position_count * sum(self._seconds_per_position[number] for number in numbers)

    def rescore_trials(self, numbers: list[int], sample_index: int) -> Measurements | None:
        """Score all of the trials, or none if one has no weights on this machine or the round does not fit."""
        if not all(self._job.find_run(self._trials[number]) for number in numbers):
            return None
        budget = self._job.budget
        elapsed_seconds = get_compute_time() - self._start_time
        limit_seconds = budget.timeout_seconds if sample_index == 1 else budget.target_seconds
        if elapsed_seconds + self._estimate_round_seconds(numbers) > limit_seconds:
            return None
        # A later round has a measured duration, and so needs no timeout.
        with abort_after(budget.timeout_seconds - elapsed_seconds if sample_index == 1 else math.inf):
            return {number: self.measure_trial(number, self._job.position_count, sample_index) for number in numbers}
        return None


def rank_finalists(trials: list[FrozenTrial], job: RescoringJob) -> list[Finalist]:
    """Return the finalists, the winner first. The list is empty if no trial has a measurement or can get one."""
    rescorer = _TrialRescorer(trials, job)
    measurements = {trial.number: measurement for trial in trials if (measurement := read_measurement(trial))}
    # A trial of a version 1 study has no measurement, and its objective lacks the model's own games.
    legacy_numbers = [trial.number for trial in trials if trial.number not in measurements and job.find_run(trial)]
    for number in legacy_numbers[:MAX_FINALISTS]:
        measurements[number] = rescorer.measure_trial(number, rescorer.get_scored_count(number), 0)
    return select_winner(measurements, rescorer.rescore_trials, job.round_count) if measurements else []
