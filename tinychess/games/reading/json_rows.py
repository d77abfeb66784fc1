"""Reading the rows of JSON files: JSON Lines, arrays, and objects that wrap their games. Memory use is bounded."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from tinychess.errors import DataError
from tinychess.games.reading.columns import Row, build_schema, find_move_column, flatten_row, normalize_name
from tinychess.games.reading.streams import CHUNK_BYTES

MAX_VALUE_LENGTH = 1 << 23  # characters; a longer array or object is parsed one member at a time
_MAX_DEPTH = 8
_MAX_WORDS_PER_MOVE_PAIR = 4  # `1. e4 1... e5`
_WRAPPER_KEYS = {"games", "pgns", "data", "rows", "records", "results", "items", "matches", "currentpageresults"}
_WHITESPACE = re.compile(r"[\s\ufeff\x1a]*")
_PARTIAL_TOKEN = re.compile(r"[\w\\.+-]{0,12}\s*")
_KEY_OF_TEXT = re.compile(r'"([^"\\]{1,40})"\s*:\s*["[]')
_PGN_STRING = re.compile(r'"(\[Event |1\. ?[a-hN])')
_UNPARSED = object()


def has_game_content(head: bytes) -> bool:
    """Return whether the start of a JSON file has a move column or a PGN string, unlike a file of metadata."""
    text = head.decode(errors="replace")
    return bool(_PGN_STRING.search(text)) or find_move_column(_KEY_OF_TEXT.findall(text), None) is not None


def _is_wrapper_key(key: str) -> bool:
    return normalize_name(key) in _WRAPPER_KEYS


def _is_move_list(values: Sequence[object]) -> bool:
    return bool(values) and all(isinstance(value, str) and " " not in value for value in values)


def _count_words(cell: object) -> int:
    words = cell.split() if isinstance(cell, str) else cell
    return len(words) if isinstance(words, list) else 0


def _transpose_indexed_columns(table: Mapping[str, object], move_cells: dict[str, object]) -> list[Row] | None:
    columns = {
        name: cells for name, cells in table.items() if isinstance(cells, dict) and cells.keys() == move_cells.keys()
    }
    if len(columns) < len(table):
        return None
    return [{name: cells[index] for name, cells in columns.items()} for index in move_cells]


def _transpose_list_columns(table: Mapping[str, object], move_cells: list[object]) -> list[Row] | None:
    columns = [cells for cells in table.values() if isinstance(cells, list) and len(cells) == len(move_cells)]
    if len(columns) < len(table):
        return None
    if max(map(_count_words, move_cells), default=0) <= _MAX_WORDS_PER_MOVE_PAIR:  # one game, as a list of its moves
        return None
    return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]


def _transpose_columns(table: Mapping[str, object], column: str | None) -> list[Row] | None:
    """Return the rows of a column-oriented table, as `DataFrame.to_json()` or `to_dict("list")` writes it, or None."""
    move_column = build_schema(tuple(table), column).move_column
    move_cells = table[move_column] if move_column else None
    if isinstance(move_cells, dict):
        return _transpose_indexed_columns(table, move_cells)
    return _transpose_list_columns(table, move_cells) if isinstance(move_cells, list) else None


def _extract_rows(value: object, column: str | None, is_row: bool) -> Iterator[Row]:
    """Yield the rows in a parsed value. With `is_row`, `value` counts as a row even without a move column."""
    if isinstance(value, str) or (isinstance(value, list) and _is_move_list(value)):
        if is_row:
            yield {column or "moves": value}
    elif isinstance(value, list):
        for item in value:
            yield from _extract_rows(item, column, is_row)
    elif isinstance(value, dict):
        yield from _extract_object_rows(value, column, is_row)
    elif is_row and value is not None:
        yield {column or "moves": value}


def _extract_object_rows(value: dict[str, object], column: str | None, is_row: bool) -> Iterator[Row]:
    move_column = build_schema(tuple(value), column).move_column
    if move_column is not None and not isinstance(value[move_column], dict | list):
        yield value
    elif (rows := _transpose_columns(value, column)) is not None:
        yield from rows
    elif flatten_row(value, column)[1].move_column is not None:
        yield value
    elif isinstance(columns := value.get("columns"), list) and isinstance(data := value.get("data"), list):
        names = [str(name) for name in columns]  # pandas' orient="split"
        yield from (dict(zip(names, cells, strict=False)) for cells in data if isinstance(cells, list))
    elif keys := [key for key in value if _is_wrapper_key(key) and isinstance(value[key], dict | list)]:
        for key in keys:
            yield from _extract_rows(value[key], column, is_row=True)
    else:
        # An index of games, by id or by month, has no scalar member.
        is_index = all(isinstance(member, dict | list) for member in value.values())
        rows = list(_extract_rows(list(value.values()), column, is_row=False)) if is_index else []
        yield from rows or ([value] if is_row else [])


class _StreamingParser:
    """Parses a sequence of JSON values from a window that slides over the text."""

    def __init__(self, name: str, stream: io.BufferedReader, column: str | None) -> None:
        self._name = name
        self._column = column
        self._stream = stream
        self._text_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder = json.JSONDecoder()
        self._window = ""
        self._offset = 0
        self._line_count = 0  # before the window
        self._is_truncated = False

    def _extend_window(self) -> bool:
        """Discard the parsed text and at least double the rest. Returns False at the end of the stream."""
        try:
            chunk = self._stream.read(max(CHUNK_BYTES, len(self._window) - self._offset))
        except EOFError:
            self._is_truncated = True
            return False
        if not chunk:
            return False
        self._line_count += self._window.count("\n", 0, self._offset)
        self._window = self._window[self._offset :] + self._text_decoder.decode(chunk)
        self._offset = 0
        return True

    def _describe_line(self) -> str:
        line_number = self._line_count + self._window.count("\n", 0, self._offset) + 1
        return f"line {line_number:,}"

    def _create_error(self, problem: str) -> DataError:
        return DataError(f"{self._name}, {self._describe_line()} is not valid JSON: {problem}.")

    def _create_truncation_error(self) -> EOFError:
        self._offset = len(self._window.rstrip())
        return EOFError(f"{self._describe_line()} is not a complete JSON object")

    def _peek_character(self) -> str:
        """Skip whitespace, and return the next character; empty at the end of the stream."""
        while True:
            self._offset = _WHITESPACE.match(self._window, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._window) or not self._extend_window():
                return self._window[self._offset : self._offset + 1]

    def _consume_character(self, expected: str) -> str:
        character = self._peek_character()
        if not character:
            raise self._create_truncation_error()
        if character not in expected:
            raise self._create_error(f"expected {' or '.join(map(repr, expected))}, not {character!r}")
        self._offset += 1
        return character

    def _parse_value(self) -> object:
        """Return the next value, or _UNPARSED for a container that is truncated or exceeds MAX_VALUE_LENGTH."""
        is_container = self._peek_character() in ("[", "{")
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._offset)
            except json.JSONDecodeError as error:
                is_incomplete = error.msg.startswith("Unterminated") or _PARTIAL_TOKEN.fullmatch(error.doc, error.pos)
                if not is_incomplete:
                    self._offset = error.pos
                    raise self._create_error(error.msg) from None
            except (RecursionError, ValueError):
                raise self._create_error("a value is nested too deeply, or a number is too long") from None
            else:
                # A number at the end of the window may continue in the next chunk.
                is_partial_number = not is_container and _PARTIAL_TOKEN.fullmatch(self._window, end)
                length = end - self._offset
                if is_partial_number and length < MAX_VALUE_LENGTH and self._extend_window():
                    continue
                self._offset = end
                return value
            is_too_long = len(self._window) - self._offset >= MAX_VALUE_LENGTH
            if not is_too_long and self._extend_window():
                continue
            if is_container:
                return _UNPARSED
            raise self._create_length_error() if is_too_long else self._create_truncation_error()

    def _create_length_error(self) -> DataError:
        return DataError(
            f"{self._name}, {self._describe_line()}: a JSON value other than a list of games may have at most "
            f"{MAX_VALUE_LENGTH:,} characters. Save the table as JSON Lines, with one game per line."
        )

    def _iterate_members(self) -> Iterator[str | None]:
        """Step through an array or object. Yields each member's key, or None in an array, for the caller to parse."""
        closing_bracket = "]" if self._consume_character("[{") == "[" else "}"
        if self._peek_character() == closing_bracket:
            self._offset += 1
            return
        while True:
            key = None
            if closing_bracket == "}":
                key = str(self._parse_value())
                self._consume_character(":")
            yield key
            if self._consume_character("," + closing_bracket) == closing_bracket:
                return

    def _read_container_rows(self, is_row: bool, depth: int) -> Iterator[Row]:
        """Yield the complete rows in an array or object that `_parse_value` left unparsed."""
        is_too_long = len(self._window) - self._offset >= MAX_VALUE_LENGTH
        # A partial game must not be searched for rows: its members would be mistaken for games.
        create_partial_game_error = self._create_length_error if is_too_long else self._create_truncation_error
        if depth > _MAX_DEPTH:
            raise create_partial_game_error()
        is_index = True
        for key in self._iterate_members():
            is_container = self._peek_character() in ("[", "{")
            if key is None:
                rows = self._read_value_rows(is_row, depth + 1)
                for row in rows:
                    if not is_container and _is_move_list(list(row.values())):
                        raise create_partial_game_error()
                    yield row
            elif find_move_column([key], self._column) is not None:
                raise create_partial_game_error()
            elif is_container and (_is_wrapper_key(key) or is_index):
                yield from self._read_value_rows(_is_wrapper_key(key), depth + 1)
            elif self._parse_value() is _UNPARSED:
                raise create_partial_game_error()
            is_index &= is_container

    def _read_value_rows(self, is_row: bool, depth: int) -> Iterator[Row]:
        value = self._parse_value()
        if value is _UNPARSED:
            return self._read_container_rows(is_row, depth)
        return _extract_rows(value, self._column, is_row)

    def _read_lines(self) -> Iterator[Row]:
        """Yield consecutive lines of the window that each hold one game. This is the fast path for JSON Lines."""
        window = self._window
        while window.startswith("\n{", self._offset):
            try:
                row, end = self._decoder.raw_decode(window, self._offset + 1)
            except (ValueError, RecursionError):
                return
            if not isinstance(row.get(build_schema(tuple(row), self._column).move_column), str):
                return
            self._offset = end
            yield row

    def read_rows(self) -> Iterator[Row]:
        while self._peek_character():
            yield from self._read_value_rows(is_row=True, depth=0)
            yield from self._read_lines()
            if self._peek_character() == ",":  # the lines of an array that was saved without its brackets
                self._offset += 1
        if self._is_truncated:
            raise EOFError


def read_json_rows(name: str, stream: io.BufferedReader, column: str | None) -> Iterator[Row]:
    try:
        yield from _StreamingParser(name, stream, column).read_rows()
    except RecursionError:
        raise DataError(f"{name} is JSON that is nested too deeply.") from None
