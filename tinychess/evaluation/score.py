"""The scores of a validation and of a model card. They use the suites of `tinychess eval`, at a chosen size."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from tinychess.evaluation.figures import SuiteFigures, serialize_score
from tinychess.evaluation.sampling import HumanGames, Sample
from tinychess.evaluation.suites import GameSuite, Suite, load_suite
from tinychess.evaluation.timed_scoring import abort_after, iterate_growing_results
from tinychess.games.games import GameStore
from tinychess.inference.engine import InferenceEngine
from tinychess.inference.generation import generate_and_score_moves
from tinychess.utils.compute_clock import get_compute_time
from tinychess.utils.json_types import JsonObject
from tinychess.utils.time_limits import MIN_TOLERANCE_SECONDS

_MIN_MOVE_MATCH_PLY = 10  # ten plies have been played, so the move is the eleventh
_FIRST_SUITE_TIMEOUT_SECONDS = MIN_TOLERANCE_SECONDS / 2  # even if the deadline has passed
_GENERATED_SUITE_NAMES = ("diverse", "deep", "in-check")
_CARD_SUITE_NAMES = (*_GENERATED_SUITE_NAMES, "both-colors", "human", "move-match")


@dataclass(frozen=True, eq=False, kw_only=True)
class MatchScores:
    """Each array has one element for each position that counts towards move match."""

    game_ids: np.ndarray
    is_match: np.ndarray
    negative_log_likelihoods: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class PositionScores:
    """Each array has one element for each position of a sample."""

    game_ids: np.ndarray
    is_legal: np.ndarray  # the first answer, as the arena parses it
    illegal_probabilities: np.ndarray  # assuming that a separator follows each move
    matches: MatchScores | None  # only for the human suite


def _sample_validation_suite(name: str, position_count: int, seed: int, human_games: HumanGames | None) -> Sample:
    return load_suite(name).resize(position_count, seed).sample_positions(human_games, "validation")[name]


@lru_cache(32)
def _get_generated_sample(name: str, position_count: int, seed: int) -> Sample:
    return _sample_validation_suite(name, position_count, seed, None)


def sample_validation_suites(position_count: int, human_games: GameStore | None, seed: int = 0) -> dict[str, Sample]:
    """Return each suite's positions of the validation split, by the key of its rate in a validation's scores."""
    samples = {
        name.replace("-", "_"): _get_generated_sample(name, position_count, seed) for name in _GENERATED_SUITE_NAMES
    }
    if human_games is not None:
        samples["human"] = _sample_validation_suite("human", position_count, seed, HumanGames(human_games))
    return samples


def score_sample(engine: InferenceEngine, suite_key: str, sample: Sample) -> PositionScores:
    """Score the first attempt in each position of a sample that is not empty."""
    results, move_scores = generate_and_score_moves(engine, sample.positions, resolve_ties=False, approximate=True)
    match_mask = sample.positions.plies >= _MIN_MOVE_MATCH_PLY
    matches = None
    if suite_key == "human" and match_mask.any():
        human_moves = sample.positions.get_played_moves()
        matches = MatchScores(
            game_ids=sample.game_ids[match_mask],
            is_match=(results.first_moves == human_moves)[match_mask],
            negative_log_likelihoods=move_scores.compute_negative_log_likelihood(human_moves)[match_mask],
        )
    return PositionScores(
        game_ids=sample.game_ids,
        is_legal=results.is_legal_first_try,
        illegal_probabilities=1 - move_scores.sum_probabilities(),
        matches=matches,
    )


def summarize_position_scores(scores_by_suite: Mapping[str, PositionScores]) -> dict[str, float]:
    """Return the means that a validation records."""
    means = {}
    for suite_key, scores in scores_by_suite.items():
        means[suite_key] = scores.is_legal.mean()
        means[f"illegal_{suite_key}"] = scores.illegal_probabilities.mean()
        if scores.matches:
            means["move_match"] = scores.matches.is_match.mean()
            means["move_nll"] = scores.matches.negative_log_likelihoods.mean()
    return {key: float(mean) for key, mean in means.items()}


def compute_validation_scores(
    engine: InferenceEngine, *, position_count: int, human_games: GameStore | None
) -> dict[str, float]:
    """Return first-try rates and the mean probability of illegal moves, on fixed positions of the validation split.

    The keys for `human_games` are omitted if those games have no eligible position.
    """
    samples = sample_validation_suites(position_count, human_games)
    return summarize_position_scores(
        {suite_key: score_sample(engine, suite_key, sample) for suite_key, sample in samples.items() if len(sample)}
    )


def _score_suite(
    engine: InferenceEngine, suite: Suite, human_games: HumanGames | None, position_count: int
) -> SuiteFigures:
    resized_suite = suite.resize(position_count)
    return resized_suite.score_model(engine, resized_suite.sample_positions(human_games)).summary


def score_card_suites(
    engine: InferenceEngine,
    *,
    position_count: int,
    human_games: GameStore | None,
    seed: int = 0,
    deadline: float | None = None,
) -> JsonObject:
    """Return the score that an entry stores, on the test split. The model must not have seen any of `human_games`.

    To end by `deadline`, a `time.monotonic()` value, a suite may score fewer positions or be omitted.
    """
    games = HumanGames(human_games) if human_games is not None and len(human_games) else None
    suites = [load_suite(name).resize(position_count, seed) for name in _CARD_SUITE_NAMES]
    suites = [suite for suite in suites if games or not suite.needs_human_games]
    # Game suites run last, because even their smallest size plays a pair of games.
    suites.sort(key=lambda suite: isinstance(suite, GameSuite))
    compute_deadline = math.inf if deadline is None else get_compute_time() + deadline - time.monotonic()
    figures_by_suite: dict[str, SuiteFigures] = {}
    for index, suite in enumerate(suites):
        remaining_seconds = compute_deadline - get_compute_time()
        target_seconds = remaining_seconds / (len(suites) - index)
        min_size = 2 * suite.moves_per_game if isinstance(suite, GameSuite) else 1
        score_suite = partial(_score_suite, engine, suite, games)
        with abort_after(remaining_seconds if index else max(remaining_seconds, _FIRST_SUITE_TIMEOUT_SECONDS)):
            for figures in iterate_growing_results(score_suite, position_count, target_seconds, min_size):
                if figures.legality.position_count:
                    figures_by_suite[suite.name] = figures
    return serialize_score({name: figures_by_suite[name] for name in _CARD_SUITE_NAMES if name in figures_by_suite})
