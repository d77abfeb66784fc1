"""`tinychess eval` beside a plain loop on python-chess, with a count of the moves on which they differ."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import MINIMAL_VALIDATION, SUBMISSIONS_DIRECTORY, Row, limit_cores, time_call

import tinychess
from tinychess.artifacts.loading import load_known_model
from tinychess.evaluation.audit import count_parameters, create_verified_engine
from tinychess.evaluation.playing import play_official_games
from tinychess.evaluation.suites import Suite, load_suite
from tinychess.inference.engine import InferenceEngine
from tinychess.inference.generation import GenerationResults, draw_retry_samples, generate_moves
from tinychess.models.engines import create_engine
from tinychess.rules.moves import NO_MOVE, format_uci

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import plain_arena

_SUITE_NAMES = ("official", "diverse", "deep", "in-check")
COLUMNS = ("model", "first try on `official`", *(f"`{name}`" for name in _SUITE_NAMES), "moves that differ")
_POSITION_COUNT = 5000
_PEER_POSITION_COUNT = 100
_WEAK_TRANSFORMER = {"tokenizer.name": "square-pair", "model.width": 64, "model.heads": 4, "model.feed_forward": 256}

Answer = tuple[str | None, int]  # the legal move in UCI, if there was one, and the number of failed attempts


class PeerComparison(NamedTuple):
    answers: list[Answer]
    peer_answers: list[Answer]
    peer_seconds: float


def _list_answers(moves: np.ndarray, results: GenerationResults) -> list[Answer]:
    return [
        (None if move == NO_MOVE else format_uci(move), len(failed_texts))
        for move, failed_texts in zip(moves.tolist(), results.failed_texts, strict=True)
    ]


def _compare_official_games(engine: InferenceEngine, suite: Suite) -> PeerComparison:
    played = play_official_games(engine, suite.positions, suite.moves_per_game, suite.seed)
    answers = _list_answers(played.positions.get_played_moves(), played.results)
    return PeerComparison(answers, *time_call(plain_arena.play_official_games, engine.model, engine.tokenizer))


def _compare_positions(engine: InferenceEngine, suite: Suite) -> PeerComparison:
    positions = suite.sample_positions()[suite.name].positions[:_PEER_POSITION_COUNT]
    retry_samples = draw_retry_samples(suite.sampling_seed, len(positions))
    results = generate_moves(engine, positions, retry_samples)
    histories = [
        positions.games.spelled(game_index)[:ply]
        for game_index, ply in zip(positions.game_indices, positions.plies, strict=True)
    ]

    def request_peer_moves() -> list[Answer]:
        boards = map(plain_arena.build_board, histories)
        return [
            plain_arena.request_move(engine.model, engine.tokenizer, board, samples, engine.notation)
            for board, samples in zip(boards, retry_samples, strict=True)
        ]

    return PeerComparison(_list_answers(results.moves, results), *time_call(request_peer_moves))


def _score_suite(engine: InferenceEngine, suite: Suite) -> dict[str, object]:
    return suite.score_model(engine, suite.sample_positions()).figures


def _measure_model(
    label: str, directory: Path, suite_names: tuple[str, ...] = _SUITE_NAMES, as_external: bool = False
) -> Row:
    model, tokenizer = load_known_model(str(directory), directory, trust=False)
    cells = dict.fromkeys(_SUITE_NAMES, "")
    differences = []
    official_rate = ""
    with limit_cores(1):
        engine = create_verified_engine(model, tokenizer)[0] if as_external else create_engine(model, tokenizer)
        for name in ("diverse", "both-colors"):  # loading compiled code is not timed
            _score_suite(engine, load_suite(name).resize(2, 1))
        play_official_games(engine, 2, 2, 0)
        for name in suite_names:
            suite = load_suite(name).resize(_POSITION_COUNT)
            figures, seconds = time_call(_score_suite, engine, suite)
            if name == "official":
                comparison = _compare_official_games(engine, suite)
                official_rate = f"{figures['first_try_rate']:.1%}"
            else:
                comparison = _compare_positions(engine, suite)
            answer_pairs = zip(comparison.answers, comparison.peer_answers, strict=True)
            differences += [answer != peer_answer for answer, peer_answer in answer_pairs]
            speed = figures["positions"] / seconds
            peer_speed = len(comparison.peer_answers) / comparison.peer_seconds
            decimal_count = 1 if speed < 10 * peer_speed else 0
            cells[name] = f"{speed:,.0f} / {peer_speed:,.0f}, **{speed / peer_speed:,.{decimal_count}f}x**"
    model_cell = f"{label}, {count_parameters(model) / 1000:.0f}k"
    return model_cell, official_rate, *cells.values(), f"{sum(differences)} of {len(differences)}"


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    for name in ("record", "record-transformer"):
        yield _measure_model(f"`{name}`", SUBMISSIONS_DIRECTORY / name)
    with tempfile.TemporaryDirectory() as directory:
        for preset, step_count, settings in (("board", 70, {}), ("transformer", 150, _WEAK_TRANSFORMER)):
            run_directory = Path(directory) / preset
            tinychess.train(preset, steps=step_count, out=run_directory, settings=MINIMAL_VALIDATION | settings)
            yield _measure_model(f"{preset}, {step_count} steps", run_directory)
        yield _measure_model("the same as an external entry", run_directory, ("diverse",), as_external=True)
