"""Finds the finished runs that the arguments of `compare` name. It does not import torch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tinychess.artifacts import runs
from tinychess.artifacts.records import RunRecord
from tinychess.comparison.limits import MAX_RUNS, MAX_SEARCH_DEPTH
from tinychess.sweep.state import read_sweep_record
from tinychess.utils.config import require, require_at_most


@dataclass(frozen=True, eq=False)
class FinishedRun:
    directory: Path
    record: RunRecord


def _get_natural_sort_key(path: Path) -> str:
    """Sort `seed-2` before `seed-10`."""
    return re.sub(r"[0-9]+", lambda match: match[0].zfill(20), path.name)


def _iterate_run_directories(directory: Path, remaining_depth: int) -> Iterator[Path]:
    if runs.is_run(directory):
        yield directory
    elif sweep_record := read_sweep_record(directory):
        is_finished = sweep_record.outcome is not None
        require(is_finished, f"The sweep {directory} has not finished. Run its command again.")
        assert sweep_record.winner is not None
        yield directory / sweep_record.winner.run_path
    elif remaining_depth:
        has_trunk = (directory / runs.BRANCHES_RECORD).is_file()  # a trunk is paused, and never finishes
        for child in sorted(directory.iterdir(), key=_get_natural_sort_key):
            is_skipped = child.name.startswith(".") or (has_trunk and child.name == runs.TRUNK_DIRECTORY)
            if not is_skipped and child.is_dir():
                yield from _iterate_run_directories(child, remaining_depth - 1)


def _list_run_directories(path: Path) -> list[Path]:
    require(path.is_dir(), f"{path} is not a directory. Name runs, or directories that hold runs.")
    directories = list(_iterate_run_directories(path, MAX_SEARCH_DEPTH))
    require(directories, f"{path} is not a run and holds none. To score entries, use `tinychess eval`.")
    return directories


def _describe_unfinished_run(directory: Path, record: RunRecord) -> str:
    if record.stop_reason == "diverged":
        return f"Left out {directory}, which diverged. Any other seeds of its recipe make that recipe look too good."
    return f"Left out {directory}, which has not finished."


def find_finished_runs(paths: Sequence[Path]) -> tuple[list[FinishedRun], list[str]]:
    """Return each finished run in or under `paths` once, and a note for each run that is left out.

    A sweep's directory stands for its winner's run.
    """
    require(paths, "Name the runs to compare, or directories that hold them.")
    directories_by_real_path: dict[Path, Path] = {}
    for path in paths:
        for directory in _list_run_directories(path):
            directories_by_real_path.setdefault(directory.resolve(), directory)
    require_at_most("The number of runs", len(directories_by_real_path), MAX_RUNS)
    finished_runs = []
    notes = []
    for directory in directories_by_real_path.values():
        record = runs.read_run_record(directory)
        if record.is_finished:
            finished_runs.append(FinishedRun(directory, record))
        else:
            notes.append(_describe_unfinished_run(directory, record))
    require(finished_runs, "None of the runs has finished. Run their train commands again.")
    return finished_runs, notes
