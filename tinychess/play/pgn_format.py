"""A game's outcome and its PGN text."""

import datetime
from typing import NamedTuple

import chess
import chess.pgn

_MAX_TAG_LENGTH = 255


class GameResult(NamedTuple):
    score: str  # as in PGN, such as "1-0"
    termination: str


def find_outcome(board: chess.Board) -> chess.Outcome | None:
    """None if the game is not over. A draw by threefold repetition or the fifty-move rule is claimed at once."""
    if outcome := board.outcome():
        return outcome
    if board.halfmove_clock >= 100:
        return chess.Outcome(chess.Termination.FIFTY_MOVES, None)
    if board.halfmove_clock >= 8 and board.is_repetition(3):
        return chess.Outcome(chess.Termination.THREEFOLD_REPETITION, None)
    return None


def describe_termination(outcome: chess.Outcome) -> str:
    return outcome.termination.name.lower().replace("_", " ")


def find_user_game_result(board: chess.Board, user_color: chess.Color, has_resigned: bool) -> GameResult | None:
    """None if the game is not over."""
    if has_resigned:
        return GameResult("0-1" if user_color == chess.WHITE else "1-0", "resignation")
    outcome = find_outcome(board)
    return GameResult(outcome.result(), describe_termination(outcome)) if outcome else None


def sanitize_tag_value(text: str) -> str:
    """PGN parsers disagree on escape sequences, so every character that would need one is replaced."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return printable_text.replace('"', "'").replace("\\", "/")[:_MAX_TAG_LENGTH]


def format_pgn(board: chess.Board, result: str, **tags: str) -> str:
    game = chess.pgn.Game()
    game.setup(board.root())
    game.add_line(board.move_stack)
    game.headers.update({name: sanitize_tag_value(value) for name, value in tags.items()})
    game.headers.update(Date=f"{datetime.date.today():%Y.%m.%d}", Result=result)
    return game.accept(chess.pgn.StringExporter()) + "\n\n"


def format_user_game(board: chess.Board, user_color: chess.Color, model_name: str, has_resigned: bool) -> str:
    names = {user_color: "Human", not user_color: model_name}
    tags = {"Event": "tinychess play", "White": names[chess.WHITE], "Black": names[chess.BLACK]}
    result = find_user_game_result(board, user_color, has_resigned)
    return format_pgn(board, result.score if result else "*", **tags)
