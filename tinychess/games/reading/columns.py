"""Mapping the columns of a table to the fields of a game."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tinychess.errors import DataError
from tinychess.games.reading.tag_syntax import TAGS

Row = Mapping[str, object]

# All names below are normalized by `normalize_name`. The first of these that a table has is its move column.
_MOVE_COLUMNS: tuple[str, ...] = ("pgn", "movetext", "moves", "text", "movessan", "movesuci", "san", "uci")
_MOVE_COLUMNS += ("transcript", "an", "game")
_MOVE_COLUMNS += ("sanmoves", "ucimoves", "pgnmoves", "movespgn", "pgntext", "gamepgn", "gamemoves", "movelist")
_COLUMNS_BY_TAG = {
    "WhiteElo": ("whiterating", "ratingwhite", "elowhite"),
    "BlackElo": ("blackrating", "ratingblack", "eloblack"),
    "Link": ("url",),
    "Variant": ("rules", "variantkey"),
}
_TAGS_BY_COLUMN = {tag.lower(): tag for tag in TAGS if tag not in ("FEN", "GameId")}
_TAGS_BY_COLUMN |= {column: tag for tag, columns in _COLUMNS_BY_TAG.items() for column in columns}
# Fields are converted to tags by `row_tags`.
_COLUMNS_BY_FIELD = {
    "id": ("id",),
    "game_id": ("gameid",),
    "fen": ("fen",),
    "start_fen": ("initialfen", "initialsetup", "initialposition", "startfen", "startingfen", "startposition"),
    "rated": ("rated", "israted"),
    "winner": ("winner", "winnercolor"),
    "white_name": ("white", "whitename", "whiteusername", "whiteid"),
    "black_name": ("black", "blackname", "blackusername", "blackid"),
    "white_result": ("whiteresult",),
    "black_result": ("blackresult",),
    "white_ai_level": ("whiteailevel",),
    "black_ai_level": ("blackailevel",),
    "status": ("status", "statusname", "victorystatus", "endtype"),
    "increment_code": ("incrementcode", "timeincrement"),
    "clock_initial": ("clockinitial",),
    "clock_increment": ("clockincrement",),
    "speed": ("speed", "timeclass"),
    "created_at": ("createdat",),
    "clock_seconds": ("clockseconds",),
    "clock_centiseconds": ("clocks",),
}
_FIELDS_BY_COLUMN = {column: field for field, columns in _COLUMNS_BY_FIELD.items() for column in columns}
# The members of these objects are read as if they were columns: `headers.WhiteElo` is `WhiteElo`.
_TRANSPARENT_OBJECTS = ("headers", "header", "tags", "metadata", "meta", "info", "game", "state", "row")
_NESTED_COLUMNS = {*_TRANSPARENT_OBJECTS, "players", "white", "black", "clock", "variant", "status"}
_TRANSPARENT_PREFIX = re.compile(rf"^(?:(?:{'|'.join(_TRANSPARENT_OBJECTS)})\.)+")
_PLAYER_PREFIX = re.compile(r"^(?:players?)?(white|black)(?:user(?!name$)|player)?")
_LICHESS_COLUMNS = {"perf", "lastmoveat", "victorystatus", "incrementcode"}
_MAX_NESTING_DEPTH = 4


class MissingColumnError(DataError):
    """A table has no move column."""

    def __init__(self, name: str, columns: Sequence[str], column: str | None) -> None:
        expected = repr(column) if column else "of moves"
        column_list = ", ".join(repr(column_name[:40]) for column_name in columns[:20])
        super().__init__(f"{name} has no column {expected}, only {column_list}. Use --column.")
        self._arguments = (name, columns, column)

    def __reduce__(self) -> tuple[type["MissingColumnError"], tuple[str, Sequence[str], str | None]]:
        return MissingColumnError, self._arguments


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """Return `whiterating` for `White Rating`, `white_rating`, `white.rating` and `players.white.rating`."""
    letters = re.sub(r"[\W_]", "", _TRANSPARENT_PREFIX.sub("", name.lower()))
    return _PLAYER_PREFIX.sub(r"\1", letters)


def find_move_column(columns: Sequence[str], column: str | None) -> str | None:
    """Return the column that `column` names, or without it the first of _MOVE_COLUMNS."""
    if column in columns:
        return column
    columns_by_key = {normalize_name(name): name for name in reversed(columns)}
    keys = [normalize_name(column)] if column else _MOVE_COLUMNS
    return next((columns_by_key[key] for key in keys if key in columns_by_key), None)


@dataclass(frozen=True)
class Schema:
    move_column: str | None  # None if no column has a known name
    tags: tuple[tuple[str, str], ...]  # (column, PGN tag)
    fields: tuple[tuple[str, str], ...]  # (column, key of _COLUMNS_BY_FIELD)
    nested_columns: tuple[str, ...]  # those that are flattened if they hold an object
    lichess_columns: tuple[str, ...]  # those that only Lichess's API and the tables made from it have

    def get_used_columns(self) -> set[str | None]:
        columns = {column for column, _ in self.tags + self.fields}
        return {self.move_column, *columns, *self.nested_columns, *self.lichess_columns}


@lru_cache(1024)
def build_schema(columns: tuple[str, ...], column: str | None) -> Schema:
    move_column = find_move_column(columns, column)
    keys = {name: normalize_name(name) for name in columns if name != move_column}
    parent_column = (column or "").partition(".")[0]
    return Schema(
        move_column,
        tuple((name, _TAGS_BY_COLUMN[key]) for name, key in keys.items() if key in _TAGS_BY_COLUMN),
        tuple((name, _FIELDS_BY_COLUMN[key]) for name, key in keys.items() if key in _FIELDS_BY_COLUMN),
        tuple(name for name in columns if name.lower() in _NESTED_COLUMNS or (column and name == parent_column)),
        tuple(name for name, key in keys.items() if key in _LICHESS_COLUMNS),
    )


def parse_literal(text: str) -> object:
    """Parse a list or object in a CSV cell, as JSON or as Python's `repr`. Return `text` if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _add_members(row: dict[str, object], prefix: str, members: Iterable[tuple[object, object]], depth: int) -> None:
    for key, value in members:
        if isinstance(value, dict) and depth < _MAX_NESTING_DEPTH:
            _add_members(row, f"{prefix}.{key}", value.items(), depth + 1)
        else:
            row[f"{prefix}.{key}"] = value


def flatten_row(row: Row, column: str | None) -> tuple[Row, Schema]:
    """Return `row` with nested objects as dotted columns (`players.white.rating`), and its schema."""
    schema = build_schema(tuple(row), column)
    flat_row = None
    for name in schema.nested_columns:
        value = row[name]
        if isinstance(value, str) and value.startswith(("{'", '{"')):
            value = parse_literal(value)
        if isinstance(value, dict):
            flat_row = flat_row or dict(row)
            del flat_row[name]
            _add_members(flat_row, name, value.items(), 1)
    return (row, schema) if flat_row is None else (flat_row, build_schema(tuple(flat_row), column))
