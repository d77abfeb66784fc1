"""The cached corpora of one request: the same source paths, filters and options.

Each distinct result has its own directory and is never deleted, because a run records the path of its corpus.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tinychess.errors import FormatError
from tinychess.games import players, prepare, reading, records, selection, split_assignment, splits
from tinychess.games.corpus import Corpus
from tinychess.games.manifest import MANIFEST_NAME, Manifest, read_manifest
from tinychess.games.reading.inputs import Input, ReadOptions
from tinychess.utils import files
from tinychess.utils.json_types import JsonValue
from tinychess.utils.records import RecordFormat, stored_as
from tinychess.utils.staging import commit_swap, temporary_directory


@dataclass(frozen=True)
class _CacheEntry:
    """`state_key` is that of the inputs that the entry was last used for. A None `reader_key` matches no reader."""

    state_key: str | None = field(metadata=stored_as("state"))
    reader_key: str | None = field(metadata=stored_as("reader"))


@dataclass(frozen=True)
class _CacheIndex:
    entries: dict[str, _CacheEntry]  # by directory name


_INDEX_NAME = "index.json"
_INDEX_FORMAT = RecordFormat("corpus-cache", 1, _CacheIndex)


def compute_key(value: JsonValue) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@cache
def compute_reader_key() -> str:
    """Return a digest of the code that parses sources. An entry with another reader key is prepared again."""
    paths = sorted(Path(reading.__file__).parent.glob("*.py"))
    paths += [Path(str(module.__file__)) for module in (players, prepare, records, selection, split_assignment, splits)]
    return compute_key([files.compute_file_sha256(path) for path in paths])


class CorpusCache:
    """The entries in `directory`, whose lock the caller holds."""

    def __init__(self, directory: Path, inputs: Sequence[Input], options: ReadOptions) -> None:
        self._directory = directory
        self._inputs = inputs
        self._options = options
        self._state_key = self._compute_state_key()
        self._index = _CacheIndex({})
        with suppress(FormatError):  # without the index, the inputs are read again
            self._index = _INDEX_FORMAT.read_file(directory / _INDEX_NAME)

    @property
    def is_repeatable(self) -> bool:
        """False if an input is a pipe, which is identified only by reading it."""
        return self._state_key is not None

    def _compute_state_key(self) -> str | None:
        states = [source.read_state() for source in self._inputs]
        return None if None in states else compute_key(states)

    def _read_manifests(self) -> Iterator[tuple[str, Manifest]]:
        for path in sorted(self._directory.glob(f"[!.]*/{MANIFEST_NAME}")):
            with suppress(FormatError):
                yield path.parent.name, read_manifest(path.parent)

    def _get_entry(self, name: str) -> _CacheEntry:
        # Release 0.1.0 wrote no index, and named an entry's directory by its state key.
        return self._index.entries.get(name, _CacheEntry(state_key=name, reader_key=None))

    def _has_same_state(self, name: str) -> bool:
        return self._get_entry(name).state_key == self._state_key

    def _has_same_content(self, manifest: Manifest) -> bool:
        if len(manifest.sources) != len(self._inputs) and not manifest.is_full:  # a full corpus omits later inputs
            return False
        pairs = zip(self._inputs, manifest.sources, strict=False)
        return all(source.matches_record(record, self._options) for source, record in pairs)

    def _record_entry(self, name: str, reader_key: str | None) -> None:
        entry = _CacheEntry(self._state_key, reader_key)
        if self._index.entries.get(name) != entry:
            self._index.entries[name] = entry
            _INDEX_FORMAT.write_file(self._directory / _INDEX_NAME, self._index)

    def _open_intact_corpus(self, name: str) -> Corpus | None:
        try:
            return Corpus(self._directory / name)
        except FormatError:
            return None

    def find_corpus(self, fingerprint: str | None = None) -> Corpus | None:
        """Return an intact corpus of the inputs' current content, by the current reader or with `fingerprint`."""
        if not self.is_repeatable:
            return None
        manifests = dict(self._read_manifests())
        if fingerprint:
            names = [name for name, manifest in manifests.items() if manifest.fingerprint.startswith(fingerprint)]
        else:
            names = [name for name in manifests if self._get_entry(name).reader_key == compute_reader_key()]
        # Comparing content hashes every input, so equal states are tried first.
        for name in sorted(names, key=self._has_same_state, reverse=True):
            is_match = self._has_same_state(name) or self._has_same_content(manifests[name])
            if is_match and (corpus := self._open_intact_corpus(name)):
                self._record_entry(name, self._get_entry(name).reader_key)
                return corpus
        return None

    def build_corpus(self, write_corpus: Callable[[Path], None], *, is_current: bool = True) -> Corpus:
        """Store the corpus that `write_corpus` writes into an empty directory, once for each fingerprint.

        Without `is_current`, only a search by fingerprint finds it.
        """
        with files.translate_write_errors(self._directory), temporary_directory(self._directory) as new_directory:
            temporary_path = new_directory / "corpus"
            temporary_path.mkdir()
            write_corpus(temporary_path)
            fingerprint = read_manifest(temporary_path).fingerprint
            names = (name for name, manifest in self._read_manifests() if manifest.fingerprint == fingerprint)
            name = next(names, fingerprint[:16])
            if self._open_intact_corpus(name):  # other processes may have its arrays open
                (temporary_path / MANIFEST_NAME).replace(self._directory / name / MANIFEST_NAME)
            else:
                temporary_path.rename(new_directory / name)
                commit_swap(new_directory, [name])
        # If an input changed while it was read, its recorded SHA-256 may not be that of the games.
        is_unchanged = self._compute_state_key() == self._state_key
        self._record_entry(name, compute_reader_key() if is_current and is_unchanged else None)
        return Corpus(self._directory / name, verify=False)
