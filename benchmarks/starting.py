"""The time that commands spend outside training steps."""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from common import CORES, MINIMAL_VALIDATION, TINYCHESS_COMMAND, Row, format_set_flags, run_command, time_call

COLUMNS = ("work", "time")
_ONE_STEP_ARGUMENTS = ["train", "board", "--steps", "1", *format_set_flags(MINIMAL_VALIDATION)]
_COMMANDS = {"--help": ["--help"], "budget": ["budget"], "train board --steps 1": _ONE_STEP_ARGUMENTS}


def _time_command(arguments: list[str], use_empty_cache: bool = False) -> float:
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | ({"TINYCHESS_CACHE": directory} if use_empty_cache else {})
        run_process = partial(subprocess.run, cwd=directory, env=environment, check=True, capture_output=True)
        _, seconds = time_call(run_process, [*TINYCHESS_COMMAND, *arguments])
    return seconds


def _measure_sweep_overhead(minutes: float) -> float:
    with tempfile.TemporaryDirectory() as directory:
        arguments = "sweep", "--time", f"{minutes}m", "--device", "cpu", "--out", Path(directory) / "entry"
        result, total_seconds = time_call(partial(run_command, *arguments, TINYCHESS_CACHE=directory))
    trial_seconds = sum(trial["scores"].get("step_seconds", 0) for trial in result["trials"]) / len(CORES)
    return 1 - (trial_seconds + result["winner_step_seconds"]) / total_seconds


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    for label, arguments in _COMMANDS.items():
        _time_command(arguments)  # warm-up
        seconds = statistics.median(_time_command(arguments) for _ in range(3))
        yield f"`{label}`, the whole process", f"{seconds:.2f} s"
    yield "the same with an empty compile cache", f"{_time_command(_ONE_STEP_ARGUMENTS, use_empty_cache=True):.0f} s"
    label = f"outside training steps in a sweep of {options.minutes:g} minutes, with an empty cache"
    yield label, f"{_measure_sweep_overhead(options.minutes):.0%}"
