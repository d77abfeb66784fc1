"""The `search` table of a candidate: a list of choices or a numeric range for each dotted key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tinychess.errors import ConfigError
from tinychess.utils.config import build_settings, require, require_at_most
from tinychess.utils.json_types import JsonValue

MAX_CHOICES = 256  # of one searched key


@dataclass(frozen=True, kw_only=True)
class Range:
    low: float
    high: float
    log: bool = False
    relative: bool = False  # whether `low` and `high` are factors of the preset's value; see `scale_range`

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool) and self.low <= value <= self.high


@dataclass(frozen=True, kw_only=True)
class IntegerRange(Range):
    """A range whose bounds are both written as integers."""

    low: int
    high: int


Dimension = Range | list[JsonValue]


def _parse_range(key: str, table: Mapping[str, JsonValue]) -> Range:
    is_integer = type(table.get("low")) is int and type(table.get("high")) is int and not table.get("relative")
    value_range = build_settings(IntegerRange if is_integer else Range, table, f"search.{key}")
    require(
        value_range.low <= value_range.high,
        f"search.{key}: low ({value_range.low}) is above high ({value_range.high}).",
    )
    require(value_range.low > 0 or not value_range.log, f"search.{key}: with log = true, low must be above 0.")
    require(value_range.low > 0 or not value_range.relative, f"search.{key}: a relative low must be above 0.")
    return value_range


def _parse_choices(key: str, value: JsonValue) -> list[JsonValue]:
    if not isinstance(value, list) or not value or any(isinstance(item, list | dict) for item in value):
        raise ConfigError(f"search.{key} must be a list of choices or {{low = ..., high = ...}}, not {value!r}.")
    require_at_most(f"The number of choices in search.{key}", len(value), MAX_CHOICES)
    return value


def parse_dimensions(table: Mapping[str, JsonValue], prefix: str = "") -> dict[str, Dimension]:
    dimensions: dict[str, Dimension] = {}
    for name, value in table.items():
        key = prefix + name
        if not isinstance(value, Mapping):
            dimensions[key] = _parse_choices(key, value)
        elif not value or "low" in value or "high" in value:
            dimensions[key] = _parse_range(key, value)
        else:
            dimensions |= parse_dimensions(value, f"{key}.")
    return dimensions


def scale_number(value: float, factor: float) -> float:
    """Return `value` times `factor`. A positive integer gives a positive integer."""
    product = value * factor
    require(math.isfinite(product), f"{value} times the factor {factor} is not finite.")
    return max(1, round(product)) if isinstance(value, int) and value else product


def scale_range(factors: Range, value: float) -> Range:
    """Return the absolute range that the relative range `factors` gives for a preset's `value`."""
    low = scale_number(value, factors.low)
    high = scale_number(value, factors.high)
    if isinstance(value, int):
        return IntegerRange(low=int(low), high=int(high), log=factors.log)
    return Range(low=low, high=high, log=factors.log)


def list_boundary_values(dimension: Dimension) -> list[JsonValue]:
    """Return every choice, or both bounds of a range."""
    return [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension


def count_values(dimension: Dimension) -> float:
    """Return the number of distinct values, which is infinite for a range of real numbers."""
    if isinstance(dimension, IntegerRange):
        return dimension.high - dimension.low + 1
    if isinstance(dimension, Range):
        return math.inf if dimension.low < dimension.high else 1
    return len(set(dimension))


def list_values(dimension: Dimension) -> list[JsonValue]:
    """Return the distinct values of a dimension whose `count_values` is finite."""
    if isinstance(dimension, IntegerRange):
        return list(range(dimension.low, dimension.high + 1))
    return list(dict.fromkeys(list_boundary_values(dimension)))


def compute_quantile(dimension: Dimension, fraction: float) -> JsonValue:
    """Map a `fraction` in [0, 1) to a value, uniformly on the dimension's scale."""
    if not isinstance(dimension, Range):
        return dimension[min(int(fraction * len(dimension)), len(dimension) - 1)]
    is_integer = isinstance(dimension, IntegerRange)
    low = dimension.low
    high = dimension.high + 1 if is_integer else dimension.high
    value = low * (high / low) ** fraction if dimension.log else low + fraction * (high - low)
    return min(math.floor(value) if is_integer else value, dimension.high)
