"""Detecting the format of a file, and reading its games."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tinychess.errors import DataError
from tinychess.games.filters import Filters
from tinychess.games.reading import archives, json_rows, streams, table_files, tables, text, training_text, truncation
from tinychess.games.reading.columns import Row
from tinychess.games.records import GameBatch

_COLUMNAR_MAGICS = (table_files.PARQUET_MAGIC, table_files.ARROW_FILE_MAGIC, table_files.ARROW_STREAM_MAGIC)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:')
# Lichess's API sends PGN unless the request asks for JSON, whatever name the download is saved under.
_PGN_START = re.compile(rb'(\xef\xbb\xbf)?\s*\[Event "')
_GIT_LFS_POINTER = b"version https://git-lfs.github.com/"


def is_game_json(name: str, stream: io.BufferedReader) -> bool:
    """Return whether a `.json` file in a directory holds games, as opposed to metadata."""
    with truncation.translate_truncation(name), streams.translate_read_errors(name):
        text_stream = streams.open_text(name, streams.decompress_stream(name, stream))
        return json_rows.has_game_content(text_stream.peek(streams.HEAD_BYTES))


@dataclass(frozen=True)
class FileReader:
    filters: Filters
    column: str | None
    allow_truncated: bool
    thread_count: int

    def _parse_rows(self, name: str, rows: Iterator[Row]) -> Iterator[GameBatch]:
        if self.allow_truncated:
            rows = truncation.stop_at_truncation(rows)
        blocks = tables.format_rows(name, rows, self.column)
        return text.parse_text(name, blocks, text.Layout.TABLE_ROWS, self.filters, self.thread_count)

    def _is_csv(self, head: bytes, suffix: str) -> bool:
        has_column = self.column is not None and self.column.encode() in head.partition(b"\n")[0]
        return suffix in (".csv", ".tsv") or (has_column and suffix != ".pgn")

    def _parse_member(self, name: str, stream: io.BufferedReader, may_be_metadata: bool) -> Iterator[GameBatch]:
        if stream.peek(streams.HEAD_BYTES).startswith(_COLUMNAR_MAGICS):
            return self._parse_rows(name, table_files.read_columnar_rows(name, stream, self.column))
        stream = streams.open_text(name, stream)
        head = stream.peek(streams.HEAD_BYTES)
        suffix = streams.get_format_suffix(name)
        if may_be_metadata and suffix == ".json" and not json_rows.has_game_content(head):
            return iter(())
        if b"\0" in head:
            raise DataError(f"{name} is not a text file.")
        if head.startswith(_GIT_LFS_POINTER):
            raise DataError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        if _JSON_START.match(head) or (suffix in (".jsonl", ".ndjson", ".json") and not _PGN_START.match(head)):
            return self._parse_rows(name, json_rows.read_json_rows(name, stream, self.column))
        if self._is_csv(head, suffix):
            return self._parse_rows(name, table_files.read_csv_rows(name, stream, self.column))
        if training_text.is_training_text(head):
            rows = training_text.join_wrapped_lines(table_files.read_lines(name, stream))
            return self._parse_rows(name, ({self.column or "moves": row} for row in rows))
        layout = text.detect_layout(head, suffix)
        blocks = truncation.read_complete_games(stream, layout) if self.allow_truncated else text.read_blocks(stream)
        return text.parse_text(name, blocks, layout, self.filters, self.thread_count)

    def read_batches(
        self, name: str, stream: io.BufferedReader, *, may_be_metadata: bool = False
    ) -> Iterator[GameBatch]:
        """Yield the games of a file or an archive. With `may_be_metadata`, ignore a `.json` file without games."""
        with truncation.translate_truncation(name):
            for member in archives.iterate_members(name, stream, allow_truncated=self.allow_truncated):
                is_in_archive = member.name != name
                yield from self._parse_member(member.name, member.stream, may_be_metadata or is_in_archive)
