"""Reads FENs, lists of moves and PGN as games that keep their tags, comments and variations."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import chess
import chess.pgn

from tinychess.analysis.pgn_splitting import MAX_GAME_LENGTH, GameText, split_games
from tinychess.errors import DataError, TinychessError
from tinychess.games.reading.streams import ChunkStream, decompress_stream, open_file, open_text
from tinychess.play.history import MAX_PLIES, GameParser, starts_with_fen
from tinychess.rules.validation import require_valid_position

_MAX_QUOTED_LENGTH = 30
_STANDARD_VARIANTS = {"standard", "chess", "classical", "normal", "from position", ""}
# python-chess skips what it does not know, so that it may read the German `Sf3` as the pawn move `f3`.
_KNOWN_WORD = re.compile(r"[KQRBN]?[a-h]?[1-8]?[-x]?[a-h][1-8](?:=?[QRBNqrbn])?|O-O(?:-O)?|e\.p\.|Z0|(?<!\w)[ND](?!\w)")
_MOVE_AFTER_RESULT = re.compile(r"(?<!\S)(1-0|0-1|1/2-1/2|\*)\s[\d\s.]*[a-hKQRBNO]")
_LETTER = re.compile(r"[^\W\d_]")
_PATH = re.compile(r".*\.(pgn|epd|fen|txt|zst|gz|bz2|xz)|[^\s/]*(/[^\s/]*){1,3}", re.IGNORECASE)


class InputGame(NamedTuple):
    location: str
    game: chess.pgn.Game
    board: chess.Board  # at the end of the main line, with its moves


class SkippedGame(NamedTuple):
    location: str
    reason: str


class _StrictGameBuilder(chess.pgn.GameBuilder):
    """Raises at the first error, and keeps the board of the main line."""

    def __init__(self) -> None:
        super().__init__()
        self.main_board: chess.Board | None = None

    def visit_board(self, board: chess.Board) -> None:
        if self.main_board is None:  # the parser goes on to push the main line's moves onto this board
            require_valid_position(board)
            self.main_board = board

    def begin_parse_san(self, board: chess.Board, san: str) -> None:
        self._last_move = board, san

    def handle_error(self, error: Exception) -> None:
        if self.main_board is None:
            raise DataError(f"Its FEN tag is not valid: {str(error).partition(': ')[0]}.")
        board, san = self._last_move
        problem = "is ambiguous" if isinstance(error, chess.AmbiguousMoveError) else "is not legal"
        location = "" if board is self.main_board else " in a variation"
        raise DataError(f"{format_move_number(board.ply())}{san} {problem}{location}.")


def format_move_number(ply: int) -> str:
    """Of the move after `ply` plies from the standard start."""
    return f"{ply // 2 + 1}{'...' if ply % 2 else '.'}"


def build_input_game(location: str, board: chess.Board) -> InputGame:
    return InputGame(location, chess.pgn.Game.from_board(board), board)


def _require_readable_text(text: GameText) -> None:
    if text.error:
        raise DataError(text.error)
    if text.is_in_comment or text.variation_depth > 0:
        raise DataError(f"A {'comment' if text.is_in_comment else 'variation'} is never closed.")
    if text.tags.get("Variant", "").lower() not in _STANDARD_VARIANTS:
        raise DataError(f"Only standard chess is supported, not {text.tags['Variant'][:_MAX_QUOTED_LENGTH]}.")

    for line in text.uncommented_lines:
        if _MOVE_AFTER_RESULT.search(line):
            raise DataError("Moves follow its result. Start each game on a new line.")
        if _LETTER.search(_KNOWN_WORD.sub("", line)):
            word = next(word for word in line.split() if _LETTER.search(_KNOWN_WORD.sub("", word)))
            raise DataError(f"{word[:_MAX_QUOTED_LENGTH]!r} cannot be read.")


def _parse_game(location: str, text: GameText) -> InputGame:
    uncommented_text = " ".join(text.uncommented_lines)
    is_plain = text.movetext_lines == text.uncommented_lines and "(" not in uncommented_text
    if not text.tags and not text.error and (is_plain or starts_with_fen(uncommented_text)):
        return build_input_game(location, GameParser().parse_game(uncommented_text))
    _require_readable_text(text)
    text.tags.pop("Variant", None)
    builder = _StrictGameBuilder()
    game = chess.pgn.read_game(io.StringIO(text.format_pgn()), Visitor=lambda: builder)
    board = builder.main_board
    if game is None or board is None or not (board.move_stack or "FEN" in text.tags):
        raise DataError("It has no moves.")
    if len(board.move_stack) > MAX_PLIES:
        raise DataError(f"It has more than {MAX_PLIES:,} plies.")
    if not all(board.move_stack):
        raise DataError("Its main line has a null move.")
    return InputGame(location, game, board)


def _parse_lines(lines: Iterable[str], prefix: str) -> Iterator[InputGame | SkippedGame]:
    for game_number, text in enumerate(split_games(lines), 1):
        location = f"{prefix}game {game_number:,} (line {text.line_number:,})"
        try:
            yield _parse_game(location, text)
        except TinychessError as error:
            yield SkippedGame(location, str(error))


def parse_games(text: str) -> Iterator[InputGame | SkippedGame]:
    """`text` is PGN, or has a FEN or a list of moves on each line. It is never taken as a path."""
    return _parse_lines(io.StringIO(text, newline=None), "")


def _read_stream(name: str, stream: io.BufferedReader) -> Iterator[InputGame | SkippedGame]:
    """Bytes that are not UTF-8 become surrogates, so that an annotated copy keeps them."""
    try:
        byte_stream = open_text(name, decompress_stream(name, stream))
        with stream, io.TextIOWrapper(byte_stream, "utf-8", "surrogateescape") as file:
            yield from _parse_lines(iter(partial(file.readline, MAX_GAME_LENGTH + 1), ""), f"{name}, ")
    except EOFError:
        raise DataError(f"{name} cannot be read: it is truncated.") from None


def decode_text(content: bytes) -> str:
    """An uncompressed file's text, for `parse_games`. Bytes that are neither UTF-8 nor UTF-16 are replaced."""
    return open_text("The file", ChunkStream([content])).read().decode("utf-8-sig", "replace")


def find_input_path(source: str | Path) -> Path | None:
    """None unless `source` names a file, or looks like the name of a missing one."""
    if isinstance(source, Path) or os.path.lexists(source) or (_PATH.fullmatch(source) and source != "1/2-1/2"):
        return Path(source).expanduser()
    return None


def read_games(source: str | Path | chess.Board) -> Iterator[InputGame | SkippedGame]:
    """`source` is a board, a file that may be compressed, `-` for standard input, `startpos`, or text."""
    if isinstance(source, chess.Board) or source == "startpos":
        return iter([build_input_game("game 1", chess.Board() if isinstance(source, str) else source)])
    if source == "-":
        return _read_stream("standard input", cast(io.BufferedReader, sys.stdin.buffer))
    if path := find_input_path(source):
        return _read_stream(str(source), open_file(path))
    return parse_games(str(source))
