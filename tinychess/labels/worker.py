"""Labelling games in a worker process. It imports neither numba nor torch, so that many start quickly."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tinychess.labels.engine import EngineError, UciEngine
from tinychess.labels.targets import LABEL_DTYPE, LINE_COUNT, compute_move_probabilities
from tinychess.rules.moves import format_uci

_ATTEMPT_COUNT = 3
_DECISIVE_SCORE = 150  # centipawns
_PLAYOUT_TEMPERATURE = 100.0  # centipawns

LabelledGame = tuple[np.ndarray, np.ndarray]  # its moves, and the label of the position before each of them


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    depth: int = 6
    playout_plies: int = 80

    @property
    def game_timeout_seconds(self) -> float:
        """Search time roughly doubles with each ply of depth."""
        return 120 + 2.0**self.depth


def _label_position(engine: UciEngine, history: list[str], depth: int) -> np.ndarray:
    """Return an array of one label, or an empty one if the game is over."""
    text = " ".join(history)
    shallow_lines = engine.search_position(text, 1, LINE_COUNT)
    if not shallow_lines:
        return np.zeros(0, LABEL_DTYPE)
    (best_line,) = engine.search_position(text, depth)
    lines = [best_line, *(line for line in shallow_lines if line[0] != best_line[0])][:LINE_COUNT]
    label = np.zeros(1, LABEL_DTYPE)
    label["moves"][0, : len(lines)] = [move for move, _ in lines]
    label["scores"][0, : len(lines)] = [score for _, score in lines]
    return label


def _label_game(engine: UciEngine, game_moves: np.ndarray, settings: SearchSettings) -> LabelledGame:
    """Label every position, then play on while one side is winning: human games usually end by resignation."""
    moves = game_moves.tolist()
    history = [format_uci(move) for move in moves]
    # The last position comes first, so that the engine's hash table already holds the continuation.
    labels = [_label_position(engine, history[:ply], settings.depth) for ply in reversed(range(len(moves)))]
    labels.reverse()
    rng = np.random.default_rng(moves)
    for _ in range(settings.playout_plies):
        label = _label_position(engine, history, settings.depth)
        if not len(label) or abs(label["scores"][0, 0]) < _DECISIVE_SCORE:
            break
        probabilities = compute_move_probabilities(label, _PLAYOUT_TEMPERATURE)[0]
        move = int(rng.choice(label["moves"][0], p=probabilities))
        labels.append(label)
        moves.append(move)
        history.append(format_uci(move))
    game_labels = np.concatenate(labels)
    if len(game_labels) != len(moves):
        raise EngineError(f"The engine {engine.executable} gave no move in a position that has a legal one.")
    return np.array(moves, np.uint16), game_labels


@cache
def _get_engine(executable: str) -> UciEngine:
    """Start one engine for each worker process. It exits when the worker does, because its input then ends."""
    return UciEngine(executable)


def _label_game_with_retries(executable: str, moves: np.ndarray, settings: SearchSettings) -> LabelledGame:
    attempt = 1
    while True:
        try:
            engine = _get_engine(executable)
            with engine.limit_time(settings.game_timeout_seconds):
                engine.clear_state()
                return _label_game(engine, moves, settings)
        except EngineError:
            _get_engine.cache_clear()
            if attempt == _ATTEMPT_COUNT:
                raise
            attempt += 1


def label_games(executable: str, games: list[np.ndarray], settings: SearchSettings) -> list[LabelledGame]:
    """An engine that exits or times out is restarted, and its game is labelled again."""
    return [_label_game_with_retries(executable, moves, settings) for moves in games]
