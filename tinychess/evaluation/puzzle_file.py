"""Reads the Lichess puzzle CSV, compressed or not, in memory that depends only on the size of the sample."""

import csv
import hashlib
import heapq
import io
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import chess

from tinychess.errors import DataError
from tinychess.games.reading import streams
from tinychess.rules.validation import require_valid_position

MAX_LINE_LENGTH = 100_000
MAX_PUZZLE_RATING = 10_000
_REQUIRED_COLUMNS = ("fen", "moves", "rating")
# The columns of the releases that have no header line.
_PUBLISHED_COLUMNS = ("puzzleid", "fen", "moves", "rating", "ratingdeviation", "popularity", "nbplays", "themes")
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 20
_THOUSANDS_SEPARATOR = re.compile(r"\d{1,2}[.,]\d{3}")
_THEME = re.compile(r"""[^\s,[\]'"]+""")  # a table library may have written the themes as a list
_FEN_START = re.compile(r"\s*(\w{1,8}/){7}\w{1,8} [wb]")


@dataclass(frozen=True, kw_only=True, slots=True)
class Puzzle:
    fen: str  # before the opponent's move that sets the puzzle
    moves: tuple[str, ...]  # in UCI: that move, then the solver's and the opponent's in turn
    rating: float
    themes: tuple[str, ...]
    history: str | None  # the UCI moves from the start position to `fen`


class _Layout(NamedTuple):
    delimiter: str
    columns: Sequence[str]  # in lower case
    first_line_index: int  # of the first puzzle


class _Row(NamedTuple):
    path: Path
    line_number: int
    columns: Sequence[str]
    cells: list[str]


def _read_lines(path: Path) -> Generator[str, None, None]:
    """Raises EOFError after the last complete line of a truncated archive."""
    with streams.open_file(path) as file:
        stream = streams.open_text(str(path), streams.decompress_stream(str(path), file))
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace")
        while line := text.readline(MAX_LINE_LENGTH):
            yield line


def _detect_layout(lines: list[str]) -> _Layout | None:
    for line_index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = [cell.strip(' "\n') for cell in line.split(delimiter)]
            columns = [cell.lower() for cell in cells]
            if set(columns).issuperset(_REQUIRED_COLUMNS):
                return _Layout(delimiter, columns, line_index + 1)
            if not line_index and len(cells) >= len(_PUBLISHED_COLUMNS) and _FEN_START.match(cells[1]):
                return _Layout(delimiter, _PUBLISHED_COLUMNS, 0)
    return None


def is_puzzle_file(source: str) -> bool:
    path = Path(source).expanduser()
    with suppress(EOFError), closing(_read_lines(path)) as lines:
        return path.is_file() and _detect_layout(list(islice(lines, _MAX_HEADER_LINE_NUMBER))) is not None
    return False


def _read_rows(path: Path, allow_truncated: bool) -> Iterator[_Row]:
    lines = _read_lines(path)
    try:
        head = list(islice(lines, _MAX_HEADER_LINE_NUMBER))
        layout = _detect_layout(head)
        if layout is None:
            raise DataError(f"{path} has no header with the columns FEN, Moves and Rating.")
        body = chain(head[layout.first_line_index :], lines)
        reader = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True)
        for cells in reader:
            if any(cells):
                yield _Row(path, layout.first_line_index + reader.line_num, layout.columns, cells)
    except csv.Error as error:
        raise DataError(f"{path} is not valid CSV: {error}.") from None
    except EOFError:
        if not allow_truncated:
            raise DataError(f"{path} is truncated. Download it again, or pass --allow-truncated.") from None


def _compute_priority(row: _Row, seed: int) -> bytes:
    """It depends on neither the order of the rows nor the sample's size, so a larger sample extends a smaller one."""
    fen = "".join(row.cells[row.columns.index("fen") :][:1])
    return hashlib.md5(f"{seed} {fen.strip()}".encode(), usedforsecurity=False).digest()


def _push_moves(board: chess.Board, moves: list[str], column: str) -> tuple[str, ...]:
    """Return `moves` as python-chess spells them."""
    for move in moves:
        try:
            if not board.push_uci(move):
                raise ValueError
        except ValueError:
            raise DataError(f"{move[:20]!r} in {column} is not a legal move in UCI notation.") from None
    return tuple(move.uci() for move in board.move_stack)


def _parse_rating(text: str) -> float:
    if not _THOUSANDS_SEPARATOR.fullmatch(text):
        with suppress(ValueError):
            if 0 <= (rating := float(text.replace(",", "."))) <= MAX_PUZZLE_RATING:
                return rating
    raise DataError(f"Rating must be a number up to {MAX_PUZZLE_RATING} with no separator, not {text[:20]!r}.")


def _parse_puzzle(cells: dict[str, str], uses_history: bool) -> Puzzle:
    try:
        board = chess.Board(cells["fen"])
    except ValueError:
        raise DataError(f"{cells['fen'][:100]!r} is not a FEN.") from None
    require_valid_position(board)
    history = cells.get("history") if uses_history else None
    if history:
        game = chess.Board()
        history = " ".join(_push_moves(game, history.split(), "History"))
        if (game.board_fen(), game.turn) != (board.board_fen(), board.turn):
            raise DataError("History does not lead to the position in FEN.")
    moves = _push_moves(board, cells["moves"].split(), "Moves")
    if not moves or len(moves) % 2:
        raise DataError(f"Moves must start with the opponent's move and end with the solver's, but has {len(moves)}.")
    themes = tuple(dict.fromkeys(_THEME.findall(cells.get("themes", ""))))
    rating = _parse_rating(cells["rating"])
    return Puzzle(fen=cells["fen"], moves=moves, rating=rating, themes=themes, history=history or None)


def _parse_row(row: _Row, uses_history: bool) -> Puzzle:
    cells = dict.fromkeys(_REQUIRED_COLUMNS, "") | dict(zip(row.columns, map(str.strip, row.cells), strict=False))
    try:
        return _parse_puzzle(cells, uses_history)
    except DataError as error:
        raise DataError(f"{row.path}, line {row.line_number:,}: {error}") from None


def read_puzzles(
    sources: Sequence[str], max_count: int, seed: int, *, uses_history: bool = True, allow_truncated: bool = False
) -> list[Puzzle]:
    """Return all the puzzles of the files, or a sample of `max_count`. Only those are validated."""
    rows = chain.from_iterable(_read_rows(Path(source).expanduser(), allow_truncated) for source in sources)
    sample = heapq.nsmallest(max_count, rows, key=lambda row: _compute_priority(row, seed))
    if not sample:
        raise DataError(f"There is no puzzle in {', '.join(sources)}.")
    return [_parse_row(row, uses_history) for row in sorted(sample, key=lambda row: (row.path, row.line_number))]
