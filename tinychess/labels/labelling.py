"""Labelling a corpus with one engine process for each core."""

import math
import multiprocessing
import signal
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from tinychess.games.corpus import Corpus
from tinychess.games.games import Games, LabelledGames, Split, compute_offsets
from tinychess.labels import store
from tinychess.labels.continuations import ContinuationPlayer
from tinychess.labels.engine import EngineError, UciEngine
from tinychess.labels.records import MANIFEST_NAME, LabelManifest
from tinychess.labels.worker import LabelledGame, SearchSettings, label_games
from tinychess.rules.moves import MOVE_MASK
from tinychess.utils import files
from tinychess.utils.config import require

GAMES_PER_SHARD = 64
_VALIDATION_SHARD_COUNT = 4


@dataclass(frozen=True)
class _Shard:
    split: Split
    game_indices: np.ndarray  # within the split
    path: Path
    player: ContinuationPlayer | None

    def list_game_moves(self, corpus: Corpus) -> list[np.ndarray]:
        games = corpus.split(self.split).take(self.game_indices)
        if self.player:
            games = self.player.continue_games(games, int(self.game_indices[0]))
        return np.split(games.moves, games.offsets[1:-1])


@dataclass(kw_only=True)
class LabellingProgress:
    directory: str
    engine: str
    planned_games: int
    labelled_games: int  # with those of earlier commands
    new_positions: int = 0
    seconds: float = 0.0


def _plan_shards(
    corpus: Corpus, directory: Path, max_games: int | None, player: ContinuationPlayer | None
) -> list[_Shard]:
    """Validation games come first, so that training can start while labelling continues. Test games get no labels."""
    limits: dict[Split, float] = {"validation": _VALIDATION_SHARD_COUNT * GAMES_PER_SHARD, "train": math.inf}
    shards = []
    for split, limit in limits.items():
        game_count = len(corpus.split(split))
        split_player = player if split == "train" else None
        for start in range(0, int(min(game_count, limit, max_games or math.inf)), GAMES_PER_SHARD):
            path = store.get_shard_path(
                directory, split, start // GAMES_PER_SHARD, split_player.name if split_player else None
            )
            game_indices = np.arange(start, min(start + GAMES_PER_SHARD, game_count))
            shards.append(_Shard(split, game_indices, path, split_player))
    return shards


def _require_legal_labels(shard: LabelledGames, executable: str) -> None:
    """A playout move is one of its position's labelled moves, so this checks the playouts too."""
    positions = shard.games.list_positions()
    has_label = positions.plies < shard.games.lengths[positions.game_indices]
    legal_moves, offsets = positions[has_label].list_legal_moves()
    position_keys = np.arange(len(shard.labels)) * (MOVE_MASK + 1)
    legal_keys = np.repeat(position_keys, np.diff(offsets)) + legal_moves
    label_keys = position_keys[:, None] + shard.labels["moves"]
    if not np.isin(label_keys[shard.labels["moves"] != 0], legal_keys).all():
        raise EngineError(f"The engine {executable} answered with an illegal move.")


def _save_shard(corpus: Corpus, shard: _Shard, results: list[LabelledGame], executable: str) -> int:
    """Return the number of positions."""
    moves, labels = zip(*results, strict=True)
    games = Games.from_moves(np.concatenate(moves), compute_offsets([len(game_moves) for game_moves in moves]))
    source_hashes = corpus.read_records(corpus.get_split_indices(shard.split)[shard.game_indices])["move_hash"]
    labelled_games = LabelledGames(games, np.concatenate(labels), source_hashes)
    _require_legal_labels(labelled_games, executable)
    store.write_shard(shard.path, labelled_games)
    return len(games.moves)


def _prepare_directory(directory: Path, manifest: LabelManifest) -> None:
    if (directory / MANIFEST_NAME).exists():
        stored_manifest = store.read_manifest(directory)
        require(
            stored_manifest == manifest,
            f"{directory} holds labels made with {asdict(stored_manifest)}, not {asdict(manifest)}. "
            "Give the same engine and settings, or move that directory.",
        )
        return
    store.require_label_directory(directory)
    store.write_manifest(directory, manifest)


def label_corpus(
    corpus: Corpus,
    executable: str,
    settings: SearchSettings,
    *,
    worker_count: int,
    max_games: int | None = None,
    max_seconds: float = math.inf,
    player: ContinuationPlayer | None = None,
    on_progress: Callable[[LabellingProgress], None] = lambda progress: None,
) -> LabellingProgress:
    """Write the missing shards. Each is written atomically, so a killed command loses only unfinished ones."""
    start_time = time.monotonic()
    directory = store.get_label_directory(corpus)
    with closing(UciEngine(executable)) as engine:
        manifest = LabelManifest(engine=engine.name, **asdict(settings))
    with files.lock_directory(directory):
        _prepare_directory(directory, manifest)
        shards = _plan_shards(corpus, directory, max_games, player)
        progress = LabellingProgress(
            directory=str(directory),
            engine=manifest.engine,
            planned_games=sum(len(shard.game_indices) for shard in shards),
            labelled_games=sum(len(shard.game_indices) for shard in shards if shard.path.exists()),
        )
        missing_shards = (shard for shard in shards if not shard.path.exists())
        pending: dict[Future[list[LabelledGame]], _Shard] = {}
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(worker_count, context, signal.signal, (signal.SIGINT, signal.SIG_DFL)) as pool:
            while True:
                free_worker_count = worker_count - len(pending) if progress.seconds < max_seconds else 0
                for shard in islice(missing_shards, free_worker_count):
                    pending[pool.submit(label_games, executable, shard.list_game_moves(corpus), settings)] = shard
                if not pending:
                    return progress
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    shard = pending.pop(future)
                    progress.new_positions += _save_shard(corpus, shard, future.result(), executable)
                    progress.labelled_games += len(shard.game_indices)
                progress.seconds = time.monotonic() - start_time
                on_progress(progress)
