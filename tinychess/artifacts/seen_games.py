"""The real games that a model or any of its ancestors has seen, and the parts of a corpus that exclude them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tinychess.artifacts import runs
from tinychess.artifacts.ancestry import list_lineage
from tinychess.artifacts.records import DataRecord
from tinychess.errors import FormatError
from tinychess.games.corpus import Corpus, is_corpus
from tinychess.games.games import Games, GameStore, Split
from tinychess.utils.files import escape_surrogates


@dataclass(frozen=True, eq=False)
class SeenGames:
    """Move hashes of the games that were trained on, and of those that checkpoints were selected on."""

    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    validated: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def all_hashes(self) -> np.ndarray:
        return np.union1d(self.trained, self.validated)

    def add_corpus(self, corpus: Corpus) -> "SeenGames":
        trained = np.union1d(self.trained, corpus.read_move_hashes("train"))
        validated = np.union1d(self.validated, corpus.read_move_hashes("validation"))
        return SeenGames(trained, validated)

    def write_files(self, directory: Path) -> None:
        for name, hashes in ((runs.TRAINED_GAMES, self.trained), (runs.VALIDATION_GAMES, self.validated)):
            if len(hashes):
                runs.write_hashes(directory, hashes, name)
            else:
                (directory / name).unlink(missing_ok=True)


def list_corpus_sources(corpus: Corpus) -> list[str]:
    """Return the names of the files or data sets that `corpus` was prepared from, without their directories."""
    return [escape_surrogates(Path(source.name).name) for source in corpus.manifest.sources]


def open_recorded_corpus(data: DataRecord) -> Corpus | None:
    """Open the corpus at `data.corpus`, or return None if it is missing or holds other games."""
    if data.corpus is None or not is_corpus(Path(data.corpus)):
        return None
    corpus = Corpus(Path(data.corpus))
    return corpus if corpus.fingerprint == data.fingerprint else None


def _recover_validation_hashes(data: DataRecord, candidate: Corpus | None) -> np.ndarray:
    """Release 0.1.0 stored no validation hashes, so they are read from a corpus with the recorded fingerprint."""
    try:
        corpus = candidate if candidate and candidate.fingerprint == data.fingerprint else open_recorded_corpus(data)
    except FormatError:
        corpus = None
    return corpus.read_move_hashes("validation") if corpus else np.empty(0, np.uint64)


def read_seen_games(directory: Path, corpus: Corpus | None = None) -> SeenGames:
    """Read the games that a run or an entry has seen. `corpus` is used for a 0.1.0 record with its fingerprint."""
    lineage = list_lineage(directory)
    validated = [runs.read_hashes(directory, runs.VALIDATION_GAMES)]
    validated += [runs.read_hashes(ancestor, runs.VALIDATION_GAMES) for ancestor, _ in lineage[1:]]
    legacy_data = [record.data for _, record in lineage if record.ancestors is None and record.data]
    validated += [_recover_validation_hashes(data, corpus) for data in legacy_data]
    return SeenGames(runs.read_hashes(directory, runs.TRAINED_GAMES), np.unique(np.concatenate(validated)))


def read_seen_hashes(directory: Path | str, corpus: Corpus | None = None) -> np.ndarray | None:
    """Return the sorted hashes of all games in `read_seen_games`, or None if there are none."""
    hashes = read_seen_games(Path(directory), corpus).all_hashes
    return hashes if len(hashes) else None


@dataclass(frozen=True, eq=False)
class _GameSubset:
    store: GameStore
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, game_indices: np.ndarray, max_plies: np.ndarray | int | None = None) -> Games:
        return self.store.take(self.indices[game_indices], max_plies)


def select_unseen_games(corpus: Corpus, split: Split, excluded: np.ndarray | None = None) -> GameStore:
    """Return the games of a held-out `split`, without the hashes in `excluded` and copies of its training games."""
    hashes = corpus.read_move_hashes(split)
    is_seen = np.zeros(len(hashes), bool) if excluded is None else np.isin(hashes, excluded)
    if corpus.manifest.filters.keep_duplicates:
        is_seen |= np.isin(hashes, corpus.read_move_hashes("train"))
    return _GameSubset(corpus.split(split), np.flatnonzero(~is_seen))
