"""A model that chooses among the legal moves."""

import random
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import chess
import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.arena.opponent import decode_move, encode_move
from tinychess.errors import DataError
from tinychess.inference.analyser import Analyser, Capabilities, require_finite_outputs
from tinychess.inference.engine import DecodingState, inference_context
from tinychess.inference.generation import generate_first_attempts
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.inference.prompts import Prompts
from tinychess.inference.verification import is_cache_usable
from tinychess.kernels.blocked_linear import BlockedLinearMode
from tinychess.models.engines import create_engine
from tinychess.play.history import Game, GameParser
from tinychess.play.move_search import search_best_move
from tinychess.play.sampling import SamplingSettings
from tinychess.play.tree_search import TreeSearch
from tinychess.play.weight_snapshot import WeightSnapshot
from tinychess.rules.moves import MOVE_MASK
from tinychess.utils.config import require

# Above this, a forward pass is bound by arithmetic and not by call overhead, so a few small passes beat one large one.
_LARGE_PARAMETER_COUNT = 10_000_000


@dataclass(frozen=True)
class Turn:
    move: chess.Move
    is_first_choice_legal: bool  # whether the arena, which does not mask illegal moves, would have parsed a legal one


class _Position(NamedTuple):
    board: chess.Board
    prompts: Prompts  # one prompt
    moves: np.ndarray  # the annotated legal moves that may be chosen


def _compute_sampling_probabilities(log_probabilities: np.ndarray, settings: SamplingSettings) -> np.ndarray:
    """Apply the temperature, keep the fewest moves whose probability reaches `top_p`, and normalise."""
    require_finite_outputs(log_probabilities)
    order = np.argsort(-log_probabilities, kind="stable")
    with np.errstate(over="ignore"):
        weights = np.exp((log_probabilities[order] - log_probabilities.max()) / (settings.temperature or 1))
    if not settings.temperature:
        weights[1:] = 0
    elif settings.top_p < 1:
        weights[1:][weights.cumsum()[:-1] >= settings.top_p * weights.sum()] = 0
    return (weights / weights.sum())[np.argsort(order)]


def _require_moves(position: _Position) -> None:
    if not len(position.moves):
        raise DataError("There is no legal move to choose from.")


class Player:
    """A game is a python-chess board with its moves, a list of moves in SAN or UCI, such moves in one string, or a FEN.

    If a game continues the previous one, only its new moves are processed, unless the weights have changed.
    A player is not thread-safe. Without `use_kernels`, it calls no compiled code.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        name: str = "model",
        seed: int | None = None,
        use_kernels: bool = True,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.random = random.Random(seed)
        self._use_kernels = use_kernels
        self._parser = GameParser()
        self._reset_engine()

    def _reset_engine(self) -> None:
        self.engine = create_engine(self.model, self.tokenizer, use_kernels=self._use_kernels)
        self._analyser = Analyser(self.engine, name=self.name, use_kernels=self._use_kernels)
        self._cache = PrefixCache(max_entry_count=1) if is_cache_usable(self.engine) else None
        self._last_prefill: tuple[np.ndarray, DecodingState] | None = None
        self._is_large = sum(parameter.numel() for parameter in self.model.parameters()) > _LARGE_PARAMETER_COUNT
        self._uses_search = self._is_large and self.engine.scores_moves_by_token
        self._snapshot = WeightSnapshot(self.model)

    @property
    def analyser(self) -> Analyser:
        """For the model's current weights."""
        if not self._snapshot.matches_model(self.model):
            self._reset_engine()
        return self._analyser

    @property
    def capabilities(self) -> Capabilities:
        return self._analyser.capabilities

    @property
    def has_ratings(self) -> bool:
        return self.engine.prompt_encoder.reads_ratings

    def require_readable(self, game: Game) -> None:
        """Raise DataError for a game that is not legal, or that starts from a set-up which the model cannot read."""
        self._analyser.require_readable(self._parser.parse_game(game))

    def require_settings(self, settings: SamplingSettings) -> None:
        """Raise ConfigError for a setting that needs something which the model lacks."""
        self._analyser.require_rating(settings.rating)
        require(
            settings.nodes is None or self.capabilities.value,
            f"{self.name} has no value head, so it cannot search. Omit nodes={settings.nodes}.",
        )

    def _build_position(
        self, game: Game, settings: SamplingSettings, among: Collection[chess.Move] | None = None
    ) -> _Position:
        analyser = self.analyser
        self.require_settings(settings)
        board = self._parser.parse_game(game)
        replayed_game = analyser.replay_board(board)
        moves = replayed_game.legal_moves
        if among is not None:
            moves = moves[np.isin(moves & MOVE_MASK, [encode_move(move) for move in among])]
        return _Position(board, self.engine.prompt_encoder.encode_games([replayed_game], [settings.rating]), moves)

    def _prefill_position(self, position: _Position) -> DecodingState:
        """Consecutive calls for one position, as of `probabilities` and `move`, share a state."""
        prompts = position.prompts
        if self._last_prefill is None or not np.array_equal(self._last_prefill[0], prompts[0]):
            self._last_prefill = prompts[0], self.engine.prefill_prompts(prompts, np.zeros(1, np.int64), self._cache)
        return self._last_prefill[1]

    def _score_moves(self, position: _Position, *, is_greedy: bool) -> np.ndarray:
        """The log-probability of each move. With `is_greedy`, only the index of the maximum is meaningful."""
        moves = position.moves
        linear_mode = BlockedLinearMode() if self._is_large and self._use_kernels else nullcontext()
        with inference_context(self.engine.model), linear_mode:
            state = self._prefill_position(position)
            if is_greedy and self._uses_search:
                return np.where(np.arange(len(moves)) == search_best_move(self.engine, state, moves), 0.0, -1.0)
            return self.engine.score_moves(state, np.zeros(len(moves), np.int64), moves).moves

    def _start_search(self, position: _Position) -> TreeSearch:
        with inference_context(self.engine.model):
            state = self._prefill_position(position)
        extend_prompt = partial(self.engine.extend_prompt, position.prompts[0], state, cache=self._cache)
        return TreeSearch(self._analyser, position.board, position.moves, state, extend_prompt)

    def _select_move(self, position: _Position, settings: SamplingSettings) -> chess.Move:
        _require_moves(position)
        if settings.nodes is not None:
            search = self._start_search(position)
            while (remaining_count := settings.nodes - search.node_count) and not search.is_solved:
                if search.is_decided(remaining_count):
                    break
                search.run_batch(remaining_count)
            return search.list_best_moves(1)[0]
        log_probabilities = self._score_moves(position, is_greedy=not settings.temperature)
        probabilities = _compute_sampling_probabilities(log_probabilities, settings)
        return decode_move(self.random.choices(position.moves.tolist(), probabilities.tolist())[0])

    def probabilities(
        self,
        game: Game = (),
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        rating: int | None = None,
        among: Collection[chess.Move] | None = None,
    ) -> dict[chess.Move, float]:
        """Each legal move's probability, in descending order. They sum to 1; a mate or stalemate has none."""
        settings = SamplingSettings(temperature=temperature, top_p=top_p, rating=rating)
        position = self._build_position(game, settings, among)
        if not len(position.moves):
            return {}
        log_probabilities = self._score_moves(position, is_greedy=False)
        probabilities = _compute_sampling_probabilities(log_probabilities, settings)
        order = np.argsort(-log_probabilities, kind="stable")
        return {decode_move(int(position.moves[index])): float(probabilities[index]) for index in order}

    def move(
        self,
        game: Game = (),
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        rating: int | None = None,
        nodes: int | None = None,
        among: Collection[chess.Move] | None = None,
    ) -> chess.Move:
        """The likeliest legal move; with a `temperature`, a sampled one; with `nodes`, the best one of a search."""
        settings = SamplingSettings(temperature=temperature, top_p=top_p, rating=rating, nodes=nodes)
        settings.require_top_p_applies()
        return self._select_move(self._build_position(game, settings, among), settings)

    def start_search(
        self, game: Game = (), *, rating: int | None = None, among: Collection[chess.Move] | None = None
    ) -> TreeSearch:
        """A search that has evaluated only its root, for a caller that decides when to stop."""
        require(self.capabilities.value, f"{self.name} has no value head, so it cannot search.")
        position = self._build_position(game, SamplingSettings(rating=rating), among)
        _require_moves(position)
        return self._start_search(position)

    def play_turn(self, board: chess.Board, settings: SamplingSettings) -> Turn:
        """The result of `move` in a game that is not over, and whether unconstrained generation gives a legal move."""
        position = self._build_position(board, settings)
        move = self._select_move(position, settings)
        with inference_context(self.engine.model):
            results = generate_first_attempts(self.engine, self._prefill_position(position), [position.moves])
        return Turn(move, bool(results.is_legal_first_try[0]))

    def __repr__(self) -> str:
        return f"Player({self.name!r})"
