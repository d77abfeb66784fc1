"""Situations: which special rules apply in a position. Training oversamples them, and the `rules` suite scores them."""

import numpy as np

from tinychess.rules.bitboards import (
    BETWEEN,
    KING_ATTACKS,
    PAWN_ATTACKS,
    RAY_THROUGH,
    clear_lowest_bit,
    find_lowest_square,
)
from tinychess.rules.movegen import find_pseudo_legal_targets, is_king_safe_after
from tinychess.rules.position import Position, find_attackers, find_checkers, find_own_king, find_pinned_pieces
from tinychess.utils.jit import jit_inner

SITUATIONS = (
    "in-check",
    "double-check",
    "pin",  # a pin forbids a move
    "king-into-attack",  # the king has a step to an attacked square
    "castling-allowed",
    "castling-rights-lost",  # king and rook are on their start squares with nothing between, but one has moved
    "castling-out-of-check",
    "castling-through-check",
    "castling-into-check",
    "en-passant-allowed",
    "en-passant-expired",  # pawns stand as for en passant, but the last move was not that double step
    "en-passant-pinned",  # the capture would expose the king, which is not in check now
    "promotion",
    "single-move",
)
(
    IN_CHECK,
    DOUBLE_CHECK,
    PIN,
    KING_INTO_ATTACK,
    CASTLING_ALLOWED,
    CASTLING_RIGHTS_LOST,
    CASTLING_OUT_OF_CHECK,
    CASTLING_THROUGH_CHECK,
    CASTLING_INTO_CHECK,
    EN_PASSANT_ALLOWED,
    EN_PASSANT_EXPIRED,
    EN_PASSANT_PINNED,
    PROMOTION,
    SINGLE_MOVE,
) = (1 << bit for bit in range(len(SITUATIONS)))


@jit_inner
def _find_castling_situations(position: Position, is_in_check: bool) -> int:
    king = find_own_king(position)
    if king != 4 + 56 * position.black:
        return 0
    occupied = position.own | position.enemy
    situations = 0
    for direction in (1, -1):
        rook = king + 3 if direction > 0 else king - 4
        if not (position.rooks & position.own) >> rook & 1 or BETWEEN[king, rook] & occupied:
            continue
        if not position.castling >> rook & 1:
            situations |= CASTLING_RIGHTS_LOST
        elif is_in_check:
            situations |= CASTLING_OUT_OF_CHECK
        elif find_attackers(position, king + direction, occupied):
            situations |= CASTLING_THROUGH_CHECK
        elif find_attackers(position, king + 2 * direction, occupied):
            situations |= CASTLING_INTO_CHECK
        else:
            situations |= CASTLING_ALLOWED
    return situations


@jit_inner
def _find_en_passant_situations(position: Position, is_in_check: bool) -> int:
    enemy_pawns = position.pawns & position.enemy & 0xFF << (32 - 8 * position.black)
    situations = 0
    while enemy_pawns:
        target = find_lowest_square(enemy_pawns) ^ 8
        enemy_pawns = clear_lowest_bit(enemy_pawns)
        if (position.own | position.enemy) >> target & 1:
            continue
        attackers = PAWN_ATTACKS[1 - position.black, target] & position.pawns & position.own
        while attackers:
            if not position.en_passant >> target & 1:
                situations |= EN_PASSANT_EXPIRED
            elif is_king_safe_after(position, find_lowest_square(attackers) | target << 6):
                situations |= EN_PASSANT_ALLOWED
            elif not is_in_check:
                situations |= EN_PASSANT_PINNED
            attackers = clear_lowest_bit(attackers)
    return situations


@jit_inner
def find_situations(position: Position, legal_moves: np.ndarray, move_count: int) -> int:
    """Return a mask whose bit i is set if SITUATIONS[i] holds. `legal_moves[:move_count]` are the legal moves."""
    king = find_own_king(position)
    checkers = find_checkers(position)
    is_in_check = checkers != 0
    situations = _find_castling_situations(position, is_in_check) | _find_en_passant_situations(position, is_in_check)
    situations |= IN_CHECK * is_in_check
    situations |= DOUBLE_CHECK * (clear_lowest_bit(checkers) != 0)
    situations |= SINGLE_MOVE * (move_count == 1)
    pinned_pieces = find_pinned_pieces(position)
    while pinned_pieces:
        source = find_lowest_square(pinned_pieces)
        pinned_pieces = clear_lowest_bit(pinned_pieces)
        situations |= PIN * (find_pseudo_legal_targets(position, source) & ~RAY_THROUGH[king, source] != 0)
    illegal_king_targets = KING_ATTACKS[king] & ~position.own
    for index in range(move_count):
        situations |= PROMOTION * (legal_moves[index] >> 12 != 0)
        if legal_moves[index] & 63 == king:
            illegal_king_targets &= ~(1 << (legal_moves[index] >> 6))
    return situations | KING_INTO_ATTACK * (illegal_king_targets != 0)
