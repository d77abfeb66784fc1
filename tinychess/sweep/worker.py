"""A process that runs trials in sequence, so that a crashed or killed trial does not end the sweep.

It reads its job from standard input, which keeps the storage URL off its command line, and exits when the sweep dies.
"""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import optuna
import psutil
import torch
from optuna.distributions import CategoricalChoiceType

from tinychess.artifacts.recipe import Recipe, Stop
from tinychess.errors import TinychessError
from tinychess.games.corpus import Corpus
from tinychess.sweep.dimensions import Dimension, IntegerRange, Range
from tinychess.sweep.job import TIMEOUT_EXIT_STATUS, WorkerJob
from tinychess.sweep.records import TrialAttributes
from tinychess.sweep.scoring import TrialScorer
from tinychess.sweep.space import CANDIDATE_KEY
from tinychess.sweep.storage import open_storage, redact_passwords, translate_storage_errors
from tinychess.sweep.study import (
    EmptyQueueError,
    QueuedStudy,
    create_sampler,
    has_waiting_trial,
    is_prunable,
    serialize_measurement,
    update_trial_attributes,
)
from tinychess.training.devices import limit_device_memory
from tinychess.training.job import TrainingJob
from tinychess.training.progress import ValidationReport
from tinychess.training.session import run_training
from tinychess.utils.compute_clock import get_compute_time
from tinychess.utils.config import build_settings
from tinychess.utils.json_types import JsonValue
from tinychess.utils.staging import temporary_directory
from tinychess.utils.time_limits import MIN_TOLERANCE_SECONDS

_VALIDATIONS_PER_TRIAL = 3  # a trial may be pruned at each but the last
_TRAINING_SHARE = 0.93  # of a trial's time; the last validation is larger than those that the trainer measures
_MAX_SCORING_SHARE = 0.25  # of the sweep's remaining time, for a trial's last validation
_MIN_SCORING_SECONDS = 5.0
_POLL_SECONDS = 0.25
_TIMEOUT_TO_STARTUP_RATIO = 6  # the imports take about 5 s on an idle machine, and longer on a busy one
_CHECK_TO_SCORING_COST = 2  # packaging loads and tests a model twice: for the card, and in `check`
_MAX_FAILURE_LENGTH = 300


def _format_label(recipe: Recipe) -> str:
    model = recipe.model
    label = f"{model.family} {recipe.tokenizer.name} {model.layers}x{model.width}"
    return f"{label} (scored in SAN)" if recipe.tokenizer.notation == "san" else label


def _suggest_value(trial: optuna.Trial, name: str, dimension: Dimension) -> JsonValue:
    if isinstance(dimension, IntegerRange):
        return trial.suggest_int(name, dimension.low, dimension.high, log=dimension.log)
    if isinstance(dimension, Range):
        return trial.suggest_float(name, dimension.low, dimension.high, log=dimension.log)
    return trial.suggest_categorical(name, cast(list[CategoricalChoiceType], dimension))


class Worker:
    """`startup_seconds` is how long this process took to import torch and transformers."""

    def __init__(self, job: WorkerJob, startup_seconds: float = 0.0) -> None:
        torch.set_num_threads(job.thread_count)
        limit_device_memory(job.device, job.memory_share)
        self.job = job
        storage = open_storage(job.storage_url, job.database_path)
        self.study = QueuedStudy(job.study_name, storage)
        self._corpus = Corpus(job.corpus_path) if job.corpus_path else None
        self._startup_seconds = startup_seconds
        self._min_scoring_seconds: dict[tuple[str, str | None, str], float] = {}  # by family, code and tokenizer

    def _get_max_scoring_seconds(self) -> float:
        if self.job.space.stop:
            return math.inf
        return max(_MIN_SCORING_SECONDS, _MAX_SCORING_SHARE * (self.job.final_deadline - time.time()))

    def _train_recipe(
        self,
        recipe: Recipe,
        directory: Path,
        scorer: TrialScorer,
        position_count: int,
        on_validation: Callable[[ValidationReport], None],
    ) -> None:
        training_job = TrainingJob(
            recipe=recipe,
            corpus=self._corpus,
            directory=directory,
            device=self.job.device,
            create_scorer=scorer.create_scorer,
            scored_position_count=position_count,
            on_progress=scorer.track_progress,
            on_validation=on_validation,
        )
        run_training(training_job)

    def _warm_up_model(self, recipe: Recipe) -> float:
        """Compile what a model needs outside any trial's time. Return the seconds to score one position per suite."""
        key = recipe.model.family, recipe.model.code, recipe.tokenizer.name
        if key not in self._min_scoring_seconds:
            scorer = TrialScorer(self._get_max_scoring_seconds, self.job.space.objective)
            with temporary_directory(self.job.trials_directory) as directory:
                self._train_recipe(replace(recipe, stop=Stop(steps=1)), directory, scorer, 1, lambda report: None)
            self._min_scoring_seconds[key] = scorer.scoring_seconds
        return self._min_scoring_seconds[key]

    def _sample_recipe(self, trial: optuna.Trial) -> Recipe:
        self.study.sampler = create_sampler(self.job.seed, trial.number)
        return self.job.space.sample_recipe(partial(_suggest_value, trial))

    def _apply_trial_settings(self, recipe: Recipe) -> Recipe:
        validation_count = 1 if self.job.is_single_trial else _VALIDATIONS_PER_TRIAL
        schedule = replace(recipe.schedule, validations=validation_count, validation_games=recipe.batch.games)
        batch = recipe.batch
        if self.job.thread_count == 1 and not batch.micro_batches:
            batch = replace(batch, micro_batches=1)
        stop = self.job.space.trial_stop or Stop(seconds=_TRAINING_SHARE * self.job.trial_seconds)
        return replace(recipe, schedule=schedule, batch=batch, stop=stop)

    def _train_trial(self, trial: optuna.Trial) -> float:
        curve: list[tuple[float, float]] = []
        scorer = TrialScorer(self._get_max_scoring_seconds, self.job.space.objective)

        def report_validation(report: ValidationReport) -> None:
            assert scorer.measurement is not None
            objective = scorer.measurement.objective
            is_final = report.totals.progress == 1
            curve.append((report.totals.seconds, objective.value))
            measurement = serialize_measurement(scorer.measurement) if is_final else None
            scores = report.to_row()
            update_trial_attributes(trial, TrialAttributes(curve=curve, scores=scores, measurement=measurement))
            trial.report(objective.value, len(curve))
            # Pruning depends on which trials have finished, and so on the machine's load.
            can_prune = not is_final and not self.job.space.is_planned
            if can_prune and is_prunable(self.study, trial.number, objective, len(curve)):
                raise optuna.TrialPruned

        update_trial_attributes(trial, TrialAttributes(worker_name=self.job.worker_name))
        recipe = self._sample_recipe(trial)
        recipe_attributes = TrialAttributes(
            recipe=recipe.to_table(),
            label=_format_label(recipe),
            parameter_count=recipe.parameter_count,
            is_enterable=not recipe.entry_obstacle,
        )
        update_trial_attributes(trial, recipe_attributes)
        recipe = self._apply_trial_settings(recipe)
        check_seconds = _CHECK_TO_SCORING_COST * self._warm_up_model(recipe)
        if recipe.custom_files:  # `check` runs custom code in a new process
            check_seconds += self._startup_seconds
        update_trial_attributes(trial, TrialAttributes(check_seconds=check_seconds))
        directory = self.job.trials_directory / f"trial-{trial.number}"
        self._train_recipe(recipe, directory, scorer, self.job.trial_position_count, report_validation)
        _, final_objective = curve[-1]
        return final_objective

    def _train_and_record_failure(self, trial: optuna.Trial) -> float:
        try:
            return self._train_trial(trial)
        except optuna.TrialPruned:
            raise
        except Exception as error:
            message = redact_passwords(f"{type(error).__name__}: {error}", self.job.storage_url)
            update_trial_attributes(trial, TrialAttributes(failure=" ".join(message.split())[:_MAX_FAILURE_LENGTH]))
            raise

    def run_trial(self) -> None:
        """Run the next enqueued trial. If an unplanned search has none, the candidates take turns."""
        should_enqueue = not self.job.space.is_planned and not has_waiting_trial(self.study)
        if should_enqueue and (candidate_name := self.job.select_candidate(self.study)):
            self.study.enqueue_trial({CANDIDATE_KEY: candidate_name})
        self.study.optimize(self._train_and_record_failure, n_trials=1, catch=(Exception,))

    def run_trials(self) -> None:
        """The sweep kills this process when the search is over."""
        while self.job.needs_trial(self.study):
            with suppress(EmptyQueueError):
                self.run_trial()


def monitor_parent(job: WorkerJob, startup_seconds: float) -> int:
    """Wait until the sweep dies or its --time ends, and return the exit status for this worker.

    It polls, because on Windows a thread that reads standard input blocks every import of numpy (numpy#24290).
    """
    # Loading and compiling may use up --time on a slow machine. Only a slow model is a reason to give no result.
    earliest_timeout = get_compute_time() + max(MIN_TOLERANCE_SECONDS, _TIMEOUT_TO_STARTUP_RATIO * startup_seconds)
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(job.parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            if time.time() > job.final_deadline and get_compute_time() > earliest_timeout:
                return TIMEOUT_EXIT_STATUS
            time.sleep(_POLL_SECONDS)
    return 1


def main() -> None:
    job = build_settings(WorkerJob, json.loads(sys.stdin.read()))
    startup_seconds = time.time() - psutil.Process().create_time()
    threading.Thread(target=lambda: os._exit(monitor_parent(job, startup_seconds)), daemon=True).start()
    try:
        with translate_storage_errors(job.storage_url):
            Worker(job, startup_seconds).run_trials()
    except TinychessError as error:
        sys.exit(str(error))
    os._exit(0)  # unloading torch would take a second of the sweep's time


if __name__ == "__main__":
    main()
