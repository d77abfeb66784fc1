"""The rule that selects a sweep's winner from the measurements of its trials. It imports no torch."""

from collections.abc import Callable, Mapping

from tinychess.evaluation.statistics import estimate_paired_difference
from tinychess.reports.trials import Finalist
from tinychess.sweep.objective import Measurement, estimate_objective_difference

MAX_FINALISTS = 4
_MIN_GAME_COUNT = 20  # with fewer games in all suites together, a standard error is too imprecise to exclude a trial

Measurements = Mapping[int, Measurement]  # by trial number
# Takes trial numbers and a sample index from 1. Returns their measurements on that sample, or None to stop rescoring.
Rescorer = Callable[[list[int], int], Measurements | None]


def _is_more_legal(first: Measurement, second: Measurement) -> bool:
    """Both measures must agree, so that only move match can give `second` the better objective.

    Legality does not rank trials whose objective has no term for it. An illegal answer already matches no move.
    """
    is_more_legal = first.legal_rate > second.legal_rate and first.legality_term < second.legality_term
    return is_more_legal and first.has_legality_term


def _is_clearly_more_legal(first: Measurement, second: Measurement) -> bool:
    if not _is_more_legal(first, second):
        return False
    difference = estimate_paired_difference(first.legal_counts, second.legal_counts)
    return difference is not None and difference.difference > 0 and not difference.is_noise


def _is_clearly_worse(first: Measurement, second: Measurement) -> bool:
    has_enough_games = min(len(first.legal_counts), len(second.legal_counts)) >= _MIN_GAME_COUNT
    return has_enough_games and estimate_objective_difference(first, second).lower_bound > 0


def _is_eligible(measurement: Measurement, measurements: Measurements) -> bool:
    return not any(_is_clearly_more_legal(other, measurement) for other in measurements.values())


def _sort_trial_numbers(measurements: Measurements) -> list[int]:
    return sorted(measurements, key=lambda number: (measurements[number].objective.value, number))


def find_leader(measurements: Measurements) -> int:
    """Return the trial with the best objective among those that are not clearly less legal than another."""
    # The trial with the lowest legality term is always eligible.
    numbers = _sort_trial_numbers(measurements)
    return next(number for number in numbers if _is_eligible(measurements[number], measurements))


def list_finalists(measurements: Measurements) -> list[int]:
    """Return the leader, and then the best trials that could overtake it on more positions."""
    leader_number = find_leader(measurements)
    leader = measurements[leader_number]
    numbers = [leader_number]
    for number in _sort_trial_numbers(measurements):
        if number == leader_number or len(numbers) == MAX_FINALISTS:
            continue
        measurement = measurements[number]
        can_overtake = _is_more_legal(measurement, leader) or not _is_clearly_worse(measurement, leader)
        if can_overtake and _is_eligible(measurement, measurements):
            numbers.append(number)
    return numbers


def _summarize_finalist(number: int, measurements: Measurements, winner_number: int) -> Finalist:
    measurement = measurements[number]
    winner = measurements[winner_number]
    if number == winner_number:
        outcome = "winner"
    elif _is_clearly_worse(measurement, winner):
        outcome = "clearly worse"
    else:
        outcome = "within noise" if _is_eligible(measurement, measurements) else "clearly less legal"
    difference = estimate_objective_difference(measurement, winner)
    return Finalist(
        number=number,
        outcome=outcome,
        position_count=measurement.position_count,
        objective=measurement.objective.value,
        standard_error=measurement.objective.standard_error,
        difference=difference.value,
        difference_standard_error=difference.standard_error,
        legal_rate=measurement.legal_rate,
        match_rate=measurement.match_rate,
        engine_rate=measurement.engine_rate,
    )


def select_winner(initial_measurements: Measurements, rescore_trials: Rescorer, round_count: int) -> list[Finalist]:
    """Rescore the finalists on a new sample in each round, until one is left or `round_count` rounds have run.

    Return the winner, followed by the other finalists and the best trials that had a better objective at first.
    """
    measurements = dict(initial_measurements)
    first_finalists = list_finalists(measurements)
    finalists = first_finalists
    for sample_index in range(1, round_count + 1):
        new_measurements = rescore_trials(finalists, sample_index) if len(finalists) > 1 else None
        if new_measurements is None:
            break
        pooled_measurements = {number: measurements[number].merge(new_measurements[number]) for number in finalists}
        measurements |= pooled_measurements
        finalists = list_finalists(pooled_measurements)

    winner_number = finalists[0]
    initial_order = _sort_trial_numbers(initial_measurements)
    overtaken_numbers = initial_order[: min(initial_order.index(winner_number), MAX_FINALISTS)]
    listed_numbers = {*first_finalists, *overtaken_numbers} - {winner_number}
    numbers = [winner_number, *(number for number in _sort_trial_numbers(measurements) if number in listed_numbers)]
    return [_summarize_finalist(number, measurements, winner_number) for number in numbers]
