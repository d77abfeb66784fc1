"""Converts between the page's lines and positions and python-chess boards."""

import chess

from tinychess.play.pgn_format import describe_termination, find_outcome
from tinychess.serve.messages import MAX_PLY_COUNT, Line, Outcome, Position
from tinychess.utils.config import require


def require_ply_limit(ply_count: int) -> None:
    require(ply_count <= MAX_PLY_COUNT, f"The page shows games of at most {MAX_PLY_COUNT:,} plies, not {ply_count:,}.")


def build_line(board: chess.Board) -> Line:
    return Line(start_fen=board.root().fen(), moves=[move.uci() for move in board.move_stack])


def _describe_outcome(board: chess.Board) -> Outcome | None:
    outcome = find_outcome(board)
    if outcome is None:
        return None
    winner = None if outcome.winner is None else chess.COLOR_NAMES[outcome.winner]
    return Outcome(result=outcome.result(), winner=winner, termination=describe_termination(outcome))


def describe_position(board: chess.Board, san: str | None = None) -> Position:
    """`san` is that of the last move of `board`, if it has one."""
    return Position(
        fen=board.fen(),
        uci=board.peek().uci() if san else None,
        san=san,
        is_check=board.is_check(),
        legal_moves=[move.uci() for move in board.legal_moves],
        outcome=_describe_outcome(board),
    )


def describe_next_position(board: chess.Board, move: chess.Move) -> Position:
    """`board` is unchanged on return."""
    require_ply_limit(len(board.move_stack) + 1)
    san = board.san_and_push(move)
    try:
        return describe_position(board, san)
    finally:
        board.pop()


def list_positions(final_board: chess.Board) -> list[Position]:
    board = final_board.root()
    positions = [describe_position(board)]
    for move in final_board.move_stack:
        positions.append(describe_position(board, board.san_and_push(move)))
    return positions
