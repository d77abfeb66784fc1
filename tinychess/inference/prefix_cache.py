"""The state of a model after a prompt, so that the next turn of the game processes only the new tokens."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

_MAX_BYTE_COUNT = 1 << 29
_MAX_NEW_TOKEN_COUNT = 24  # of a move and its reply; a prefix that is shorter by more than this is not searched for


class CachedPrefix(NamedTuple):
    token_count: int
    state: Tensor


class PrefixCache:
    """Maps token ids to a tensor of the engine's choice: a transformer's keys and values, or a recurrent state.

    A cache serves one engine, and is valid only while the weights do not change. The oldest entries are evicted first.
    """

    def __init__(self, max_entry_count: int | None = None) -> None:
        self._max_entry_count = max_entry_count
        self._states: dict[bytes, Tensor] = {}
        self._byte_count = 0

    def pop_longest_prefix(self, token_ids: np.ndarray) -> CachedPrefix | None:
        """Remove and return the entry for the longest prefix of `token_ids`, which may be all of them."""
        content = token_ids.tobytes()
        for token_count in range(len(token_ids), max(0, len(token_ids) - _MAX_NEW_TOKEN_COUNT), -1):
            key = content[: token_count * token_ids.itemsize]
            if key in self._states:
                return CachedPrefix(token_count, self._remove_entry(key))
        return None

    def store_state(self, token_ids: np.ndarray, state: Tensor) -> None:
        key = token_ids.tobytes()
        if key not in self._states:
            self._states[key] = state
            self._byte_count += state.nbytes
        while self._is_over_capacity():
            self._remove_entry(next(iter(self._states)))

    def _is_over_capacity(self) -> bool:
        has_too_many_entries = self._max_entry_count is not None and len(self._states) > self._max_entry_count
        return has_too_many_entries or self._byte_count > _MAX_BYTE_COUNT

    def _remove_entry(self, key: bytes) -> Tensor:
        state = self._states.pop(key)
        self._byte_count -= state.nbytes
        return state
