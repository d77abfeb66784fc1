"""The kinds of source behind one interface, and resolving a user's source names to them."""

import glob
import hashlib
import io
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np

from tinychess.errors import DataError
from tinychess.games.corpus import FILE_NAMES, Corpus, is_corpus
from tinychess.games.filters import Filters
from tinychess.games.import_statistics import ImportStatus
from tinychess.games.manifest import CorpusIdentity, DatasetIdentity, FileIdentity, SourceIdentity, SourceRecord
from tinychess.games.reading import hub, streams
from tinychess.games.reading.archives import GAME_SUFFIXES, is_game_path
from tinychess.games.reading.columns import MissingColumnError
from tinychess.games.reading.formats import FileReader, is_game_json
from tinychess.games.records import GameBatch
from tinychess.games.selection import apply_header_filters
from tinychess.utils import files
from tinychess.utils.config import require
from tinychess.utils.json_types import JsonValue

_MAX_WORKERS = 64
_MAX_DEFAULT_WORKERS = 8  # the single decompression thread cannot supply more parser threads
BatchGenerator = Generator[GameBatch, None, None]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    column: str | None = None  # the column of moves in a table
    strict: bool = False  # raise at an invalid game instead of skipping it
    allow_truncated: bool = False  # keep the complete games of a truncated archive
    workers: int | None = None

    def __post_init__(self) -> None:
        require(
            self.workers is None or 1 <= self.workers <= _MAX_WORKERS,
            f"workers must be from 1 to {_MAX_WORKERS}, not {self.workers}.",
        )

    @property
    def thread_count(self) -> int:
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.workers or min(core_count or 1, _MAX_DEFAULT_WORKERS)


class Input(ABC):
    """One source of games."""

    name: str  # for messages and the manifest
    address: str  # for the cache key; independent of the working directory

    @abstractmethod
    def read_state(self) -> JsonValue:
        """Return cheap metadata that changes whenever the games do, or None if the source has none."""

    @abstractmethod
    def compute_identity(self, options: ReadOptions) -> SourceIdentity:
        """Return the identity of the content, which a manifest records."""

    @abstractmethod
    def read_batches(self, filters: Filters, options: ReadOptions) -> BatchGenerator:
        """Yield the games in order, with the header filters applied."""

    @abstractmethod
    def stat_files(self) -> list[os.stat_result]:
        """Return the status of each local file that belongs to the source."""

    def matches_record(self, record: SourceRecord, options: ReadOptions) -> bool:
        """Return whether `record` describes a source with the same content."""
        return self.read_state() is not None and self.compute_identity(options) == record.identity


def _read_file_state(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _create_reader(filters: Filters, options: ReadOptions) -> FileReader:
    return FileReader(filters, options.column, options.allow_truncated, options.thread_count)


def _hash_chunks(chunks: Iterator[bytes], update_digest: Callable[[bytes], None]) -> Iterator[bytes]:
    for chunk in chunks:
        update_digest(chunk)
        yield chunk


class FileInput(Input):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self.address = str(path.resolve())

    @cached_property
    def _sha256(self) -> str:
        return files.compute_file_sha256(self.path)

    def read_state(self) -> JsonValue:
        return _read_file_state(self.path)

    def compute_identity(self, options: ReadOptions) -> SourceIdentity:
        return FileIdentity(self._sha256, options.column)

    def read_batches(self, filters: Filters, options: ReadOptions) -> BatchGenerator:
        with streams.open_file(self.path) as stream:
            yield from _create_reader(filters, options).read_batches(self.name, stream)

    def stat_files(self) -> list[os.stat_result]:
        return [self.path.stat()]


class PipeInput(Input):
    """A named pipe, or standard input if `path` is None. It has a SHA-256 only after it is read to its end."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.name = str(path or "standard input")
        self.address = "-"
        self._sha256: str | None = None

    def read_state(self) -> JsonValue:
        return None

    def compute_identity(self, options: ReadOptions) -> SourceIdentity:
        return FileIdentity(self._sha256, options.column)

    def read_batches(self, filters: Filters, options: ReadOptions) -> BatchGenerator:
        digest = hashlib.sha256()
        with streams.open_file(self.path) if self.path else nullcontext(sys.stdin.buffer) as file:
            chunks = streams.read_chunks(self.name, cast(io.BufferedIOBase, file))
            stream = streams.ChunkStream(_hash_chunks(chunks, digest.update))
            yield from _create_reader(filters, options).read_batches(self.name, stream)
        self._sha256 = digest.hexdigest()

    def stat_files(self) -> list[os.stat_result]:
        if self.path:
            return [self.path.stat()]
        try:
            return [os.fstat(sys.stdin.fileno())]
        except OSError:  # standard input may be an object with no file descriptor
            return []


class CorpusInput(Input):
    def __init__(self, path: Path) -> None:
        self.corpus = Corpus(path)
        self.name = str(path)
        self.address = str(path.resolve())

    def read_state(self) -> JsonValue:
        return self.corpus.fingerprint

    def compute_identity(self, options: ReadOptions) -> SourceIdentity:
        return CorpusIdentity(self.corpus.fingerprint)

    def read_batches(self, filters: Filters, options: ReadOptions) -> BatchGenerator:
        first_index = 0
        for records in self.corpus.iterate_chunks():
            statuses = np.zeros(len(records), np.uint8)
            apply_header_filters(statuses, records, filters)
            records["plies"][statuses != ImportStatus.KEPT] = 0
            moves, clocks = self.corpus.read_plies(records, records["plies"].astype(np.int64))
            yield GameBatch(records, statuses, moves, clocks, partial(self._describe_game, first_index))
            first_index += len(records)

    def stat_files(self) -> list[os.stat_result]:
        return [(self.corpus.path / file_name).stat() for file_name in FILE_NAMES]

    def _describe_game(self, first_index: int, game_index: int) -> str:
        return f"{self.name}, game {first_index + game_index + 1:,}."


class DatasetInput(Input):
    """A data set on the Hub, or its local copy in `directory`. Each of its files is read with its own schema."""

    def __init__(self, name: str, subset: str | None, split: str | None, directory: Path | None = None) -> None:
        self.name = name
        self.subset = subset
        self.split = split or "train"
        self.directory = directory
        self.address = repr((str(directory.resolve()) if directory else name, subset, self.split))

    def _list_local_files(self) -> list[Path]:
        return [*self.directory.glob("README.md"), *_list_game_files(self.directory)] if self.directory else []

    @cached_property
    def _revision(self) -> str:
        if not self.directory:
            return hub.fetch_revision(self.name)
        file_digests = map(files.compute_file_sha256, self._list_local_files())
        return hashlib.sha256("".join(file_digests).encode()).hexdigest()

    def read_state(self) -> JsonValue:
        # No Hub request is made, so that a cached data set works offline and does not change during a run.
        return [(str(path), _read_file_state(path)) for path in self._list_local_files()]

    def compute_identity(self, options: ReadOptions) -> SourceIdentity:
        return DatasetIdentity(self._revision, self.subset, self.split, options.column)

    def read_batches(self, filters: Filters, options: ReadOptions) -> BatchGenerator:
        repository = hub.Repository(self.name, self.directory, None if self.directory else self._revision)
        reader = _create_reader(filters, options)
        for file in repository.list_files(self.subset, self.split):
            ignored_errors = [MissingColumnError] if file.is_auxiliary else []
            with repository.open_file(file.path) as stream, suppress(*ignored_errors):
                yield from reader.read_batches(f"{self.name}/{file.path}", stream, may_be_metadata=True)

    def stat_files(self) -> list[os.stat_result]:
        return [path.stat() for path in self.directory.rglob("*") if path.is_file()] if self.directory else []


def _is_game_file(path: Path, directory: Path) -> bool:
    if not (is_game_path(path.relative_to(directory)) and path.is_file()):
        return False
    if streams.get_format_suffix(path.name) != ".json":
        return True
    with streams.open_file(path) as stream:
        return is_game_json(str(path), stream)


def _list_game_files(directory: Path) -> list[Path]:
    paths = [path for path in directory.rglob("*") if _is_game_file(path, directory)]
    return sorted(paths, key=lambda path: path.parts)


def _is_dataset_name(source: str) -> bool:
    """Return whether `source` is `owner/name`, where `owner` is no local path and `name` has no game file suffix."""
    match = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)", source)
    file_suffixes = {*GAME_SUFFIXES, *streams.CODECS_BY_SUFFIX}
    return bool(match and not Path(match[1]).exists() and Path(source).suffix.lower() not in file_suffixes)


def _resolve_source(source: str, subset: str | None, split: str | None) -> list[Input]:
    if source == "-":
        return [PipeInput(None)]
    if source.startswith("hf:"):
        return [DatasetInput(source.removeprefix("hf:").removeprefix("//datasets/"), subset, split)]
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if not source or not path.exists():
        if matches := sorted(glob.glob(str(path), recursive=True) if "*" in source else []):  # noqa: PTH207
            return _resolve_sources(matches, subset, split)
        if _is_dataset_name(source):
            return [DatasetInput(source, subset, split)]
        raise DataError(f"{source or 'An empty path'}: there is no such file or directory.")
    if not path.is_dir():
        return [FileInput(path) if path.is_file() else PipeInput(path)]
    if is_corpus(path):
        return [CorpusInput(path)]
    game_paths = _list_game_files(path)
    if not game_paths:
        raise DataError(f"{source} is not a corpus and holds no file of games ({', '.join(sorted(GAME_SUFFIXES))}).")
    if subset or split:
        return [DatasetInput(source, subset, split, path)]
    return [FileInput(game_path) for game_path in game_paths]


def _resolve_sources(sources: Sequence[str], subset: str | None, split: str | None) -> list[Input]:
    inputs = []
    for source in sources:
        inputs += _resolve_source(source, subset, split)
    return inputs


def list_source_names(sources: Sequence[str]) -> list[str]:
    """Return `sources` as a list of strings. Python callers may also pass paths, or a single source."""
    return [str(sources)] if isinstance(sources, str | Path) else [str(source) for source in sources or ()]


def find_inputs(sources: Sequence[str], *, subset: str | None = None, split: str | None = None) -> list[Input]:
    """Resolve `sources` to inputs, in order. Every path is checked, but no game is parsed or downloaded."""
    source_names = list_source_names(sources)
    require(source_names, "Name at least one source of games.")
    inputs = _resolve_sources(source_names, subset, split)
    if (subset or split) and not any(isinstance(source, DatasetInput) for source in inputs):
        raise DataError(f"--subset and --split choose part of a data set, but {inputs[0].name} is not a data set.")
    return inputs


def get_source_corpora(inputs: Sequence[Input]) -> list[Corpus]:
    return [source.corpus for source in inputs if isinstance(source, CorpusInput)]


def may_hold_tables(inputs: Sequence[Input]) -> bool:
    """Return False if every input is a corpus or a PGN file, to which `column` does not apply."""
    return not all(
        isinstance(source, CorpusInput) or streams.get_format_suffix(source.name) == ".pgn" for source in inputs
    )
