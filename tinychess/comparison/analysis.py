"""From each run's counts by game to the means, differences and verdicts of a comparison."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from tinychess.comparison.intervals import (
    Estimate,
    GroupScores,
    estimate_difference,
    estimate_group_mean,
    is_significant,
)
from tinychess.comparison.results import Difference, Metric, MetricMean, Verdict
from tinychess.evaluation.results import GameCounts
from tinychess.utils.config import require

MetricScores = dict[str, GroupScores]  # one metric, by group label


def align_games(metric_name: str, counts_by_group: Mapping[str, Sequence[GameCounts]]) -> MetricScores:
    """Keep the games on which every run was scored. In a suite of played games, some runs need more than others."""
    key_sets = [set(game_counts) for counts_by_run in counts_by_group.values() for game_counts in counts_by_run]
    game_keys = sorted(set.intersection(*key_sets))
    require(game_keys, f"The {metric_name} suite has no position to score. Choose another --suite or --data.")
    return {label: GroupScores.from_game_counts(counts, game_keys) for label, counts in counts_by_group.items()}


def describe_metric(name: str, description: str, scores: MetricScores) -> Metric:
    totals = [total for group in scores.values() for total in group.position_counts.sum(1).tolist()]
    game_count = next(iter(scores.values())).position_counts.shape[1]
    position_count = round(sum(totals) / len(totals))
    return Metric(name=name, description=description, position_count=position_count, game_count=game_count)


def compute_mean(scores: GroupScores) -> MetricMean:
    estimate = estimate_group_mean(scores)
    return MetricMean(mean=estimate.value, interval=estimate.interval, covers_seeds=estimate.covers_seeds)


def _decide_verdict(difference: Estimate, game_count: int) -> Verdict:
    if not is_significant(difference, game_count):
        return "unresolved"
    if difference.covers_seeds:
        return "better recipe" if difference.value > 0 else "worse recipe"
    return "better weights" if difference.value > 0 else "worse weights"


def compute_differences(
    scores_by_metric: Mapping[str, MetricScores], primary_metric: str, *, has_baseline: bool = False
) -> list[Difference]:
    """Compare each group with every earlier one, or with `has_baseline` only with the first.

    Only `primary_metric` gets verdicts, and the intervals allow for the number of pairs. So the probability of any
    false verdict is 5%, however many metrics and groups there are.
    """
    labels = list(scores_by_metric[primary_metric])
    pairs = [pair for pair in combinations(labels, 2) if not has_baseline or pair[0] == labels[0]]
    differences = []
    for earlier_label, label in pairs:
        for metric, scores in scores_by_metric.items():
            estimate = estimate_difference(scores[label], scores[earlier_label], len(pairs))
            game_count = scores[label].position_counts.shape[1]
            difference = Difference(
                group=label,
                against=earlier_label,
                metric=metric,
                difference=estimate.value,
                interval=estimate.interval,
                covers_seeds=estimate.covers_seeds,
                verdict=_decide_verdict(estimate, game_count) if metric == primary_metric else None,
            )
            differences.append(difference)
    return differences
