"""The process that `isolation.run_isolated` starts for one entry."""

import copy
import inspect
import json
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import psutil
import transformers

from tinychess.artifacts.entries import describe_error
from tinychess.artifacts.external import load_external_model
from tinychess.evaluation.isolation import (
    HEARTBEAT_FILE,
    JOB_FILE,
    PROGRESS_FILE,
    RESULT_FILE,
    IsolatedJob,
    kill_process_tree,
)
from tinychess.utils.files import write_text
from tinychess.utils.json_types import JsonObject

Result = TypeVar("Result")

_HEARTBEAT_SECONDS = 0.2


class Heartbeat:
    """Appends bytes to a file that the parent polls, except while the entry's code runs and no call of it starts.

    If the parent dies, it kills this process and its descendants.
    """

    def __init__(self, path: Path, parent_pid: int) -> None:
        self._path = path
        self._parent = psutil.Process(parent_pid)
        self._call_count = 0
        self._calling_thread_ids: set[int] = set()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _send_heartbeats(self) -> None:
        reported_call_count = -1
        with self._path.open("ab", buffering=0) as file:
            while self._parent.is_running():
                if not self._calling_thread_ids or self._call_count != reported_call_count:
                    reported_call_count = self._call_count
                    file.write(b".")
                time.sleep(_HEARTBEAT_SECONDS)
        kill_process_tree(psutil.Process())

    def monitor_call(self, function: Callable[..., Result], /, *arguments: object, **options: object) -> Result:
        self._call_count += 1
        self._calling_thread_ids.add(threading.get_ident())
        try:
            return function(*arguments, **options)
        finally:
            self._calling_thread_ids.discard(threading.get_ident())


class MonitoredProxy:
    """A model or tokenizer whose calls and method calls are subject to the heartbeat timeout."""

    def __init__(self, target: Callable[..., object], heartbeat: Heartbeat) -> None:
        self._target = target
        self._heartbeat = heartbeat

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self._target, name)
        return partial(self._heartbeat.monitor_call, attribute) if inspect.ismethod(attribute) else attribute

    def __len__(self) -> int:
        return self._heartbeat.monitor_call(len, cast(Sized, self._target))

    def __bool__(self) -> bool:
        return True  # a model has no length

    def __deepcopy__(self, memo: dict[int, object]) -> "MonitoredProxy":
        return MonitoredProxy(self._heartbeat.monitor_call(copy.deepcopy, self._target, memo), self._heartbeat)

    def __call__(self, *arguments: object, **options: object) -> object:
        return self._heartbeat.monitor_call(self._target, *arguments, **options)


def _append_progress(path: Path, progress: JsonObject) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(progress) + "\n")


def _run_job(job: IsolatedJob, heartbeat: Heartbeat, progress_path: Path) -> dict[str, object]:
    options = {"on_progress": partial(_append_progress, progress_path)} if job.reports_progress else {}
    error_prefix = f"The entry does not load on transformers {transformers.__version__}"
    try:
        model, tokenizer = heartbeat.monitor_call(load_external_model, job.entry_directory, job.trust)
        error_prefix = "The entry fails during inference"
        model_proxy = MonitoredProxy(model.to(job.device), heartbeat)
        return {"result": job.task(model_proxy, MonitoredProxy(tokenizer, heartbeat), *job.arguments, **options)}
    except BaseException as error:  # an entry may even raise SystemExit
        return {"error": f"{error_prefix}: {describe_error(error)}"}


def main(work_directory: Path, parent_pid: int) -> None:
    heartbeat = Heartbeat(work_directory / HEARTBEAT_FILE, parent_pid)
    job = pickle.loads((work_directory / JOB_FILE).read_bytes())
    response = _run_job(job, heartbeat, work_directory / PROGRESS_FILE)
    write_text(work_directory / RESULT_FILE, json.dumps(response))
    os._exit(0)  # a normal exit would wait for any thread that the entry has started


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
