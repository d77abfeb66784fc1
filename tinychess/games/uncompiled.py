"""Games that python-chess annotates, for callers that cannot wait for numba to compile the rules."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import cached_property

import chess
import numpy as np

from tinychess.games.games import Games, compute_offsets
from tinychess.rules.moves import (
    CAPTURE,
    CHECK,
    DISAMBIGUATE_FILE,
    DISAMBIGUATE_RANK,
    MATE,
    PIECE_SHIFT,
    format_uci,
    parse_uci,
)


def annotate_move(board: chess.Board, move: chess.Move) -> int:
    """Return a legal move with its piece and marks, as `rules.moves` encodes it."""
    san = board.san(move)
    piece_index = (board.piece_type_at(move.from_square) or 0) - 1 + (6 if board.turn == chess.BLACK else 0)
    disambiguation = san.rstrip("+#").replace("x", "")[1:-2] if san[0] in "NBRQ" else ""
    marks = {
        CAPTURE: "x" in san,
        CHECK: san[-1] in "+#",
        MATE: san[-1] == "#",
        DISAMBIGUATE_FILE: disambiguation[:1].isalpha(),
        DISAMBIGUATE_RANK: disambiguation[-1:].isdigit(),
    }
    return parse_uci(move.uci()) | piece_index << PIECE_SHIFT | sum(bit for bit, is_set in marks.items() if is_set)


def list_annotated_moves(board: chess.Board) -> np.ndarray:
    """Return the legal moves in the order of `Positions.list_legal_moves`, on which seeded sampling depends."""
    moves = sorted(board.legal_moves, key=lambda move: (move.from_square, move.to_square, move.promotion or 0))
    return np.array([annotate_move(board, move) for move in moves], np.int32)


class UncompiledGames(Games):
    """`annotated_moves`, `spelled` and `take` call no compiled code."""

    @classmethod
    def from_uci(cls, games: Iterable[Sequence[str]]) -> Games:
        """Build games from lists of UCI moves, which must be legal."""
        move_lists = list(games)
        moves = np.array([parse_uci(move) for game in move_lists for move in game], np.uint16)
        return cls.from_moves(moves, compute_offsets([len(game) for game in move_lists]))

    def take(self, game_indices: np.ndarray, max_plies: np.ndarray | int | None = None) -> Games:
        subset = super().take(game_indices, max_plies)
        return UncompiledGames(*(getattr(subset, field.name) for field in fields(subset)))

    def build_board(self, game_index: int) -> chess.Board:
        """Replay to the final position of a game. Raises ValueError at an illegal move."""
        board = chess.Board()
        for move in self.moves[self.offsets[game_index] : self.offsets[game_index + 1]].tolist():
            board.push(board.parse_uci(format_uci(move)))
        return board

    def has_only_legal_moves(self) -> bool:
        try:
            return all(all(self.build_board(index).move_stack) for index in range(len(self)))  # a null move is false
        except ValueError:
            return False

    @cached_property
    def annotated_moves(self) -> np.ndarray:
        annotated_moves = []
        for game_index in range(len(self)):
            board = chess.Board()
            for move in map(chess.Move.from_uci, self.spelled(game_index)):
                annotated_moves.append(annotate_move(board, move))
                board.push(move)
        return np.array(annotated_moves, np.int32)
