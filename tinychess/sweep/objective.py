"""The objective that ranks trials, and its standard error. Games are the independent units. It imports no torch."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from tinychess.evaluation.results import GameCounts
from tinychess.sweep.records import ObjectiveName

Number = TypeVar("Number", int, float)
GameSums = dict[str, tuple[int, float]]  # "suite/game id" -> (position count, the sum of a value over those positions)

NOISE_STANDARD_ERRORS = 1.96  # a difference of fewer standard errors is noise, at the 95% level
_MOVE_MATCH_WEIGHT = 5.0  # 20 points of move match equal a tenfold reduction of the illegality
_MIN_ILLEGALITY = 1e-5  # added before the logarithm, to keep it finite


class Estimate(NamedTuple):
    value: float
    standard_error: float

    @property
    def lower_bound(self) -> float:
        return self.value - NOISE_STANDARD_ERRORS * self.standard_error


def _compute_mean(sums: Mapping[str, tuple[int, float]]) -> float:
    return sum(total for _, total in sums.values()) / sum(count for count, _ in sums.values())


def _compute_mean_influences(sums: Mapping[str, tuple[int, float]]) -> dict[str, float]:
    """Return each game's part in the error of the mean. Their squares add up to its cluster-robust variance."""
    mean = _compute_mean(sums)
    if len(sums) == 1:  # one game shows no variance, so the error is taken to be as large as the mean
        return dict.fromkeys(sums, mean)
    scale = math.sqrt(len(sums) / (len(sums) - 1)) / sum(count for count, _ in sums.values())
    return {game: (total - mean * count) * scale for game, (count, total) in sums.items()}


def _add_sums(
    first: dict[str, tuple[int, Number]], second: dict[str, tuple[int, Number]]
) -> dict[str, tuple[int, Number]]:
    sums = dict(first)
    for game, (count, total) in second.items():
        previous_count, previous_total = sums.get(game, (0, 0))
        sums[game] = previous_count + count, previous_total + total
    return sums


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One model's totals in each validation game. Equal keys name the same game, so two measurements can be paired.

    The illegality of a position is 1 if the arena rejects the first answer, and otherwise the probability of illegal
    moves.
    """

    position_count: int  # requested in each suite
    illegality_sums: dict[str, GameSums]  # by suite
    legal_counts: GameCounts  # of first answers, in all suites
    match_counts: GameCounts  # of first answers that are the human's move; empty without real games
    engine_counts: GameCounts = field(default_factory=dict)  # of those that are the engine's move; empty without labels
    objective_name: ObjectiveName = "balanced"

    def merge(self, other: "Measurement") -> "Measurement":
        """Pool two measurements of one model."""
        return Measurement(
            position_count=self.position_count + other.position_count,
            illegality_sums={
                suite: _add_sums(self.illegality_sums.get(suite, {}), other.illegality_sums.get(suite, {}))
                for suite in self.illegality_sums | other.illegality_sums
            },
            legal_counts=_add_sums(self.legal_counts, other.legal_counts),
            match_counts=_add_sums(self.match_counts, other.match_counts),
            engine_counts=_add_sums(self.engine_counts, other.engine_counts),
            objective_name=self.objective_name,
        )

    @cached_property
    def legal_rate(self) -> float:
        return _compute_mean(self.legal_counts)

    @property
    def match_rate(self) -> float | None:
        return _compute_mean(self.match_counts) if self.match_counts else None

    @property
    def engine_rate(self) -> float | None:
        return _compute_mean(self.engine_counts) if self.engine_counts else None

    @property
    def has_legality_term(self) -> bool:
        return self.objective_name in ("balanced", "legality")

    @cached_property
    def legality_term(self) -> float:
        logarithms = [math.log10(_compute_mean(sums) + _MIN_ILLEGALITY) for sums in self.illegality_sums.values()]
        return sum(logarithms) / len(logarithms)

    def _get_agreement_term(self) -> tuple[float, GameCounts]:
        """Return the weight and the counts of the rate that the objective subtracts."""
        terms: dict[ObjectiveName, tuple[float, GameCounts]] = {
            "balanced": (_MOVE_MATCH_WEIGHT, self.match_counts),
            "legality": (0.0, {}),
            "human": (1.0, self.match_counts),
            "strength": (1.0, self.engine_counts),
        }
        return terms[self.objective_name]

    @cached_property
    def game_influences(self) -> dict[str, float]:
        """Each game's part in the error of the objective, by the delta method."""
        influences: dict[str, float] = defaultdict(float)
        for sums in self.illegality_sums.values() if self.has_legality_term else ():
            derivative = 1 / (math.log(10) * (_compute_mean(sums) + _MIN_ILLEGALITY) * len(self.illegality_sums))
            for game, influence in _compute_mean_influences(sums).items():
                influences[game] += derivative * influence
        weight, counts = self._get_agreement_term()
        if counts:
            for game, influence in _compute_mean_influences(counts).items():
                influences[game] -= weight * influence
        return dict(influences)

    @cached_property
    def objective(self) -> Estimate:
        """Lower is better. Unlike an error count, the legality term distinguishes models that make no error."""
        weight, counts = self._get_agreement_term()
        agreement = weight * _compute_mean(counts) if counts else 0.0
        value = (self.legality_term if self.has_legality_term else 1.0) - agreement
        return Estimate(value, math.hypot(*self.game_influences.values()))


def estimate_objective_difference(first: Measurement, second: Measurement) -> Estimate:
    """Return the objective of `first` minus that of `second`. The errors of their common games are paired."""
    games = first.game_influences | second.game_influences
    influences = (first.game_influences.get(game, 0) - second.game_influences.get(game, 0) for game in games)
    return Estimate(first.objective.value - second.objective.value, math.hypot(*influences))
