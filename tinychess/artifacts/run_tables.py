"""Reading a run's curves.csv and metrics.csv with the current FLOP count, without torch or the run's custom code."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import Row, RunRecord, set_flops
from tinychess.artifacts.runs import CURVES_FILE, METRICS_FILE, read_run_record
from tinychess.errors import FormatError
from tinychess.models.base import FlopRates
from tinychess.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class RunTables:
    record: RunRecord
    curves: list[Row]
    metrics: list[Row]
    has_estimated_flops: bool  # the run has custom code and stored no FLOP rates, so the count is a built-in model's


def read_rows(path: Path) -> list[Row]:
    """Read metrics.csv or curves.csv as it is stored. A run that has not saved yet has no rows."""
    if not path.is_file():
        return []
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            rows = [{key: float(cell) for key, cell in row.items() if cell != ""} for row in csv.DictReader(file)]
        except (ValueError, TypeError, csv.Error) as error:
            raise FormatError(f"{path} is damaged: {error}.") from None
    if not all("step" in row for row in rows):
        raise FormatError(f"{path} is damaged: a row has no step.")
    return rows


def _estimate_flop_rates(recipe: Recipe) -> FlopRates:
    """The family's first tokenizer replaces a custom one, whose size is only known by running it."""
    vocabulary = Vocabulary(name=recipe.family.tokenizer_names[0]) if recipe.tokenizer.code else recipe.tokenizer
    return recipe.family.estimate_cost(recipe.model, vocabulary).flop_rates


def read_run_tables(directory: Path) -> RunTables:
    """Earlier versions stored 6 x parameters x tokens as `flops`. Here every row has the family's count."""
    record = read_run_record(directory)
    flop_rates = record.flop_rates
    has_estimated_flops = False
    if flop_rates is None:
        recipe = record.parse_recipe()
        flop_rates = _estimate_flop_rates(recipe)
        has_estimated_flops = bool(recipe.model.code or recipe.tokenizer.code)
    return RunTables(
        record=replace(
            record,
            validation=record.validation and set_flops(record.validation, flop_rates),
            pre_anneal=record.pre_anneal and set_flops(record.pre_anneal, flop_rates),
        ),
        curves=[set_flops(row, flop_rates) for row in read_rows(directory / CURVES_FILE)],
        metrics=[set_flops(row, flop_rates) for row in read_rows(directory / METRICS_FILE)],
        has_estimated_flops=has_estimated_flops,
    )
