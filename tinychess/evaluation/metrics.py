"""Computes a suite's figures from generated moves, move probabilities and played games."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tinychess.evaluation.figures import GameResults, Legality, MoveMatch
from tinychess.evaluation.playing import PlayedGames
from tinychess.evaluation.results import PlyRange
from tinychess.evaluation.sampling import Sample
from tinychess.evaluation.statistics import estimate_mean, estimate_rate
from tinychess.games.games import Positions, compute_offsets
from tinychess.inference.generation import GenerationResults, LegalMoveScores
from tinychess.rules.moves import CAPTURE, KING, PAWN, PIECE_SHIFT
from tinychess.tokenizers.vocabulary import SPEED_TOKENS

_PLY_BOUNDS = (0, 10, 20, 30, 40, 60, 80, 100, 125, 150, 200, 300)
_RATING_BOUNDS = (1, 1200, 1400, 1600, 1800, 2000, 2200)
_OPENING_PLIES = 24
_MAX_ENDGAME_PIECE_COUNT = 14


def compute_legality(
    results: GenerationResults,
    game_ids: np.ndarray,
    mask: np.ndarray | slice = slice(None),
    *,
    distinct_count: int | None = None,
) -> Legality:
    game_ids = game_ids[mask]
    return Legality(
        position_count=len(game_ids),
        first_try=estimate_rate(results.is_legal_first_try[mask], game_ids, distinct_count=distinct_count),
        with_retry=estimate_rate(results.is_legal_with_retry[mask], game_ids, distinct_count=distinct_count),
    )


def compute_legality_by_ply(sample: Sample, results: GenerationResults) -> list[PlyRange]:
    plies = sample.positions.plies
    range_indices = np.searchsorted(_PLY_BOUNDS, plies, "right")
    masks = [range_indices == index for index in np.unique(range_indices)]
    return [PlyRange(float(plies[mask].mean()), compute_legality(results, sample.game_ids, mask)) for mask in masks]


def compute_game_results(played: PlayedGames) -> GameResults:
    """The two games of an opening are one unit of each interval."""
    game_count = len(played.games)
    opening_ids = np.arange(game_count) // 2
    results = np.array([game.result for game in played.games])
    fallback_counts = np.bincount(played.positions.game_indices, ~played.results.is_legal_with_retry, game_count)
    return GameResults(
        wins=estimate_rate(results == "win", opening_ids),
        draws=estimate_rate(results == "draw", opening_ids),
        losses=estimate_rate(results == "loss", opening_ids),
        clean_games=estimate_rate(fallback_counts == 0, opening_ids),
        termination_counts=dict(Counter(game.termination for game in played.games).most_common()),
    )


def group_by_rating(positions: Positions) -> dict[str, np.ndarray]:
    """Return a mask for each rating range of the player to move."""
    info = positions.games.info[positions.game_indices]
    ratings = np.where(positions.plies % 2, info["black_rating"], info["white_rating"])
    range_indices = np.searchsorted(_RATING_BOUNDS, ratings, "right")
    bounded_names = [f"{low}-{high - 1}" for low, high in pairwise(_RATING_BOUNDS[1:])]
    names = ["unrated", f"under {_RATING_BOUNDS[1]}", *bounded_names, f"{_RATING_BOUNDS[-1]} and over"]
    return {name: range_indices == index for index, name in enumerate(names)}


def group_by_phase(positions: Positions) -> dict[str, np.ndarray]:
    cumulative_captures = compute_offsets(positions.games.annotated_moves & CAPTURE > 0)
    game_offsets = positions.games.offsets[positions.game_indices]
    piece_counts = 32 - (cumulative_captures[game_offsets + positions.plies] - cumulative_captures[game_offsets])
    is_endgame = piece_counts <= _MAX_ENDGAME_PIECE_COUNT
    is_opening = ~is_endgame & (positions.plies < _OPENING_PLIES)
    return {"opening": is_opening, "middlegame": ~is_opening & ~is_endgame, "endgame": is_endgame}


def select_allie_positions(positions: Positions) -> np.ndarray:
    """Return a mask of the positions of blitz games with clocks, which the Allie protocol scores."""
    games = positions.games
    if games.clocks is None:
        return np.zeros(len(positions), bool)
    info = games.info[positions.game_indices]
    duration_seconds = info["base_seconds"].astype(np.int64) + 40 * info["increment_seconds"].astype(np.int64)
    is_blitz = (duration_seconds >= SPEED_TOKENS["<blitz>"]) & (duration_seconds < SPEED_TOKENS["<rapid>"])
    return is_blitz & ~np.isnan(games.clocks[games.offsets[positions.game_indices] + positions.plies])


def select_rule_moves(rule: str, move_scores: LegalMoveScores, positions: Positions) -> np.ndarray:
    """Return a mask of the legal moves that `rule` allows. For a rule about no particular move, that is all of them."""
    moves = move_scores.legal_moves
    piece_types = (moves >> PIECE_SHIFT & 15) % 6 + 1
    sources = moves & 63
    targets = moves >> 6 & 63
    if rule == "castling-allowed":
        return (piece_types == KING) & (abs(sources - targets) == 2)
    if rule == "en-passant-allowed":
        previous_moves = positions.games.moves[positions.games.offsets[positions.game_indices] + positions.plies - 1]
        skipped_squares = ((previous_moves & 63) + (previous_moves >> 6 & 63)) // 2
        is_pawn_capture = (piece_types == PAWN) & (moves & CAPTURE > 0)
        return is_pawn_capture & (targets == skipped_squares[move_scores.position_indices])
    if rule == "promotion":
        return moves >> 12 & 7 > 0
    return np.ones(len(moves), bool)


@dataclass(frozen=True, eq=False, kw_only=True)
class MoveComparison:
    """A model's moves against the human moves. Each array has one element for each position."""

    game_ids: np.ndarray
    results: GenerationResults
    is_first_answer_match: np.ndarray
    is_best_legal_match: np.ndarray
    negative_log_likelihoods: np.ndarray
    legal_probabilities: np.ndarray

    def compute_figures(self, mask: np.ndarray | slice = slice(None)) -> MoveMatch:
        game_ids = self.game_ids[mask]
        return MoveMatch(
            legality=compute_legality(self.results, self.game_ids, mask),
            best_legal=estimate_rate(self.is_best_legal_match[mask], game_ids),
            first_answer=estimate_rate(self.is_first_answer_match[mask], game_ids),
            negative_log_likelihood=estimate_mean(self.negative_log_likelihoods[mask], game_ids),
            legal_probability=estimate_mean(self.legal_probabilities[mask], game_ids, 1.0),
        )

    def compute_group_figures(self, masks: dict[str, np.ndarray]) -> dict[str, MoveMatch]:
        """Empty groups are omitted."""
        return {name: self.compute_figures(mask) for name, mask in masks.items() if mask.any()}


def compare_moves(sample: Sample, results: GenerationResults, move_scores: LegalMoveScores) -> MoveComparison:
    human_moves = sample.positions.get_played_moves()
    return MoveComparison(
        game_ids=sample.game_ids,
        results=results,
        is_first_answer_match=results.first_moves == human_moves,
        is_best_legal_match=move_scores.find_best_moves() == human_moves,
        negative_log_likelihoods=move_scores.compute_negative_log_likelihood(human_moves),
        legal_probabilities=move_scores.sum_probabilities(),
    )
