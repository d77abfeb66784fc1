"""Helpers that the benchmarks share: running tinychess as a user does, and writing tables into the docs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

Row = tuple[str, ...]
Settings = Mapping[str, object]
Result = TypeVar("Result")

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SUBMISSIONS_DIRECTORY = DOCS_DIRECTORY.with_name("submissions")
TINYCHESS_COMMAND = [sys.executable, "-m", "tinychess"]
CORES = sorted(os.sched_getaffinity(0))
MINIMAL_VALIDATION = {"schedule.validations": 1, "schedule.validation_games": 2, "schedule.scored_positions": 0}


class CommandMeasurement(NamedTuple):
    seconds: float
    peak_memory_bytes: int
    stdout: bytes


def format_set_flags(settings: Settings) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def run_command(*arguments: object, **environment: str) -> Any:
    """Run a tinychess command with --json, and return its parsed output."""
    command = [*TINYCHESS_COMMAND, *map(str, arguments), "--json"]
    process = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE)
    return json.loads(process.stdout)


def run_single_threaded(*arguments: object) -> Any:
    return run_command(*arguments, OMP_NUM_THREADS="1")


@contextmanager
def limit_cores(core_count: int) -> Iterator[None]:
    """Restrict this thread, torch, and the threads and processes that start inside the block to `core_count` cores."""
    thread_count = torch.get_num_threads()
    os.sched_setaffinity(0, CORES[:core_count])
    torch.set_num_threads(core_count)
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)
        torch.set_num_threads(thread_count)


def time_call(function: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    """Return the result of a call and its duration in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start_time


def measure_command(command: Sequence[object], core_count: int) -> CommandMeasurement:
    # A direct child would report this process's memory as its own peak, so GNU time starts the command.
    with tempfile.NamedTemporaryFile("r") as memory_file, limit_cores(core_count):
        timed_command = ["time", "-f", "%M", "-o", memory_file.name, *map(str, command)]
        process, seconds = time_call(lambda: subprocess.run(timed_command, check=True, stdout=subprocess.PIPE))
        return CommandMeasurement(seconds, int(memory_file.read()) * 1024, process.stdout)


def count_illegal_moves(run_directory: Path, suite: str, position_count: int) -> int:
    result = run_single_threaded("eval", run_directory, "--suite", suite, "--positions", position_count)
    figures = result["suites"][suite]
    return figures["positions"] - figures["first_try"]


def format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_table(columns: Row, rows: Iterable[Row]) -> list[str]:
    """Return the lines of a Markdown table."""
    return list(map(format_row, [columns, ["---"] * len(columns), *rows]))


def replace_marked_lines(page: Path, marker: str, lines: list[str]) -> None:
    """Replace the text between `<!-- marker -->` and the next `<!-- end -->`."""
    prefix, suffix = page.read_text("utf-8").split(f"<!-- {marker} -->\n")
    suffix = suffix[suffix.index("<!-- end -->") :]
    page.write_text("\n".join([f"{prefix}<!-- {marker} -->", *lines, suffix]), "utf-8")
