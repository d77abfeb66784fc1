"""Reading the rows of CSV, Parquet and Arrow files."""

import csv
import io
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from tinychess.errors import DataError
from tinychess.games.reading.columns import MissingColumnError, Row, build_schema, find_move_column
from tinychess.games.reading.scan import MAX_GAME_BYTES
from tinychess.games.reading.streams import translate_read_errors

if TYPE_CHECKING:
    from pyarrow import RecordBatch

PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1\0\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_MAX_TITLE_LINES = 20  # above a CSV header
_DELIMITERS = ",;\t|"
_BATCH_ROW_COUNT = 4096
_COLUMN_BUFFER_BYTES = 1 << 24


def read_lines(name: str, stream: io.BufferedReader) -> Iterator[str]:
    # Only player and event names can be in another encoding, and they are not stored.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace", newline="") as text:
        for line_number, line in enumerate(iter(partial(text.readline, MAX_GAME_BYTES + 1), ""), 1):
            if len(line) > MAX_GAME_BYTES:
                raise DataError(f"{name}, line {line_number:,}: a line may have at most {MAX_GAME_BYTES:,} bytes.")
            yield line


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _read_header(name: str, lines: Iterator[str], column: str | None) -> tuple[int, str, list[str]] | None:
    """Consume `lines` up to the first that names the move column. Returns its line number, delimiter and cells."""
    first_cells: list[str] | None = None
    for line_number, line in enumerate(islice(lines, _MAX_TITLE_LINES), 1):
        candidates = [(delimiter, _split_line(line, delimiter)) for delimiter in _DELIMITERS]
        candidates.sort(key=lambda candidate: -len(candidate[1]))
        first_cells = first_cells or candidates[0][1]
        for delimiter, cells in candidates:
            if find_move_column(cells, column) is not None:
                return line_number, delimiter, cells
    if first_cells:
        raise MissingColumnError(name, first_cells, column)
    return None


def read_csv_rows(name: str, stream: io.BufferedReader, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_GAME_BYTES))
    lines = read_lines(name, stream)
    if (header_line := _read_header(name, lines, column)) is None:
        return
    header_line_number, delimiter, header = header_line
    last_line = ""
    reader = csv.reader((last_line := line for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    padding = [""] * len(header)
    previous_cell_count = 0
    try:
        for cells in reader:
            if len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells under a header of {len(header)}")
            if cells == header or not any(cell.strip("\x1a \t\r\n") for cell in cells):
                continue
            if len(cells) < len(header) <= previous_cell_count and not last_line.endswith(("\n", "\r")):
                raise EOFError(f"its last row has {len(cells)} of {len(header)} cells")
            previous_cell_count = len(cells)
            yield dict(zip(header, chain(cells, padding), strict=False))
    except csv.Error as error:
        problem = f"line {header_line_number + reader.line_num:,} is not valid CSV"
        if str(error) == "unexpected end of data":
            raise EOFError(f"{problem}: a quoted cell is never closed") from None
        raise DataError(f"{name}, {problem}: {error}.") from None


def _select_columns(name: str, columns: Sequence[str], column: str | None) -> list[str]:
    """Return the columns of a columnar file that need to be converted to Python objects."""
    if len(columns) == 1:
        return list(columns)
    schema = build_schema(tuple(columns), column)
    if schema.move_column is None and not schema.nested_columns:
        raise MissingColumnError(name, columns, column)
    # In file order, so that a remote file is read forwards.
    used_columns = schema.get_used_columns()
    return [column_name for column_name in columns if column_name in used_columns or schema.move_column is None]


def _iterate_parquet_batches(name: str, stream: io.BufferedReader, column: str | None) -> Iterator["RecordBatch"]:
    import pyarrow.parquet as pq

    if not stream.seekable():
        raise DataError(f"{name} is Parquet inside a pipe or an archive. Unpack it to a file first.")
    file = pq.ParquetFile(stream, buffer_size=_COLUMN_BUFFER_BYTES, pre_buffer=False)
    columns = _select_columns(name, file.schema_arrow.names, column)
    yield from file.iter_batches(_BATCH_ROW_COUNT, columns=columns, use_threads=False)


def _iterate_arrow_batches(name: str, stream: io.BufferedReader, column: str | None) -> Iterator["RecordBatch"]:
    import pyarrow as pa

    # Arrow's file format is its stream format after a magic number.
    if stream.peek(len(ARROW_FILE_MAGIC)).startswith(ARROW_FILE_MAGIC):
        stream.read(len(ARROW_FILE_MAGIC))
    reader = pa.ipc.open_stream(stream)
    columns = _select_columns(name, reader.schema.names, column)
    for batch in reader:
        for offset in range(0, len(batch), _BATCH_ROW_COUNT):
            yield batch.select(columns).slice(offset, _BATCH_ROW_COUNT)


def read_columnar_rows(name: str, stream: io.BufferedReader, column: str | None) -> Iterator[Row]:
    """Yield the rows of a Parquet or Arrow file."""
    import pyarrow as pa

    with translate_read_errors(name):
        is_parquet = stream.peek(len(PARQUET_MAGIC)).startswith(PARQUET_MAGIC)
        iterate_batches = _iterate_parquet_batches if is_parquet else _iterate_arrow_batches
        try:
            for batch in iterate_batches(name, stream, column):
                yield from batch.to_pylist()
        except pa.ArrowException as error:
            raise DataError(f"{name} is damaged or truncated: {error}") from None
