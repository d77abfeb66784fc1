"""Converts a game in any accepted form to a board with its start position and its moves."""

import re
from collections.abc import Iterable
from itertools import islice

import chess

from tinychess.errors import DataError
from tinychess.play.move_text import parse_move
from tinychess.rules.validation import require_valid_position
from tinychess.utils.config import require

Game = chess.Board | str | Iterable[str | chess.Move]
MAX_PLIES = 20_000  # under the 75-move rule no game is longer than 17,697 plies
_MAX_QUOTED_LENGTH = 100
_FEN_START = re.compile(r"\s*[\w~]+(/[\w~]+){3}")
_NON_MOVE_TEXT = re.compile(r"(?<!\S)(?:\d+\.+|(?:[!?]+|\$\d+|e\.p\.)(?!\S)|(?:1-0|0-1|1/2-1/2|\*)\s*$)")


def _require_ply_limit(ply_count: int) -> None:
    require(ply_count <= MAX_PLIES, f"A game must have at most {MAX_PLIES:,} plies.")


def starts_with_fen(text: str) -> bool:
    """Whether `text` starts like a FEN, valid or not."""
    return bool(_FEN_START.match(text))


def parse_fen(text: str) -> chess.Board:
    """A valid position of standard chess from a FEN, or from a line of EPD, whose operations are ignored."""
    fields = text.split()
    is_epd = len(fields) > 4 and fields[4][0].isalpha()
    try:
        board = chess.Board(" ".join(fields[:4] if is_epd else fields))
    except ValueError as error:
        reason = str(error).partition(": ")[0]
        raise DataError(f"{text.strip()[:_MAX_QUOTED_LENGTH]!r} is not a FEN: {reason}.") from None
    if board.has_chess960_castling_rights():
        raise DataError(f"{' '.join(fields[:4])} has castling rights that only Chess960 allows, which is unsupported.")
    require_valid_position(board)
    return board


class GameParser:
    """Parses lists of moves into `board`. The prefix shared with the previous list is not parsed again."""

    def __init__(self) -> None:
        self.board = chess.Board()
        self._fen: str | None = None
        self._moves: list[str | chess.Move] = []

    def parse_game(self, game: Game) -> chess.Board:
        """A string is moves, or a FEN with the word `moves` before any that follow it."""
        if isinstance(game, chess.Board):
            _require_ply_limit(len(game.move_stack))
            return game
        if not isinstance(game, str):
            return self.parse_moves(game)
        fen = None
        if starts_with_fen(game):
            fen, _, game = game.partition(" moves")
        return self.parse_moves(_NON_MOVE_TEXT.sub(" ", game).split(), fen)

    def parse_moves(self, game: Iterable[str | chess.Move], fen: str | None = None) -> chess.Board:
        """If a move is illegal, `board` is left at the position before it."""
        moves = list(islice(game, MAX_PLIES + 1))
        _require_ply_limit(len(moves))
        if fen != self._fen:
            self.board = chess.Board() if fen is None else parse_fen(fen)
            self._fen = fen
            self._moves = []
        while moves[: len(self._moves)] != self._moves:
            self._moves.pop()
            self.board.pop()
        for move in moves[len(self._moves) :]:
            self.board.push(parse_move(self.board, move))
            self._moves.append(move)
        return self.board
