"""The manifest of a corpus, `corpus.json`: its filters, sources, counts, array sizes and fingerprints."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np

from tinychess.errors import ConfigError, FormatError
from tinychess.games.filters import Filters
from tinychess.games.games import SPLITS
from tinychess.games.import_statistics import ImportCounts
from tinychess.games.records import RECORD
from tinychess.utils.config import build_dataclass, build_settings, require
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import add_format_header, read_record, to_json_object, write_record

FORMAT_VERSION = 1
MANIFEST_NAME = "corpus.json"
_FORMAT_KIND = "corpus"
_HEADER_KEYS = {"format", "version", "checksum"}

# Each array is stored in NAME.bin. A split's array holds the indices of its games.
ARRAY_DTYPES: dict[str, np.dtype] = {"games": RECORD, "moves": np.dtype("<u2"), "clocks": np.dtype("<u2")}
ARRAY_DTYPES |= dict.fromkeys(SPLITS, np.dtype("<i8"))
PLAYER_ARRAY = "player_colors"  # only a corpus with the `player` filter has it
ALL_ARRAY_DTYPES = ARRAY_DTYPES | {PLAYER_ARRAY: np.dtype("u1")}


@dataclass(frozen=True)
class FileIdentity:
    sha256: str | None  # None for a pipe that was not read to its end
    column: str | None


@dataclass(frozen=True)
class CorpusIdentity:
    fingerprint: str


@dataclass(frozen=True)
class DatasetIdentity:
    revision: str  # a Hub commit, or a SHA-256 of a local copy's files
    subset: str | None
    split: str
    column: str | None


# Sources with equal identities hold the same games.
SourceIdentity = FileIdentity | CorpusIdentity | DatasetIdentity


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    name: str
    identity: SourceIdentity  # its fields are stored at the same level as `name`
    games_read: int
    games_kept: int
    games_moved_to_train: int = 0  # from a held-out split of a source corpus; not stored if 0


@dataclass
class Manifest:
    filters: Filters
    sources: list[SourceRecord] = field(default_factory=list)
    counts: ImportCounts = field(default_factory=ImportCounts)
    sizes: dict[str, int] = field(default_factory=dict)  # committed item counts, by array name
    fingerprint: str = ""
    split_fingerprint: str = ""

    def __post_init__(self) -> None:
        self.sizes = self.sizes or dict.fromkeys(list_array_names(self.filters), 0)

    @property
    def is_full(self) -> bool:
        """Whether the corpus has `filters.first_games` games, so that no further game is read."""
        return self.counts.kept == self.filters.first_games


def list_array_names(filters: Filters) -> list[str]:
    return list(ALL_ARRAY_DTYPES if filters.player else ARRAY_DTYPES)


def get_array_path(directory: Path, array_name: str) -> Path:
    return directory / f"{array_name}.bin"


def serialize_source(source: SourceRecord) -> JsonObject:
    content: JsonObject = {
        "name": source.name,
        **to_json_object(source.identity),
        "games_read": source.games_read,
        "games_kept": source.games_kept,
    }
    if source.games_moved_to_train:
        content["games_moved_to_train"] = source.games_moved_to_train
    return content


def _parse_sources(content: JsonValue) -> list[SourceRecord]:
    if not isinstance(content, list) or not all(isinstance(source, dict) for source in content):
        raise ConfigError(f"sources must be a list of tables, not {content!r}.")
    return [
        build_dataclass(SourceRecord, source | {"identity": source}, "sources", is_stored=True) for source in content
    ]


def _compute_checksum(record: Mapping[str, JsonValue]) -> str:
    content = {key: value for key, value in record.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _require_consistent_counts(manifest: Manifest) -> None:
    counts = manifest.counts
    array_names = list_array_names(manifest.filters)
    require(manifest.sizes.keys() == set(array_names), f"sizes must have the keys {', '.join(array_names)}.")
    kept_totals = {counts.kept, manifest.sizes["games"], sum(source.games_kept for source in manifest.sources)}
    read_totals = {
        counts.read,
        counts.kept + sum(counts.skipped.values()),
        sum(source.games_read for source in manifest.sources),
    }
    is_consistent = len(kept_totals) == len(read_totals) == 1 and min(manifest.sizes.values()) >= 0
    require(is_consistent, "its counts are inconsistent.")


def _parse_manifest(record: JsonObject) -> Manifest:
    expected_keys = {manifest_field.name for manifest_field in fields(Manifest)}
    mismatched_keys = sorted((record.keys() - _HEADER_KEYS) ^ expected_keys)
    require(not mismatched_keys, f"it has missing or unknown keys: {mismatched_keys}.")
    # Release 0.1.0 wrote no checksum. Its counts are checked against each other below.
    if "checksum" in record:
        require(record["checksum"] == _compute_checksum(record), "it does not match its checksum.")
    filters = build_settings(Filters, record["filters"], "filters")
    content = {**record, "filters": filters, "sources": _parse_sources(record["sources"])}
    manifest = build_dataclass(Manifest, content, is_stored=True)
    _require_consistent_counts(manifest)
    return manifest


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_NAME
    record = read_record(path, _FORMAT_KIND, FORMAT_VERSION)
    try:
        return _parse_manifest(record)
    except ConfigError as error:
        raise FormatError(f"{path} is damaged: {error} Prepare it again with --force.") from None


def write_manifest(directory: Path, manifest: Manifest) -> None:
    content = to_json_object(manifest)
    content["sources"] = [serialize_source(source) for source in manifest.sources]
    content["checksum"] = _compute_checksum(add_format_header(_FORMAT_KIND, FORMAT_VERSION, content))
    write_record(directory / MANIFEST_NAME, _FORMAT_KIND, FORMAT_VERSION, content)
