"""Checks that a command resumes only in a directory that the same command wrote."""

import json
from collections.abc import Mapping
from pathlib import Path

from tinychess.errors import ConfigError
from tinychess.utils.config import flatten_table
from tinychess.utils.json_types import JsonValue
from tinychess.utils.staging import recover_interrupted_writes

_MAX_DESCRIBED_CHANGES = 4


def describe_changes(old_table: Mapping[str, JsonValue], new_table: Mapping[str, JsonValue]) -> str:
    """Return a phrase that lists the settings that differ between two nested tables, or "" if none differ."""
    # The round trip through JSON makes a tuple equal to the list that it is stored as.
    old_values = flatten_table(json.loads(json.dumps(old_table)))
    new_values = flatten_table(json.loads(json.dumps(new_table)))
    changes = [
        f"{key} was {json.dumps(old_values.get(key))} and is now {json.dumps(new_values.get(key))}"
        for key in old_values | new_values
        if old_values.get(key) != new_values.get(key)
    ]
    if len(changes) > _MAX_DESCRIBED_CHANGES:
        changes[_MAX_DESCRIBED_CHANGES:] = [f"and {len(changes) - _MAX_DESCRIBED_CHANGES} more"]
    return "; ".join(changes)


def is_own_record(path: Path, kind: str) -> bool:
    """Whether the content of `path` is a tinychess record of that `kind`, of any version."""
    try:
        record = json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError:
        return False
    return isinstance(record, dict) and record.get("format") == f"tinychess-{kind}"


def require_own_directory(directory: Path, record_name: str, description: str) -> None:
    """Refuse a `directory` that is not empty and lacks the record `record_name`, so that no user file is overwritten.

    The record's kind is the stem of `record_name`. `description` names such a directory in errors, as in "run".
    """
    if directory.exists() and not directory.is_dir():
        raise ConfigError(f"{directory} is a file. Choose another --out.")
    recover_interrupted_writes(directory)
    record_path = directory / record_name
    if is_own_record(record_path, record_path.stem):
        return
    if record_path.exists():
        raise ConfigError(
            f"{directory} is not a {description}: its {record_name} is damaged or not tinychess's. "
            "Choose another --out."
        )
    if any(not path.name.startswith(".") for path in directory.glob("*")):
        raise ConfigError(f"{directory} is not empty and is not a {description}. Choose another --out.")
