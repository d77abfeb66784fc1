"""Importing sources into a corpus: filter, drop duplicates, count, assign splits, and commit atomically."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from tinychess.errors import DataError, WriteError
from tinychess.games.corpus import Corpus
from tinychess.games.corpus_writer import CorpusWriter, open_writer
from tinychess.games.filters import Filters
from tinychess.games.import_statistics import (
    ERROR_STATUSES,
    MAX_LOCATIONS_PER_REASON,
    ImportCounts,
    ImportProgressCallback,
    ImportStatus,
    NothingKeptError,
)
from tinychess.games.manifest import SourceRecord
from tinychess.games.players import is_same_player
from tinychess.games.reading.inputs import CorpusInput, Input, ReadOptions
from tinychess.games.records import GameBatch
from tinychess.games.selection import DuplicateDetector, apply_length_filters
from tinychess.games.split_assignment import TRAIN_INDEX, SplitAssigner, SplitPlan
from tinychess.utils import files

_MAX_NAMED_SOURCES = 3  # in an error message


def create_cache_error(reason: str) -> WriteError:
    return WriteError(
        f"Cannot write the cache {files.get_cache_directory()}: {reason}. "
        "Free space there, or set TINYCHESS_CACHE to another directory."
    )


@contextmanager
def translate_cache_errors() -> Iterator[None]:
    """Attribute a full disk to the cache. Outputs raise WriteError, so an OSError comes from caching compiled code."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        raise create_cache_error(str(error.strerror)) from None


def _update_counts(counts: ImportCounts, batch: GameBatch, statuses: np.ndarray) -> None:
    """Count the first `len(statuses)` games of `batch`."""

    def count_games(counts_by_reason: dict[str, int], reason: str, mask: np.ndarray) -> None:
        game_indices = np.flatnonzero(mask)
        if len(game_indices):
            counts_by_reason[reason] = counts_by_reason.get(reason, 0) + len(game_indices)
            locations = counts.locations.setdefault(reason, [])
            locations += map(batch.describe_game, game_indices[: MAX_LOCATIONS_PER_REASON - len(locations)].tolist())

    is_kept = statuses == ImportStatus.KEPT
    counts.read += len(statuses)
    counts.kept += int(is_kept.sum())
    for status in np.unique(statuses[~is_kept]).tolist():
        count_games(counts.skipped, ImportStatus(status).reason, statuses == status)
    for field_name, mask in batch.unread_masks.items():
        count_games(counts.unread, f"unread_{field_name}", mask[: len(statuses)])
    # Sorted by reason, so that the manifest does not depend on the batch boundaries.
    counts.skipped = dict(sorted(counts.skipped.items()))
    counts.unread = dict(sorted(counts.unread.items()))
    counts.locations = dict(sorted(counts.locations.items()))


def _require_valid_games(batch: GameBatch, statuses: np.ndarray) -> None:
    invalid_indices = np.flatnonzero(np.isin(statuses, ERROR_STATUSES))
    if len(invalid_indices):
        raise DataError(f"{batch.describe_game(int(invalid_indices[0]))} Without --strict, such a game is skipped.")


def _create_duplicate_detector(existing: Corpus | None) -> DuplicateDetector:
    detector = DuplicateDetector()
    if existing is not None:
        for records in existing.iterate_chunks():
            detector.add_games(records["move_hash"], records["id"])
    return detector


def _add_player_colors(batch: GameBatch, source: Input, first_index: int, filters: Filters) -> GameBatch:
    """A corpus stores no names, so it can supply only the player that it was prepared with."""
    if isinstance(source, CorpusInput):
        stored_player = source.corpus.manifest.filters.player
        if stored_player and not is_same_player(stored_player, filters.player):
            raise DataError(f"{source.name} holds only the games of {stored_player!r}. Give that name as --player.")
        game_indices = first_index + np.arange(len(batch.records))
        batch = replace(batch, player_colors=source.corpus.read_player_colors(game_indices))
    if filters.player and batch.player_colors is None:
        raise DataError(f"{source.name} has no players' names, which --player needs. Give the files of games.")
    return batch


class _Importer:
    """Writes the games of one source after another. `detector` is None if duplicates are kept."""

    def __init__(
        self, writer: CorpusWriter, detector: DuplicateDetector | None, assigner: SplitAssigner, options: ReadOptions
    ) -> None:
        self._writer = writer
        self._detector = detector
        self._assigner = assigner
        self._options = options
        self._manifest = writer.manifest

    def _select_games(self, batch: GameBatch) -> np.ndarray:
        """Return the indices of the games to store, and add the batch to the manifest's counts."""
        filters = self._manifest.filters
        counts = self._manifest.counts
        statuses = batch.statuses
        apply_length_filters(statuses, batch.records, filters)
        game_indices = np.flatnonzero(statuses == ImportStatus.KEPT)
        if self._detector:
            move_hashes = batch.records["move_hash"][game_indices]
            is_duplicate = self._detector.find_duplicates(move_hashes, batch.records["id"][game_indices])
            statuses[game_indices[is_duplicate]] = ImportStatus.DUPLICATE
            game_indices = game_indices[~is_duplicate]
        if filters.first_games and counts.kept + len(game_indices) >= filters.first_games:
            game_indices = game_indices[: filters.first_games - counts.kept]
            statuses = statuses[: game_indices[-1] + 1]
        if self._options.strict:
            _require_valid_games(batch, statuses)
        _update_counts(counts, batch, statuses)
        return game_indices

    def _write_batch(self, batch: GameBatch) -> int:
        """Write the games that pass the filters. Return how many moved from a held-out split of a corpus into train."""
        game_indices = self._select_games(batch)
        if not len(game_indices):
            return 0
        move_hashes = batch.records["move_hash"][game_indices]
        ids = batch.records["id"][game_indices]
        if self._detector:
            self._detector.add_games(move_hashes, ids)
        records = batch.records.take(game_indices)
        was_held_out = records["split"] != TRAIN_INDEX  # only records from a corpus have a split yet
        records["split"] = self._assigner.assign_splits(move_hashes, ids)
        game_mask = np.zeros(len(batch.records), bool)
        game_mask[game_indices] = True
        ply_mask = np.repeat(game_mask, batch.records["plies"])
        clocks = None if batch.clocks is None else batch.clocks[ply_mask]
        player_colors = None if batch.player_colors is None else batch.player_colors[game_indices]
        self._writer.append_games(records, batch.moves[ply_mask], clocks, player_colors)
        return int(np.count_nonzero(was_held_out & (records["split"] == TRAIN_INDEX)))

    def import_source(self, source: Input, progress: ImportProgressCallback | None) -> None:
        counts = self._manifest.counts
        previous_read_count = counts.read
        previous_kept_count = counts.kept
        moved_count = 0
        with closing(source.read_batches(self._manifest.filters, self._options)) as batches:
            for batch in batches:
                first_index = counts.read - previous_read_count
                moved_count += self._write_batch(_add_player_colors(batch, source, first_index, self._manifest.filters))
                if progress:
                    progress(counts)
                if self._manifest.is_full:
                    break
        record = SourceRecord(
            name=source.name,
            identity=source.compute_identity(self._options),
            games_read=counts.read - previous_read_count,
            games_kept=counts.kept - previous_kept_count,
            games_moved_to_train=moved_count,
        )
        self._manifest.sources.append(record)


def _format_source_names(inputs: Sequence[Input]) -> str:
    names = [source.name for source in inputs[:_MAX_NAMED_SOURCES]]
    if len(inputs) > _MAX_NAMED_SOURCES:
        names.append("…")
    return ", ".join(names)


def add_games(
    directory: Path,
    inputs: Sequence[Input],
    filters: Filters,
    plan: SplitPlan,
    options: ReadOptions,
    progress: ImportProgressCallback | None = None,
    existing: Corpus | None = None,
) -> None:
    """Add the inputs' games to `existing`, the locked corpus in `directory`, or create one in the empty `directory`."""
    assigner = SplitAssigner(filters, plan, existing)
    detector = None if filters.keep_duplicates else _create_duplicate_detector(existing)
    with open_writer(directory, filters, existing) as writer, translate_cache_errors():
        importer = _Importer(writer, detector, assigner, options)
        for source in inputs:
            if writer.manifest.is_full:
                break
            importer.import_source(source, progress)
        if not writer.manifest.counts.kept:
            raise NothingKeptError(_format_source_names(inputs), writer.manifest.counts)
