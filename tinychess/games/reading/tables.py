"""Converting table rows to PGN text, so that one parser reads every format."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice

from tinychess.games.reading import training_text
from tinychess.games.reading.columns import MissingColumnError, Row, Schema, flatten_row, parse_literal
from tinychess.games.reading.row_tags import RowValues, build_tags, infer_conventions
from tinychess.games.reading.text import Layout

SAMPLE_ROW_COUNT = 100  # the rows from which a table's conventions are inferred
_GAMES_PER_BLOCK = 64
_ROW_END = chr(Layout.TABLE_ROWS)
_UNSAFE_IN_TAG = re.compile(f'["\\\\\r\n{_ROW_END}\u201c\u201d]')
_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]+)?")
_LIST_START = re.compile(r"""\[\s*['"]|\[[a-hN][\w-]+,""")
_MOVE_KEYS = ("san", "uci", "lan", "move", "notation")  # of a move that is stored as an object


def format_clock(seconds: float) -> str:
    """Return a clock comment, with a leading space."""
    total_seconds, tenths = divmod(round(10 * seconds), 10)
    fraction = f".{tenths}" if tenths else ""
    return f" {{[%clk {total_seconds // 3600}:{total_seconds // 60 % 60:02}:{total_seconds % 60:02}{fraction}]}}"


def _format_move(move: object) -> str:
    if isinstance(move, dict):
        move = next((move[key] for key in _MOVE_KEYS if move.get(key)), "unreadable")
    return str(move)


def _format_cell(cell: object) -> str:
    """Return the text of a cell of the move column."""
    if isinstance(cell, str):
        if cell.startswith("[") and _LIST_START.match(cell):  # a list, as pandas writes one into CSV
            return re.sub(r"""[][ ,'"]+""", " ", cell)
        return cell if " " in cell or "<" in cell else cell.replace("|", " ")
    if isinstance(cell, list):
        return " ".join(cell if set(map(type, cell)) == {str} else map(_format_move, cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell)


def _extract_values(row: Row, schema: Schema, column: str | None) -> RowValues:
    if len(row) == 1 and not column:
        return RowValues(_format_cell(*row.values()), {}, {})
    tags = {tag: value for name, tag in schema.tags if (value := row[name]) is not None and value != ""}
    fields = {field: value for name, field in schema.fields if (value := row[name]) is not None}
    movetext = "" if schema.move_column is None else _format_cell(row[schema.move_column])
    return RowValues(movetext, tags, fields)


def _add_clocks(movetext: str, clocks: object, ticks_per_second: int) -> str:
    if isinstance(clocks, str) and clocks.startswith("["):
        clocks = parse_literal(clocks)
    if not isinstance(clocks, list):
        return movetext
    moves = movetext.split()
    # Lichess appends the clock at which a player resigned or agreed to a draw.
    extra_count = 1 if ticks_per_second > 1 else 0
    if not 0 <= len(clocks) - len(moves) <= extra_count or "." in movetext:
        return movetext
    comments = (format_clock(float(time) / ticks_per_second) if _NUMBER.fullmatch(str(time)) else "" for time in clocks)
    return " ".join(move + comment for move, comment in zip(moves, comments, strict=False))


@lru_cache(256)
def _build_header_template(tags: tuple[str, ...]) -> str:
    return "".join(f'[{tag} "%s"]' for tag in tags)


def _format_tags(tags: dict[str, object]) -> str:
    values = tuple(map(str, tags.values()))
    if _UNSAFE_IN_TAG.search("".join(values)):
        values = tuple(_UNSAFE_IN_TAG.sub(" ", value) for value in values)
    return _build_header_template(tuple(tags)) % values


def _format_games(name: str, rows: Iterable[Row], column: str | None) -> Iterator[str]:
    flat_rows = (flatten_row(row, column) for row in rows)
    sample = list(islice(flat_rows, SAMPLE_ROW_COUNT))
    if not sample:
        return
    if all(schema.move_column is None and (column or len(row) != 1) for row, schema in sample):
        raise MissingColumnError(name, list(sample[0][0]), column)
    sample_values = [_extract_values(row, schema, column) for row, schema in sample]
    columns = {column_name for row, _ in sample for column_name in row}
    is_lichess = any(schema.lichess_columns for _, schema in sample)
    conventions = infer_conventions(sample_values, columns, is_lichess)
    context_length = training_text.infer_context_length([values.movetext for values in sample_values])
    for values in chain(sample_values, (_extract_values(row, schema, column) for row, schema in flat_rows)):
        movetext = values.movetext.replace(_ROW_END, " ")
        if "clock_seconds" in values.fields:
            movetext = _add_clocks(movetext, values.fields["clock_seconds"], 1)
        elif is_lichess and "clock_centiseconds" in values.fields:
            movetext = _add_clocks(movetext, values.fields["clock_centiseconds"], 100)
        games = training_text.split_games(movetext)
        if len(movetext) == context_length and not games[-1].endswith(("#", "1-0", "0-1", "1/2-1/2")):
            games[-1] = "cut-off-game"  # counted as unreadable
        # The columns of a row with several games cannot be attributed to one of them.
        has_tags = len(games) == 1 and (values.tags or values.fields)
        header = _format_tags(build_tags(values, conventions)) if has_tags else ""
        for game in games:
            yield f'[Row ""]{header}\n{game}\n{_ROW_END}'


def format_rows(name: str, rows: Iterable[Row], column: str | None) -> Iterator[bytes]:
    """Yield blocks of Layout.TABLE_ROWS text. A row that lacks the move column is a game without moves."""
    games = _format_games(name, rows, column)
    while block := "".join(islice(games, _GAMES_PER_BLOCK)):
        yield block.encode(errors="replace")
