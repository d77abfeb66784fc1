"""Parses a move as a user types it."""

import re

import chess

from tinychess.errors import DataError

_FIGURINES = str.maketrans("♔♕♖♗♘♚♛♜♝♞", "KQRBNKQRBN", "♙♟")
_MOVE_NUMBER = re.compile(r"^\d+\.+\s*")
_ANNOTATION = re.compile(r"(?:[\s!?+#]|e\.?p\.?)+$")
_CASTLING = re.compile(r"[0o]-?[0o](-?[0o])?")
_COORDINATES = re.compile(r"[a-h][1-8][-x]?[a-h][1-8]=?[qrbn]?")
_MAX_TEXT_LENGTH = 20


def _list_interpretations(text: str) -> list[str]:
    """The SAN or UCI strings that `text` may stand for. Only a leading `b` gives two: a bishop and a file."""
    lowercase = text.lower()
    if castling := _CASTLING.fullmatch(lowercase):
        return ["O-O-O" if castling[1] else "O-O"]
    piece_move = lowercase.capitalize()
    if (text.startswith("B") and not text.isupper()) or lowercase.startswith(("bb", "bxb")):
        return [piece_move]
    if _COORDINATES.fullmatch(lowercase):
        return [lowercase]
    if lowercase.startswith("b"):
        return [lowercase, piece_move]
    return [piece_move] if lowercase.startswith(tuple("kqrn")) else [lowercase.removeprefix("p")]


def _find_legal_moves(board: chess.Board, san: str) -> list[chess.Move]:
    try:
        move = board.parse_san(san)  # it also parses UCI
    except chess.AmbiguousMoveError:
        pattern = re.compile(rf"{san[0]}.*{san[-2:]}\W?")
        return [move for move in board.legal_moves if pattern.fullmatch(board.san(move))]
    except ValueError:
        return []
    return [move] if move else []  # the null move is false


def parse_move(board: chess.Board, move: str | chess.Move) -> chess.Move:
    """A legal move from SAN or UCI in either case, with or without its number and annotations."""
    original_text = str(move).strip()[:_MAX_TEXT_LENGTH]
    text = _ANNOTATION.sub("", _MOVE_NUMBER.sub("", original_text.translate(_FIGURINES)))
    candidates = [candidate for san in _list_interpretations(text) for candidate in _find_legal_moves(board, san)]
    if len(candidates) == 1:
        return candidates[0]
    for candidate in candidates:
        if board.san(candidate).rstrip("+#") == text:  # `bxc4` is the pawn's exact SAN, even if Bxc4 is legal too
            return candidate
    names = " or ".join(map(board.san, candidates))
    reason = f"is ambiguous ({names})" if candidates else "is not a legal move"
    raise DataError(f"{original_text!r} {reason} at move {board.fullmove_number} for {chess.COLOR_NAMES[board.turn]}.")
