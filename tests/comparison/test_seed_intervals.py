"""Intervals over seeds and positions: against scipy and `eval`, at 100%, and in seeded simulations."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

from tinychess.comparison.analysis import compute_differences
from tinychess.comparison.intervals import GroupScores, estimate_difference, estimate_group_mean
from tinychess.evaluation.statistics import count_by_game, estimate_paired_difference, estimate_rate

GAME_COUNT = 80
POSITIONS_PER_GAME = 25
SIMULATION_COUNT = 600


def build_scores(success_counts):
    success_counts = np.array(success_counts, float)
    return GroupScores(np.full_like(success_counts, POSITIONS_PER_GAME), success_counts)


def simulate_groups(rng, run_counts, median_rates, seed_deviation=0.3, recipe_game_deviation=0.0):
    """The log-odds of a success add effects of the recipe, the seed, the game, and each pair with the game."""
    game_effects = rng.normal(0, 0.8, GAME_COUNT)
    groups = []
    for run_count, median_rate in zip(run_counts, median_rates, strict=True):
        log_odds = logit(median_rate) + game_effects + rng.normal(0, recipe_game_deviation, GAME_COUNT)
        log_odds = log_odds + rng.normal(0, seed_deviation, (run_count, 1))
        log_odds += rng.normal(0, 0.3, (run_count, GAME_COUNT))
        groups.append(build_scores(rng.binomial(POSITIONS_PER_GAME, expit(log_odds))))
    return groups


def measure_verdict_rate(run_counts, median_rates, *, metric_count=1, simulation_count=SIMULATION_COUNT, **deviations):
    """Return the share of simulated comparisons that call any recipe better or worse."""
    rng = np.random.default_rng(0)
    verdict_count = 0
    for _ in range(simulation_count):
        scores_by_metric = {
            index: dict(enumerate(simulate_groups(rng, run_counts, median_rates, **deviations)))
            for index in range(metric_count)
        }
        verdicts = {difference.verdict for difference in compute_differences(scores_by_metric, 0)}
        verdict_count += bool(verdicts & {"better recipe", "worse recipe"})
    return verdict_count / simulation_count


@pytest.mark.parametrize(
    ("run_counts", "median_rate"), [((2, 2), 0.7), ((3, 3), 0.7), ((2, 5), 0.7), ((3, 3), 0.97), ((3, 3, 3), 0.7)]
)
def test_groups_of_one_recipe_are_called_different_about_one_time_in_twenty(run_counts, median_rate):
    assert 0.025 <= measure_verdict_rate(run_counts, [median_rate] * len(run_counts)) <= 0.075


def test_more_metrics_add_no_false_verdicts():
    assert measure_verdict_rate((3, 3), (0.7, 0.7), metric_count=4, simulation_count=300) <= 0.075


@pytest.mark.parametrize(("median_rate", "seed_deviation"), [(0.7, 0.0), (0.999, 0.3), (0.9999, 0.3)])
def test_false_verdicts_stay_rare_without_seed_effects_and_near_100_percent(median_rate, seed_deviation):
    rate = measure_verdict_rate((2, 2), [median_rate] * 2, seed_deviation=seed_deviation, simulation_count=300)
    assert rate <= 0.05


def test_equally_good_recipes_that_fail_on_different_games_are_not_called_different():
    deviations = {"seed_deviation": 0.02, "recipe_game_deviation": 0.7}
    assert measure_verdict_rate((5, 5), (0.7, 0.7), simulation_count=400, **deviations) <= 0.075


@pytest.mark.parametrize(
    ("run_counts", "median_rates", "seed_deviation"),
    [((3, 3), (0.70, 0.78), 0.1), ((2, 2), (0.70, 0.84), 0.1), ((3, 3), (0.99, 0.9995), 0.2)],
)
def test_real_difference_is_usually_detected(run_counts, median_rates, seed_deviation):
    assert measure_verdict_rate(run_counts, median_rates, seed_deviation=seed_deviation, simulation_count=100) >= 0.8


def test_single_runs_get_verdicts_only_on_their_weights():
    rng = np.random.default_rng(0)
    for run_counts in ((1, 1), (1, 4)):
        scores = dict(zip("AB", simulate_groups(rng, run_counts, (0.5, 0.9)), strict=True))
        (difference,) = compute_differences({"diverse": scores}, "diverse")
        assert difference.verdict == "better weights"
        assert not difference.covers_seeds


@pytest.mark.parametrize("run_count", [2, 5])
def test_mean_interval_covers_the_recipes_rate(run_count):
    rng = np.random.default_rng(0)
    log_odds_deviation = np.linalg.norm([0.8, 0.3, 0.3])
    true_rate = expit(logit(0.9) + rng.normal(0, log_odds_deviation, 200_000)).mean()
    intervals = [estimate_group_mean(*simulate_groups(rng, [run_count], [0.9])).interval for _ in range(400)]
    assert np.mean([low <= true_rate <= high for low, high in intervals]) >= 0.925


def test_difference_is_students_interval_when_games_do_not_vary():
    first_counts = np.array([20, 22, 17])
    second_counts = np.array([10, 15, 12])
    first, second = (build_scores(np.tile(counts[:, None], GAME_COUNT)) for counts in (first_counts, second_counts))
    test = stats.ttest_ind(first_counts / POSITIONS_PER_GAME, second_counts / POSITIONS_PER_GAME)
    assert estimate_difference(first, second).interval == pytest.approx(test.confidence_interval())


def test_single_runs_have_the_intervals_of_eval():
    game_ids = np.repeat(np.arange(GAME_COUNT), POSITIONS_PER_GAME)
    successes = np.random.default_rng(0).random((2, len(game_ids))) < [[0.9], [0.8]]
    game_counts = [count_by_game(row, game_ids, "") for row in successes]
    first, second = (GroupScores.from_game_counts([counts], list(counts)) for counts in game_counts)
    expected_difference = estimate_paired_difference(*game_counts)
    assert estimate_group_mean(first).interval == pytest.approx(estimate_rate(successes[0], game_ids).interval)
    assert estimate_difference(first, second).interval == pytest.approx(expected_difference.interval)


def test_perfect_runs_keep_the_width_of_wilsons_interval():
    perfect = build_scores(np.full((3, GAME_COUNT), POSITIONS_PER_GAME))
    margin = 1.96**2 / (GAME_COUNT + 1.96**2)
    assert estimate_group_mean(perfect).interval == pytest.approx((1 - margin, 1), abs=1e-4)
    assert estimate_difference(perfect, perfect).interval == pytest.approx((-margin, margin), abs=1e-4)


def test_one_game_that_every_run_of_a_recipe_fails_is_no_evidence():
    success_counts = np.full((3, GAME_COUNT), POSITIONS_PER_GAME)
    perfect = build_scores(success_counts)
    success_counts[:, 0] = 0
    (difference,) = compute_differences({"diverse": {"A": perfect, "B": build_scores(success_counts)}}, "diverse")
    assert difference.verdict == "unresolved"
