"""Applying filters to game records, and finding duplicates."""

from collections.abc import Iterator

import numpy as np

from tinychess.games.filters import SPEEDS, TERMINATIONS, Filters
from tinychess.games.games import UNKNOWN_RESULT
from tinychess.games.import_statistics import ImportStatus
from tinychess.games.records import estimate_duration_seconds

_RUN_GROWTH_FACTOR = 8


def _is_out_of_range(values: np.ndarray, minimum: int | None, maximum: int | None) -> np.ndarray:
    """Return a mask of the values outside the bounds. 0 means unknown, and fails either bound."""
    if minimum is None and maximum is None:
        return np.zeros(len(values), bool)
    return (values < max(minimum or 0, 1)) | (values > (maximum or np.inf))


def _iterate_header_failures(records: np.ndarray, filters: Filters) -> Iterator[tuple[ImportStatus, np.ndarray]]:
    """Yield each filter's status, with a mask of the games that fail it."""
    info = records["info"]
    for ratings in (info["white_rating"], info["black_rating"]):
        yield ImportStatus.RATING, _is_out_of_range(ratings, filters.min_rating, filters.max_rating)
    durations = estimate_duration_seconds(info["base_seconds"], info["increment_seconds"])
    fails_duration = _is_out_of_range(durations, filters.min_duration_seconds, filters.max_duration_seconds)
    yield ImportStatus.TIME_CONTROL, fails_duration
    if filters.speeds:
        speed_codes = [1 + SPEEDS.index(name) for name in filters.speeds]
        yield ImportStatus.SPEED, ~np.isin(records["speed"], speed_codes)
    if filters.rated:
        yield ImportStatus.UNRATED, ~records["rated"]
    if filters.terminations:
        termination_codes = [1 + TERMINATIONS.index(name) for name in filters.terminations]
        yield ImportStatus.TERMINATION, ~np.isin(records["termination"], termination_codes)
    if filters.known_result:
        yield ImportStatus.UNKNOWN_RESULT, info["result"] == UNKNOWN_RESULT
    if filters.no_bots:
        yield ImportStatus.BOT, records["white_bot"] | records["black_bot"]
    for month in filters.exclude_months:
        divisor = 100 if "-" in month else 10_000  # reduces yyyymmdd to yyyymm or yyyy
        yield ImportStatus.MONTH, info["date"] // divisor == int(month.replace("-", ""))


def skip_games(statuses: np.ndarray, status: ImportStatus, mask: np.ndarray) -> None:
    """Set `status` for the games in `mask`. A game that is already skipped keeps its first status."""
    statuses[mask & (statuses == ImportStatus.KEPT.value)] = status


def apply_header_filters(statuses: np.ndarray, records: np.ndarray, filters: Filters) -> None:
    for status, mask in _iterate_header_failures(records, filters):
        skip_games(statuses, status, mask)


def apply_length_filters(statuses: np.ndarray, records: np.ndarray, filters: Filters) -> None:
    skip_games(statuses, ImportStatus.NO_MOVES, records["plies"] == 0)
    skip_games(statuses, ImportStatus.PLIES, _is_out_of_range(records["plies"], filters.min_plies, filters.max_plies))


class KeySet:
    """A set of 64-bit keys in eight bytes each: sorted runs, each at least _RUN_GROWTH_FACTOR times the next."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def add_keys(self, keys: np.ndarray) -> None:
        runs = self._runs
        if len(keys):
            runs.append(np.sort(keys))
        while len(runs) > 1 and len(runs[-2]) < _RUN_GROWTH_FACTOR * len(runs[-1]):
            short_run = runs.pop()
            long_run = runs[-1]
            previous_size = len(long_run)
            # Resizing in place and merging, which a stable sort does here, never holds the long run in memory twice.
            long_run.resize(previous_size + len(short_run), refcheck=False)
            long_run[previous_size:] = short_run
            long_run.sort(kind="stable")

    def contains_keys(self, keys: np.ndarray) -> np.ndarray:
        is_member = np.zeros(len(keys), bool)
        for run in self._runs:
            is_member |= run.take(run.searchsorted(keys), mode="clip") == keys
        return is_member

    def classify_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the keys that are in the set, and of those that occur more than once in `keys`."""
        distinct_keys, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return self.contains_keys(distinct_keys)[inverse], counts[inverse] > 1


class DuplicateDetector:
    """Holds the move hashes and ids of the games kept so far. An id of 0 matches no other."""

    def __init__(self) -> None:
        self._move_hashes = KeySet()
        self._ids = KeySet()

    def add_games(self, move_hashes: np.ndarray, ids: np.ndarray) -> None:
        self._move_hashes.add_keys(move_hashes)
        self._ids.add_keys(ids[ids != 0])

    def find_duplicates(self, move_hashes: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the games that repeat an added game, or an earlier non-duplicate of this batch."""
        has_known_moves, has_repeated_moves = self._move_hashes.classify_keys(move_hashes)
        has_known_id, has_repeated_id = self._ids.classify_keys(ids)
        is_duplicate = has_known_moves | has_known_id
        # Only games that share a key within the batch depend on each other, and need the sequential loop.
        game_indices = np.flatnonzero(~is_duplicate & (has_repeated_moves | has_repeated_id & (ids != 0)))
        candidates = zip(
            game_indices.tolist(), move_hashes[game_indices].tolist(), ids[game_indices].tolist(), strict=True
        )
        batch_hashes = set()
        batch_ids = set()
        for game_index, move_hash, game_id in candidates:
            if move_hash in batch_hashes or (game_id and game_id in batch_ids):
                is_duplicate[game_index] = True
            else:
                batch_hashes.add(move_hash)
                batch_ids.add(game_id)
        return is_duplicate
