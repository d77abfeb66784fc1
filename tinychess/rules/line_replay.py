"""Replay of one line of moves from any position."""

import numpy as np
from numba import int64

from tinychess.rules.movegen import allocate_move_buffer, annotate_move, append_legal_moves
from tinychess.rules.position import Position, apply_move
from tinychess.utils.jit import jit

# A set-up position need not be reachable. 16 pieces have at most 27 moves each, and the generator overruns by 32.
_MAX_WRITTEN_MOVE_COUNT = 16 * 27 + 32


@jit
def replay_line(fields: np.ndarray, moves: np.ndarray, first_ply: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the annotated `moves`, the annotated legal moves at each ply from `first_ply` on, and their offsets.

    `fields` holds those of a valid Position. The annotated `moves` end before the first illegal one.
    """
    pawns, knights, bishops, rooks, queens, kings, own, enemy, castling, en_passant, black = fields
    position = Position(pawns, knights, bishops, rooks, queens, kings, own, enemy, castling, en_passant, black)
    position_count = len(moves) + 1 - first_ply
    annotated_moves = np.empty(len(moves), np.int32)
    legal_moves = np.empty(position_count * _MAX_WRITTEN_MOVE_COUNT, np.int32)
    offsets = np.zeros(position_count + 1, np.int64)
    scratch = allocate_move_buffer()
    start = int64(0)
    legal_ply_count = 0
    for ply in range(len(moves) + 1):
        end = append_legal_moves(position, scratch, legal_moves, start)
        played_move = int64(moves[ply]) if ply < len(moves) else -1
        for index in range(start, end):
            is_played = legal_moves[index] == played_move
            if is_played or ply >= first_ply:
                legal_moves[index] = annotate_move(position, int64(legal_moves[index]), scratch)
            if is_played:
                annotated_moves[ply] = legal_moves[index]
                legal_ply_count += 1
        if ply >= first_ply:
            offsets[ply - first_ply + 1] = end
            start = end
        if legal_ply_count == ply:
            break
        position = apply_move(position, played_move)
    return annotated_moves[:legal_ply_count], legal_moves[:start].copy(), offsets
