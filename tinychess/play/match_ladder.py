"""A player's Elo rating from its matches against opponents of known ratings."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from tinychess.evaluation.ratings import solve_rating
from tinychess.play.match_players import Anchor

if TYPE_CHECKING:
    from tinychess.play.match import Standing

# 1350 is the least UCI_Elo of Stockfish 15. A limit on depth, unlike one on time, does not depend on the machine.
DEFAULT_LADDER = tuple(f"stockfish:elo={elo},depth=8" for elo in (1350, 1500, 1700, 1900, 2100))


class RatingEstimate(TypedDict):
    """A rating or a bound is None where it is infinite, as after winning every game."""

    scale: str
    games: int
    score: float
    elo: float | None
    elo_interval: list[float | None]


def _estimate_rating(scale: str, rungs: list[tuple[float, "Standing"]]) -> RatingEstimate:
    """The opponents' games are independent, so the margins of their scores add in quadrature (the MOVER interval)."""
    anchors = np.array([anchor for anchor, _ in rungs])
    game_counts = np.array([standing["games"] for _, standing in rungs])
    scores = np.array([standing["score"] for _, standing in rungs], float)
    intervals = np.array([standing["score_interval"] for _, standing in rungs], float)
    score = float(np.average(scores, weights=game_counts))
    margins = np.linalg.norm(game_counts[:, None] * (intervals - scores[:, None]), axis=0) / game_counts.sum()
    bounds = score - float(margins[0]), score + float(margins[1])
    return {
        "scale": scale,
        "games": int(game_counts.sum()),
        "score": score,
        "elo": solve_rating(score, anchors, game_counts),
        "elo_interval": [solve_rating(bound, anchors, game_counts) for bound in bounds],
    }


def estimate_ratings(results: Iterable[tuple[Anchor | None, "Standing"]]) -> list[RatingEstimate]:
    """Return one rating for each scale. An opponent without an anchor does not count."""
    rungs_by_scale = defaultdict(list)
    for anchor, standing in results:
        if anchor and standing["games"]:
            rungs_by_scale[anchor.scale].append((anchor.rating, standing))
    return [_estimate_rating(scale, rungs) for scale, rungs in rungs_by_scale.items()]
