"""Reading a corpus: append-only arrays on disk, and a manifest that records the committed size of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tinychess.errors import FormatError
from tinychess.games.games import SPLITS, Games, GameStore, Split, compute_offsets, concatenate_ranges
from tinychess.games.import_statistics import ImportCounts
from tinychess.games.manifest import (
    ALL_ARRAY_DTYPES,
    ARRAY_DTYPES,
    MANIFEST_NAME,
    PLAYER_ARRAY,
    get_array_path,
    read_manifest,
)
from tinychess.games.records import CLOCK_SECONDS, NO_CLOCK
from tinychess.games.verification import verify_corpus
from tinychess.utils.config import build_unknown_name_error

FILE_NAMES = {MANIFEST_NAME, *(get_array_path(Path(), array_name).name for array_name in ARRAY_DTYPES)}
ALL_FILE_NAMES = {*FILE_NAMES, get_array_path(Path(), PLAYER_ARRAY).name}  # with the optional one
_DEFAULT_CHUNK_SIZE = 1 << 15  # items


def is_corpus(path: Path) -> bool:
    return (path / MANIFEST_NAME).is_file()


def _map_array(path: Path, dtype: np.dtype, item_count: int) -> np.ndarray:
    if not path.is_file() or path.stat().st_size < item_count * dtype.itemsize:
        raise FormatError(f"{path} is missing or truncated. Prepare the corpus again with --force.")
    return np.asarray(np.memmap(path, dtype, "r", shape=item_count)) if item_count else np.empty(0, dtype)


class Corpus:
    """Prepared games, memory-mapped. Any number of threads and processes may read one.

    Opening raises FormatError if a byte has changed. Only the process that just wrote it may pass `verify=False`.
    """

    def __init__(self, path: Path, *, verify: bool = True) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self._arrays = {
            array_name: _map_array(get_array_path(path, array_name), ALL_ARRAY_DTYPES[array_name], item_count)
            for array_name, item_count in self.manifest.sizes.items()
        }
        if verify:
            verify_corpus(self)

    def __reduce__(self) -> tuple[type["Corpus"], tuple[Path]]:
        return Corpus, (self.path,)

    def __len__(self) -> int:
        return self.manifest.sizes["games"]

    @property
    def counts(self) -> ImportCounts:
        return self.manifest.counts

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the games, their order and their splits. It does not depend on the source files."""
        return self.manifest.fingerprint

    def split(self, split: Split) -> GameStore:
        return _CorpusView(self, split)

    def get_all_games(self) -> GameStore:
        return _CorpusView(self, None)

    def get_split_indices(self, split: Split) -> np.ndarray:
        """Return the index in `get_all_games()` of each game of `split`."""
        if split not in SPLITS:
            raise build_unknown_name_error("split", split, SPLITS)
        return self._arrays[split]

    def read_move_hashes(self, split: Split | None = None) -> np.ndarray:
        """Return the move hash of each game of `split`, or of every game."""
        move_hashes = self._arrays["games"]["move_hash"]
        return move_hashes.copy() if split is None else move_hashes[self.get_split_indices(split)]

    def read_records(self, game_indices: np.ndarray) -> np.ndarray:
        return self._arrays["games"].take(game_indices)

    def read_player_colors(self, game_indices: np.ndarray) -> np.ndarray | None:
        """Return `Games.player_colors`, or None if the corpus has no `player` filter."""
        return self._arrays[PLAYER_ARRAY].take(game_indices) if PLAYER_ARRAY in self._arrays else None

    def iterate_chunks(self, array_name: str = "games", chunk_size: int = _DEFAULT_CHUNK_SIZE) -> Iterator[np.ndarray]:
        """Yield a whole array in order. It is read, not mapped, so that memory use does not grow with the corpus."""
        item_count = self.manifest.sizes[array_name]
        with get_array_path(self.path, array_name).open("rb") as file:
            for start in range(0, item_count, chunk_size):
                yield np.fromfile(file, ALL_ARRAY_DTYPES[array_name], min(chunk_size, item_count - start))

    def read_plies(self, records: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the first `lengths` moves of each game, and their clock codes if any of the games has clocks."""
        moves = self._arrays["moves"][concatenate_ranges(records["start"], lengths)]
        has_clocks = records["clock_start"] >= 0
        if not has_clocks.any():
            return moves, None
        clock_indices = concatenate_ranges(records["clock_start"][has_clocks], lengths[has_clocks])
        clock_codes = np.full(len(moves), NO_CLOCK, np.uint16)
        clock_codes[np.repeat(has_clocks, lengths)] = self._arrays["clocks"][clock_indices]
        return moves, clock_codes

    def read_games(self, records: np.ndarray, max_plies: np.ndarray | int | None = None) -> Games:
        lengths = records["plies"].astype(np.int64)
        if max_plies is not None:
            lengths = np.minimum(lengths, max_plies)
        moves, clock_codes = self.read_plies(records, lengths)
        clock_seconds = None if clock_codes is None else CLOCK_SECONDS[clock_codes]
        return Games(moves, compute_offsets(lengths), records["info"].copy(), clock_seconds)


@dataclass(frozen=True)
class _CorpusView:
    """The GameStore of one split, or of the whole corpus if `split` is None."""

    corpus: Corpus
    split: Split | None

    def __len__(self) -> int:
        return len(self.corpus if self.split is None else self.corpus.get_split_indices(self.split))

    def take(self, game_indices: np.ndarray, max_plies: np.ndarray | int | None = None) -> Games:
        if self.split is not None:
            game_indices = self.corpus.get_split_indices(self.split)[game_indices]
        games = self.corpus.read_games(self.corpus.read_records(game_indices), max_plies)
        return replace(games, player_colors=self.corpus.read_player_colors(game_indices))
