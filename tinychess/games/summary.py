"""Descriptions of a corpus: its manifest as `--json` reports it, and histograms of its games."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tinychess.games.corpus import Corpus
from tinychess.games.filters import SPEEDS
from tinychess.games.games import SPLITS
from tinychess.games.manifest import Manifest, serialize_source
from tinychess.games.records import RESULTS
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import to_json_object

Histogram = dict[str, int]  # game counts by bin label

_RATING_BIN_WIDTH = 200
_UNKNOWN_RATING_BIN = -1
_PLY_BIN_WIDTH = 20
_LAST_PLY_BIN = 200
_MAX_LISTED_TIME_CONTROLS = 10


@dataclass(frozen=True)
class CorpusDescription:
    manifest: Manifest
    histograms: dict[str, Histogram]

    def build_report(self) -> JsonObject:
        return build_manifest_report(self.manifest) | {"histograms": self.histograms}


def build_manifest_report(manifest: Manifest) -> JsonObject:
    """Return the manifest under the keys of `--json`."""
    return {
        **manifest.counts.build_report(),
        "plies": manifest.sizes["moves"],
        "plies_with_clocks": manifest.sizes["clocks"],
        "splits": {split: manifest.sizes[split] for split in SPLITS},
        "fingerprint": manifest.fingerprint,
        "split_fingerprint": manifest.split_fingerprint,
        "filters": to_json_object(manifest.filters),
        "sources": [serialize_source(source) for source in manifest.sources],
    }


def _compute_bins(records: np.ndarray) -> dict[str, np.ndarray]:
    """Return each game's bin in each histogram, as an integer."""
    info = records["info"]
    white_ratings = info["white_rating"].astype(np.int64)
    black_ratings = info["black_rating"].astype(np.int64)
    rating_bins = (white_ratings + black_ratings) // 2 // _RATING_BIN_WIDTH * _RATING_BIN_WIDTH
    return {
        "rating": np.where((white_ratings > 0) & (black_ratings > 0), rating_bins, _UNKNOWN_RATING_BIN),
        "plies": np.minimum(records["plies"] // _PLY_BIN_WIDTH * _PLY_BIN_WIDTH, _LAST_PLY_BIN),
        "speed": records["speed"],
        "time_control": info["base_seconds"].astype(np.int64) << 16 | info["increment_seconds"],
        "result": info["result"],
    }


def _format_rating_bin(start: int) -> str:
    return "unknown" if start == _UNKNOWN_RATING_BIN else f"{start}-{start + _RATING_BIN_WIDTH - 1}"


def _format_ply_bin(start: int) -> str:
    return f"{start}+" if start == _LAST_PLY_BIN else f"{start}-{start + _PLY_BIN_WIDTH - 1}"


def _build_time_control_histogram(bin_counts: Counter[int]) -> Histogram:
    known_counts = bin_counts.copy()
    unknown_count = known_counts.pop(0, 0)
    most_common = known_counts.most_common(_MAX_LISTED_TIME_CONTROLS)
    histogram = {f"{key >> 16}+{key & 0xFFFF}": count for key, count in most_common}
    histogram["other"] = known_counts.total() - sum(histogram.values())
    histogram["unknown"] = unknown_count
    return {label: count for label, count in histogram.items() if count}


def compute_histograms(corpus: Corpus) -> dict[str, Histogram]:
    """Count the games by mean rating, length, speed, time control and result. Each histogram covers all games."""
    bin_counts: dict[str, Counter[int]] = {}
    for records in corpus.iterate_chunks():
        for name, bins in _compute_bins(records).items():
            distinct_bins, counts = np.unique(bins, return_counts=True)
            chunk_counts = dict(zip(distinct_bins.tolist(), counts.tolist(), strict=True))
            bin_counts.setdefault(name, Counter()).update(chunk_counts)
    return {
        "rating": {_format_rating_bin(start): count for start, count in sorted(bin_counts["rating"].items())},
        "plies": {_format_ply_bin(start): count for start, count in sorted(bin_counts["plies"].items())},
        "speed": {("unknown", *SPEEDS)[index]: count for index, count in sorted(bin_counts["speed"].items())},
        "time_control": _build_time_control_histogram(bin_counts["time_control"]),
        "result": {RESULTS[index]: count for index, count in sorted(bin_counts["result"].items())},
    }
