"""Batched analysis of positions by any model: its moves, its value, its illegal answers and its board."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import chess
import numpy as np
import torch

from tinychess.arena.opponent import decode_move
from tinychess.errors import DataError, EntryError
from tinychess.games.games import compute_offsets
from tinychess.inference.board_probe import BoardProbe, generate_probe_positions
from tinychess.inference.engine import DecodingState, InferenceEngine, inference_context
from tinychess.inference.generation import generate_first_attempts
from tinychess.inference.position_analysis import FirstTry, IllegalMove, PositionAnalysis
from tinychess.inference.replayed_game import ReplayedGame, replay_game
from tinychess.inference.threads import run_batches
from tinychess.rules.moves import MOVE_MASK, NO_MOVE, format_uci
from tinychess.utils.config import require

Ratings = int | Sequence[int | None] | None

MAX_ILLEGAL_MOVE_COUNT = 256
_CHUNK_POSITION_COUNT = 4096  # the prompts of about this many positions are in memory at once
_MAX_STORED_RATING = 65_535
_EMPTY_ANSWER = "(no move)"


class SetupError(DataError):
    """A model that reads only games from the start position was given a set-up position."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    ratings: bool  # it can be told the players' rating
    setups: bool  # it reads a set-up position
    value: bool  # it has a value head
    board: bool  # it has a state for each square, from which a probe reads a board


@dataclass(frozen=True, kw_only=True)
class Details:
    """The parts of an analysis that take extra time."""

    illegal_move_count: int = 0
    believed_board: bool = False
    first_try: bool = False

    def __post_init__(self) -> None:
        require(
            0 <= self.illegal_move_count <= MAX_ILLEGAL_MOVE_COUNT,
            f"illegal_move_count must be between 0 and {MAX_ILLEGAL_MOVE_COUNT}, not {self.illegal_move_count}.",
        )


_NO_DETAILS = Details()


def require_finite_outputs(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise EntryError("The model's output is not finite: its weights are damaged.")


def _decode_answer(move: int) -> chess.Move | None:
    return None if move == NO_MOVE or move & 63 == move >> 6 & 63 else decode_move(move)


class Analyser:
    """A position is a board: `board.root()` is the start position or a set-up, and `board.move_stack` the history.

    A `rating` is that of both players: None, one for all boards, or one for each. An analyser is not thread-safe.
    Without `use_kernels`, python-chess replays the games.
    """

    def __init__(self, engine: InferenceEngine, *, name: str = "model", use_kernels: bool = True) -> None:
        self.engine = engine
        self.name = name
        self.use_kernels = use_kernels

    @cached_property
    def capabilities(self) -> Capabilities:
        encoder = self.engine.prompt_encoder
        prompts = encoder.encode_games([self.replay_board(chess.Board())], [None])
        with inference_context(self.engine.model):
            state = self.engine.prefill_prompts(prompts, np.zeros(1, np.int64))
        return Capabilities(
            ratings=encoder.reads_ratings,
            setups=encoder.reads_setups,
            value=state.expected_scores is not None,
            board=state.square_features is not None,
        )

    @cached_property
    def board_probe(self) -> BoardProbe:
        require(self.capabilities.board, f"{self.name} has no state for each square, so no board can be read from it.")
        positions = generate_probe_positions()
        games = [self.replay_board(position) for position in positions]
        prompts = self.engine.prompt_encoder.encode_games(games, [None] * len(games))
        features: dict[int, torch.Tensor] = {}
        with inference_context(self.engine.model):
            for prompt_indices in self.engine.split_batches(prompts):
                state = self.engine.prefill_prompts(prompts, prompt_indices)
                assert state.square_features is not None
                features |= dict(zip(prompt_indices.tolist(), state.square_features.float().cpu(), strict=True))
        return BoardProbe(torch.stack([features[index] for index in range(len(games))]), positions)

    def require_rating(self, rating: int | None) -> None:
        if rating is not None:
            reads_ratings = self.engine.prompt_encoder.reads_ratings
            require(reads_ratings, f"{self.name} was trained without ratings. Omit rating={rating}.")
            require(1 <= rating <= _MAX_STORED_RATING, f"rating must be 1 to {_MAX_STORED_RATING:,}, not {rating}.")

    def replay_board(self, board: chess.Board, *, every_ply: bool = False) -> ReplayedGame:
        """Raises DataError for a board that is not a legal game, or that the model cannot read."""
        game = replay_game(board, 0 if every_ply else len(board.move_stack), self.use_kernels)
        if game.setup is not None and not self.engine.prompt_encoder.reads_setups:
            raise SetupError(
                f"{self.name} cannot read a set-up position (a FEN): it was trained without tokenizer.setups. "
                "Give it a game's moves from the start position."
            )
        return game

    def require_readable(self, board: chess.Board) -> None:
        self.replay_board(board)

    def analyse_positions(
        self, boards: Iterable[chess.Board], rating: Ratings = None, details: Details = _NO_DETAILS
    ) -> list[PositionAnalysis]:
        """The final position of each board."""
        return [final for (final,) in self._analyse_boards(boards, rating, details, every_ply=False)]

    def analyse_games(
        self, boards: Iterable[chess.Board], rating: Ratings = None, details: Details = _NO_DETAILS
    ) -> list[list[PositionAnalysis]]:
        """For each board, the position before each of its moves, and the final position."""
        return self._analyse_boards(boards, rating, details, every_ply=True)

    def _analyse_boards(
        self, boards: Iterable[chess.Board], rating: Ratings, details: Details, *, every_ply: bool
    ) -> list[list[PositionAnalysis]]:
        games = [self.replay_board(board, every_ply=every_ply) for board in boards]
        ratings = list(rating) if isinstance(rating, Sequence) else [rating] * len(games)
        require(len(ratings) == len(games), f"There are {len(ratings)} ratings for {len(games)} boards.")
        for distinct_rating in set(ratings):
            self.require_rating(distinct_rating)
        chunk_indices = compute_offsets([len(game.plies) for game in games])[:-1] // _CHUNK_POSITION_COUNT
        _, starts, counts = np.unique(chunk_indices, return_index=True, return_counts=True)
        results = []
        for start, end in zip(starts.tolist(), (starts + counts).tolist(), strict=True):
            analyses = iter(self._analyse_chunk(games[start:end], ratings[start:end], details))
            results += [list(islice(analyses, len(game.plies))) for game in games[start:end]]
        return results

    def _analyse_chunk(
        self, games: list[ReplayedGame], ratings: list[int | None], details: Details
    ) -> list[PositionAnalysis]:
        positions = [(game, ply) for game in games for ply in game.plies]
        prompts = self.engine.prompt_encoder.encode_games(games, ratings)
        # These lazy properties trace the engine's methods, which must happen before any thread starts.
        probe = self.board_probe if self.capabilities.board and details.believed_board else None
        analyses: dict[int, PositionAnalysis] = {}

        def process_batch(prompt_indices: np.ndarray) -> None:
            state = self.engine.prefill_prompts(prompts, prompt_indices)
            batch = [positions[index] for index in prompt_indices.tolist()]
            analyses.update(
                zip(prompt_indices.tolist(), self._analyse_batch(state, batch, details, probe), strict=True)
            )

        run_batches(self.engine, process_batch, list(self.engine.split_batches(prompts)))
        return [analyses[index] for index in range(len(positions))]

    def _analyse_batch(
        self,
        state: DecodingState,
        positions: list[tuple[ReplayedGame, int]],
        details: Details,
        probe: BoardProbe | None,
    ) -> Iterator[PositionAnalysis]:
        move_lists = [game.get_legal_moves(ply) for game, ply in positions]
        offsets = compute_offsets([len(moves) for moves in move_lists])
        row_indices = np.repeat(np.arange(len(positions)), np.diff(offsets))
        legal_moves = np.concatenate(move_lists)
        log_probabilities = self.engine.score_moves(state, row_indices, legal_moves).moves
        require_finite_outputs(log_probabilities)
        order = np.lexsort((-log_probabilities, row_indices))
        legal_moves = legal_moves[order]
        probabilities = np.exp(log_probabilities[order])
        legal_totals = np.bincount(row_indices, probabilities, len(positions))
        probabilities /= legal_totals[row_indices]
        expected_scores = None if state.expected_scores is None else state.expected_scores.cpu().numpy()
        if expected_scores is not None:
            require_finite_outputs(expected_scores)
        first_tries = self._generate_first_tries(state, move_lists) if details.first_try else None

        for row_index, (game, ply) in enumerate(positions):
            span = slice(offsets[row_index], offsets[row_index + 1])
            has_moves = span.start < span.stop
            expected_score = None
            if expected_scores is not None:
                expected_score = float(expected_scores[row_index]) if has_moves else 0.5 * (not game.is_checkmate)
            illegal_moves = self._list_illegal_moves(state, row_index, move_lists[row_index], details)
            # The complement of the legal total has rounding errors that may exceed a small probability.
            illegal_probability = max(1 - legal_totals[row_index], sum(move.probability for move in illegal_moves))
            believed_board = None
            if probe is not None and state.square_features is not None:
                believed_board = probe.read_board(state.square_features[row_index].float().cpu())
            yield PositionAnalysis(
                legal_moves=legal_moves[span],
                probabilities=probabilities[span],
                illegal_probability=float(illegal_probability) if has_moves else 0.0,
                expected_score=expected_score,
                next_move=decode_move(int(game.moves[ply])) if ply < len(game.moves) else None,
                illegal_moves=illegal_moves,
                believed_board=believed_board,
                first_try=first_tries[row_index] if first_tries and has_moves else None,
            )

    def _list_illegal_moves(
        self, state: DecodingState, row_index: int, legal_moves: np.ndarray, details: Details
    ) -> list[IllegalMove]:
        if not details.illegal_move_count or not len(legal_moves):
            return []
        answer_count = len(legal_moves) + details.illegal_move_count
        answers = self.engine.list_likeliest_answers(state, row_index, legal_moves.tolist(), answer_count)
        legal_set = set((legal_moves & MOVE_MASK).tolist())
        illegal_moves = [
            IllegalMove(text or _EMPTY_ANSWER, _decode_answer(move), probability)
            for text, move, probability in answers
            if move not in legal_set
        ]
        return illegal_moves[: details.illegal_move_count]

    def _generate_first_tries(self, state: DecodingState, move_lists: list[np.ndarray]) -> list[FirstTry]:
        results = generate_first_attempts(self.engine, state, move_lists)
        return [
            FirstTry(texts[0].strip() or _EMPTY_ANSWER if texts else format_uci(move), _decode_answer(move), not texts)
            for move, texts in zip(results.first_moves.tolist(), results.failed_texts, strict=True)
        ]
