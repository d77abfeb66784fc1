"""Training labels that the rules give for a position, and the sampling of the positions to label."""

from typing import NamedTuple

import numpy as np

from tinychess.games.games import Games, Positions
from tinychess.labels.tactics import mark_best_moves
from tinychess.rules import situations
from tinychess.rules.movegen import (
    allocate_move_buffer,
    find_check_evasion_squares,
    find_promoting_pawns,
    find_unsafe_squares,
    write_legal_moves,
    write_legal_targets,
)
from tinychess.rules.position import (
    START_POSITION,
    Position,
    find_attacked_squares,
    find_checkers,
    find_pinned_pieces,
    get_piece_type,
    switch_turn,
)
from tinychess.rules.replay import replay_to_position
from tinychess.utils.jit import jit, jit_inner

PIECE_CLASS_COUNT = 15  # empty, 12 pieces, and each side's rook that may still castle
SQUARE_MAP_COUNT = 4  # squares that the enemy attacks, that the side to move attacks, that evade a check; pinned pieces
_FIRST_CASTLING_ROOK = 13

# The sampling weight that each situation adds to an ordinary position's weight of 1, at an emphasis of 1.
_SITUATION_WEIGHTS = {
    situations.IN_CHECK: 3.0,
    situations.DOUBLE_CHECK: 30.0,
    situations.PIN: 1.5,
    situations.CASTLING_ALLOWED: 0.5,
    situations.CASTLING_RIGHTS_LOST: 1.0,
    situations.CASTLING_OUT_OF_CHECK: 3.0,
    situations.CASTLING_THROUGH_CHECK: 3.0,
    situations.CASTLING_INTO_CHECK: 5.0,
    situations.EN_PASSANT_ALLOWED: 3.0,
    situations.EN_PASSANT_PINNED: 50.0,
}
_SITUATION_MASKS = np.arange(1 << len(situations.SITUATIONS))
_WEIGHTS_BY_MASK = np.asarray(
    sum(np.where(_SITUATION_MASKS & bit, weight, 0.0) for bit, weight in _SITUATION_WEIGHTS.items())
)


class PositionLabels(NamedTuple):
    legal_targets: np.ndarray  # int64 (positions, 64): for each source square, a bitboard of its legal targets
    best_move_masks: np.ndarray  # int64 (positions, 2 or 0, 64): likewise, the best moves by material and by mates
    promoting_pawns: np.ndarray  # int64 (positions,): a bitboard of the pawns whose moves, if they have any, promote
    pieces: np.ndarray  # uint8 (positions, 64): piece classes
    square_maps: np.ndarray  # int64 (positions, SQUARE_MAP_COUNT): bitboards


@jit_inner
def _flip_ranks(bitboard: int) -> int:
    flipped = 0
    for rank in range(8):
        flipped |= (bitboard >> 8 * rank & 255) << 8 * (7 - rank)
    return flipped


@jit_inner
def _flip_colors(position: Position) -> Position:
    """Return `position` with the ranks reversed and the colours swapped."""
    return Position(
        _flip_ranks(position.pawns),
        _flip_ranks(position.knights),
        _flip_ranks(position.bishops),
        _flip_ranks(position.rooks),
        _flip_ranks(position.queens),
        _flip_ranks(position.kings),
        _flip_ranks(position.own),
        _flip_ranks(position.enemy),
        _flip_ranks(position.castling),
        _flip_ranks(position.en_passant),
        1 - position.black,
    )


@jit
def _fill_labels(
    moves: np.ndarray,
    offsets: np.ndarray,
    game_indices: np.ndarray,
    plies: np.ndarray,
    is_flipped: np.ndarray,
    labels: PositionLabels,
) -> None:
    move_buffer = allocate_move_buffer()
    reply_targets = allocate_move_buffer()
    scratch = allocate_move_buffer()
    unflipped = START_POSITION
    for index in range(len(game_indices)):
        unflipped = replay_to_position(unflipped, moves, offsets, game_indices, plies, index)
        position = _flip_colors(unflipped) if is_flipped[game_indices[index]] else unflipped
        write_legal_targets(position, labels.legal_targets[index])
        labels.promoting_pawns[index] = find_promoting_pawns(position)
        if labels.best_move_masks.shape[1]:
            legal_moves = move_buffer[: write_legal_moves(position, move_buffer)]
            mark_best_moves(position, legal_moves, reply_targets, scratch, labels.best_move_masks[index])
        black_pieces = position.own if position.black else position.enemy
        for square in range(64):
            is_black = black_pieces >> square & 1
            piece_class = get_piece_type(position, square) + 6 * is_black
            can_castle = position.castling >> square & 1
            labels.pieces[index, square] = _FIRST_CASTLING_ROOK + is_black if can_castle else piece_class
        checkers = find_checkers(position)
        labels.square_maps[index, 0] = find_unsafe_squares(position)
        labels.square_maps[index, 1] = find_attacked_squares(switch_turn(position), position.own | position.enemy)
        labels.square_maps[index, 2] = find_check_evasion_squares(position, checkers) if checkers else 0
        labels.square_maps[index, 3] = find_pinned_pieces(position)


def compute_position_labels(
    positions: Positions, with_tactics: bool = False, is_flipped: np.ndarray | None = None
) -> PositionLabels:
    """Label `positions`. `best_move_masks` is empty unless `with_tactics` is set.

    `is_flipped` says for each game whether to label it with the colours swapped.
    """
    games = positions.games
    position_count = len(positions)
    if is_flipped is None:
        is_flipped = np.zeros(len(games), bool)
    labels = PositionLabels(
        legal_targets=np.zeros((position_count, 64), np.int64),
        best_move_masks=np.zeros((position_count, 2 if with_tactics else 0, 64), np.int64),
        promoting_pawns=np.zeros(position_count, np.int64),
        pieces=np.zeros((position_count, 64), np.uint8),
        square_maps=np.zeros((position_count, SQUARE_MAP_COUNT), np.int64),
    )
    _fill_labels(games.moves, games.offsets, positions.game_indices, positions.plies, is_flipped, labels)
    return labels


def compute_sampling_weights(games: Games, emphasis: np.ndarray) -> np.ndarray:
    """Return a weight for each of `games.list_positions()`: 1 for an ordinary position, 0 with no legal move.

    `emphasis` says for each game how strongly to favour checks, pins, castling and en passant.
    """
    summary = games.position_summary
    weights = 1 + np.repeat(emphasis, games.lengths + 1) * _WEIGHTS_BY_MASK[summary.situations]
    return np.where(summary.legal_move_counts > 0, weights, 0.0)


def sample_positions(
    games: Games, positions_per_game: int, weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return sorted indices into `games.list_positions()`, `positions_per_game` for each game, sampled by `weights`."""
    cumulative_weights = np.cumsum(weights)
    game_ends = cumulative_weights[games.offsets[1:] + np.arange(len(games))]
    game_starts = np.append(0, game_ends[:-1])
    # Systematic sampling: evenly spaced quantiles with one random offset a game.
    quantiles = (np.arange(positions_per_game) + rng.uniform(0.001, 0.999, (len(games), 1))) / positions_per_game
    points = game_starts[:, None] + quantiles * (game_ends - game_starts)[:, None]
    return np.searchsorted(cumulative_weights, points.ravel())
