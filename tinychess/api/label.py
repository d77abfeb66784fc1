"""`data label`: engine labels for a corpus."""

import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from tinychess.errors import ConfigError, DataError
from tinychess.games.corpus import Corpus, is_corpus
from tinychess.games.reading.inputs import FileInput, find_inputs
from tinychess.games.reading.streams import get_format_suffix
from tinychess.labels.continuations import RANDOM_PLAYER, ContinuationPlayer
from tinychess.labels.evaluations import import_evaluations
from tinychess.labels.labelling import LabellingProgress, label_corpus
from tinychess.labels.records import EvaluationSummary
from tinychess.labels.store import get_label_directory, has_training_labels
from tinychess.labels.worker import SearchSettings
from tinychess.utils.config import parse_count, parse_seconds, require

MAX_DEPTH = 20
MAX_PLAYOUT_PLIES = 1000
MAX_WORKERS = 1024
_MAX_PLAYER_NAME_LENGTH = 64
_DEBIAN_GAMES_DIRECTORY = "/usr/games"  # not on root's PATH, nor on Colab's


def _find_executable(engine: str) -> str:
    executable = shutil.which(engine, path=os.pathsep.join([*os.get_exec_path(), _DEBIAN_GAMES_DIRECTORY]))
    require(
        executable,
        f"The engine {engine} is not an executable file. Install Stockfish with `apt install stockfish` or "
        "`brew install stockfish`, or give the path of a UCI engine with --engine.",
    )
    return str(executable)


def _count_usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _require_corpus(corpus: str | Path) -> None:
    require(is_corpus(Path(corpus)), f"{corpus} is not a corpus. Make one with `tinychess data prepare`.")


def _load_player(name: str | Path, trust_remote_code: bool) -> ContinuationPlayer:
    if name == RANDOM_PLAYER.name:
        return RANDOM_PLAYER
    from tinychess.api.play import load
    from tinychess.play.self_play import continue_by_self_play

    analyser = load(name, trust_remote_code=trust_remote_code).analyser
    player_name = re.sub(r"[^\w.-]", "_", Path(name).resolve().name, flags=re.ASCII)[:_MAX_PLAYER_NAME_LENGTH]
    require(player_name != RANDOM_PLAYER.name, f"--played-by {name} has the name of the random mover. Rename it.")
    return ContinuationPlayer(player_name, lambda openings, _: continue_by_self_play(analyser, openings))


def label_from_evaluations(
    corpus: str | Path, sources: Sequence[str], on_progress: Callable[[int], None] = lambda game_count: None
) -> EvaluationSummary:
    """Label the games of a corpus that have `[%eval]` comments in the PGN files `sources`. It needs no engine."""
    _require_corpus(corpus)
    paths = []
    for source in find_inputs(sources):
        if not isinstance(source, FileInput):
            raise ConfigError(f"--evals reads PGN files, and {source.name} is not a file.")
        paths.append(source.path)
    summary = import_evaluations(Corpus(Path(corpus)), paths, on_progress)
    if summary is None:
        raise DataError(f"No training game of {corpus} has an [%eval] comment in the PGN of --evals.")
    return summary


def label_from_sources(corpus: Corpus, source_names: Sequence[str]) -> None:
    """Give an unlabelled corpus the evaluations in those of its PGN files that still exist."""
    if has_training_labels(corpus):
        return
    names = [*source_names, *(source.name for source in corpus.manifest.sources)]
    paths = dict.fromkeys(Path(name).expanduser().resolve() for name in names if get_format_suffix(name) == ".pgn")
    if summary := import_evaluations(corpus, [path for path in paths if path.is_file()]):
        logging.getLogger(__name__).warning(
            "The [%%eval] comments of %s games are the labels, stored in %s.",
            f"{summary.games:,}",
            get_label_directory(corpus),
        )


def label_games(
    corpus: str | Path,
    *,
    engine: str = "stockfish",
    depth: int = SearchSettings.depth,
    playout_plies: int = SearchSettings.playout_plies,
    games: str | int | None = None,
    time: str | float | None = None,
    workers: int | None = None,
    played_by: str | Path | None = None,
    trust_remote_code: bool = False,
    on_progress: Callable[[LabellingProgress], None] = lambda progress: None,
) -> LabellingProgress:
    """Label the first `games` training games of a corpus, or as many as `time` allows. A second call continues.

    With `played_by`, which is `random` or a model, that player continues the opening of each game instead.
    """
    _require_corpus(corpus)
    worker_count = _count_usable_cores() if workers is None else workers
    require(1 <= depth <= MAX_DEPTH, f"--depth must be from 1 to {MAX_DEPTH}, not {depth}.")
    require(
        0 <= playout_plies <= MAX_PLAYOUT_PLIES,
        f"--playout-plies must be from 0 to {MAX_PLAYOUT_PLIES}, not {playout_plies}.",
    )
    require(1 <= worker_count <= MAX_WORKERS, f"--workers must be from 1 to {MAX_WORKERS}, not {worker_count}.")
    require(played_by or not trust_remote_code, "--trust-remote-code has no effect without --played-by.")
    return label_corpus(
        Corpus(Path(corpus)),
        _find_executable(engine),
        SearchSettings(depth=depth, playout_plies=playout_plies),
        worker_count=worker_count,
        max_games=None if games is None else parse_count(games),
        max_seconds=math.inf if time is None else parse_seconds(time),
        player=None if played_by is None else _load_player(played_by, trust_remote_code),
        on_progress=on_progress,
    )
