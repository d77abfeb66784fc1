"""The search: starts workers, restarts those that die, and kills them at the deadline."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import optuna

from tinychess.errors import TinychessError
from tinychess.reports.trials import TrialSummary
from tinychess.sweep.job import TIMEOUT_EXIT_STATUS, WorkerJob
from tinychess.sweep.study import (
    count_unfinished_trials,
    fail_running_trials,
    list_finished_trials,
    summarize_trial,
)
from tinychess.utils.records import to_json_object

_MAX_CPU_WORKERS = 8
_MAX_FAILURES = 12  # before any eligible trial has finished
_POLL_SECONDS = 0.25
_MAX_POLL_SECONDS = 2.0
_POLL_INTERVAL_FACTOR = 20  # times a poll's CPU time, which grows with the number of enqueued trials


class WorkerSlot(NamedTuple):
    device: str
    thread_count: int


def plan_workers(
    devices: list[str], core_count: int, workers_per_gpu: int, max_trial_count: int | None = None
) -> list[WorkerSlot]:
    """Divide the cores among the workers, of which there are at most `max_trial_count`."""
    workers_per_device = min(core_count, _MAX_CPU_WORKERS) if devices == ["cpu"] else workers_per_gpu
    worker_devices = (devices * workers_per_device)[:max_trial_count]
    return [WorkerSlot(device, max(1, core_count // len(worker_devices))) for device in worker_devices]


class _WorkerProcess:
    def __init__(self, job: WorkerJob, log_path: Path) -> None:
        self.job = job
        self._log_path = log_path
        with log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tinychess.sweep.worker"],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,  # so that Ctrl-C reaches only the sweep, which then kills the worker
                env=os.environ | {"OMP_NUM_THREADS": str(job.thread_count), "WORLD_SIZE": "1"},
            )
        # The worker reads only after its imports, and a job can exceed the pipe's buffer.
        threading.Thread(target=self._send_job, daemon=True).start()

    def _send_job(self) -> None:
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin:  # `Search` reports a worker that died while starting
            self.process.stdin.write(json.dumps(to_json_object(self.job)).encode())

    def describe_failure(self) -> str:
        exit_status = self.process.returncode
        if exit_status == TIMEOUT_EXIT_STATUS:
            return "stopped: --time ended before the trial was scored. Raise it, or lower batch.games."
        if exit_status < 0:
            return f"killed by signal {-exit_status}, perhaps out of memory"
        last_line = "".join(self._log_path.read_text(errors="replace").strip().splitlines()[-1:])
        return f"crashed: {last_line}"

    def kill_process(self) -> None:
        self.process.kill()
        self.process.wait()


class Search:
    """`job.worker_name` is this machine's id. It is the prefix of each worker's name."""

    def __init__(self, study: optuna.Study, job: WorkerJob, slots: list[WorkerSlot]) -> None:
        self._study = study
        self._job = job
        self._slots = slots
        self._workers: dict[int, _WorkerProcess] = {}  # by slot index
        self._reported_numbers = {trial.number for trial in list_finished_trials(study)}
        self._failures: list[str] = []
        self._idle_crash_count = 0  # of workers that were running no trial

    def _start_worker(self, slot_index: int) -> None:
        slot = self._slots[slot_index]
        worker_name = f"{self._job.worker_name}/{slot_index}/"
        job = replace(self._job, worker_name=worker_name, device=slot.device, thread_count=slot.thread_count)
        self._workers[slot_index] = _WorkerProcess(job, job.trials_directory / f"worker-{slot_index}.log")

    def _report_new_trials(self, on_trial_end: Callable[[TrialSummary], None]) -> None:
        for trial in list_finished_trials(self._study):
            if trial.number not in self._reported_numbers:
                self._reported_numbers.add(trial.number)
                summary = summarize_trial(trial)
                if summary.failure:
                    self._failures.append(summary.failure)
                on_trial_end(summary)

    def _handle_exited_workers(self) -> None:
        for slot_index, worker in list(self._workers.items()):
            exit_status = worker.process.poll()
            if exit_status is None:
                continue
            del self._workers[slot_index]
            # With a `stop`, a trial that timed out stays running, so that the next command enqueues it again.
            if exit_status == 0 or (exit_status == TIMEOUT_EXIT_STATUS and self._job.space.stop):
                continue
            cause = worker.describe_failure()
            if not fail_running_trials(self._study, worker.job.worker_name, cause):
                self._failures.append(cause)
                self._idle_crash_count += 1
            if exit_status != TIMEOUT_EXIT_STATUS and self._job.needs_trial(self._study):
                self._start_worker(slot_index)

    def _build_failure_error(self) -> TinychessError:
        detail = f"The last failure: {self._failures[-1]}" if self._failures else "Raise --time."
        qualifier = " that the arena could read" if self._job.requires_enterable else ""
        return TinychessError(f"No trial finished{qualifier}. {detail}")

    def _is_timed_search_over(self) -> bool:
        if self._job.has_eligible_trial(self._study):
            return not self._workers or time.time() > self._job.get_deadline(self._study) + self._job.trial_seconds / 4
        if len(self._failures) >= _MAX_FAILURES or not self._workers:
            raise self._build_failure_error()
        return False

    def _is_planned_search_over(self) -> bool:
        if self._idle_crash_count >= _MAX_FAILURES:
            raise TinychessError(f"The sweep's workers keep failing. The last failure: {self._failures[-1]}")
        if self._workers:
            return False
        optuna.storages.fail_stale_trials(self._study)  # those of other machines, which this one waits for
        unfinished_count = count_unfinished_trials(self._study)
        if unfinished_count and time.time() > self._job.final_deadline:
            advice = "Repeat the command with a larger --time to continue." if self._job.space.stop else "Raise --time."
            raise TinychessError(f"--time ended with {unfinished_count} of the planned trials unfinished. {advice}")
        if not unfinished_count and not self._job.has_eligible_trial(self._study):
            raise self._build_failure_error()
        return not unfinished_count

    def run_workers(self, on_trial_end: Callable[[TrialSummary], None], on_poll: Callable[[], None]) -> None:
        """Return when every planned trial has finished, or at the search deadline if the space is not planned.

        Raise a TinychessError if no eligible trial has finished, or if --time ends before a planned trial does.
        """
        is_over = self._is_planned_search_over if self._job.space.is_planned else self._is_timed_search_over
        poll_seconds = 0.0
        try:
            if self._job.needs_trial(self._study):
                for slot_index in range(len(self._slots)):
                    self._start_worker(slot_index)
            while not is_over():
                time.sleep(min(max(_POLL_SECONDS, _POLL_INTERVAL_FACTOR * poll_seconds), _MAX_POLL_SECONDS))
                poll_start = time.thread_time()
                self._handle_exited_workers()
                self._report_new_trials(on_trial_end)
                on_poll()
                poll_seconds = time.thread_time() - poll_start
        finally:
            for worker in self._workers.values():
                worker.kill_process()
        self._report_new_trials(on_trial_end)
        fail_running_trials(self._study, self._job.worker_name, "stopped: the search reached its deadline")
