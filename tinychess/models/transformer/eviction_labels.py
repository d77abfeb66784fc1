"""The labels of `loss.eviction`."""

import numpy as np

from tinychess.rules.moves import CAPTURE, KING, PAWN, PIECE_SHIFT
from tinychess.utils.jit import jit

_START_SQUARES = np.array([*range(16), *range(48, 64)])  # register i stands for the piece that starts on the i-th
_NO_PIECE = -1


@jit
def list_superseded_moves(annotated_moves: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return (moves, 2): the previous move of the piece that moves, and of the piece that it captures or else -1.

    A piece that has not moved has its register, and a game's moves are numbered after the registers. Castling does not
    count as a move of the rook.
    """
    superseded_moves = np.empty((len(annotated_moves), 2), np.int64)
    last_moves = np.empty(64, np.int64)  # of the piece on each square
    for game_index in range(len(offsets) - 1):
        for square in range(64):
            last_moves[square] = _NO_PIECE
        for register_index, square in enumerate(_START_SQUARES):
            last_moves[square] = register_index
        for move_index in range(offsets[game_index], offsets[game_index + 1]):
            move = annotated_moves[move_index]
            source = move & 63
            target = move >> 6 & 63
            piece_type = (move >> PIECE_SHIFT & 15) % 6 + 1
            is_en_passant = piece_type == PAWN and move & CAPTURE and last_moves[target] == _NO_PIECE
            captured_square = source // 8 * 8 + target % 8 if is_en_passant else target
            superseded_moves[move_index, 0] = last_moves[source]
            superseded_moves[move_index, 1] = last_moves[captured_square]
            last_moves[source] = _NO_PIECE
            last_moves[captured_square] = _NO_PIECE
            last_moves[target] = len(_START_SQUARES) + move_index - offsets[game_index]
            if piece_type == KING and abs(target - source) == 2:
                rook_square = source + 3 if target > source else source - 4
                last_moves[(source + target) // 2] = last_moves[rook_square]
                last_moves[rook_square] = _NO_PIECE
    return superseded_moves
