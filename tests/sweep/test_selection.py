"""The objective, its standard error, and the selection of a winner, on hand-made and simulated measurements."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tinychess.sweep.objective import Measurement, estimate_objective_difference
from tinychess.sweep.selection import MAX_FINALISTS, find_leader, list_finalists, select_winner

GAME_COUNT = 29
POSITIONS_PER_GAME = 14  # 406 positions in all


def build_measurement(illegal_counts, match_counts=(), sample_index=0, position_count=POSITIONS_PER_GAME):
    """Return one suite's measurement from each game's counts. A legal answer has an illegality of 0."""
    games = [f"{sample_index}/{index}" for index in range(len(illegal_counts))]
    counts_by_game = dict(zip(games, map(int, illegal_counts), strict=True))
    return Measurement(
        position_count=len(games) * position_count,
        illegality_sums={"human": {game: (position_count, count) for game, count in counts_by_game.items()}},
        legal_counts={game: (position_count, position_count - count) for game, count in counts_by_game.items()},
        match_counts={game: (position_count, int(count)) for game, count in zip(games, match_counts, strict=False)},
    )


def distribute_evenly(total):
    return [len(part) for part in np.array_split(np.arange(total), GAME_COUNT)]


def simulate_measurements(rng, rates, numbers, sample_index):
    """`rates` holds each trial's true illegal rate and move match. Some games are harder than others for all trials."""
    difficulties = rng.uniform(0.2, 1.8, GAME_COUNT)
    return {
        number: build_measurement(
            rng.binomial(POSITIONS_PER_GAME, rates[number][0] * difficulties),
            rng.binomial(POSITIONS_PER_GAME, rates[number][1], GAME_COUNT),
            sample_index,
        )
        for number in numbers
    }


def select_without_rescoring(measurements):
    return select_winner(measurements, lambda numbers, sample_index: None, round_count=5)


def test_objective_is_mean_log_illegality_minus_weighted_move_match():
    measurement = Measurement(
        position_count=10,
        illegality_sums={"diverse": {"diverse/0": (10, 0.0)}, "human": {"human/0": (10, 1.0)}},
        legal_counts={},
        match_counts={"human/0": (5, 2)},
    )
    assert measurement.objective.value == pytest.approx((-5 - 1) / 2 - 5 * 0.4, abs=1e-3)


@pytest.mark.parametrize(
    ("objective_name", "expected_leader", "expected_value"),
    [("balanced", 1, -6.5), ("legality", 0, -5.0), ("human", 2, 0.5), ("strength", 3, 0.25)],
)
def test_each_objective_chooses_the_trial_that_is_best_at_it(objective_name, expected_leader, expected_value):
    def build_trial(illegal_count, match_count, engine_count):
        measurement = build_measurement([illegal_count] * GAME_COUNT, [match_count] * GAME_COUNT, position_count=20)
        engine_counts = {f"labelled/{index}": (20, engine_count) for index in range(GAME_COUNT)}
        return replace(measurement, engine_counts=engine_counts, objective_name=objective_name)

    counts = [(0, 4, 4), (0, 6, 4), (5, 10, 4), (5, 4, 15)]
    measurements = {number: build_trial(*trial_counts) for number, trial_counts in enumerate(counts)}
    assert find_leader(measurements) == expected_leader
    leader = measurements[expected_leader]
    assert leader.merge(leader).objective.value == pytest.approx(expected_value)


def test_standard_error_matches_the_spread_of_the_objective_over_samples():
    rng = np.random.default_rng(0)
    objectives = [simulate_measurements(rng, [(0.4, 0.02)], [0], 0)[0].objective for _ in range(400)]
    values, standard_errors = np.transpose(objectives)
    assert standard_errors.mean() == pytest.approx(values.std(), rel=0.1)


def test_standard_error_counts_games_and_not_positions():
    expected = np.std([0, 1] * 10, ddof=1) / math.sqrt(20) / (0.5 * math.log(10))
    for position_count in (1, 50):
        measurement = build_measurement([0, position_count] * 10, position_count=position_count)
        assert measurement.objective.standard_error == pytest.approx(expected, rel=1e-3)
        assert measurement.merge(measurement).objective == pytest.approx(measurement.objective)


def test_pairing_detects_a_difference_that_is_smaller_than_either_standard_error():
    illegal_counts = np.array([10, 900, 50, 700, 300, 20] * 4)
    better = build_measurement(illegal_counts, position_count=1000)
    worse = build_measurement(illegal_counts * 1.1, position_count=1000)
    difference = estimate_objective_difference(worse, better)
    assert 0 < difference.lower_bound <= difference.value < better.objective.standard_error
    assert list_finalists({0: worse, 1: better}) == [1]


def test_difference_on_a_few_games_is_noise():
    assert list_finalists({0: build_measurement([7, 7]), 1: build_measurement([6, 6])}) == [1, 0]


def test_20_matches_against_6_do_not_outweigh_a_clear_loss_of_legality():
    # The same legality in three more samples stands for the other suites. 23 of 406 positions are 5.7 points.
    def build_trial(illegal_count, match_count):
        measurement = build_measurement(distribute_evenly(illegal_count), distribute_evenly(match_count))
        for sample_index in range(1, 4):
            measurement = measurement.merge(build_measurement(distribute_evenly(illegal_count), (), sample_index))
        return measurement

    measurements = {0: build_trial(145, 20), 1: build_trial(145 - 23, 6)}
    assert measurements[0].objective.value < measurements[1].objective.value
    finalists = select_without_rescoring(measurements)
    assert [(each.number, each.outcome) for each in finalists] == [(1, "winner"), (0, "clearly less legal")]


def test_move_match_decides_between_trials_whose_legality_is_within_noise():
    measurements = {
        0: build_measurement(distribute_evenly(40), distribute_evenly(60)),
        1: build_measurement(distribute_evenly(42)[::-1], distribute_evenly(160)),
    }
    assert find_leader(measurements) == 1
    assert list_finalists(measurements) == [1, 0]  # more positions could show that trial 0 is clearly more legal


def test_rescoring_covers_only_finalists_and_ends_when_one_is_left():
    calls = []

    def rescore_trials(numbers, sample_index):
        calls.append((numbers, sample_index))
        illegal_counts = {0: 200, 1: 100}
        return {number: build_measurement(distribute_evenly(illegal_counts[number]), (), 1) for number in numbers}

    counts = [distribute_evenly(100), distribute_evenly(102)[::-1], distribute_evenly(300)]
    winner, runner_up = select_winner(dict(enumerate(map(build_measurement, counts))), rescore_trials, round_count=5)
    assert calls == [([0, 1], 1)]
    assert (winner.number, winner.position_count) == (1, 812)
    assert (runner_up.number, runner_up.outcome) == (0, "clearly worse")
    assert runner_up.difference == pytest.approx(math.log10(300 / 202), abs=1e-3)


def test_finalists_are_limited_and_reported_as_within_noise_without_rescoring():
    rng = np.random.default_rng(0)
    measurements = {number: build_measurement(rng.permutation(distribute_evenly(100))) for number in range(10)}
    outcomes = [finalist.outcome for finalist in select_without_rescoring(measurements)]
    assert outcomes == ["winner"] + ["within noise"] * (MAX_FINALISTS - 1)


def test_true_best_trial_is_selected_more_often_than_by_the_lowest_first_score():
    rates = [(0.30, 0.03), (0.357, 0.037), (0.34, 0.03), (0.38, 0.035), (0.36, 0.02), (0.45, 0.03)]
    assert np.argmin([math.log10(illegal_rate) - 5 * match_rate for illegal_rate, match_rate in rates]) == 0
    rng = np.random.default_rng(0)
    rescore_trials = partial(simulate_measurements, rng, rates)
    lowest_score_count = 0
    selected_count = 0
    for _ in range(100):
        measurements = rescore_trials(range(len(rates)), 0)
        lowest_score_count += np.argmin([each.objective.value for each in measurements.values()]) == 0
        selected_count += select_winner(measurements, rescore_trials, round_count=5)[0].number == 0
    assert lowest_score_count < 65
    assert selected_count > 85
