"""The result of `compare`. Field names are the keys of `--json`, and rates are fractions. It does not import numpy."""

from dataclasses import dataclass, field
from typing import Literal

from tinychess.evaluation.figures import Interval
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import add_format_header, stored_as, to_json_object

HeldOutSplit = Literal["validation", "test"]
Verdict = Literal["better recipe", "worse recipe", "better weights", "worse weights", "unresolved"]

OVERALL_METRIC = "overall"
_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str  # a suite's name, or OVERALL_METRIC
    description: str
    position_count: int = field(metadata=stored_as("positions"))  # for each run, on average
    game_count: int = field(metadata=stored_as("games"))


@dataclass(frozen=True, kw_only=True)
class RunResult:
    run: str
    seed: int
    step: int
    rates: dict[str, float]  # by metric


@dataclass(frozen=True, kw_only=True)
class MetricMean:
    mean: float
    interval: Interval
    covers_seeds: bool


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    label: str
    name: str
    parameter_count: int = field(metadata=stored_as("params"))
    runs: list[RunResult]
    means: dict[str, MetricMean]  # by metric


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The mean of `group` minus that of `against`."""

    group: str
    against: str
    metric: str
    difference: float
    interval: Interval
    covers_seeds: bool
    verdict: Verdict | None  # about `group`; only the primary metric has one


@dataclass(frozen=True, kw_only=True)
class Comparison:
    split: HeldOutSplit
    primary_metric: str
    metrics: list[Metric]
    groups: list[GroupResult]
    settings: dict[str, JsonObject]  # each setting that differs, with its value by group label
    differences: list[Difference]
    notes: list[str]

    def as_json(self) -> JsonObject:
        return add_format_header("comparison", _FORMAT_VERSION, to_json_object(self))
