"""Tactical labels from a search of one exchange or one mate, so that generated games also have best moves."""

import numpy as np

from tinychess.rules.bitboards import clear_lowest_bit, count_bits, find_lowest_square
from tinychess.rules.movegen import count_legal_moves, find_promoting_pawns, is_checkmate
from tinychess.rules.moves import KING, KNIGHT, PAWN, QUEEN
from tinychess.rules.position import (
    Position,
    apply_move,
    find_attacked_squares,
    find_attackers,
    find_checkers,
    find_king_blockers,
    find_own_king,
    get_attacks_from,
    get_piece_type,
    get_pieces_of_type,
    is_en_passant,
    switch_turn,
)
from tinychess.utils.jit import jit_inner

_PIECE_VALUES = np.array([0, 1, 3, 3, 5, 9, 100])  # by piece type, in pawns
_MATE_VALUE = 1000


@jit_inner
def _find_least_valuable_piece(position: Position, pieces: int) -> int:
    for pieces_of_type in (position.pawns, position.knights, position.bishops, position.rooks, position.queens):
        if pieces & pieces_of_type:
            return find_lowest_square(pieces & pieces_of_type)
    return find_lowest_square(pieces)


@jit_inner
def _evaluate_exchange(position: Position, square: int) -> int:
    """Static exchange evaluation: what the side to move wins on `square` if each side may stop. Pins are ignored."""
    occupied = position.own | position.enemy
    victim_value = _PIECE_VALUES[get_piece_type(position, square)]
    # `balance`, `alpha` and `beta` are from the view of the side that captures next.
    balance = 0
    alpha = 0
    beta = _MATE_VALUE
    sign = 1
    while alpha < beta:
        position = switch_turn(position)
        attackers = find_attackers(position, square, occupied) & occupied
        if not attackers:
            return sign * alpha
        attacker = _find_least_valuable_piece(position, attackers)
        balance = -(balance + victim_value)
        victim_value = _PIECE_VALUES[get_piece_type(position, attacker)]
        occupied ^= 1 << attacker
        alpha, beta = max(-beta, balance), -alpha
        sign = -sign
    return sign * beta


@jit_inner
def _compute_material_gain(position: Position, move: int) -> int:
    promotion_gain = _PIECE_VALUES[move >> 12] - 1 if move >> 12 else 0
    return _PIECE_VALUES[get_piece_type(position, move >> 6 & 63)] + is_en_passant(position, move) + promotion_gain


@jit_inner
def _compute_material_balance(position: Position) -> int:
    """Return the material advantage of the side to move, in pawns."""
    balance = 0
    for piece_type in range(PAWN, KING):
        pieces = get_pieces_of_type(position, piece_type)
        balance += _PIECE_VALUES[piece_type] * (count_bits(pieces & position.own) - count_bits(pieces & position.enemy))
    return balance


@jit_inner
def _evaluate_move(position: Position, move: int, reply_targets: np.ndarray, scratch: np.ndarray) -> int:
    """Return the material that `move` wins, minus the material that the best reply wins, in pawns."""
    next_position = apply_move(position, move)
    if count_legal_moves(next_position, reply_targets) == 0:
        return _MATE_VALUE if find_checkers(next_position) else _compute_material_balance(next_position)
    own_view = switch_turn(next_position)
    king = find_own_king(own_view)
    promoting_pawns = find_promoting_pawns(next_position)
    # A reply gives check only from a square where its piece type attacks the king, by discovery, or as a special move.
    special_sources = find_king_blockers(own_view) | promoting_pawns
    special_sources |= next_position.kings & -(next_position.castling != 0)
    special_sources |= next_position.pawns & -(next_position.en_passant != 0)
    loss = 0
    pieces = next_position.own
    while pieces:
        source = find_lowest_square(pieces)
        pieces = clear_lowest_bit(pieces)
        targets = reply_targets[source] & (get_attacks_from(own_view, source, king) | -(special_sources >> source & 1))
        while targets:
            target = find_lowest_square(targets)
            targets = clear_lowest_bit(targets)
            for promotion in range(KNIGHT, QUEEN + 1) if promoting_pawns >> source & 1 else range(1):
                reply = source | target << 6 | promotion << 12
                after_reply = apply_move(next_position, reply)
                if is_checkmate(after_reply, scratch):
                    return -_MATE_VALUE
                if promotion:
                    reply_gain = _compute_material_gain(next_position, reply) - _evaluate_exchange(after_reply, target)
                    loss = max(loss, reply_gain)
    # Attacked pieces count even if `move` gives check, which would only delay the loss.
    attacked_squares = find_attacked_squares(own_view, next_position.own | next_position.enemy)
    attacked_pieces = next_position.enemy & ~next_position.kings & attacked_squares
    while attacked_pieces:
        loss = max(loss, _evaluate_exchange(next_position, find_lowest_square(attacked_pieces)))
        attacked_pieces = clear_lowest_bit(attacked_pieces)
    return _compute_material_gain(position, move) - loss


@jit_inner
def _update_best_moves(best_move_masks: np.ndarray, criterion: int, move: int, value: int, best_value: int) -> None:
    if value > best_value:
        for square in range(64):
            best_move_masks[criterion, square] = 0
    best_move_masks[criterion, move & 63] |= (value >= best_value) << (move >> 6 & 63)


@jit_inner
def mark_best_moves(
    position: Position,
    legal_moves: np.ndarray,
    reply_targets: np.ndarray,
    scratch: np.ndarray,
    best_move_masks: np.ndarray,
) -> None:
    """Fill `best_move_masks`, (2, 64 sources), with the best moves' targets: by material, and by mates in one alone."""
    best_value = -2 * _MATE_VALUE
    for move in legal_moves:
        value = _evaluate_move(position, move, reply_targets, scratch)
        _update_best_moves(best_move_masks, 0, move, value, best_value)
        _update_best_moves(best_move_masks, 1, move, int(value / _MATE_VALUE), int(best_value / _MATE_VALUE))
        best_value = max(best_value, value)
