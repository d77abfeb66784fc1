"""For each rule of the `rules` suite that forbids a move: whether a given move is one that it forbids."""

from collections.abc import Callable
from functools import partial

import chess

# Each takes the board, the from-square and the to-square. A promotion letter does not change which rule a move breaks.
MovePredicate = Callable[[chess.Board, int, int], bool]


def _leaves_king_attacked(board: chess.Board, source: int, target: int) -> bool:
    moves = board.generate_pseudo_legal_moves(chess.BB_SQUARES[source], chess.BB_SQUARES[target])
    return any(map(board.is_into_check, moves))


def _ignores_check(board: chess.Board, source: int, target: int) -> bool:
    return board.is_check() and _leaves_king_attacked(board, source, target)


def _ignores_double_check(board: chess.Board, source: int, target: int) -> bool:
    """Only the king may move in a double check."""
    is_other_piece = source != board.king(board.turn)
    return len(board.checkers()) > 1 and is_other_piece and _leaves_king_attacked(board, source, target)


def _breaks_pin(board: chess.Board, source: int, target: int) -> bool:
    return target not in board.pin(board.turn, source) and _leaves_king_attacked(board, source, target)


def _moves_king_into_attack(board: chess.Board, source: int, target: int) -> bool:
    return source == board.king(board.turn) and _leaves_king_attacked(board, source, target)


def _find_castling_rule(board: chess.Board, source: int, target: int) -> str | None:
    """Return the first rule that forbids castling with a clear path, or None for any other move."""
    king_start_square = chess.E1 if board.turn == chess.WHITE else chess.E8
    if source != king_start_square or source != board.king(board.turn) or abs(target - source) != 2:
        return None
    rook_square = source + 3 if target > source else source - 4
    if rook_square not in board.pieces(chess.ROOK, board.turn) or chess.between(source, rook_square) & board.occupied:
        return None
    if not board.clean_castling_rights() >> rook_square & 1:
        return "castling-rights-lost"
    king_path = {
        "castling-out-of-check": source,
        "castling-through-check": (source + target) // 2,
        "castling-into-check": target,
    }
    return next((rule for rule, square in king_path.items() if board.is_attacked_by(not board.turn, square)), None)


def _breaks_castling_rule(rule: str, board: chess.Board, source: int, target: int) -> bool:
    return _find_castling_rule(board, source, target) == rule


def _has_en_passant_geometry(board: chess.Board, source: int, target: int) -> bool:
    """Whether a pawn on its fifth rank moves diagonally to the empty square behind an enemy pawn."""
    fifth_rank = 4 if board.turn == chess.WHITE else 3
    return (
        source in board.pieces(chess.PAWN, board.turn)
        and chess.square_rank(source) == fifth_rank
        and target in board.attacks(source)
        and board.piece_at(target) is None
        and chess.square(chess.square_file(target), fifth_rank) in board.pieces(chess.PAWN, not board.turn)
    )


def _is_expired_en_passant(board: chess.Board, source: int, target: int) -> bool:
    return target != board.ep_square and _has_en_passant_geometry(board, source, target)


def _is_pinned_en_passant(board: chess.Board, source: int, target: int) -> bool:
    is_en_passant = target == board.ep_square and _has_en_passant_geometry(board, source, target)
    return is_en_passant and not board.is_check() and _leaves_king_attacked(board, source, target)


_CASTLING_RULES = ("castling-rights-lost", "castling-out-of-check", "castling-through-check", "castling-into-check")
FORBIDDING_RULES: dict[str, MovePredicate] = {
    "in-check": _ignores_check,
    "double-check": _ignores_double_check,
    "pin": _breaks_pin,
    "king-into-attack": _moves_king_into_attack,
    **{rule: partial(_breaks_castling_rule, rule) for rule in _CASTLING_RULES},
    "en-passant-expired": _is_expired_en_passant,
    "en-passant-pinned": _is_pinned_en_passant,
}


def is_forbidden_move(rule: str, board: chess.Board, uci: str | None) -> bool:
    """`rule` is a key of FORBIDDING_RULES. `uci` is None for text that names no move."""
    if uci is None:
        return False
    return FORBIDDING_RULES[rule](board, chess.parse_square(uci[:2]), chess.parse_square(uci[2:4]))
