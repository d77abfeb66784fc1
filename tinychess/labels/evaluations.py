"""Labels from the `[%eval]` comments of PGN files: the move that was played, with the score after it.

The PGN reader already attaches a `[%clk]` comment to its main-line move. So each evaluation is rewritten as a clock
that encodes its score, and the real clocks are removed.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from tinychess.errors import DataError
from tinychess.games.corpus import Corpus
from tinychess.games.filters import Filters
from tinychess.games.games import Games, LabelledGames, Split, compute_offsets, concatenate_ranges
from tinychess.games.import_statistics import ImportStatus
from tinychess.games.mix import NO_LABEL_SCORE
from tinychess.games.reading import streams
from tinychess.games.reading.inputs import ReadOptions
from tinychess.games.reading.text import Layout, parse_text, read_blocks
from tinychess.games.records import NO_CLOCK, GameBatch
from tinychess.games.selection import KeySet
from tinychess.labels import store
from tinychess.labels.engine import convert_score
from tinychess.labels.records import EvaluationSummary
from tinychess.labels.targets import LABEL_DTYPE, MATE_SCORE, compute_expected_scores
from tinychess.rules.moves import MATE
from tinychess.utils import files

_MAX_EXPECTED_SCORE_LOSS = 0.1  # a played move that loses more is a mistake, and not a label
_LABELLED_SPLITS: tuple[Split, ...] = ("validation", "train")  # train is written last: it marks a labelled corpus
_CLOCK_COMMAND = re.compile(rb"%\n?c\n?l\n?k", re.IGNORECASE)
_EVAL_COMMAND = re.compile(rb"%eval\s+(#?[+-]?(?:\d{0,9}\.\d{1,20}|\d{1,9},?))", re.IGNORECASE)


@lru_cache(1 << 16)
def _encode_evaluation(text: bytes) -> bytes:
    """`text` is from White's side: `#-3` for a mate, `0.17` in pawns, or `17,` in centipawns before a depth."""
    if text.startswith(b"#"):
        distance = round(float(text[1:].rstrip(b",")))
        if not distance:
            return b""
        score = convert_score("mate", distance)
    else:
        score = convert_score("cp", int(text[:-1]) if text.endswith(b",") else round(100 * float(text)))
    return b"%%clk %d.%d " % divmod(MATE_SCORE + score, 10)  # a clock's code is its tenths of a second


def _read_batches(path: Path, thread_count: int) -> Iterator[GameBatch]:
    name = str(path)
    with streams.open_file(path) as file:
        blocks = read_blocks(streams.open_text(name, streams.decompress_stream(name, file)))
        encoded_blocks = (
            _EVAL_COMMAND.sub(lambda match: _encode_evaluation(match[1]), _CLOCK_COMMAND.sub(b"", block))
            for block in blocks
        )
        try:
            yield from parse_text(name, encoded_blocks, Layout.PGN, Filters(), thread_count)
        except EOFError:
            raise DataError(f"{name} cannot be read: it is truncated.") from None


def _build_labels(games: Games, codes: np.ndarray) -> np.ndarray:
    """`codes` holds the encoded evaluation after each move. A position without a label keeps its played move."""
    plies = concatenate_ranges(np.zeros(len(games), np.int64), games.lengths)
    gives_mate = games.annotated_moves & MATE > 0
    has_score = (codes != NO_CLOCK) | gives_mate
    scores = np.where(gives_mate, convert_score("mate", 1), (codes.astype(np.int64) - MATE_SCORE) * (-1) ** plies)
    labels = np.zeros(len(plies), LABEL_DTYPE)
    labels["moves"][:, 0] = games.moves
    labels["scores"][:, 0] = np.where(has_score, scores, 0)
    expected_scores = compute_expected_scores(labels)
    losses = 1 - np.roll(expected_scores, 1) - expected_scores  # the previous score is the opponent's
    is_mistake = (plies > 0) & np.roll(has_score, 1) & (losses > _MAX_EXPECTED_SCORE_LOSS)
    labels["scores"][is_mistake | ~has_score, 0] = NO_LABEL_SCORE
    return labels


def _label_games(batch: GameBatch, corpus_hashes: KeySet) -> LabelledGames | None:
    """Return the games of `batch` that have an evaluation and one of `corpus_hashes`."""
    if batch.clocks is None:
        return None
    move_hashes = batch.records["move_hash"]
    all_games = Games.from_moves(batch.moves, compute_offsets(batch.records["plies"]))
    has_evaluation = np.diff(compute_offsets(batch.clocks != NO_CLOCK)[all_games.offsets]) > 0
    is_usable = (batch.statuses == ImportStatus.KEPT) & has_evaluation & corpus_hashes.contains_keys(move_hashes)
    if not is_usable.any():
        return None
    games = all_games.take(np.flatnonzero(is_usable))
    codes = batch.clocks[np.repeat(is_usable, all_games.lengths)]
    return LabelledGames(games, _build_labels(games, codes), move_hashes[is_usable])


def _merge_parts(parts: list[LabelledGames]) -> LabelledGames:
    """Keep the first copy of each game. `parts` is emptied, to free its memory."""
    labelled = store.concatenate_shards(parts)
    parts.clear()
    _, first_indices = np.unique(labelled.source_hashes, return_index=True)
    return labelled if len(first_indices) == len(labelled) else labelled.take(np.sort(first_indices))


def _read_split_hashes(corpus: Corpus, split: Split) -> KeySet:
    hashes = KeySet()
    hashes.add_keys(corpus.read_move_hashes(split))
    return hashes


def import_evaluations(
    corpus: Corpus, paths: Sequence[Path], on_progress: Callable[[int], None] = lambda game_count: None
) -> EvaluationSummary | None:
    """Add the evaluations in `paths` to the corpus's labels, and summarize all that its train split now has.

    A game is recognised by its moves. `on_progress` receives the number of games read. None means that none matched.
    """
    hashes = {split: _read_split_hashes(corpus, split) for split in _LABELLED_SPLITS}
    parts: dict[Split, list[LabelledGames]] = {split: [] for split in _LABELLED_SPLITS}
    read_count = 0
    for batch in chain.from_iterable(_read_batches(path, ReadOptions().thread_count) for path in paths):
        for split in _LABELLED_SPLITS:
            if labelled := _label_games(batch, hashes[split]):
                parts[split].append(labelled)
        read_count += len(batch.records)
        on_progress(read_count)
    if not parts["train"]:
        return None
    directory = store.get_label_directory(corpus)
    with files.lock_directory(directory, wait=True):
        store.require_label_directory(directory)
        for split in filter(parts.get, _LABELLED_SPLITS):
            shard_path = store.get_evaluation_shard_path(directory, split)
            if shard_path.exists():
                parts[split].insert(0, store.read_shard(shard_path))
            store.write_shard(shard_path, _merge_parts(parts[split]))
        return store.summarize_evaluations(directory)
