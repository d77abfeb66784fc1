"""The integer encoding of a move, and its notations. It imports neither numpy nor numba.

A *move* is 15 bits: from | to << 6 | promotion << 12, with python-chess's squares and piece types. Castling is the
king's two-square move. An *annotated* move adds what the notations need from the position: the piece, the marks for
capture, check and mate, and SAN's disambiguation.
"""

import re

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(1, 7)
MAX_MOVES = 256  # no position has more than 218 legal moves
NO_MOVE = -1

MOVE_MASK = (1 << 15) - 1
PIECE_SHIFT = 15  # 4 bits: piece type - 1, plus 6 for Black
MARKS_SHIFT = 19
CAPTURE, CHECK, MATE, DISAMBIGUATE_FILE, DISAMBIGUATE_RANK = (1 << (MARKS_SHIFT + bit) for bit in range(5))

SQUARE_NAMES = [file + rank for rank in "12345678" for file in "abcdefgh"]
_PIECE_LETTERS = " PNBRQK"  # by piece type
_UCI_MOVE = re.compile(r"([a-h][1-8])([a-h][1-8])([nbrq]?)")


def parse_uci(text: str) -> int:
    """Return the move that `text` denotes, or NO_MOVE."""
    match = _UCI_MOVE.fullmatch(text)
    if not match:
        return NO_MOVE
    promotion = _PIECE_LETTERS.index(match[3].upper()) if match[3] else 0
    return SQUARE_NAMES.index(match[1]) | SQUARE_NAMES.index(match[2]) << 6 | promotion << 12


def format_uci(move: int) -> str:
    return SQUARE_NAMES[move & 63] + SQUARE_NAMES[move >> 6 & 63] + _PIECE_LETTERS[move >> 12 & 7].strip().lower()


def _format_promotion(move: int) -> str:
    promotion = move >> 12 & 7
    return "=" + _PIECE_LETTERS[promotion] if promotion else ""


def format_arena(annotated_move: int) -> str:
    """Format a move as in the arena's prompts: `WPe7d8=Q(x+)`."""
    black, piece_index = divmod(annotated_move >> PIECE_SHIFT & 15, 6)
    piece = "WB"[black] + _PIECE_LETTERS[piece_index + 1]
    squares = SQUARE_NAMES[annotated_move & 63] + SQUARE_NAMES[annotated_move >> 6 & 63]
    capture = "x" if annotated_move & CAPTURE else ""
    check = "+" if annotated_move & CHECK else ""
    mate = "*" if annotated_move & MATE else ""
    marks = capture + check + mate
    return piece + squares + _format_promotion(annotated_move) + (f"({marks})" if marks else "")


def format_san(annotated_move: int) -> str:
    piece_type = (annotated_move >> PIECE_SHIFT & 15) % 6 + 1
    source = annotated_move & 63
    target = annotated_move >> 6 & 63
    suffix = "#" if annotated_move & MATE else "+" if annotated_move & CHECK else ""
    if piece_type == KING and abs(source - target) == 2:
        return ("O-O" if target > source else "O-O-O") + suffix
    capture = "x" if annotated_move & CAPTURE else ""
    if piece_type == PAWN:
        prefix = SQUARE_NAMES[source][0] if capture else ""
    else:
        file = SQUARE_NAMES[source][0] if annotated_move & DISAMBIGUATE_FILE else ""
        rank = SQUARE_NAMES[source][1] if annotated_move & DISAMBIGUATE_RANK else ""
        prefix = _PIECE_LETTERS[piece_type] + file + rank
    return prefix + capture + SQUARE_NAMES[target] + _format_promotion(annotated_move) + suffix


NOTATION_FORMATTERS = {"arena": format_arena, "san": format_san, "uci": format_uci}
