"""The split of a game. It depends only on that game, so adding files to a corpus never changes it."""

import numpy as np

from tinychess.games.filters import Filters
from tinychess.games.games import Games
from tinychess.rules.hashing import hash_span, hash_to_fraction
from tinychess.utils.jit import jit


@jit
def _hash_segments(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(hashes)):
        hashes[index] = hash_span(values, offsets[index], offsets[index + 1])
    return hashes


@jit
def _map_hashes_to_splits(hashes: np.ndarray, validation_start: float, test_start: float) -> np.ndarray:
    split_indices = np.empty(len(hashes), np.uint8)
    for index in range(len(hashes)):
        fraction = hash_to_fraction(hashes[index])
        split_indices[index] = (fraction >= validation_start) + (fraction >= test_start)
    return split_indices


def compute_move_hashes(games: Games) -> np.ndarray:
    """Return the stable hash (uint64) of each game's moves."""
    return _hash_segments(games.moves, games.offsets)


def assign_splits(move_hashes: np.ndarray, game_ids: np.ndarray, filters: Filters) -> np.ndarray:
    """Return each game's index in SPLITS. A game whose id is 0 has no id, and is split by its moves."""
    hashes = move_hashes.copy()
    if filters.split_by == "id":
        has_id = game_ids != 0
        id_words = game_ids[has_id].view(np.uint16)  # four words an id
        hashes[has_id] = _hash_segments(id_words, np.arange(0, len(id_words) + 1, 4))
    validation_start = 1.0 - filters.validation_share - filters.test_share
    return _map_hashes_to_splits(hashes, validation_start, 1.0 - filters.test_share)
