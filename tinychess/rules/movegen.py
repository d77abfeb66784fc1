"""Legal move generation, and the annotation of a move for the notations."""

import numpy as np
from numba import int64, uint64

from tinychess.rules.bitboards import (
    BETWEEN,
    CAN_COMPRESS,
    KING_ATTACKS,
    KNIGHT_ATTACKS,
    PAWN_ATTACKS,
    PAWN_STEPS,
    RAY_THROUGH,
    advance_pawns,
    clear_lowest_bit,
    count_bits,
    find_lowest_square,
    get_bishop_attacks,
    get_rook_attacks,
    write_squares,
)
from tinychess.rules.moves import (
    CAPTURE,
    CHECK,
    DISAMBIGUATE_FILE,
    DISAMBIGUATE_RANK,
    KNIGHT,
    MATE,
    MAX_MOVES,
    PIECE_SHIFT,
    QUEEN,
)
from tinychess.rules.position import (
    Position,
    apply_move,
    find_attacked_squares,
    find_attackers,
    find_checkers,
    find_own_king,
    find_pinned_pieces,
    get_attacks_from,
    get_piece_type,
    get_pieces_of_type,
    is_capture,
    switch_turn,
)
from tinychess.utils.jit import jit, jit_inner

_TARGETS_OFFSET = MAX_MOVES  # a move buffer ends with one bitboard for each square


@jit_inner
def _find_pawn_steps(position: Position, pawns: int) -> tuple[int, int]:
    """Return the squares that the own `pawns` reach by a single step, and by a double step."""
    empty = ~(position.own | position.enemy)
    single_steps = advance_pawns(pawns, position.black) & empty
    double_steps = advance_pawns(single_steps & 0xFF0000 << 24 * position.black, position.black) & empty
    return single_steps, double_steps


@jit_inner
def find_pseudo_legal_targets(position: Position, source: int) -> int:
    """Return the targets of the own piece on `source`, without castling and ignoring the king's safety."""
    attacks = get_attacks_from(position, source, source)
    single_steps, double_steps = _find_pawn_steps(position, 1 << source)
    if position.pawns >> source & 1:
        return single_steps | double_steps | attacks & (position.enemy | position.en_passant)
    return attacks & ~position.own


@jit_inner
def find_pseudo_legal_sources(position: Position, target: int) -> int:
    """Return the own pieces whose `find_pseudo_legal_targets` include `target`."""
    occupied = position.own | position.enemy
    enemy_black = ~position.black & 1
    step_sources = PAWN_STEPS[enemy_black, 0, target]
    double_step_source = PAWN_STEPS[enemy_black, 1, target] & 0xFF00 << 40 * position.black
    step_sources |= double_step_source & -(step_sources & occupied == 0)
    attackers = find_attackers(switch_turn(position), target, occupied)
    attackers &= ~position.pawns | -((position.enemy | position.en_passant) >> target & 1)
    stepping_pawns = step_sources & position.pawns & position.own & -(~occupied >> target & 1)
    return (attackers | stepping_pawns) & -(~position.own >> target & 1)


@jit_inner
def is_king_safe_after(position: Position, move: int) -> bool:
    return find_checkers(switch_turn(apply_move(position, move))) == 0


@jit_inner
def find_unsafe_squares(position: Position) -> int:
    """Return the squares that the enemy attacks, also through the own king."""
    return find_attacked_squares(position, (position.own | position.enemy) & ~(position.kings & position.own))


@jit_inner
def find_king_targets(position: Position, unsafe_squares: int) -> int:
    """Return the king's legal targets, castling included."""
    king = find_own_king(position)
    targets = KING_ATTACKS[king] & ~position.own & ~unsafe_squares
    if position.castling & position.own:
        # Shift the king's rank to rank 1, where the masks below apply.
        rooks = (position.castling & position.own) >> (king - 4)
        occupied = (position.own | position.enemy) >> (king - 4)
        unsafe = unsafe_squares >> (king - 4)
        targets |= int64((~rooks & 0x80 | occupied & 0x60 | unsafe & 0x70) == 0) << (king + 2)
        targets |= int64((~rooks & 0x01 | occupied & 0x0E | unsafe & 0x1C) == 0) << (king - 2)
    return targets


@jit_inner
def find_check_evasion_squares(position: Position, checkers: int) -> int:
    """Return the allowed targets of pieces other than the king: all, the line of one check, or none in double check."""
    if not checkers:
        return -1
    if clear_lowest_bit(checkers):
        return 0
    return checkers | BETWEEN[find_own_king(position), find_lowest_square(checkers)]


@jit_inner
def write_legal_targets(position: Position, targets: np.ndarray) -> None:
    """Write to `targets[square]` the bitboard of the legal targets of the piece on that square."""
    king = find_own_king(position)
    occupied = position.own | position.enemy
    pinned_pieces = find_pinned_pieces(position)
    unsafe_squares = find_unsafe_squares(position)
    allowed = find_check_evasion_squares(position, find_checkers(position)) if unsafe_squares >> king & 1 else -1
    allowed &= ~position.own
    pawns = position.pawns & position.own
    knights = position.knights & position.own
    black = position.black & 1
    single_steps, double_steps = _find_pawn_steps(position, pawns)
    for source in range(64):  # vectorized over all squares, which is faster than iterating over the pieces
        steps = PAWN_STEPS[black, 0, source] & single_steps | PAWN_STEPS[black, 1, source] & double_steps
        pawn_targets = (steps | PAWN_ATTACKS[black, source] & position.enemy) & -(pawns >> source & 1)
        targets[source] = (pawn_targets | KNIGHT_ATTACKS[source] & -(knights >> source & 1)) & allowed
    pieces = (position.rooks | position.queens) & position.own
    while pieces:
        source = find_lowest_square(pieces)
        pieces = clear_lowest_bit(pieces)
        targets[source] = get_rook_attacks(source, occupied) & allowed
    pieces = (position.bishops | position.queens) & position.own
    while pieces:
        source = find_lowest_square(pieces)
        pieces = clear_lowest_bit(pieces)
        targets[source] |= get_bishop_attacks(source, occupied) & allowed
    targets[king] = find_king_targets(position, unsafe_squares)
    while pinned_pieces:
        source = find_lowest_square(pinned_pieces)
        pinned_pieces = clear_lowest_bit(pinned_pieces)
        targets[source] &= RAY_THROUGH[king, source]
    en_passant_square = find_lowest_square(position.en_passant)
    pieces = PAWN_ATTACKS[1 - black, en_passant_square & 63] & pawns & -(position.en_passant != 0)
    while pieces:  # en passant empties two squares, which the pin detection does not cover
        source = find_lowest_square(pieces)
        pieces = clear_lowest_bit(pieces)
        targets[source] |= position.en_passant * is_king_safe_after(position, source | en_passant_square << 6)


@jit_inner
def find_promoting_pawns(position: Position) -> int:
    """Return the own pawns whose every move is a promotion."""
    return position.pawns & position.own & 0xFF00 << 40 * (1 - position.black)


@jit_inner
def _write_piece_moves(source: int, targets: int, moves: np.ndarray, offset: int) -> None:
    """Write up to 32 values from `moves[offset]`. Writing past the last move is faster than testing for it."""
    if CAN_COMPRESS:
        write_squares(moves, offset, targets, 6, source)
        return
    while True:
        for index in range(8):
            moves[uint64(offset + index)] = source | find_lowest_square(targets) << 6
            targets = clear_lowest_bit(targets)
        if not targets:
            return
        offset += 8


@jit_inner
def append_legal_moves(position: Position, targets: np.ndarray, moves: np.ndarray, offset: int) -> int:
    """Write the legal moves from `moves[offset]`, ordered by source and then target, and return the end offset."""
    write_legal_targets(position, targets)
    pieces = position.own
    promoting_pawns = find_promoting_pawns(position)
    while pieces:
        source = find_lowest_square(pieces)
        pieces = clear_lowest_bit(pieces)
        piece_targets = targets[source]
        if promoting_pawns and promoting_pawns >> source & 1:
            while piece_targets:
                for promotion in range(KNIGHT, QUEEN + 1):
                    moves[offset] = source | find_lowest_square(piece_targets) << 6 | promotion << 12
                    offset += 1
                piece_targets = clear_lowest_bit(piece_targets)
        else:
            _write_piece_moves(source, piece_targets, moves, offset)
            offset += count_bits(piece_targets)
    return offset


@jit_inner
def write_legal_moves(position: Position, move_buffer: np.ndarray) -> int:
    """Write the legal moves to a buffer from `allocate_move_buffer`, and return their count."""
    return append_legal_moves(position, move_buffer[_TARGETS_OFFSET:], move_buffer, int64(0))


@jit_inner
def count_legal_moves(position: Position, targets: np.ndarray) -> int:
    """Return the number of legal moves. `targets` is filled as by `write_legal_targets`."""
    write_legal_targets(position, targets)
    promoting_pawns = find_promoting_pawns(position)
    move_count = 0
    for source in range(64):
        move_count += count_bits(targets[source]) << 2 * (promoting_pawns >> source & 1)  # four promotions a target
    return move_count


@jit_inner
def select_legal_move(position: Position, targets: np.ndarray, move_index: int) -> int:
    """Return the move at `move_index` in the order of `append_legal_moves`, given the position's legal `targets`."""
    pieces = position.own
    promoting_pawns = find_promoting_pawns(position)
    while True:
        source = find_lowest_square(pieces)
        pieces = clear_lowest_bit(pieces)
        piece_targets = targets[source]
        is_promotion = promoting_pawns >> source & 1
        piece_move_count = count_bits(piece_targets) << 2 * is_promotion
        if move_index < piece_move_count:
            break
        move_index -= piece_move_count
    target_index = move_index >> 2 * is_promotion
    for skipped_count in range(7):  # a fixed trip count avoids a misprediction in the common case
        piece_targets &= piece_targets - (skipped_count < target_index)
    for _ in range(7, target_index):
        piece_targets = clear_lowest_bit(piece_targets)
    return source | find_lowest_square(piece_targets) << 6 | is_promotion * (KNIGHT + (move_index & 3)) << 12


@jit_inner
def is_checkmate(position: Position, scratch: np.ndarray) -> bool:
    return (
        find_checkers(position) != 0
        and find_king_targets(position, find_unsafe_squares(position)) == 0
        and count_legal_moves(position, scratch) == 0
    )


@jit_inner
def annotate_move(position: Position, move: int, scratch: np.ndarray) -> int:
    """Return a legal `move` with its piece and marks (see `rules.moves`). `scratch` is a move buffer."""
    source = move & 63
    target = move >> 6 & 63
    piece_type = get_piece_type(position, source)
    next_position = apply_move(position, move)
    annotated_move = move | (piece_type - 1 + 6 * position.black) << PIECE_SHIFT | CAPTURE * is_capture(position, move)
    if find_checkers(next_position):
        annotated_move |= CHECK | MATE * is_checkmate(next_position, scratch)
    other_sources = get_attacks_from(position, source, target) & get_pieces_of_type(position, piece_type)
    other_sources &= position.own & ~(position.pawns | 1 << source)
    is_ambiguous = shares_file = shares_rank = False
    while other_sources:
        other_source = find_lowest_square(other_sources)
        other_sources = clear_lowest_bit(other_sources)
        if is_king_safe_after(position, other_source | target << 6):
            is_ambiguous = True
            shares_file |= other_source & 7 == source & 7
            shares_rank |= other_source >> 3 == source >> 3
    needs_file = shares_rank or (is_ambiguous and not shares_file)
    return annotated_move | DISAMBIGUATE_FILE * needs_file | DISAMBIGUATE_RANK * shares_file


@jit
def allocate_move_buffer() -> np.ndarray:
    return np.empty(_TARGETS_OFFSET + 64, np.int64)


@jit
def count_perft_nodes(root: Position, depth: int) -> int:
    """Count the move sequences of `depth` plies: perft, the standard test of a move generator."""
    moves = allocate_move_buffer()
    node_count = 0
    stack = [(root, int64(depth))]
    while stack:
        position, remaining_depth = stack.pop()
        move_count = write_legal_moves(position, moves)
        if remaining_depth == 1:
            node_count += move_count
        else:
            for index in range(move_count):
                stack.append((apply_move(position, moves[index]), remaining_depth - 1))
    return node_count
