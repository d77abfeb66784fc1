"""The training loop: when to step, report, validate, save and stop."""

import logging
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from tinychess.artifacts import runs
from tinychess.artifacts.checkpoints import load_checkpoint, save_checkpoint
from tinychess.artifacts.records import CheckpointRecord, History, LimitName, Row, StopReason, Totals, set_flops
from tinychess.errors import DivergedError
from tinychess.games.mix import GameMixer
from tinychess.models.objective import Batch
from tinychess.models.registry import compute_flop_rates
from tinychess.training.cuda_runtime import Event
from tinychess.training.job import Scorer, TrainingJob
from tinychess.training.memory import run_on_cpu_if_out_of_memory
from tinychess.training.progress import MeanLosses, ProgressReport, ValidationReport, require_free_column_names
from tinychess.training.schedule import (
    TimePlanner,
    compute_rate_factor,
    compute_work_limits,
    compute_work_progress,
    estimate_remaining_seconds,
)
from tinychess.training.state import SECTION_NAMES, collect_state, restore_state
from tinychess.training.stepper import Stepper
from tinychess.utils.compute_clock import get_compute_time
from tinychess.utils.time_limits import TimeBudget

_CURVE_POINT_COUNT = 200
_REPORT_INTERVAL_SECONDS = 0.5
_MIN_SAVE_INTERVAL_SECONDS = 20.0
_SAVE_INTERVAL_FACTOR = 20  # the interval between saves is at least this multiple of a save's duration
_SPEED_SAMPLE_SECONDS = 5.0  # of steps, from which a run on CUDA estimates its length
_MIN_COMPILED_RUN_SECONDS = 300.0  # assumes that torch.compile takes two minutes, and halves the time of a step


class _StepStatistics(NamedTuple):
    """The sums over one or more steps."""

    loss_sums: Tensor
    gradient_norm_sum: Tensor
    step_count: int = 1


class _PendingReport(NamedTuple):
    """`statistics` is being copied to the host, and is valid once `event` has occurred."""

    event: Event | None
    statistics: _StepStatistics
    totals: Totals
    rate_factor: float
    is_curve_point: bool


def _sum_statistics(statistics: list[_StepStatistics]) -> _StepStatistics:
    loss_sums, gradient_norm_sums, step_counts = zip(*statistics, strict=True)
    return _StepStatistics(torch.stack(loss_sums).sum(0), torch.stack(gradient_norm_sums).sum(), sum(step_counts))


@contextmanager
def _defer_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets, so that the run can save. A second signal raises at once."""
    stop_event = threading.Event()

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


class Trainer:
    """Trains in the job's directory, from its last checkpoint if it has one."""

    def __init__(
        self,
        job: TrainingJob,
        stepper: Stepper,
        training_mixer: GameMixer,
        validation_mixer: GameMixer,
        scorer: Scorer | None,
    ) -> None:
        self._job = job
        self._stepper = stepper
        self._device_config = stepper.device_config
        self._training_mixer = training_mixer
        self._validation_mixer = validation_mixer
        self._scorer = scorer
        require_free_column_names(stepper.objective.loss_names)
        self._work_limits = compute_work_limits(job.recipe, training_mixer)
        self._curve_statistics: list[_StepStatistics] = []  # of each report since the last row of curves.csv
        self._pending_reports: deque[_PendingReport] = deque()
        self.flop_rates = compute_flop_rates(job.recipe.model, job.recipe.tokenizer)
        self.totals = Totals()
        self.history = History()
        self._speed_sample_start: Totals | None = None  # None once it is decided whether to compile
        if (job.directory / runs.LAST_CHECKPOINT).is_file():
            self._restore_checkpoint()
        self._planner = TimePlanner(job.recipe, job.start_time - self.totals.seconds)

    @property
    def is_compiled(self) -> bool:
        return self._stepper.is_compiled

    def run(self) -> StopReason:
        """Train until the recipe's stop or the job's `pause_step`."""
        totals = self.totals
        schedule = self._job.recipe.schedule
        pause_step = self._job.pause_step
        unreported_statistics = []
        last_save_time = time.monotonic()
        last_report_time = last_save_time
        self._speed_sample_start = None if self._device_config.compile else replace(totals)
        with (
            _defer_stop_signals() as stop_event,
            self._stepper.prefetch_batches(self._training_mixer, totals.step) as step_batches,
        ):
            while totals.progress < 1 and totals.step < (pause_step or math.inf):
                step_start = time.monotonic()
                compute_start = get_compute_time()
                rate_factor = compute_rate_factor(schedule, totals.step, totals.progress)
                batches = next(step_batches)
                loss_sums = self._stepper.run_step(batches, rate_factor)
                unreported_statistics.append(_StepStatistics(loss_sums, self._stepper.get_gradient_norm()))
                self._count_step(batches, step_start)

                now = time.monotonic()
                save_interval = max(_MIN_SAVE_INTERVAL_SECONDS, _SAVE_INTERVAL_FACTOR * self._planner.save_seconds)
                progress, should_stop, should_save, should_report, is_short_of_time = (
                    self._device_config.compute_process_maxima(
                        self._compute_progress(get_compute_time() - compute_start),
                        stop_event.is_set(),
                        now - last_save_time > save_interval,
                        now - last_report_time > _REPORT_INTERVAL_SECONDS,
                        not self._planner.has_time_for_two_validations(totals),
                    )
                )
                is_curve_point = int(progress * _CURVE_POINT_COUNT) > int(totals.progress * _CURVE_POINT_COUNT)
                totals.progress = progress
                should_validate = totals.step == pause_step or self._is_validation_due(bool(is_short_of_time))
                should_save = should_save or should_validate or should_stop

                if should_save:
                    self._wait_for_device()
                if should_report or should_save or is_curve_point:
                    self._queue_report(_sum_statistics(unreported_statistics), rate_factor, is_curve_point)
                    unreported_statistics = []
                    last_report_time = now
                self._deliver_reports(should_wait=bool(should_save))
                if should_validate:
                    self._validate_and_save()
                elif should_save:
                    self._save_checkpoint()
                if should_save:
                    last_save_time = time.monotonic()
                if should_stop:
                    raise KeyboardInterrupt
                self._compile_if_long_run()
        return self._get_stop_reason()

    def _count_step(self, batches: list[Batch], step_start: float) -> None:
        counts = [sum(batch.trained_move_count for batch in batches), sum(batch.token_count for batch in batches)]
        move_count, token_count = self._device_config.sum_over_processes(torch.tensor(counts)).tolist()
        self.totals.step += 1
        self.totals.moves += move_count
        self.totals.tokens += token_count
        self.totals.step_seconds += time.monotonic() - step_start
        self.totals.seconds = self._planner.get_elapsed_seconds()

    def _wait_for_device(self) -> None:
        """Finish the queued steps, and count that time as theirs."""
        if self._device_config.runtime is not None:
            start_time = time.monotonic()
            self._device_config.synchronize_device()
            self.totals.step_seconds += time.monotonic() - start_time

    def _compile_if_long_run(self) -> None:
        start = self._speed_sample_start
        if start is None or not self._stepper.uses_graphs:
            return
        if self.totals.step_seconds - start.step_seconds >= _SPEED_SAMPLE_SECONDS:
            self._speed_sample_start = None
            if estimate_remaining_seconds(start, self.totals, self._job.pause_step) >= _MIN_COMPILED_RUN_SECONDS:
                self._wait_for_device()
                logging.getLogger(__name__).warning("Training pauses for torch.compile, which can take minutes.")
                self._stepper.capture_graphs(should_compile=True)

    def _count_flops(self, totals: Totals) -> int:
        return self.flop_rates.count_training(totals.moves, totals.tokens)

    def _compute_work_progress(self) -> dict[LimitName, float]:
        return compute_work_progress(self._work_limits, self.totals, self._count_flops(self.totals))

    def _compute_progress(self, step_seconds: float) -> float:
        """Return the progress towards the nearest limit."""
        time_progress = self._planner.compute_time_progress(self.totals, step_seconds)
        return min(1.0, max([time_progress, *self._compute_work_progress().values()]))

    def _get_stop_reason(self) -> StopReason:
        if self.totals.progress < 1:
            return "paused"
        reached_limits = [name for name, progress in self._compute_work_progress().items() if progress >= 1]
        return reached_limits[0] if reached_limits else "time"

    # Reports

    def _require_finite(self, values: Sequence[Tensor]) -> None:
        if not torch.nn.utils.get_total_norm(values, math.inf).isfinite():
            raise DivergedError(
                f"Training diverged: a loss or weight was not finite at step {self.totals.step:,}. The checkpoints in "
                f"{self._job.directory} are from before that. Lower optimizer.muon_lr and optimizer.adamw_lr."
            )

    def _compute_mean_losses(self, sums: Tensor) -> MeanLosses:
        self._require_finite([sums[:2]])  # a user's metric may be NaN, such as a mean over no positions
        weight, total, *components = sums.tolist()
        named_components = zip(self._stepper.objective.loss_names, components, strict=True)
        return MeanLosses(total=total / weight, components={name: value / weight for name, value in named_components})

    def _build_progress_report(self, pending: _PendingReport, statistics: _StepStatistics) -> ProgressReport:
        return ProgressReport(
            totals=pending.totals,
            flops=self._count_flops(pending.totals),
            rate_factor=pending.rate_factor,
            gradient_norm=statistics.gradient_norm_sum.item() / statistics.step_count,
            losses=self._compute_mean_losses(statistics.loss_sums),
        )

    def _queue_report(self, statistics: _StepStatistics, rate_factor: float, is_curve_point: bool) -> None:
        """Start to copy `statistics` to the host. Reading them now would wait for a CUDA device's whole queue."""
        event = None
        if runtime := self._device_config.runtime:
            loss_sums = runtime.start_copy_to_host(statistics.loss_sums)
            gradient_norm_sum = runtime.start_copy_to_host(statistics.gradient_norm_sum)
            statistics = _StepStatistics(loss_sums, gradient_norm_sum, statistics.step_count)
            event = runtime.record_event()
        totals = replace(self.totals)
        self._pending_reports.append(_PendingReport(event, statistics, totals, rate_factor, is_curve_point))

    def _deliver_reports(self, should_wait: bool) -> None:
        while self._pending_reports:
            event = self._pending_reports[0].event
            if event is not None and should_wait:
                event.synchronize()
            elif event is not None and not event.query():
                return
            self._report_progress(self._pending_reports.popleft())

    def _report_progress(self, pending: _PendingReport) -> None:
        report = self._build_progress_report(pending, pending.statistics)
        self._curve_statistics.append(pending.statistics)
        if pending.is_curve_point:
            curve_report = self._build_progress_report(pending, _sum_statistics(self._curve_statistics))
            self.history.curves.append(curve_report.to_row())
            self._curve_statistics = []
        if self._device_config.is_main_process:
            self._job.on_progress(report)

    # Validation

    def _count_scheduled_validations(self) -> int:
        return int(self.totals.progress * self._job.recipe.schedule.validations)

    def _is_validation_due(self, is_short_of_time: bool) -> bool:
        """The final validation always runs. An earlier one is skipped if it would leave no time for the final one."""
        is_scheduled = self._count_scheduled_validations() > self.history.validations
        return is_scheduled and (self.totals.progress == 1 or not is_short_of_time)

    def _measure_validation_batches(self, batch_count: int, target_seconds: float) -> Tensor:
        """Return the loss sums of each batch that fits `target_seconds`, and of at least one."""
        start = get_compute_time()
        batch_sums = []
        for index in range(batch_count):
            batch_sums.append(self._stepper.measure_losses(self._stepper.build_batches(self._validation_mixer, index)))
            seconds_with_next_batch = (get_compute_time() - start) * (index + 2) / (index + 1)
            if self._device_config.compute_process_maxima(seconds_with_next_batch)[0] > target_seconds:
                break
        return torch.stack(batch_sums)

    def _score_model(self, budget: TimeBudget, used_seconds: float) -> Row:
        if self._scorer is None:
            return {}
        # The first timeout is in compute time. The second also counts any compilation since the validation began.
        timeout_seconds = min(budget.timeout_seconds - used_seconds, self._planner.plan_validation().timeout_seconds)
        remaining_budget = TimeBudget(budget.target_seconds - used_seconds, timeout_seconds)
        model = self._stepper.objective.model
        return run_on_cpu_if_out_of_memory(
            partial(self._scorer, model, remaining_budget), model, self._stepper.release_memory
        )

    def _validate_and_save(self) -> None:
        recipe = self._job.recipe
        start_time = time.monotonic()
        compute_start = get_compute_time()
        budget = self._planner.plan_validation()
        batch_count = math.ceil(recipe.schedule.validation_games / recipe.batch.games)
        batch_sums = self._measure_validation_batches(batch_count, budget.target_seconds / 2)
        losses = self._compute_mean_losses(batch_sums.sum(0))
        scores = self._score_model(budget, get_compute_time() - compute_start)
        report = ValidationReport(
            totals=replace(self.totals),
            flops=self._count_flops(self.totals),
            parameter_count=recipe.parameter_count,
            process_count=self._device_config.processes,
            losses=losses,
            reduced_game_count=len(batch_sums) * recipe.batch.games if len(batch_sums) < batch_count else None,
            scores=scores,
            scoring_seconds=time.monotonic() - start_time,
        )
        self.history.metrics.append(report.to_row())
        self.history.validations = self._count_scheduled_validations()
        self._save_if_best(report, batch_sums)
        self._planner.validation_seconds = get_compute_time() - compute_start
        self._save_checkpoint()
        if self._device_config.is_main_process:
            self._job.on_validation(report)

    # Checkpoints

    def _save_if_best(self, report: ValidationReport, batch_sums: Tensor) -> None:
        running_losses = [loss / weight for weight, loss in batch_sums[:, :2].cumsum(0).tolist()]
        if not self.history.is_improved_by(running_losses):
            return
        self.history.best_loss = report.loss
        self.history.best_running_losses = running_losses
        if self._device_config.is_main_process:
            sections = {"model": self._stepper.objective.model.state_dict()}
            record = CheckpointRecord(totals=report.totals, metrics=report.to_row())
            save_checkpoint(self._job.directory / runs.BEST_CHECKPOINT, sections, record)

    def _save_checkpoint(self) -> None:
        start_time = time.monotonic()
        self.totals.seconds = self._planner.get_elapsed_seconds()
        self._require_finite(self._stepper.optimizers.parameters)
        sections = collect_state(self._stepper)
        if self._device_config.is_main_process:
            scaler = self._stepper.scaler
            scaler_state = scaler.get_state() if scaler else {}
            record = CheckpointRecord(totals=self.totals, history=self.history, scaler=scaler_state)
            save_checkpoint(self._job.directory / runs.LAST_CHECKPOINT, sections, record)
            self.write_tables()
        self._planner.save_seconds = time.monotonic() - start_time

    def _restore_checkpoint(self) -> None:
        sections, record = load_checkpoint(self._job.directory / runs.LAST_CHECKPOINT, *SECTION_NAMES)
        restore_state(self._stepper, sections)
        if record.scaler and self._stepper.scaler:
            self._stepper.scaler.load_state(record.scaler)
        self.totals = record.totals
        history = record.history or History()
        self.history = replace(  # earlier versions stored another FLOP count
            history,
            curves=[set_flops(row, self.flop_rates) for row in history.curves],
            metrics=[set_flops(row, self.flop_rates) for row in history.metrics],
        )

    def write_tables(self) -> None:
        runs.write_rows(self._job.directory / runs.METRICS_FILE, self.history.metrics)
        runs.write_rows(self._job.directory / runs.CURVES_FILE, self.history.curves)
