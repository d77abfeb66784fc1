"""Labelled games on disk: `CORPUS.labels/` holds a manifest and one shard for each range of consecutive games."""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import numpy as np

from tinychess.errors import DataError, FormatError
from tinychess.games.corpus import Corpus
from tinychess.games.games import SPLITS, Games, LabelledGames, Split, compute_offsets
from tinychess.games.mix import NO_LABEL_SCORE
from tinychess.labels.records import (
    MANIFEST_FORMAT,
    MANIFEST_NAME,
    ContinuationSummary,
    EvaluationSummary,
    LabelManifest,
    LabelSummary,
)
from tinychess.labels.targets import LABEL_DTYPE
from tinychess.utils import files
from tinychess.utils.config import require

_ENGINE_SHARD_NAME = re.compile(r"train-(?:by-(?P<player>.+)-)?\d+\.npz")


def get_label_directory(corpus: Corpus) -> Path:
    path = corpus.path.resolve()
    return path.with_name(f"{path.name}.labels")


def get_shard_path(directory: Path, split: Split, shard_index: int, player_name: str | None = None) -> Path:
    prefix = split if player_name is None else f"{split}-by-{player_name}"
    return directory / f"{prefix}-{shard_index:07}.npz"


def get_evaluation_shard_path(directory: Path, split: Split) -> Path:
    return directory / f"{split}-evals.npz"


def has_training_labels(corpus: Corpus) -> bool:
    return any(get_label_directory(corpus).glob("train-*.npz"))


def require_label_directory(directory: Path) -> None:
    """Refuse a directory that has no manifest and holds the user's files."""
    own_paths = {get_evaluation_shard_path(directory, split) for split in SPLITS}
    has_other_files = any(path not in own_paths for path in directory.glob("[!.]*"))
    require(
        (directory / MANIFEST_NAME).exists() or not has_other_files,
        f"{directory} is not empty and has no {MANIFEST_NAME}. Move it.",
    )


def read_manifest(directory: Path) -> LabelManifest:
    return MANIFEST_FORMAT.read_file(directory / MANIFEST_NAME)


def write_manifest(directory: Path, manifest: LabelManifest) -> None:
    MANIFEST_FORMAT.write_file(directory / MANIFEST_NAME, manifest)


def write_shard(path: Path, shard: LabelledGames) -> None:
    with files.atomic_file(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(
            file,
            moves=shard.games.moves,
            lengths=shard.games.lengths,
            source_hashes=shard.source_hashes,
            label_moves=shard.labels["moves"],
            label_scores=shard.labels["scores"],
        )


def read_shard(path: Path) -> LabelledGames:
    """The archive's checksums detect a changed byte."""
    try:
        with np.load(path) as arrays:
            games = Games.from_moves(arrays["moves"], compute_offsets(arrays["lengths"]))
            labels = np.empty(len(games.moves), LABEL_DTYPE)
            labels["moves"] = arrays["label_moves"]
            labels["scores"] = arrays["label_scores"]
            return LabelledGames(games, labels, arrays["source_hashes"])
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise FormatError(f"{path} is damaged ({error}). Delete it and run `tinychess data label` again.") from None


def read_labelled_games(corpus: Corpus, split: Split) -> LabelledGames | None:
    """Read the stored labelled games of `split` into memory, or return None if there are none."""
    shards = {path.name: read_shard(path) for path in sorted(get_label_directory(corpus).glob(f"{split}-*.npz"))}
    if not shards:
        return None
    shard_sizes = tuple((name, len(shard)) for name, shard in shards.items())
    return replace(concatenate_shards(list(shards.values())), shard_sizes=shard_sizes)


def concatenate_shards(shards: Sequence[LabelledGames]) -> LabelledGames:
    games = Games.concatenate([shard.games for shard in shards])
    source_hashes = np.concatenate([shard.source_hashes for shard in shards])
    return LabelledGames(games, np.concatenate([shard.labels for shard in shards]), source_hashes)


def load_labelled_games(corpus: Corpus, split: Split) -> LabelledGames:
    """As `read_labelled_games`, but there must be some, and all must be games of `split`."""
    labelled_games = read_labelled_games(corpus, split)
    if labelled_games is None:
        raise DataError(
            f"No {split} game of {corpus.path} is labelled. Run `tinychess data label` on that corpus, with an "
            "engine or with --evals FILE."
        )
    if not np.isin(labelled_games.source_hashes, corpus.read_move_hashes(split)).all():
        directory = get_label_directory(corpus)
        raise DataError(f"{directory} holds labels of other games than those of {corpus.path}. Move or delete it.")
    return labelled_games


def summarize_evaluations(directory: Path) -> EvaluationSummary | None:
    path = get_evaluation_shard_path(directory, "train")
    if not path.exists():
        return None
    shard = read_shard(path)
    position_count = int(np.count_nonzero(shard.labels["scores"][:, 0] != NO_LABEL_SCORE))
    return EvaluationSummary(games=len(shard), positions=position_count)


def _group_game_lengths(labelled_games: LabelledGames) -> dict[str | None, list[int]]:
    """The plies of each training game that the engine labelled, by its player: None for the corpus's own games."""
    all_lengths = iter(labelled_games.games.lengths.tolist())
    lengths: dict[str | None, list[int]] = defaultdict(list)
    for name, game_count in labelled_games.shard_sizes:
        shard_lengths = list(islice(all_lengths, game_count))
        if name_match := _ENGINE_SHARD_NAME.fullmatch(name):
            lengths[name_match["player"]] += shard_lengths
    return lengths


def summarize_labels(corpus: Corpus, labelled_games: LabelledGames) -> LabelSummary:
    """`labelled_games` is the whole train split."""
    directory = get_label_directory(corpus)
    lengths_by_player = _group_game_lengths(labelled_games)
    manifest = read_manifest(directory) if lengths_by_player else LabelManifest(engine="", depth=0, playout_plies=0)
    corpus_lengths = lengths_by_player.get(None, [])
    continuations = tuple(
        ContinuationSummary(player=player, games=len(lengths), positions=sum(lengths))
        for player, lengths in lengths_by_player.items()
        if player is not None
    )
    return LabelSummary(
        **asdict(manifest),
        games=len(corpus_lengths),
        positions=sum(corpus_lengths),
        evaluations=summarize_evaluations(directory),
        continuations=continuations or None,
    )
