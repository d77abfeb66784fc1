"""The position type, attack detection, and applying a move.

`bitboard & -flag` selects without a branch: it is `bitboard` where `flag` is 1, and 0 where `flag` is 0.
"""

from typing import NamedTuple

from numba import int64

from tinychess.rules.bitboards import (
    BETWEEN,
    BISHOP_LINES,
    FILE_A,
    FILE_H,
    KING_ATTACKS,
    KNIGHT_ATTACKS,
    LIGHT_SQUARES,
    PAWN_ATTACKS,
    ROOK_LINES,
    advance_pawns,
    clear_lowest_bit,
    compute_piece_attacks,
    count_bits,
    find_lowest_square,
    get_bishop_attacks,
    get_rook_attacks,
)
from tinychess.rules.moves import BISHOP, KING, KNIGHT, PAWN, QUEEN, ROOK
from tinychess.utils.jit import jit_inner


class Position(NamedTuple):
    """Every field but `black` is a bitboard. It is immutable, so compiled code keeps it in registers."""

    pawns: int
    knights: int
    bishops: int
    rooks: int
    queens: int
    kings: int
    own: int  # the pieces of the side to move
    enemy: int
    castling: int  # the rooks that may still castle
    en_passant: int  # the square that a pawn has just skipped
    black: int  # 1 when Black is to move


def _build_back_ranks(file_mask: int) -> int:
    """Return the bitboard with the files of `file_mask` on ranks 1 and 8."""
    return int.from_bytes(bytes([file_mask, 0, 0, 0, 0, 0, 0, file_mask]), "little", signed=True)


START_POSITION = Position(
    pawns=0x00FF00000000FF00,
    knights=_build_back_ranks(0x42),
    bishops=_build_back_ranks(0x24),
    rooks=_build_back_ranks(0x81),
    queens=_build_back_ranks(0x08),
    kings=_build_back_ranks(0x10),
    own=0xFFFF,
    enemy=-(1 << 48),
    castling=_build_back_ranks(0x81),
    en_passant=0,
    black=0,
)


@jit_inner
def get_piece_type(position: Position, square: int) -> int:
    """Return the piece type on `square`, or 0 if it is empty."""
    return (
        (position.pawns >> square & 1) * PAWN
        + (position.knights >> square & 1) * KNIGHT
        + (position.bishops >> square & 1) * BISHOP
        + (position.rooks >> square & 1) * ROOK
        + (position.queens >> square & 1) * QUEEN
        + (position.kings >> square & 1) * KING
    )


@jit_inner
def find_own_king(position: Position) -> int:
    return find_lowest_square(position.kings & position.own)


@jit_inner
def get_pieces_of_type(position: Position, piece_type: int) -> int:
    """Return both sides' pieces of `piece_type`."""
    return (
        position.pawns & -(piece_type == PAWN)
        | position.knights & -(piece_type == KNIGHT)
        | position.bishops & -(piece_type == BISHOP)
        | position.rooks & -(piece_type == ROOK)
        | position.queens & -(piece_type == QUEEN)
        | position.kings & -(piece_type == KING)
    )


@jit_inner
def get_attacks_from(position: Position, source: int, square: int) -> int:
    """Return what the own piece on `source` would attack from `square`. Computing every type avoids a branch."""
    occupied = position.own | position.enemy
    return (
        PAWN_ATTACKS[position.black & 1, square] & -(position.pawns >> source & 1)
        | KNIGHT_ATTACKS[square] & -(position.knights >> source & 1)
        | KING_ATTACKS[square] & -(position.kings >> source & 1)
        | get_rook_attacks(square, occupied) & -((position.rooks | position.queens) >> source & 1)
        | get_bishop_attacks(square, occupied) & -((position.bishops | position.queens) >> source & 1)
    )


@jit_inner
def find_attackers(position: Position, square: int, occupied: int) -> int:
    """Return the enemy pieces that attack `square`, with `occupied` as the blockers."""
    return position.enemy & (
        PAWN_ATTACKS[position.black & 1, square] & position.pawns
        | KNIGHT_ATTACKS[square] & position.knights
        | KING_ATTACKS[square] & position.kings
        | get_rook_attacks(square, occupied) & (position.rooks | position.queens)
        | get_bishop_attacks(square, occupied) & (position.bishops | position.queens)
    )


@jit_inner
def find_attacked_squares(position: Position, occupied: int) -> int:
    """Return all squares that the enemy attacks, with `occupied` as the blockers."""
    pawns = position.pawns & position.enemy
    knights = position.knights & position.enemy
    orthogonal_sliders = (position.rooks | position.queens) & position.enemy
    diagonal_sliders = (position.bishops | position.queens) & position.enemy
    attacks = advance_pawns((pawns & ~FILE_A) >> 1 | (pawns & ~FILE_H) << 1, 1 - position.black)
    attacks |= KING_ATTACKS[find_lowest_square(position.kings & position.enemy)]
    return attacks | compute_piece_attacks(orthogonal_sliders, diagonal_sliders, knights, ~occupied)


@jit_inner
def find_checkers(position: Position) -> int:
    return find_attackers(position, find_own_king(position), position.own | position.enemy)


@jit_inner
def find_king_blockers(position: Position) -> int:
    """Return the pieces of either side that are the only piece between the own king and an enemy slider."""
    king = find_own_king(position)
    sliders = ROOK_LINES[king] & (position.rooks | position.queens)
    sliders |= BISHOP_LINES[king] & (position.bishops | position.queens)
    sliders &= position.enemy
    blockers = 0
    while sliders:
        pieces_between = BETWEEN[king, find_lowest_square(sliders)] & (position.own | position.enemy)
        blockers |= pieces_between & -(clear_lowest_bit(pieces_between) == 0)
        sliders = clear_lowest_bit(sliders)
    return blockers


@jit_inner
def find_pinned_pieces(position: Position) -> int:
    return find_king_blockers(position) & position.own


@jit_inner
def switch_turn(position: Position) -> Position:
    """Return the same pieces with the other side to move."""
    return Position(
        position.pawns,
        position.knights,
        position.bishops,
        position.rooks,
        position.queens,
        position.kings,
        position.enemy,
        position.own,
        position.castling,
        0,
        1 - position.black,
    )


@jit_inner
def is_castling(position: Position, move: int) -> bool:
    return position.kings >> (move & 63) & 1 != 0 and abs((move & 63) - (move >> 6 & 63)) == 2


@jit_inner
def is_en_passant(position: Position, move: int) -> bool:
    return position.pawns >> (move & 63) & position.en_passant >> (move >> 6 & 63) & 1 != 0


@jit_inner
def is_capture(position: Position, move: int) -> bool:
    return position.enemy >> (move >> 6 & 63) & 1 != 0 or is_en_passant(position, move)


@jit_inner
def apply_move(position: Position, move: int) -> Position:
    """Return the position after a pseudo-legal `move`. Only rare moves branch, because a misprediction is slow."""
    source = move & 63
    target = move >> 6 & 63
    promotion = move >> 12 & 7
    target_mask = 1 << target
    cleared_mask = 1 << source | target_mask
    rook_target_mask = 0
    is_pawn = position.pawns >> source & 1
    is_king = position.kings >> source & 1
    # Each is 1 if a piece of that type ends on `target`.
    pawn_bit = is_pawn
    knight_bit = position.knights >> source & 1
    bishop_bit = position.bishops >> source & 1
    rook_bit = position.rooks >> source & 1
    queen_bit = position.queens >> source & 1
    if promotion | is_pawn << target & position.en_passant | is_king & (abs(source - target) == 2):
        if promotion:
            pawn_bit = 0
            knight_bit = int64(promotion == KNIGHT)
            bishop_bit = int64(promotion == BISHOP)
            rook_bit = int64(promotion == ROOK)
            queen_bit = int64(promotion == QUEEN)
        elif is_pawn:  # en passant
            cleared_mask |= 1 << (target ^ 8)
        else:  # castling
            cleared_mask |= 1 << (source + 3 if target > source else source - 4)
            rook_target_mask = 1 << ((source + target) >> 1)
    unchanged_mask = ~cleared_mask
    return Position(
        position.pawns & unchanged_mask | pawn_bit << target,
        position.knights & unchanged_mask | knight_bit << target,
        position.bishops & unchanged_mask | bishop_bit << target,
        position.rooks & unchanged_mask | rook_bit << target | rook_target_mask,
        position.queens & unchanged_mask | queen_bit << target,
        position.kings & unchanged_mask | is_king << target,
        position.enemy & unchanged_mask,
        position.own & unchanged_mask | target_mask | rook_target_mask,
        position.castling & unchanged_mask & ~(0xFF * is_king << 56 * position.black),
        (is_pawn & (source ^ target == 16)) << (target ^ 8),
        1 - position.black,
    )


@jit_inner
def is_insufficient_material(position: Position) -> bool:
    if position.pawns | position.rooks | position.queens:
        return False
    if position.knights:
        return count_bits(position.knights | position.bishops) == 1
    return position.bishops & LIGHT_SQUARES == 0 or position.bishops & ~LIGHT_SQUARES == 0
