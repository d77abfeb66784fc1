"""Runs external code in a worker process with time and memory limits. This contains accidents; it is not a sandbox."""

import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import psutil

from tinychess.errors import EntryError
from tinychess.evaluation.limits import MAX_MEMORY_GB, MAX_TIMEOUT_SECONDS
from tinychess.utils.config import require, require_at_most
from tinychess.utils.files import get_cache_directory
from tinychess.utils.json_types import JsonObject
from tinychess.utils.staging import temporary_directory

ProgressCallback = Callable[[JsonObject], None]

JOB_FILE = "job.pickle"
RESULT_FILE = "result.json"
HEARTBEAT_FILE = "heartbeat"
PROGRESS_FILE = "progress.jsonl"
_LOG_FILE = "log"
_LOG_TAIL_BYTES = 300
_POLL_SECONDS = 0.05
_PRIVATE_VARIABLE_PATTERN = re.compile(
    "^HF_|^HUGGING|^TRANSFORMERS_CACHE|TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float = 1800.0  # the timeout for all of one entry
    silent_seconds: float = 60.0  # the heartbeat timeout: for loading the entry, or for one call of its code
    memory_gb: float = 8.0
    python: str = sys.executable

    def __post_init__(self) -> None:
        for name, value, maximum in (
            ("--time-limit (in seconds)", self.seconds, MAX_TIMEOUT_SECONDS),
            ("silent_seconds", self.silent_seconds, MAX_TIMEOUT_SECONDS),
            ("--memory-limit (in GB)", self.memory_gb, MAX_MEMORY_GB),
        ):
            require(value > 0, f"{name} must be above 0, not {value}.")
            require_at_most(name, value, maximum)
        require(shutil.which(self.python), f"--entry-python: {self.python} is not an executable. Name a Python.")


@dataclass(frozen=True, kw_only=True)
class IsolatedJob:
    task: Callable[..., object]
    arguments: tuple[object, ...]
    entry_directory: Path
    trust: bool
    device: str
    reports_progress: bool  # whether `task` takes `on_progress`


def _build_environment(work_directory: Path) -> dict[str, str]:
    """Omit secrets, and use an empty Hub directory, which has no stored token and no other entry's modules."""
    environment = {name: value for name, value in os.environ.items() if not _PRIVATE_VARIABLE_PATTERN.search(name)}
    return environment | {
        "HF_HOME": str(work_directory / "hub"),
        "HF_MODULES_CACHE": str(work_directory / "modules"),
        "HF_HUB_OFFLINE": "1",
        "TINYCHESS_CACHE": str(get_cache_directory().resolve()),
    }


def _measure_memory_gb(process: psutil.Process) -> float:
    byte_count = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            byte_count += member.memory_info().rss
    return byte_count / 1e9


def _forward_progress(progress_file: BinaryIO, on_progress: ProgressCallback | None) -> None:
    """Pass on the latest complete line that the worker has appended."""
    lines = progress_file.readlines()
    if lines and not lines[-1].endswith(b"\n"):
        progress_file.seek(-len(lines.pop()), os.SEEK_CUR)
    if lines and on_progress:
        on_progress(json.loads(lines[-1]))


def _monitor_worker(process: psutil.Popen, heartbeat_path: Path, limits: Limits, on_poll: Callable[[], None]) -> None:
    """Wait until `process` exits. Raise EntryError as soon as it exceeds one of `limits`."""
    start_time = time.monotonic()
    heartbeat_time = start_time
    heartbeat_count = 0
    while process.poll() is None:
        now = time.monotonic()
        if not heartbeat_path.exists():  # the worker is still importing tinychess
            heartbeat_time = now
        elif (file_size := heartbeat_path.stat().st_size) != heartbeat_count:
            heartbeat_count = file_size
            heartbeat_time = now
        if now - start_time > limits.seconds:
            raise EntryError(f"The entry's worker timed out after {limits.seconds:g} s. Raise --time-limit.")
        if now - heartbeat_time > limits.silent_seconds:
            raise EntryError(
                f"The entry's worker timed out after {limits.silent_seconds:g} s with no heartbeat: its code hangs."
            )
        if _measure_memory_gb(process) > limits.memory_gb:
            raise EntryError(f"The entry's worker used over {limits.memory_gb:g} GB of memory. Raise --memory-limit.")
        time.sleep(_POLL_SECONDS)
        on_poll()


def kill_process_tree(process: psutil.Process) -> None:
    """Kill a worker, which leads its own process group, and all of its descendants."""
    with suppress(OSError, psutil.Error):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            for member in (*process.children(recursive=True), process):
                member.kill()


def _build_crash_error(exit_status: int, log_path: Path) -> EntryError:
    cause = f"exit status {exit_status}"
    if exit_status < 0:
        cause = signal.strsignal(-exit_status) or f"signal {-exit_status}"
    with log_path.open("rb") as file:
        file.seek(max(0, log_path.stat().st_size - _LOG_TAIL_BYTES))
        last_line = "".join(file.read().decode(errors="replace").strip().splitlines()[-1:])
    return EntryError(f"The entry's worker crashed ({cause}). {last_line}".strip())


def _start_worker(work_directory: Path, python: str) -> psutil.Popen:
    with (work_directory / _LOG_FILE).open("wb") as log_file:
        return psutil.Popen(
            [python, "-P", "-m", "tinychess.evaluation.worker", str(work_directory), str(os.getpid())],
            env=_build_environment(work_directory),
            start_new_session=True,
            stdin=subprocess.DEVNULL,  # not a pipe: on Windows, importing numpy blocks while another thread reads one
            stdout=subprocess.DEVNULL,
            stderr=log_file,
        )


def run_isolated(
    task: Callable[..., object],
    directory: Path,
    *arguments: object,
    trust: bool,
    limits: Limits,
    device: str,
    on_progress: ProgressCallback | None = None,
) -> object:
    """Run `task(model, tokenizer, *arguments)` on the entry in `directory`, in a new process. It must return JSON.

    With `on_progress`, the task gets a keyword argument of that name, whose calls reach it in this process.
    """
    job = IsolatedJob(
        task=task,
        arguments=arguments,
        entry_directory=directory.absolute(),
        trust=trust,
        device=device,
        reports_progress=on_progress is not None,
    )
    with temporary_directory(get_cache_directory().resolve() / "tmp") as work_directory:
        (work_directory / JOB_FILE).write_bytes(pickle.dumps(job))
        (work_directory / PROGRESS_FILE).touch()
        process = _start_worker(work_directory, limits.python)
        try:
            with (work_directory / PROGRESS_FILE).open("rb") as progress_file:
                on_poll = partial(_forward_progress, progress_file, on_progress)
                _monitor_worker(process, work_directory / HEARTBEAT_FILE, limits, on_poll)
        finally:
            kill_process_tree(process)
            process.wait()
        try:
            response = json.loads((work_directory / RESULT_FILE).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            raise _build_crash_error(process.returncode, work_directory / _LOG_FILE) from None
    if "error" in response:
        raise EntryError(response["error"])
    return response["result"]
