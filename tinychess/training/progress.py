"""What the trainer reports to its callbacks. `to_row` gives a row of curves.csv or metrics.csv. No torch."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields

from tinychess.artifacts.records import Row, Totals
from tinychess.utils.config import require

# "games" is reserved because metrics.csv has `validation_games`.
_RESERVED_NAMES = {*(field.name for field in fields(Totals)), "flops", "rate_factor", "gradient_norm", "loss", "games"}


def require_free_column_names(names: Iterable[str]) -> None:
    for name in names:
        require(
            name not in _RESERVED_NAMES,
            f"A loss or metric cannot be named {name!r}, which is a column that every run logs. Rename it.",
        )


def _drop_non_finite(row: Row) -> Row:
    """Rows are stored as JSON, which has no NaN."""
    return {name: value for name, value in row.items() if math.isfinite(value)}


@dataclass(frozen=True, kw_only=True)
class MeanLosses:
    total: float
    components: dict[str, float]  # unweighted, by the objective's `loss_names`

    def to_row(self, prefix: str = "") -> Row:
        values = _drop_non_finite({"loss": self.total} | self.components)
        return {prefix + name: value for name, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class ProgressReport:
    totals: Totals
    flops: int
    rate_factor: float
    gradient_norm: float  # before clipping; the mean over the same steps as `losses`
    losses: MeanLosses  # over the steps since the previous report

    @property
    def loss(self) -> float:
        return self.losses.total

    def to_row(self) -> Row:
        row = {"flops": self.flops, "rate_factor": self.rate_factor, "gradient_norm": self.gradient_norm}
        return asdict(self.totals) | _drop_non_finite(row) | self.losses.to_row()


@dataclass(frozen=True, kw_only=True)
class ValidationReport:
    totals: Totals
    flops: int
    parameter_count: int
    process_count: int
    losses: MeanLosses
    reduced_game_count: int | None  # the games measured, if there was no time for all of schedule.validation_games
    scores: Row  # from the job's scorer
    scoring_seconds: float

    @property
    def loss(self) -> float:
        return self.losses.total

    def to_row(self) -> Row:
        row = asdict(self.totals) | {
            "params": self.parameter_count,
            "flops": self.flops,
            "device_hours": self.totals.step_seconds * self.process_count / 3600,
        }
        row |= self.losses.to_row("validation_")
        if self.reduced_game_count is not None:
            row["validation_games"] = self.reduced_game_count
        return row | self.scores | {"scoring_seconds": self.scoring_seconds}
