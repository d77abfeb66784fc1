"""The scorer that the trainer calls at each validation."""

from functools import partial

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.artifacts.seen_games import select_unseen_games
from tinychess.evaluation.engine_match import load_validation_labels, score_engine_matches
from tinychess.evaluation.score import compute_validation_scores
from tinychess.evaluation.timed_scoring import abort_after, iterate_growing_results
from tinychess.games.corpus import Corpus
from tinychess.inference.engine import InferenceEngine
from tinychess.models.engines import create_engine
from tinychess.training.job import Scorer
from tinychess.utils.compute_clock import get_compute_time
from tinychess.utils.time_limits import UNLIMITED, TimeBudget


def create_scorer(
    tokenizer: PreTrainedTokenizerBase,
    corpus: Corpus | None,
    position_count: int,
    excluded_hashes: np.ndarray | None = None,
) -> Scorer:
    """Score `position_count` positions per suite. If fewer fit the budget, `scored_positions` gives their number."""
    human_games = select_unseen_games(corpus, "validation", excluded_hashes) if corpus else None
    labelled_games = load_validation_labels(corpus, excluded_hashes) if position_count else None
    is_too_slow = False

    def score_positions(engine: InferenceEngine, count: int) -> dict[str, float]:
        scores = compute_validation_scores(engine, position_count=count, human_games=human_games)
        if labelled_games and (matches := score_engine_matches(engine, labelled_games, count)):
            scores["engine_match"] = float(matches.is_match.mean())
        if count < position_count:
            scores["scored_positions"] = count
        return scores

    def score_model(model: PreTrainedModel, budget: TimeBudget = UNLIMITED) -> dict[str, float]:
        nonlocal is_too_slow
        scores: dict[str, float] = {}
        if not position_count or is_too_slow or budget.timeout_seconds <= 0:
            return scores
        deadline = get_compute_time() + budget.target_seconds
        with abort_after(budget.timeout_seconds):
            compute_scores = partial(score_positions, create_engine(model, tokenizer))
            for result in iterate_growing_results(compute_scores, position_count, deadline - get_compute_time()):
                scores = result
        is_too_slow = not scores  # one position in each suite timed out, and would again at every validation
        return scores

    return score_model
