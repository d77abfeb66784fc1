"""Stored records: dataclasses as JSON files with a format name, a version and migrations."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Generic, TypeVar

from tinychess.errors import ConfigError, FormatError
from tinychess.utils.config import STORED_KEY, build_dataclass
from tinychess.utils.files import write_text
from tinychess.utils.json_types import JsonObject, JsonValue

Record = TypeVar("Record")
Migration = Callable[[JsonObject], JsonObject]

OMIT_IF_NONE: dict[str, object] = {"omit_if_none": True}  # field metadata: write no key for None


def stored_as(key: str) -> dict[str, object]:
    """Return the metadata of a dataclass field whose JSON key is `key`, in place of the field's name."""
    return {STORED_KEY: key}


def _to_json_value(value: object) -> JsonValue:
    if isinstance(value, Enum):
        return _to_json_value(value.value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if dataclasses.is_dataclass(value):
        return to_json_object(value)
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # a numpy scalar or array; this module does not import numpy
        return value.tolist()
    raise TypeError(f"A value of type {type(value).__name__} cannot be stored as JSON.")


def to_json_object(instance: object) -> JsonObject:
    """Convert a dataclass instance to JSON values, in field order."""
    if not dataclasses.is_dataclass(instance):
        raise TypeError(f"instance must be a dataclass, not {type(instance).__name__}.")
    content: JsonObject = {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if value is not None or not field.metadata.get("omit_if_none"):
            content[field.metadata.get(STORED_KEY, field.name)] = _to_json_value(value)
    return content


def from_json_object(record_type: type[Record], content: object, source: Path | str) -> Record:
    """Invert `to_json_object`, ignoring unknown keys. A FormatError names `source` and the invalid key."""
    try:
        return build_dataclass(record_type, content, is_stored=True)
    except ConfigError as error:
        raise FormatError(f"{source} is damaged: {error}") from None


def add_format_header(kind: str, version: int, content: Mapping[str, JsonValue]) -> JsonObject:
    return {"format": f"tinychess-{kind}", "version": version, **content}


def parse_record(text: str | bytes, path: Path, kind: str, version: int) -> JsonObject:
    """Parse JSON that has a format header. Refuse a record of another `kind`, or one newer than `version`."""
    try:
        record = json.loads(text)
    except ValueError as error:
        raise FormatError(f"{path} is damaged: {error}.") from None
    if not isinstance(record, dict) or record.get("format") != f"tinychess-{kind}":
        raise FormatError(f"{path} is not a tinychess {kind}.")
    if not isinstance(record.get("version"), int) or record["version"] > version:
        raise FormatError(f"{path} has {kind} format {record.get('version')}; this release reads {version}. Upgrade.")
    return record


def read_record(path: Path, kind: str, version: int) -> JsonObject:
    if not path.is_file():
        raise FormatError(f"{path.parent} is not a tinychess {kind}: it has no {path.name}.")
    return parse_record(path.read_bytes(), path, kind, version)


def write_record(path: Path, kind: str, version: int, content: Mapping[str, JsonValue]) -> None:
    write_text(path, json.dumps(add_format_header(kind, version, content), indent=2) + "\n")


@dataclasses.dataclass(frozen=True)
class RecordFormat(Generic[Record]):
    """How one dataclass is stored.

    `migrations[n]` upgrades the JSON of version n to version n + 1; a version without an entry needs no change.
    `normalize` runs last on every record, for changes that were made without a new version.
    """

    kind: str
    version: int
    record_type: type[Record]
    migrations: Mapping[int, Migration] = dataclasses.field(default_factory=dict)
    normalize: Migration | None = None

    def read_file(self, path: Path) -> Record:
        return self._build_record(read_record(path, self.kind, self.version), path)

    def write_file(self, path: Path, record: Record) -> None:
        write_record(path, self.kind, self.version, to_json_object(record))

    def parse_text(self, text: str | bytes, path: Path) -> Record:
        return self._build_record(parse_record(text, path, self.kind, self.version), path)

    def serialize_record(self, record: Record) -> JsonObject:
        return add_format_header(self.kind, self.version, to_json_object(record))

    def _build_record(self, content: JsonObject, path: Path) -> Record:
        stored_version = content["version"]
        assert isinstance(stored_version, int)
        for version, migrate in sorted(self.migrations.items()):
            if version >= stored_version:
                content = migrate(content)
        if self.normalize:
            content = self.normalize(content)
        return from_json_object(self.record_type, content, path)
