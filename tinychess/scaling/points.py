"""The measurements that a law is fitted to, and the selection of a source's score column."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tinychess.errors import DataError
from tinychess.utils.config import build_unknown_name_error, require

FLOPS_PER_PARAM_TOKEN = 6  # only for a CSV with no column of FLOPs
# Without --score, the first of these that the source has is fitted.
ACCURACY_COLUMNS = (
    "top1_move_match_pct",
    "move_match",
    "accuracy",
    "accuracy_pct",
    "diverse",
    "deep",
    "in_check",
    "human",
)
_LOSS_WORDS = {"loss", "nll", "illegal", "error", "perplexity", "ppl", "entropy", "bpb"}
_RATE_WORDS = {"accuracy", "match", "legal", "legality", "illegal", "rate"}


@dataclass(frozen=True, kw_only=True)
class Point:
    params: float
    tokens: float
    flops: float  # of training
    score: float
    pre_anneal: float | None = None
    device_hours: float | None = None
    trunk: str | None = None  # the same for points that share their first training steps; None if it shares none


@dataclass(frozen=True)
class Measurements:
    score_column: str  # exactly as the source names it
    points: list[Point]
    notes: list[str]
    family: str | None = None  # None if the source does not say
    has_counted_flops: bool = False  # otherwise each point's `flops` is 6 x params x tokens


class ScoreRange(NamedTuple):
    """The scores that are possible."""

    low: float = -math.inf
    high: float = math.inf

    def clip_score(self, score: float) -> float:
        return min(max(float(score), self.low), self.high)


def split_words(name: str) -> list[str]:
    """`Top1 Move-Match (%)`, `top1MoveMatchPct` and `top1_move_match_pct` give the same words."""
    spaced_name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name).replace("%", " pct ")
    return re.findall(r"[^\W_]+", spaced_name.lower())


def find_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the column that matches the earliest of `names`, ignoring case, spaces and punctuation."""
    columns_by_key = {"".join(split_words(column)): column for column in columns}
    keys = ("".join(split_words(name)) for name in names)
    return next((columns_by_key[key] for key in keys if key in columns_by_key), None)


def select_score_column(columns: Collection[str], requested_name: str | None) -> str:
    if column := find_column(columns, [requested_name] if requested_name else (*ACCURACY_COLUMNS, "score")):
        return column
    if requested_name:
        raise build_unknown_name_error("score", requested_name, map(repr, columns))
    raise DataError(f"Select the column to fit with --score: one of {', '.join(map(repr, columns))}.")


def is_loss(score_column: str) -> bool:
    return bool(_LOSS_WORDS & set(split_words(score_column)))


def infer_score_range(measurements: Measurements, lower_is_better: bool) -> ScoreRange:
    """Return 0 to 1 for a rate, 0 to 100 for a percentage and 0 upwards for a loss, by the name and the values."""
    scores = [point.score for point in measurements.points]
    if min(scores) < 0:
        return ScoreRange()
    words = set(split_words(measurements.score_column))
    has_rate_word = words & _RATE_WORDS and not words & (_LOSS_WORDS - {"illegal", "error"})
    has_rate_name = has_rate_word or find_column([measurements.score_column], ACCURACY_COLUMNS)
    if "pct" not in words and max(scores) <= 1 and (has_rate_name or not lower_is_better):
        return ScoreRange(0.0, 1.0)
    if ("pct" in words or has_rate_name) and max(scores) <= 100:
        return ScoreRange(0.0, 100.0)
    return ScoreRange(low=0.0) if lower_is_better else ScoreRange()


def select_family(families: Collection[str], requested_family: str | None) -> str | None:
    """Return the one family to fit. Families differ in what a parameter and a token cost and achieve."""
    names = sorted(set(families))
    choices = " or ".join(map(repr, names))
    if requested_family is None:
        require(len(names) <= 1, f"One law cannot describe several model families. Select {choices} with --family.")
        return names[0] if names else None
    require(names, "--family needs runs, or a CSV with a column named family.")
    require(requested_family in names, f"No point has the family {requested_family!r}. Select {choices} with --family.")
    return requested_family


def format_count(count: float) -> str:
    """Format `count` with three significant digits and a suffix: 91.4M, 3.84B."""
    count = float(f"{count:.3g}")
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if unit <= count < 1000 * unit:
            return f"{count / unit:g}{suffix}"
    return f"{count:.3g}"
