"""Batched replay. Game i is `moves[offsets[i]:offsets[i + 1]]`, and must be legal unless a function says otherwise."""

import numpy as np
from numba import int64

from tinychess.rules.movegen import allocate_move_buffer, annotate_move, append_legal_moves, write_legal_moves
from tinychess.rules.moves import MAX_MOVES
from tinychess.rules.position import START_POSITION, Position, apply_move
from tinychess.rules.situations import find_situations
from tinychess.utils.jit import jit, jit_inner

_INITIAL_MOVES_PER_POSITION = 40


@jit
def annotate_games(moves: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return every move with its piece and marks."""
    annotated_moves = np.empty(len(moves), np.int32)
    scratch = allocate_move_buffer()
    for game_index in range(len(offsets) - 1):
        position = START_POSITION
        for index in range(offsets[game_index], offsets[game_index + 1]):
            annotated_moves[index] = annotate_move(position, int64(moves[index]), scratch)
            position = apply_move(position, int64(moves[index]))
    return annotated_moves


@jit
def classify_positions(moves: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the situations and the legal move count of every position. Game i at ply t is `offsets[i] + i + t`."""
    position_count = len(moves) + len(offsets) - 1
    situations = np.empty(position_count, np.int32)
    move_counts = np.empty(position_count, np.int32)
    legal_moves = allocate_move_buffer()
    for game_index in range(len(offsets) - 1):
        position = START_POSITION
        for index in range(offsets[game_index], offsets[game_index + 1] + 1):
            move_count = write_legal_moves(position, legal_moves)
            situations[index + game_index] = find_situations(position, legal_moves, move_count)
            move_counts[index + game_index] = move_count
            if index < offsets[game_index + 1]:
                position = apply_move(position, int64(moves[index]))
    return situations, move_counts


@jit_inner
def replay_to_position(
    previous: Position, moves: np.ndarray, offsets: np.ndarray, game_indices: np.ndarray, plies: np.ndarray, index: int
) -> Position:
    """Return game `game_indices[index]` after `plies[index]` plies.

    `previous` is position `index - 1`. The replay continues from it if it is an earlier position of the same game.
    """
    can_continue = index > 0 and game_indices[index] == game_indices[index - 1] and plies[index] >= plies[index - 1]
    position = previous if can_continue else START_POSITION
    for ply in range(plies[index - 1] if can_continue else 0, plies[index]):
        position = apply_move(position, int64(moves[offsets[game_indices[index]] + ply]))
    return position


@jit_inner
def _fill_legal_moves(
    positions: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    index: int,
    annotated: bool,
    legal_moves: np.ndarray,
    legal_offsets: np.ndarray,
    scratch: np.ndarray,
) -> int:
    """Continue from position `index` while `legal_moves` has capacity, and return the first unprocessed index."""
    moves, offsets, game_indices, plies = positions
    position = START_POSITION
    for ply in range(plies[index - 1] if index else 0):
        position = apply_move(position, int64(moves[offsets[game_indices[index - 1]] + ply]))
    while index < len(game_indices) and legal_offsets[index] + MAX_MOVES <= len(legal_moves):
        position = replay_to_position(position, moves, offsets, game_indices, plies, index)
        legal_offsets[index + 1] = append_legal_moves(position, scratch, legal_moves, legal_offsets[index])
        if annotated:
            for move_index in range(legal_offsets[index], legal_offsets[index + 1]):
                legal_moves[move_index] = annotate_move(position, int64(legal_moves[move_index]), scratch)
        index += 1
    return index


@jit
def list_legal_moves(
    moves: np.ndarray, offsets: np.ndarray, game_indices: np.ndarray, plies: np.ndarray, annotated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the legal moves of game `game_indices[i]` after `plies[i]` plies, as one array and its offsets."""
    legal_moves = np.empty(len(game_indices) * _INITIAL_MOVES_PER_POSITION + MAX_MOVES, np.int32)
    legal_offsets = np.zeros(len(game_indices) + 1, np.int64)
    scratch = allocate_move_buffer()
    positions = moves, offsets, game_indices, plies
    index = int64(0)
    while True:
        index = _fill_legal_moves(positions, index, annotated, legal_moves, legal_offsets, scratch)
        if index == len(game_indices):
            return legal_moves[: legal_offsets[-1]], legal_offsets
        legal_moves = np.concatenate((legal_moves, legal_moves))


@jit
def find_first_illegal_plies(moves: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return for each game the number of plies before its first illegal move, or -1 if all of its moves are legal."""
    illegal_plies = np.empty(len(offsets) - 1, np.int64)
    legal_moves = allocate_move_buffer()
    for game_index in range(len(illegal_plies)):
        position = START_POSITION
        illegal_plies[game_index] = -1
        for index in range(offsets[game_index], offsets[game_index + 1]):
            is_legal = False
            for legal_index in range(write_legal_moves(position, legal_moves)):
                is_legal |= legal_moves[legal_index] == moves[index]
            if not is_legal:
                illegal_plies[game_index] = index - offsets[game_index]
                break
            position = apply_move(position, int64(moves[index]))
    return illegal_plies
