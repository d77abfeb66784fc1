"""Intervals against published values, at and near 0% and 100%, and their coverage in seeded simulations."""

import numpy as np
import pytest

from tinychess.evaluation.statistics import count_by_game, estimate_mean, estimate_paired_difference, estimate_rate

POSITIONS_PER_GAME = 30
SAMPLE_COUNT = 300


def get_game_ids(game_count):
    return np.repeat(np.arange(game_count), POSITIONS_PER_GAME)


def compare_successes(first, second, game_ids):
    return estimate_paired_difference(count_by_game(first, game_ids, ""), count_by_game(second, game_ids, ""))


# Newcombe (1998), Statistics in Medicine 17, table I.
@pytest.mark.parametrize(("success_count", "count", "expected"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_interval_of_independent_positions_matches_published_wilson_interval(success_count, count, expected):
    rate = estimate_rate(np.arange(count) < success_count, np.arange(count))
    assert rate.interval == pytest.approx(expected, abs=1e-4)


def test_one_game_counts_as_one_observation():
    game_ids = np.zeros(150, int)
    successes = np.ones(150, bool)
    # Wilson's interval for 1 of 1 starts at 1 / (1 + 1.96^2).
    assert estimate_rate(successes, game_ids).interval == pytest.approx((0.2065, 1), abs=1e-4)
    assert estimate_rate(~successes, game_ids).interval == pytest.approx((0, 0.7935), abs=1e-4)
    assert estimate_mean(np.ones(150), game_ids, 1.0).interval == pytest.approx((0.2065, 1), abs=1e-4)
    assert estimate_mean(np.arange(150.0), game_ids).interval is None
    assert compare_successes(successes, successes, game_ids).interval == pytest.approx((-0.7935, 0.7935), abs=1e-4)


def test_additional_error_never_raises_the_lower_bound():
    game_ids = get_game_ids(20)
    successes = np.ones(len(game_ids), bool)
    lower_bounds = []
    for index in range(0, len(game_ids), POSITIONS_PER_GAME):
        lower_bounds.append(estimate_rate(successes, game_ids).interval[0])
        successes[index] = False
    assert lower_bounds == sorted(lower_bounds, reverse=True)
    assert lower_bounds[0] == pytest.approx(20 / (20 + 1.96**2), abs=1e-4)


@pytest.mark.parametrize("game_count", [1, 3, 10, 60])
@pytest.mark.parametrize(("alpha", "beta"), [(0.97, 0.03), (0.05, 0.45), (4.5, 0.5), (2, 2), (990, 10)])
def test_intervals_cover_the_true_value(game_count, alpha, beta):
    rng = np.random.default_rng(0)
    game_ids = get_game_ids(game_count)
    true_rate = alpha / (alpha + beta)
    is_covered = []
    for _ in range(SAMPLE_COUNT):
        probabilities = rng.beta(alpha, beta, game_count)[game_ids]
        successes = rng.random(len(game_ids)) < probabilities
        difference = compare_successes(successes, np.ones(len(game_ids), bool), game_ids)
        intervals = (
            estimate_rate(successes, game_ids).interval,
            estimate_mean(probabilities, game_ids, 1.0).interval,
            [1 + bound for bound in difference.interval],
        )
        is_covered.append([low <= true_rate <= high for low, high in intervals])
    # Counts are discrete, so the coverage of a score interval oscillates around 95%, most with few games.
    assert np.mean(is_covered, axis=0).min() >= 0.9


def test_correlated_errors_keep_coverage_and_false_positive_rate():
    rng = np.random.default_rng(0)
    game_ids = np.repeat(np.arange(100), 12)
    covered_count = 0
    false_positive_count = 0
    for _ in range(SAMPLE_COUNT):
        first, second = rng.random((2, 1200)) < rng.beta(4.5, 0.5, (2, 100))[:, game_ids]
        low, high = estimate_rate(first, game_ids).interval
        covered_count += low <= 0.9 <= high
        false_positive_count += not compare_successes(first, second, game_ids).is_noise
    assert covered_count >= 0.92 * SAMPLE_COUNT
    assert false_positive_count <= 0.08 * SAMPLE_COUNT


def test_paired_difference_detects_a_small_consistent_lead_but_not_four_errors():
    game_ids = np.arange(2000)
    baseline = np.random.default_rng(0).random(2000) < 0.7
    lead = compare_successes(baseline | (game_ids < 60), baseline, game_ids)
    assert 0 < lead.interval[0] < lead.difference < 0.015
    assert not lead.is_noise
    assert compare_successes(game_ids >= 0, game_ids >= 4, game_ids).is_noise


def test_unbounded_mean_has_a_student_t_interval():
    # The mean is 3, the standard error is sqrt(0.5), and t(0.975, 4) is 2.776.
    mean = estimate_mean(np.repeat([1.0, 2, 3, 4, 5], POSITIONS_PER_GAME), get_game_ids(5))
    assert mean.interval == pytest.approx((1.0368, 4.9632), abs=1e-4)
