"""Unlimited games from random players. Game n of a seed is always the same, however the games are batched.

Generated games are split by a hash of their first five moves, so no held-out position from ply 5 on has a history
that a generated training game begins with.
"""

import numpy as np
from numba import int64

from tinychess.games.games import SPLITS, Games, Split
from tinychess.games.settings import UNIFORM_STYLE, MoveWeights
from tinychess.rules.bitboards import PAWN_ATTACKS, clear_lowest_bit, find_lowest_square
from tinychess.rules.hashing import GOLDEN_RATIO, hash_span, hash_to_fraction, update_hash
from tinychess.rules.movegen import allocate_move_buffer, count_legal_moves, select_legal_move, write_legal_moves
from tinychess.rules.moves import MAX_MOVES
from tinychess.rules.position import (
    START_POSITION,
    Position,
    apply_move,
    find_checkers,
    find_pinned_pieces,
    is_capture,
    is_castling,
    is_en_passant,
    is_insufficient_material,
)
from tinychess.utils.jit import jit, jit_inner

SPLIT_PLIES = 5
_SPLIT_BOUNDS = (0.0, 0.9, 0.95, 1.0)
_FILES_BETWEEN_KING_AND_ROOKS = 0x6E


@jit_inner
def _compute_move_weight(position: Position, move: int, style: MoveWeights) -> float:
    source_mask = 1 << (move & 63)
    next_position = apply_move(position, move)
    weight = 1.0
    if is_capture(position, move):
        weight *= style.capture
    checkers = find_checkers(next_position)
    if checkers:
        weight *= style.check
    if clear_lowest_bit(checkers):
        weight *= style.double_check
    if style.pin != 1 and find_pinned_pieces(next_position):
        weight *= style.pin
    if source_mask & position.pawns:
        allows_en_passant = next_position.en_passant and (
            PAWN_ATTACKS[position.black, find_lowest_square(next_position.en_passant)]
            & next_position.pawns
            & next_position.own
        )
        weight *= style.pawn * (style.en_passant if allows_en_passant or is_en_passant(position, move) else 1.0)
    elif is_castling(position, move):
        weight *= style.castle
    elif position.castling & position.own & ~next_position.castling:
        weight *= style.lose_castling
    elif position.castling & position.own and source_mask & _FILES_BETWEEN_KING_AND_ROOKS << 56 * position.black:
        weight *= style.develop
    return weight


@jit_inner
def _sample_weighted_move(
    position: Position,
    legal_moves: np.ndarray,
    move_count: int,
    style: MoveWeights,
    quantile: float,
    cumulative_weights: np.ndarray,
) -> int:
    total_weight = 0.0
    for index in range(move_count):
        total_weight += _compute_move_weight(position, legal_moves[index], style)
        cumulative_weights[index] = total_weight
    for index in range(move_count - 1):
        if cumulative_weights[index] > quantile * total_weight:
            return legal_moves[index]
    return legal_moves[move_count - 1]


@jit
def _play_random_games(
    stream_key: np.uint64,
    first_index: int,
    max_plies: np.ndarray,
    style: MoveWeights,
    is_uniform: bool,
    split_bounds: tuple[float, float],
    opening_moves: np.ndarray,
    opening_offsets: np.ndarray,
    moves: np.ndarray,
) -> np.ndarray:
    """Write one game for each of `max_plies` to `moves`, and return their offsets."""
    offsets = np.empty(len(max_plies) + 1, np.int64)
    offsets[0] = 0
    move_buffer = allocate_move_buffer()
    cumulative_weights = np.empty(MAX_MOVES)
    for game_index in range(len(max_plies)):
        state = update_hash(stream_key, first_index + game_index)
        offset = offsets[game_index]
        opening_length = opening_offsets[game_index + 1] - opening_offsets[game_index]
        position = START_POSITION
        ply = 0
        while ply < max(max_plies[game_index], SPLIT_PLIES):
            if ply < opening_length:
                move = int64(opening_moves[opening_offsets[game_index] + ply])
            else:
                if is_uniform:
                    move_count = count_legal_moves(position, move_buffer)
                else:
                    move_count = write_legal_moves(position, move_buffer)
                if move_count == 0 or is_insufficient_material(position):
                    break
                state = update_hash(state, ply)
                quantile = hash_to_fraction(state)
                if is_uniform:
                    move = select_legal_move(position, move_buffer, int(quantile * move_count))
                else:
                    move = _sample_weighted_move(position, move_buffer, move_count, style, quantile, cumulative_weights)
            moves[offset + ply] = move
            position = apply_move(position, move)
            ply += 1
            if ply == SPLIT_PLIES and not opening_length:
                split_fraction = hash_to_fraction(hash_span(moves, offset, offset + ply))
                if not split_bounds[0] <= split_fraction < split_bounds[1]:  # another split's opening: restart
                    position = START_POSITION
                    ply = 0
        offsets[game_index + 1] = offset + min(ply, max_plies[game_index])
    return offsets


def generate_games(
    seed: int,
    first_index: int,
    game_count: int,
    *,
    split: Split,
    max_plies: np.ndarray | int,
    style: MoveWeights = UNIFORM_STYLE,
    openings: Games | None = None,
) -> Games:
    """Generate `game_count` games of `seed`, from game `first_index` on.

    A game ends at `max_plies`, checkmate, stalemate or insufficient material. With `openings`, game i continues
    opening i, and belongs to the split that the opening came from.
    """
    ply_limits = np.broadcast_to(max_plies, game_count).astype(np.int64)
    if openings is None:
        openings = Games.from_moves(np.empty(0, np.uint16), np.zeros(game_count + 1, np.int64))
    split_index = SPLITS.index(split)
    stream_key = np.uint64((seed * len(SPLITS) + split_index) * int(GOLDEN_RATIO) % (1 << 64))
    split_bounds = _SPLIT_BOUNDS[split_index], _SPLIT_BOUNDS[split_index + 1]
    is_uniform = style == UNIFORM_STYLE
    moves = np.empty(ply_limits.sum() + SPLIT_PLIES, np.uint16)
    offsets = _play_random_games(
        stream_key, first_index, ply_limits, style, is_uniform, split_bounds, openings.moves, openings.offsets, moves
    )
    return Games.from_moves(moves[: offsets[-1]], offsets)
