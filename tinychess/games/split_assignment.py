"""Assigning splits so that a stored game keeps its split, and copies of a game share one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters
from tinychess.games.games import SPLITS
from tinychess.games.selection import KeySet
from tinychess.games.splits import assign_splits
from tinychess.utils.config import require
from tinychess.utils.json_types import JsonValue

TRAIN_INDEX = SPLITS.index("train")
_ABSENT = -1


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """How the stored splits of source corpora constrain a new corpus. Any other game is split by its hash."""

    preserved: Sequence[Corpus] = ()  # their games keep their splits
    protected: Sequence[Corpus] = ()  # their games may only move from train towards test
    groups_copies: bool = True  # a game takes the split of the first game with the same moves


# Release 0.1.0 split every game by its hash alone. Resuming one of its runs may need that corpus again.
HASH_ONLY_PLAN = SplitPlan(groups_copies=False)


def plan_splits(
    corpora: Sequence[Corpus], split_settings: Mapping[str, JsonValue], *, allow_held_out_in_train: bool
) -> SplitPlan:
    """Plan the splits of the source `corpora`, given the SPLIT_SETTINGS that the user set explicitly.

    A lower share or another `split_by` moves held-out games into train only with `allow_held_out_in_train`.
    """
    preserved = []
    protected = []
    for corpus in corpora:
        stored_settings = vars(corpus.manifest.filters)
        changes = {name: value for name, value in split_settings.items() if value != stored_settings[name]}
        only_raises_shares = all(
            name != "split_by" and value > stored_settings[name] for name, value in changes.items()
        )
        if not changes:
            preserved.append(corpus)
        elif only_raises_shares or not allow_held_out_in_train:
            protected.append(corpus)
    return SplitPlan(preserved=preserved, protected=protected)


class _SplitIndex:
    """A map from move hash to split index, in eight bytes per game."""

    def __init__(self, corpora: Iterable[Corpus]) -> None:
        self._hash_sets = [KeySet() for _ in SPLITS]
        for corpus in corpora:
            for records in corpus.iterate_chunks():
                self.add_games(records["move_hash"], records["split"])

    def add_games(self, move_hashes: np.ndarray, splits: np.ndarray) -> None:
        for split_index, hash_set in enumerate(self._hash_sets):
            hash_set.add_keys(move_hashes[splits == split_index])

    def find_splits(self, move_hashes: np.ndarray, *, prefer_train: bool = False) -> np.ndarray:
        """Return each game's split index, or _ABSENT. Of several, return the highest, or lowest if `prefer_train`."""
        splits = np.full(len(move_hashes), _ABSENT)
        hash_sets = list(enumerate(self._hash_sets))
        for split_index, hash_set in reversed(hash_sets) if prefer_train else hash_sets:
            splits[hash_set.contains_keys(move_hashes)] = split_index
        return splits


class SplitAssigner:
    """Assigns the splits of the games that are added to `existing`, or to a new corpus, in order."""

    def __init__(self, filters: Filters, plan: SplitPlan, existing: Corpus | None) -> None:
        self._filters = filters
        self._preserved = _SplitIndex(plan.preserved)
        self._protected = _SplitIndex(plan.protected)
        # In a new corpus that is split by moves, the split is already a function of the move hash.
        copies_may_differ = filters.split_by == "id" or existing is not None
        self._groups_copies = plan.groups_copies and filters.keep_duplicates and copies_may_differ
        source_corpora = [*plan.preserved, *plan.protected]
        is_index_needed = self._groups_copies or source_corpora
        self._assigned = _SplitIndex([existing] if existing is not None and is_index_needed else [])
        if existing is not None:
            for corpus in source_corpora:
                self._require_held_out_unseen(corpus, existing)

    def _require_held_out_unseen(self, source: Corpus, existing: Corpus) -> None:
        conflict_count = 0
        for records in source.iterate_chunks():
            held_out_hashes = records["move_hash"][records["split"] != TRAIN_INDEX]
            existing_splits = self._assigned.find_splits(held_out_hashes, prefer_train=True)
            conflict_count += int(np.count_nonzero(existing_splits == TRAIN_INDEX))
        require(
            not conflict_count,
            f"{conflict_count:,} held-out games of {source.path} are training games of {existing.path}, whose splits "
            "cannot change. Prepare both into a new --out, which holds those games out.",
        )

    def assign_splits(self, move_hashes: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return each game's index in SPLITS."""
        preserved_splits = self._preserved.find_splits(move_hashes)
        hashed_splits = assign_splits(move_hashes, ids, self._filters)
        splits = np.where(preserved_splits == _ABSENT, hashed_splits, preserved_splits)
        splits = np.maximum(splits, self._protected.find_splits(move_hashes))
        if not self._groups_copies:
            return splits
        distinct_hashes, first_indices, inverse = np.unique(move_hashes, return_index=True, return_inverse=True)
        distinct_splits = self._assigned.find_splits(distinct_hashes, prefer_train=True)
        is_new = distinct_splits == _ABSENT
        distinct_splits[is_new] = splits[first_indices[is_new]]
        self._assigned.add_games(distinct_hashes[is_new], distinct_splits[is_new])
        return distinct_splits[inverse]
