"""The label of one position, and the training targets that are derived from it."""

import numpy as np

LINE_COUNT = 8  # moves with a score in each label: the deep search's best move, then the best moves at depth 1
MATE_SCORE = 10_000  # centipawns; a mate in n moves scores MATE_SCORE - MATE_STEP * n
MATE_STEP = 100
# Scores are centipawns for the side to move. A move of 0 marks an unused line.
LABEL_DTYPE = np.dtype([("moves", "<u2", LINE_COUNT), ("scores", "<i2", LINE_COUNT)])

_BEST_MOVE_WEIGHT = 0.5
_CENTIPAWNS_PER_LOGIT = 200.0


def compute_move_probabilities(labels: np.ndarray, temperature: float) -> np.ndarray:
    """Return (positions, LINE_COUNT): half on the best move, and half on a softmax of the scores in centipawns.

    The deep search found no move that is better than its best, so a depth-1 score above that one is lowered to it.
    The scores are not squashed into win probabilities, which would make all winning moves indistinguishable.
    """
    scores = labels["scores"].astype(np.float32)
    losses = np.maximum(scores[:, :1] - scores, 0)
    weights = np.exp(-losses / temperature) * (labels["moves"] != 0)
    probabilities = (1 - _BEST_MOVE_WEIGHT) * weights / weights.sum(1, keepdims=True)
    probabilities[:, 0] += _BEST_MOVE_WEIGHT
    return probabilities


def compute_expected_scores(labels: np.ndarray) -> np.ndarray:
    """Return (positions,): the expected game score of the side to move, from 0 for a loss to 1 for a win."""
    logits = labels["scores"][:, 0].astype(np.float32) / _CENTIPAWNS_PER_LOGIT
    return 1 / (1 + np.exp(-logits))


def convert_to_expected_score(centipawns: float) -> float:
    return float(1 / (1 + np.exp(-centipawns / _CENTIPAWNS_PER_LOGIT)))


def convert_to_centipawns(expected_score: float) -> int:
    """The inverse of `convert_to_expected_score`, limited to the range in which a value head is precise."""
    clipped_score = min(max(expected_score, 1e-5), 1 - 1e-5)
    return round(_CENTIPAWNS_PER_LOGIT * float(np.log(clipped_score / (1 - clipped_score))))
