"""What a model outputs in one position."""

from dataclasses import dataclass
from typing import NamedTuple

import chess
import numpy as np

from tinychess.arena.opponent import decode_move, encode_move
from tinychess.errors import DataError
from tinychess.inference.board_probe import BelievedBoard
from tinychess.rules.moves import MOVE_MASK, format_san


class MoveProbability(NamedTuple):
    move: chess.Move
    san: str
    probability: float  # normalised over the legal moves


class IllegalMove(NamedTuple):
    text: str
    move: chess.Move | None  # None unless `text` names two different squares
    probability: float


class FirstTry(NamedTuple):
    """The model's greedy answer, with no move masked."""

    text: str
    move: chess.Move | None
    is_legal: bool


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class PositionAnalysis:
    legal_moves: np.ndarray  # annotated, likeliest first
    probabilities: np.ndarray  # of `legal_moves`; they sum to 1
    illegal_probability: float  # of all other answers, before that normalisation; 0 with no legal move
    expected_score: float | None  # of the side to move, from 0 to 1; None without a value head
    next_move: chess.Move | None  # of the game
    illegal_moves: list[IllegalMove]
    believed_board: BelievedBoard | None
    first_try: FirstTry | None

    def _describe_move(self, index: int) -> MoveProbability:
        move = int(self.legal_moves[index])
        return MoveProbability(decode_move(move), format_san(move), float(self.probabilities[index]))

    def list_moves(self, count: int | None = None) -> list[MoveProbability]:
        return [self._describe_move(index) for index in range(len(self.legal_moves))[:count]]

    @property
    def best_move(self) -> chess.Move | None:
        return decode_move(int(self.legal_moves[0])) if len(self.legal_moves) else None

    @property
    def played_move(self) -> MoveProbability | None:
        return None if self.next_move is None else self._describe_move(self.get_rank(self.next_move) - 1)

    def get_white_score(self, turn: chess.Color) -> float | None:
        """White's expected score, if `turn` is the side to move."""
        if self.expected_score is None or turn == chess.WHITE:
            return self.expected_score
        return 1 - self.expected_score

    def get_rank(self, move: chess.Move) -> int:
        """1 for the likeliest move."""
        try:
            return (self.legal_moves & MOVE_MASK).tolist().index(encode_move(move)) + 1
        except ValueError:
            raise DataError(f"{move} is not a legal move in this position.") from None

    def get_probability(self, move: chess.Move) -> float:
        return float(self.probabilities[self.get_rank(move) - 1])
