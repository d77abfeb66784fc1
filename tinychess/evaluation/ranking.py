"""Orders several models' results, with the paired difference between each and the next."""

from collections.abc import Sequence
from itertools import pairwise

from tinychess.evaluation.figures import Rate, SuiteFigures
from tinychess.evaluation.results import GameCounts, ModelFailure, ModelResult
from tinychess.evaluation.statistics import PairedDifference, estimate_paired_difference
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import to_json_object


def get_ranking_rate(figures: SuiteFigures) -> Rate:
    """Return the rate by which a suite orders models. The leaderboard sorts by legality with retries."""
    if figures.is_official:
        return figures.legality.with_retry
    if figures.puzzles:
        return figures.puzzles.overall.solved
    return figures.move_match.overall.best_legal if figures.move_match else figures.legality.first_try


def _serialize_difference(difference: PairedDifference | None) -> JsonObject | None:
    return to_json_object(difference) if difference else None


class Ranking:
    """`scored` is ordered by the pooled rate over the suites `ranked_by`, best first.

    `leads[i]` compares `scored[i]` with the next model. It is None for the last, or if the two share no game.
    """

    def __init__(self, results: Sequence[ModelResult | ModelFailure], ranked_by: list[str]) -> None:
        self.ranked_by = ranked_by
        self.scored = [result for result in results if isinstance(result, ModelResult)]
        self.failed = [result for result in results if isinstance(result, ModelFailure)]
        # Each model has its own excluded games, so all are compared on the games that every one was scored on.
        key_sets = [set(self._pool_game_counts(result)) for result in self.scored]
        self._common_keys = set.intersection(*key_sets) if key_sets else set()
        self.scored.sort(key=lambda result: -(self.compute_overall_rate(result) or 0))
        common_counts = [self._select_common_counts(result) for result in self.scored]
        self.leads = [estimate_paired_difference(first, second) for first, second in pairwise(common_counts)]
        if self.scored:
            self.leads.append(None)

    @property
    def model_count(self) -> int:
        return len(self.scored) + len(self.failed)

    def _pool_game_counts(self, result: ModelResult) -> GameCounts:
        return {key: counts for name in self.ranked_by for key, counts in result.scores[name].game_counts.items()}

    def _select_common_counts(self, result: ModelResult) -> GameCounts:
        game_counts = self._pool_game_counts(result)
        return {key: game_counts[key] for key in self._common_keys} or game_counts

    def compute_overall_rate(self, result: ModelResult) -> float | None:
        game_counts = self._select_common_counts(result)
        if not game_counts:
            return get_ranking_rate(result.scores[self.ranked_by[0]].summary).rate
        position_counts, success_counts = zip(*game_counts.values(), strict=True)
        return sum(success_counts) / sum(position_counts)

    def as_json(self) -> JsonObject:
        """Return what `eval --json` prints for several models."""
        models: list[JsonObject] = [
            {"rank": rank, "overall": self.compute_overall_rate(result), **result.as_json()}
            for rank, result in enumerate(self.scored, 1)
        ]
        models += [failure.as_json() for failure in self.failed]
        differences: list[JsonObject] = []
        for (result, next_result), lead in zip(pairwise(self.scored), self.leads, strict=False):
            suites: JsonObject = {}
            for name, score in result.scores.items():
                difference = estimate_paired_difference(score.game_counts, next_result.scores[name].game_counts)
                suites[name] = _serialize_difference(difference)
            overall = _serialize_difference(lead)
            differences.append(
                {"model": result.model, "against": next_result.model, "overall": overall, "suites": suites}
            )
        return {"ranked_by": self.ranked_by, "models": models, "differences": differences}
