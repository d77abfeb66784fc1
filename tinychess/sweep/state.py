"""The record in a sweep's directory, and the time that the sweep has used."""

import json
import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import cast

from tinychess.artifacts.directories import describe_changes, is_own_record
from tinychess.artifacts.runs import ENTRY_RECORD
from tinychess.sweep.identity import TIME_KEY
from tinychess.sweep.records import SWEEP_FORMAT, SWEEP_RECORD, Extension, SweepRecord
from tinychess.utils.config import require
from tinychess.utils.json_types import JsonObject

_SAVE_INTERVAL_SECONDS = 2


def read_sweep_record(directory: Path) -> SweepRecord | None:
    """Return the record of the sweep in `directory`, or None if it holds no sweep."""
    path = directory / SWEEP_RECORD
    return SWEEP_FORMAT.read_file(path) if is_own_record(path, SWEEP_FORMAT.kind) else None


def read_entry_hash(entry_directory: Path) -> str | None:
    """Return the SHA-256 of the checkpoint that was packaged in `entry_directory`, or None if it holds no entry."""
    path = entry_directory / ENTRY_RECORD
    return json.loads(path.read_bytes()).get("checkpoint_sha256") if is_own_record(path, "entry") else None


class SweepState:
    """Resumes the sweep in `directory`, or starts one. `start_time` is the command's `time.monotonic()`."""

    def __init__(
        self, directory: Path, identity: JsonObject, recipes: dict[str, JsonObject], start_time: float
    ) -> None:
        self.directory = directory
        new_record = SweepRecord(identity=identity, recipes=recipes, machine_id=secrets.token_hex(4))
        self.record = read_sweep_record(directory) or new_record
        changes = describe_changes(self.record.identity, identity)
        require(not changes, f"{directory} holds a different sweep: {changes}. Choose another --out.")
        self._start_time = start_time - self.record.seconds

    @property
    def elapsed_seconds(self) -> float:
        """The total of every command that has worked on the sweep."""
        return time.monotonic() - self._start_time

    @property
    def initial_limit_seconds(self) -> float | None:
        """The --time that the sweep started with, which sets the length of every trial. None with a `stop`."""
        return cast(float | None, self.record.identity[TIME_KEY])

    @property
    def limit_seconds(self) -> float:
        """The --time that the sweep is planned for, or 0 before it has one."""
        record = self.record
        winner_seconds = record.winner.limit_seconds if record.winner else None
        return record.limit_seconds or winner_seconds or self.initial_limit_seconds or 0

    def has_written_entry(self, entry_directory: Path) -> bool:
        """Return whether `entry_directory` holds this sweep's winner, or its winner before the latest extension."""
        extension = self.record.extension
        own_hashes = {self.record.checkpoint_sha256, extension.checkpoint_sha256 if extension else None} - {None}
        return read_entry_hash(entry_directory) in own_hashes

    def is_finished(self, entry_directory: Path) -> bool:
        """Return whether the sweep has a result, and `entry_directory` still holds its entry if it wrote one."""
        outcome = self.record.outcome
        return outcome is not None and (outcome.entry is None or self.has_written_entry(entry_directory))

    def begin_extension(self, limit_seconds: float) -> None:
        """Reopen a finished sweep, which then runs until it has used `limit_seconds` in all."""
        record = self.record
        assert record.winner is not None and record.outcome is not None
        require(
            limit_seconds > record.seconds,
            f"{self.directory} has already used {record.seconds:.0f} s. Pass a larger --time, which is the total.",
        )
        extension = Extension(
            number=record.extension.number + 1 if record.extension else 1,
            start_seconds=record.seconds,
            winner=record.winner,
            outcome=record.outcome,
            checkpoint_sha256=record.checkpoint_sha256,
        )
        self.save_record(replace(record, limit_seconds=limit_seconds, extension=extension, winner=None, outcome=None))

    def save_record(self, record: SweepRecord | None = None) -> None:
        """Write `record`, or else the current record, with the elapsed time."""
        self.record = replace(record or self.record, seconds=self.elapsed_seconds)
        SWEEP_FORMAT.write_file(self.directory / SWEEP_RECORD, self.record)

    def save_periodically(self) -> None:
        if self.elapsed_seconds > self.record.seconds + _SAVE_INTERVAL_SECONDS:
            self.save_record()
