"""Measurements from run directories. It does not import torch."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from tinychess.artifacts.records import RunRecord
from tinychess.artifacts.run_tables import RunTables, read_run_tables
from tinychess.artifacts.runs import BRANCHES_RECORD
from tinychess.errors import DataError
from tinychess.scaling.points import Measurements, Point, select_family, select_score_column
from tinychess.utils.config import flatten_table

# Runs that differ only in these keys start from the same weights, and train on the same games in the same order.
_BRANCH_KEY_PREFIXES = ("stop.", "schedule.", "description")


def _expand_branches(directories: Sequence[Path]) -> list[Path]:
    """Replace each directory of `train --branches` by its runs, and remove duplicates."""
    runs_by_real_path: dict[Path, Path] = {}
    for directory in directories:
        has_branches = (directory / BRANCHES_RECORD).is_file()
        for run_directory in sorted(directory.glob("steps-*")) if has_branches else [directory]:
            runs_by_real_path.setdefault(run_directory.resolve(), run_directory)
    return list(runs_by_real_path.values())


def _describe_mismatches(records: list[RunRecord]) -> list[str]:
    recipes = [flatten_table(record.recipe) for record in records]
    values_by_name = {
        "tokenizers": {str(recipe.get("tokenizer.name")) for recipe in recipes},
        "data": {record.data.fingerprint if record.data else "" for record in records},
    }
    return [
        f"The runs have different {name}, so one law may not describe them."
        for name, values in values_by_name.items()
        if len(values) > 1
    ]


def _get_trunk_key(record: RunRecord) -> str:
    recipe = flatten_table(record.parse_recipe().to_table())
    settings = {key: value for key, value in recipe.items() if not key.startswith(_BRANCH_KEY_PREFIXES)}
    return json.dumps([settings, record.data and record.data.fingerprint], sort_keys=True)


def _build_point(directory: Path, tables: RunTables, score_column: str, trunk: str) -> Point:
    row = tables.metrics[-1]
    if not math.isfinite(row.get(score_column, math.nan)):
        raise DataError(f"{directory} has no {score_column!r}. Leave it out, or choose a --score that all runs have.")
    for column in ("params", "tokens", "flops"):
        if not 0 < row.get(column, 0) < math.inf:
            raise DataError(f"{directory} is damaged: its last validation has no valid {column!r}. Leave it out.")
    return Point(
        params=row["params"],
        tokens=row["tokens"],
        flops=row["flops"],
        score=row[score_column],
        pre_anneal=(tables.record.pre_anneal or {}).get(score_column),
        device_hours=row.get("device_hours") or None,
        trunk=trunk,
    )


def read_run_measurements(
    directories: Sequence[Path], score_name: str | None, requested_family: str | None = None
) -> Measurements:
    """Read one point for each run of one family that has finished annealing: its last validation."""
    runs = {}
    notes = []
    for directory in _expand_branches(directories):
        tables = read_run_tables(directory)
        if tables.metrics and tables.metrics[-1].get("progress") == 1:
            runs[directory] = tables
        else:
            notes.append(f"Left out {directory}, which has not finished.")
    if not runs:
        raise DataError("None of the runs has finished. Run their train commands again.")
    families = {directory: tables.record.parse_recipe().model.family for directory, tables in runs.items()}
    family = select_family(families.values(), requested_family)
    runs = {directory: tables for directory, tables in runs.items() if families[directory] == family}
    if other_count := len(families) - len(runs):
        notes.append(f"Left out {other_count} run(s) whose family is not {family!r}.")
    if any(tables.has_estimated_flops for tables in runs.values()):
        notes.append("Runs with custom code from an earlier version are given the built-in model's FLOPs.")
    columns = dict.fromkeys(column for tables in runs.values() for column in tables.metrics[-1])
    score_column = select_score_column(columns, score_name)
    trunk_names: dict[str, str] = {}  # a trunk is named after its first run
    points = []
    for directory, tables in runs.items():
        trunk = trunk_names.setdefault(_get_trunk_key(tables.record), str(directory))
        points.append(_build_point(directory, tables, score_column, trunk))
    notes += _describe_mismatches([tables.record for tables in runs.values()])
    return Measurements(score_column, points, notes, family, has_counted_flops=True)
