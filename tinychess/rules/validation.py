"""Which python-chess boards are standard chess. It imports neither numpy nor numba."""

import chess

from tinychess.errors import DataError

_START_PIECES = chess.BaseBoard()


def is_start_position(board: chess.Board) -> bool:
    """Whether `board` has the standard start position, whatever its move counters are."""
    has_start_state = board.turn == chess.WHITE and board.clean_castling_rights() == chess.BB_CORNERS
    return has_start_state and chess.BaseBoard.__eq__(board, _START_PIECES)


def require_valid_position(board: chess.Board) -> None:
    if board.uci_variant != "chess" or board.chess960:
        raise DataError(f"Only standard chess is supported, not {'Chess960' if board.chess960 else board.uci_variant}.")
    cleaned_board = board.copy(stack=False)
    cleaned_board.castling_rights = board.clean_castling_rights()  # move generation ignores the others too
    if status := cleaned_board.status():
        reasons = ", ".join(str(flag.name).lower().replace("_", " ") for flag in status)
        raise DataError(f"The position {board.fen(en_passant='fen')} is not valid: {reasons}.")
