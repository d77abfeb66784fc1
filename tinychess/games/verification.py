"""Checking every byte of a corpus's arrays against its manifest."""

import hashlib
import os
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from tinychess.errors import FormatError, WriteError
from tinychess.games.games import SPLITS, Games, compute_offsets
from tinychess.games.manifest import ARRAY_DTYPES, PLAYER_ARRAY, get_array_path
from tinychess.games.splits import compute_move_hashes
from tinychess.utils import files

if TYPE_CHECKING:
    from tinychess.games.corpus import Corpus

# A smaller corpus is verified on every open, in about 0.1 s at most.
MIN_STAMPED_BYTES = 32 << 20
# File times have a granularity of up to 2 s, so a second write to a newer file may leave them unchanged.
MIN_STAMPED_AGE_SECONDS = 2.0
# Stamps expire because a failing disk changes bytes without changing file times.
_STAMP_LIFETIME_SECONDS = 86_400


class FingerprintHasher:
    """Computes the manifest's `fingerprint` and `split_fingerprint` incrementally."""

    # The other arrays are determined by each record's move hash and split.
    ARRAY_NAMES = ("games", "clocks", PLAYER_ARRAY)

    def __init__(self) -> None:
        self._digests = {name: hashlib.sha256() for name in self.ARRAY_NAMES if name != PLAYER_ARRAY}
        self._split_digest = hashlib.sha256()

    def add_values(self, array_name: str, values: np.ndarray) -> None:
        if array_name in self.ARRAY_NAMES:
            self._digests.setdefault(array_name, hashlib.sha256()).update(values.view(np.uint8).data)
        if array_name == "games":
            keys = np.stack([values["move_hash"], values["split"]], axis=1).astype("<u8")
            self._split_digest.update(keys.tobytes())

    def add_corpus(self, corpus: "Corpus") -> None:
        for array_name in corpus.manifest.sizes.keys() & self.ARRAY_NAMES:
            for values in corpus.iterate_chunks(array_name):
                self.add_values(array_name, values)

    def compute_fingerprints(self) -> tuple[str, str]:
        content = b"".join(digest.digest() for digest in self._digests.values())
        return hashlib.sha256(content).hexdigest(), self._split_digest.hexdigest()


def _require_intact(is_intact: object, corpus: "Corpus", file_names: str) -> None:
    if not is_intact:
        raise FormatError(
            f"The corpus {corpus.path} is damaged: {file_names} changed after it was written. "
            "Copy it again, or prepare it again with --force."
        )


def _verify_fingerprints(corpus: "Corpus") -> None:
    hasher = FingerprintHasher()
    hasher.add_corpus(corpus)
    expected = (corpus.manifest.fingerprint, corpus.manifest.split_fingerprint)
    file_names = ", ".join(f"{name}.bin" for name in hasher.ARRAY_NAMES if name in corpus.manifest.sizes)
    _require_intact(hasher.compute_fingerprints() == expected, corpus, f"{file_names} or corpus.json")


def _verify_against_records(corpus: "Corpus") -> None:
    """Check moves.bin and the split files against games.bin."""
    with ExitStack() as stack:
        streams: dict[str, BinaryIO] = {
            name: stack.enter_context(get_array_path(corpus.path, name).open("rb")) for name in ("moves", *SPLITS)
        }
        item_counts = dict.fromkeys(streams, 0)

        def read_items(name: str, item_count: int) -> np.ndarray:
            items = np.fromfile(streams[name], ARRAY_DTYPES[name], item_count)
            _require_intact(len(items) == item_count, corpus, f"{name}.bin")
            item_counts[name] += item_count
            return items

        first_index = 0
        for records in corpus.iterate_chunks():
            offsets = compute_offsets(records["plies"])
            games = Games.from_moves(read_items("moves", int(offsets[-1])), offsets)
            _require_intact(np.array_equal(compute_move_hashes(games), records["move_hash"]), corpus, "moves.bin")
            for split_index, split in enumerate(SPLITS):
                expected = first_index + np.flatnonzero(records["split"] == split_index)
                indices = read_items(split, len(expected))
                _require_intact(np.array_equal(indices, expected), corpus, f"{split}.bin")
            first_index += len(records)
    _require_intact(item_counts.items() <= corpus.manifest.sizes.items(), corpus, "corpus.json")


def _compute_stamp(corpus: "Corpus") -> str | None:
    """Return a digest that changes when a file is written, or None if every open must verify the corpus."""
    manifest = corpus.manifest
    file_stats = [get_array_path(corpus.path, name).stat() for name in manifest.sizes]
    now = time.time()
    age_seconds = now - max(max(stat.st_mtime, stat.st_ctime) for stat in file_stats)
    if sum(stat.st_size for stat in file_stats) < MIN_STAMPED_BYTES or age_seconds < MIN_STAMPED_AGE_SECONDS:
        return None
    states = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in file_stats]
    content = (states, manifest.sizes, manifest.fingerprint, manifest.split_fingerprint, now // _STAMP_LIFETIME_SECONDS)
    return hashlib.sha256(repr(content).encode()).hexdigest()


def verify_corpus(corpus: "Corpus") -> None:
    """Raise FormatError if a byte of an array has changed. For a large corpus, a cached stamp skips later checks."""
    stamp = _compute_stamp(corpus)
    path_digest = hashlib.sha256(os.fsencode(corpus.path.resolve())).hexdigest()[:16]
    stamp_path = files.get_cache_directory() / "verified" / path_digest
    with suppress(OSError):
        if stamp and stamp_path.read_bytes() == stamp.encode():
            return
    _verify_fingerprints(corpus)
    _verify_against_records(corpus)
    if stamp:
        with suppress(WriteError):  # without the stamp, the next open verifies the corpus again
            files.write_text(stamp_path, stamp)
