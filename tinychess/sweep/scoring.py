"""Scores a trial's model on the validation suites, and on its own games against the arena's opponent."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import chess
import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.artifacts.records import Row
from tinychess.artifacts.seen_games import select_unseen_games
from tinychess.evaluation.engine_match import load_validation_labels, score_engine_matches
from tinychess.evaluation.playing import ArenaGame, play_games
from tinychess.evaluation.results import GameCounts
from tinychess.evaluation.sampling import Sample
from tinychess.evaluation.score import (
    PositionScores,
    sample_validation_suites,
    score_sample,
    summarize_position_scores,
)
from tinychess.evaluation.statistics import count_by_game
from tinychess.evaluation.suites import GameSuite, load_suite
from tinychess.evaluation.timed_scoring import iterate_growing_results
from tinychess.games.corpus import Corpus
from tinychess.games.games import GameStore, LabelledGames
from tinychess.games.generated import generate_games
from tinychess.inference.engine import InferenceEngine, use_arena_notation
from tinychess.inference.move_decoder import has_both_squares
from tinychess.models.engines import create_engine
from tinychess.sweep.objective import GameSums, Measurement
from tinychess.sweep.records import ObjectiveName
from tinychess.training.job import Scorer
from tinychess.training.progress import ProgressReport
from tinychess.utils.compute_clock import get_compute_time
from tinychess.utils.config import require
from tinychess.utils.time_limits import TimeBudget

_OWN_GAMES_SUITE = "own_games"
_MAX_GAMES_PER_BATCH = 256
_INTERMEDIATE_SIZE_DIVISOR = 5  # a validation before the last scores this fraction of the positions


def play_own_games(engine: InferenceEngine, position_count: int, seed: int) -> Sample:
    """Return the model's turns in games like those of `both-colors`, from openings of the validation split.

    Each opening is played once, with alternating colours. Games that end early give fewer than `position_count`.
    """
    suite = load_suite("both-colors").resize(None, seed)
    assert isinstance(suite, GameSuite)
    game_count = math.ceil(position_count / suite.moves_per_game)
    moves_per_game = math.ceil(position_count / game_count)
    openings = generate_games(suite.sampling_seed, 0, game_count, split="validation", max_plies=suite.opening_plies)
    # The first game is Black's, so that scoring one position also compiles the opponent.
    games = [
        ArenaGame(opening.tolist(), chess.WHITE if index % 2 else chess.BLACK)
        for index, opening in enumerate(np.split(openings.moves, openings.offsets[1:-1]))
    ]
    parts = []
    for start in range(0, game_count, _MAX_GAMES_PER_BATCH):
        batch = games[start : start + _MAX_GAMES_PER_BATCH]
        positions = play_games(engine, batch, moves_per_game, suite.sampling_seed + start).positions
        parts.append(Sample(positions, start + positions.game_indices))
    return Sample.concatenate(parts)


def sum_illegality_by_game(scores: PositionScores, key_prefix: str) -> GameSums:
    # The probabilities assume a separator after each move. The generated answer shows whether the model emits one.
    illegalities = np.where(scores.is_legal, np.nan_to_num(scores.illegal_probabilities, nan=1.0), 1.0)
    game_ids, game_indices, position_counts = np.unique(scores.game_ids, return_inverse=True, return_counts=True)
    totals = zip(position_counts.tolist(), np.bincount(game_indices, illegalities).tolist(), strict=True)
    return {f"{key_prefix}/{game_id}": total for game_id, total in zip(game_ids.tolist(), totals, strict=True)}


@dataclass(frozen=True, eq=False)
class ScoringInputs:
    """What a model is scored on besides generated positions, and for which objective."""

    human_games: GameStore | None = None
    labelled_games: LabelledGames | None = None
    objective_name: ObjectiveName = "balanced"

    @classmethod
    def from_corpus(
        cls, corpus: Corpus | None, trained_hashes: np.ndarray, objective_name: ObjectiveName
    ) -> "ScoringInputs":
        """Take the validation games that are not among `trained_hashes`."""
        human_games = select_unseen_games(corpus, "validation", trained_hashes) if corpus else None
        return cls(human_games, load_validation_labels(corpus, trained_hashes), objective_name)

    def require_measurable(self) -> None:
        require(
            self.objective_name != "human" or self.human_games,
            "The human objective needs --data with validation games that the model has not been trained on.",
        )
        require(
            self.objective_name != "strength" or self.labelled_games,
            "The strength objective needs --data with a corpus whose validation games have engine labels. "
            "Run `tinychess data label` on it.",
        )


def measure_model(
    engine: InferenceEngine, inputs: ScoringInputs, position_count: int, sample_index: int = 0
) -> tuple[Measurement, Row]:
    """Return the measurement and a validation's scores. `sample_index` selects the positions and the openings."""
    samples = sample_validation_suites(position_count, inputs.human_games, sample_index)
    scores_by_suite = {name: score_sample(engine, name, sample) for name, sample in samples.items() if len(sample)}
    # A SAN model that can be entered plays its own games as it would in the arena, in squares.
    game_engine = use_arena_notation(engine) if has_both_squares(engine.tokenizer) else engine
    if len(own_sample := play_own_games(game_engine, position_count, sample_index)):
        scores_by_suite[_OWN_GAMES_SUITE] = score_sample(game_engine, _OWN_GAMES_SUITE, own_sample)
    illegality_sums = {}
    legal_counts: GameCounts = {}
    match_counts: GameCounts = {}
    for name, scores in scores_by_suite.items():
        # Each sample generates new games, but samples the same real ones.
        key_prefix = name if name == "human" else f"{name}-{sample_index}"
        illegality_sums[name] = sum_illegality_by_game(scores, key_prefix)
        legal_counts |= count_by_game(scores.is_legal, scores.game_ids, key_prefix)
        if scores.matches:
            match_counts |= count_by_game(scores.matches.is_match, scores.matches.game_ids, key_prefix)
    row = summarize_position_scores(scores_by_suite)
    engine_counts: GameCounts = {}
    labelled_games = inputs.labelled_games
    if labelled_games and (matches := score_engine_matches(engine, labelled_games, position_count, sample_index)):
        engine_counts = count_by_game(matches.is_match, matches.game_ids, "labelled")
        row["engine_match"] = float(matches.is_match.mean())
    measurement = Measurement(
        position_count=position_count,
        illegality_sums=illegality_sums,
        legal_counts=legal_counts,
        match_counts=match_counts,
        engine_counts=engine_counts,
        objective_name=inputs.objective_name,
    )
    objective = measurement.objective
    objective_scores = {"objective": objective.value, "objective_standard_error": objective.standard_error}
    return measurement, row | objective_scores


class TrialScorer:
    """The scorer of one trial. Pass `create_scorer` and `track_progress` to its `TrainingJob`.

    The last validation scores every position, unless that would take longer than `get_max_seconds()`. It has no
    timeout, because a trial without a score cannot be ranked: the sweep kills a worker that takes too long.
    """

    def __init__(self, get_max_seconds: Callable[[], float], objective_name: ObjectiveName = "balanced") -> None:
        self._objective_name = objective_name
        self._get_max_seconds = get_max_seconds
        self._is_final = False
        self._positions_per_second: float | None = None
        self.measurement: Measurement | None = None  # of the latest validation
        self.scoring_seconds = 0.0  # of the latest validation, without compilation

    def track_progress(self, report: ProgressReport) -> None:
        self._is_final = report.totals.progress >= 1

    def create_scorer(
        self,
        tokenizer: PreTrainedTokenizerBase,
        corpus: Corpus | None,
        position_count: int,
        excluded_hashes: np.ndarray,
    ) -> Scorer:
        inputs = ScoringInputs.from_corpus(corpus, excluded_hashes, self._objective_name)
        return partial(self._score_model, tokenizer, inputs, position_count)

    def _measure_timed(
        self, engine: InferenceEngine, inputs: ScoringInputs, position_count: int
    ) -> tuple[Measurement, Row]:
        start_time = get_compute_time()
        result = measure_model(engine, inputs, position_count)
        self._positions_per_second = position_count / max(get_compute_time() - start_time, 1e-6)
        return result

    def _score_model(
        self,
        tokenizer: PreTrainedTokenizerBase,
        inputs: ScoringInputs,
        position_count: int,
        model: PreTrainedModel,
        budget: TimeBudget,
    ) -> Row:
        start_time = get_compute_time()
        measure_positions = partial(self._measure_timed, create_engine(model, tokenizer), inputs)
        size = position_count if self._is_final else math.ceil(position_count / _INTERMEDIATE_SIZE_DIVISOR)
        target_seconds = self._get_max_seconds() if self._is_final else budget.target_seconds
        initial_size = 1
        if self._positions_per_second is not None:
            initial_size = int(max(1, min(size, self._positions_per_second * target_seconds)))
        *_, (measurement, scores) = iterate_growing_results(measure_positions, size, target_seconds, initial_size)
        self.measurement = measurement
        self.scoring_seconds = get_compute_time() - start_time
        if measurement.position_count < position_count:
            scores["scored_positions"] = measurement.position_count
        return scores
