"""Agreement with an engine's labels on validation games: the measure of strength on which models may be selected."""

from dataclasses import dataclass

import numpy as np

from tinychess.evaluation.sampling import HumanGames, sample_human_games
from tinychess.games.corpus import Corpus
from tinychess.games.games import LabelledGames, Positions
from tinychess.games.mix import NO_LABEL_SCORE
from tinychess.inference.engine import InferenceEngine
from tinychess.inference.generation import generate_and_score_moves
from tinychess.labels.store import read_labelled_games

_MIN_PLY = 10  # as for move match
_MIN_SAMPLED_SHARE = 0.02


@dataclass(frozen=True, eq=False, kw_only=True)
class EngineMatches:
    """Each array has one element for each position."""

    game_ids: np.ndarray
    is_match: np.ndarray  # the first answer is the engine's best move


def load_validation_labels(corpus: Corpus | None, excluded_hashes: np.ndarray | None = None) -> LabelledGames | None:
    """Return the labelled validation games whose hashes are not excluded, or None if there are none."""
    labelled = read_labelled_games(corpus, "validation") if corpus else None
    if corpus is None or labelled is None:
        return None
    is_usable = np.isin(labelled.source_hashes, corpus.read_move_hashes("validation"))
    if excluded_hashes is not None:
        is_usable &= ~np.isin(labelled.source_hashes, excluded_hashes)
    return labelled.take(np.flatnonzero(is_usable)) or None


def _filter_positions(positions: Positions) -> np.ndarray:
    return (positions.plies >= _MIN_PLY) & (positions.get_played_moves() >= 0)


def score_engine_matches(
    engine: InferenceEngine, labelled: LabelledGames, position_count: int, seed: int = 0
) -> EngineMatches | None:
    """Ask up to `position_count` positions, from as many games as possible. The prompts have no ratings."""
    share = max(_MIN_SAMPLED_SHARE, position_count / len(labelled.labels))
    sample = sample_human_games(HumanGames(labelled.games), _filter_positions, share, position_count, seed)
    labels = labelled.labels[labelled.games.offsets[sample.game_ids] + sample.positions.plies]
    has_label = labels["scores"][:, 0] != NO_LABEL_SCORE
    if not has_label.any():
        return None
    results, _ = generate_and_score_moves(engine, sample.positions[has_label], resolve_ties=False, approximate=True)
    is_match = results.first_moves == labels["moves"][has_label, 0]
    return EngineMatches(game_ids=sample.game_ids[has_label], is_match=is_match)
