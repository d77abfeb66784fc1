"""Appending games to a corpus. Writing the manifest commits them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters
from tinychess.games.games import SPLITS, compute_offsets
from tinychess.games.manifest import (
    ALL_ARRAY_DTYPES,
    PLAYER_ARRAY,
    Manifest,
    get_array_path,
    read_manifest,
    write_manifest,
)
from tinychess.games.records import NO_CLOCK
from tinychess.games.verification import FingerprintHasher
from tinychess.utils import files


def _truncate_arrays(directory: Path, sizes: dict[str, int]) -> None:
    for array_name, item_count in sizes.items():
        path = get_array_path(directory, array_name)
        byte_count = item_count * ALL_ARRAY_DTYPES[array_name].itemsize
        if path.exists() and path.stat().st_size > byte_count:
            os.truncate(path, byte_count)


class CorpusWriter:
    """Appends games to the arrays of a corpus; see `open_writer`."""

    def __init__(self, directory: Path, manifest: Manifest, hasher: FingerprintHasher) -> None:
        self.manifest = manifest
        self._directory = directory
        self._hasher = hasher
        self._files: dict[str, BinaryIO] = {}

    def open_files(self) -> None:
        with files.translate_write_errors(self._directory):
            _truncate_arrays(self._directory, self.manifest.sizes)  # a killed command may have left uncommitted items
            for array_name in self.manifest.sizes:
                self._files[array_name] = get_array_path(self._directory, array_name).open("ab")

    def close_files(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # raised on a full disk; after `finish_arrays`, no data is left to flush
                file.close()

    def _append_values(self, array_name: str, values: np.ndarray) -> None:
        values = values.astype(ALL_ARRAY_DTYPES[array_name], copy=False)
        with files.translate_write_errors(self._directory):
            self._files[array_name].write(values.view(np.uint8).data)
        self._hasher.add_values(array_name, values)
        self.manifest.sizes[array_name] += len(values)

    def append_games(
        self, records: np.ndarray, moves: np.ndarray, clocks: np.ndarray | None, player_colors: np.ndarray | None
    ) -> None:
        """Store games that each have at least one move. This sets `start` and `clock_start` in `records`."""
        sizes = self.manifest.sizes
        ply_counts = records["plies"]
        starts = compute_offsets(ply_counts)[:-1]
        records["start"] = sizes["moves"] + starts
        records["clock_start"] = -1
        if clocks is not None:
            has_clocks = np.minimum.reduceat(clocks, starts) != NO_CLOCK
            records["clock_start"][has_clocks] = sizes["clocks"] + compute_offsets(ply_counts[has_clocks])[:-1]
            self._append_values("clocks", clocks[np.repeat(has_clocks, ply_counts)])
        for split_index, split in enumerate(SPLITS):
            self._append_values(split, sizes["games"] + np.flatnonzero(records["split"] == split_index))
        if player_colors is not None:
            self._append_values(PLAYER_ARRAY, player_colors)
        self._append_values("moves", moves)
        self._append_values("games", records)

    def finish_arrays(self) -> None:
        """Flush the arrays to disk, and set their fingerprints in `manifest`."""
        with files.translate_write_errors(self._directory):
            for file in self._files.values():
                file.flush()
                os.fsync(file.fileno())
        self.manifest.fingerprint, self.manifest.split_fingerprint = self._hasher.compute_fingerprints()


@contextmanager
def open_writer(directory: Path, filters: Filters, existing: Corpus | None) -> Iterator[CorpusWriter]:
    """Append to `existing`, the corpus in `directory`, or create one. The games are committed if the block succeeds."""
    manifest = Manifest(filters) if existing is None else read_manifest(directory)
    committed_sizes = dict(manifest.sizes)
    hasher = FingerprintHasher()
    if existing is not None:
        hasher.add_corpus(existing)
    writer = CorpusWriter(directory, manifest, hasher)
    try:
        writer.open_files()
        yield writer
        writer.finish_arrays()
    except BaseException:
        writer.close_files()
        _truncate_arrays(directory, committed_sizes)
        raise
    writer.close_files()
    write_manifest(directory, manifest)
