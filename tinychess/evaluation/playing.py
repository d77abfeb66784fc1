"""Plays whole games against the arena's opponent: the official games sequentially, and all others in batches."""

import math
import random
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import chess
import numpy as np
import torch

from tinychess.arena.opponent import choose_opponent_move, decode_move, encode_move
from tinychess.games.games import Games, Positions, Split, compute_offsets
from tinychess.games.generated import generate_games
from tinychess.inference.engine import InferenceEngine
from tinychess.inference.generation import GenerationResults, draw_retry_samples, generate_moves
from tinychess.inference.prefix_cache import PrefixCache
from tinychess.rules.moves import NO_MOVE

_MAX_OPENINGS_PER_BATCH = 128


def _get_position_key(board: chess.Board) -> Hashable:
    """Identify a position with a known side to move, regardless of the moves that reached it."""
    piece_masks = board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings
    en_passant_square = board.ep_square if board.has_legal_en_passant() else None
    return piece_masks, board.occupied_co[chess.WHITE], board.castling_rights, en_passant_square


class ArenaGame:
    """A game in which the model plays `color`. `moves` holds the board's moves in the encoding of `rules.moves`."""

    def __init__(self, opening: list[int], color: chess.Color) -> None:
        self.board = chess.Board()
        self.color = color
        self.moves: list[int] = []
        self.outcome: chess.Outcome | None = None
        self.position_keys: list[Hashable] = []  # of each position in which the model was to move
        for move in opening:
            self.push_move(decode_move(move))

    def push_move(self, move: chess.Move) -> None:
        self.board.push(move)
        self.moves.append(encode_move(move))

    def advance_to_model_turn(self) -> bool:
        """Play the opponent's move if it is to move. Return False if the game is over."""
        self.outcome = self.board.outcome()
        if self.outcome is None and self.board.turn != self.color:
            self.push_move(choose_opponent_move(self.board))
            self.outcome = self.board.outcome()
        if self.outcome is None:
            self.position_keys.append(_get_position_key(self.board))
        return self.outcome is None

    @property
    def result(self) -> Literal["win", "draw", "loss"]:
        """For the model. An unfinished game is a draw."""
        if self.outcome is None or self.outcome.winner is None:
            return "draw"
        return "win" if self.outcome.winner == self.color else "loss"

    @property
    def termination(self) -> str:
        return self.outcome.termination.name.lower().replace("_", " ") if self.outcome else "move limit"

    def list_fallback_moves(self) -> list[chess.Move]:
        """Return the moves from which the arena picks at random after all attempts have failed."""
        return sorted(self.board.legal_moves, key=chess.Move.uci)


@dataclass(frozen=True, eq=False)
class PlayedGames:
    games: list[ArenaGame]
    positions: Positions  # in which the model was to move, sorted by game and ply
    results: GenerationResults

    def truncate(self, position_count: int) -> "PlayedGames":
        """Return the first `position_count` positions, and the games that contain them."""
        positions = self.positions[:position_count]
        results = GenerationResults.concatenate([self.results], np.arange(position_count))
        return PlayedGames(self.games[: positions.game_indices[-1] + 1], positions, results)


def _encode_games(games: list[ArenaGame]) -> Games:
    moves = np.array([move for game in games for move in game.moves], np.uint16)
    return Games.from_moves(moves, compute_offsets([len(game.moves) for game in games]))


@dataclass
class _GameLog:
    """Games in progress, and the model's turns in the order in which they were played."""

    games: list[ArenaGame] = field(default_factory=list)
    turns: list[tuple[int, int]] = field(default_factory=list)  # (game index, ply)
    results: list[GenerationResults] = field(default_factory=list)  # concatenated, one element for each turn

    def sort_turns(self) -> PlayedGames:
        game_indices, plies = np.array(self.turns, np.int64).reshape(-1, 2).T
        order = np.lexsort((plies, game_indices))
        positions = Positions(_encode_games(self.games), game_indices[order], plies[order])
        return PlayedGames(self.games, positions, GenerationResults.concatenate(self.results, order))


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed `random` and torch, which an entry's code may also use, and restore their states on exit."""
    random_state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(random_state)


def play_official_games(engine: InferenceEngine, move_count: int, moves_per_game: int, seed: int) -> PlayedGames:
    """Play the leaderboard's games. They share one stream of random numbers, so they cannot be batched."""
    log = _GameLog()
    prefix_cache = PrefixCache(max_entry_count=1)
    # A legal first attempt consumes no random number, so its result can be reused when the moves repeat.
    result_cache: dict[tuple[int, ...], GenerationResults] = {}
    with _seed_global_generators(seed):
        while len(log.turns) < move_count:
            game = ArenaGame([], chess.WHITE)
            log.games.append(game)
            for _ in range(min(moves_per_game, move_count - len(log.turns))):
                if not game.advance_to_model_turn():
                    break
                history = tuple(game.moves)
                result = result_cache.get(history)
                if result is None:
                    position = _encode_games([game]).list_final_positions()
                    result = generate_moves(engine, position, None, cache=prefix_cache)
                if engine.is_batched and not result.failed_texts[0]:
                    result_cache[history] = result
                log.turns.append((len(log.games) - 1, len(history)))
                log.results.append(result)
                move = int(result.moves[0])
                game.push_move(random.choice(game.list_fallback_moves()) if move == NO_MOVE else decode_move(move))
    return log.sort_turns()


def _play_batch(engine: InferenceEngine, log: _GameLog, first_index: int, turn_count: int, seed: int) -> None:
    """Play `log.games[first_index:]` in lockstep, for at most `turn_count` of the model's moves each."""
    games = log.games
    cache = PrefixCache()
    active_indices = list(range(first_index, len(games)))
    retry_samples = {index: draw_retry_samples(seed, turn_count, 1 + index) for index in active_indices}
    for turn in range(turn_count):
        active_indices = [index for index in active_indices if games[index].advance_to_model_turn()]
        if not active_indices:
            break
        positions = _encode_games([games[index] for index in active_indices]).list_final_positions()
        turn_samples = np.stack([retry_samples[index][turn] for index in active_indices])
        results = generate_moves(engine, positions, turn_samples, cache=cache)
        log.results.append(results)
        for index, move in zip(active_indices, results.moves.tolist(), strict=True):
            game = games[index]
            log.turns.append((index, len(game.moves)))
            if move == NO_MOVE:
                game.push_move(random.Random(f"{seed} {index} {turn}").choice(game.list_fallback_moves()))
            else:
                game.push_move(decode_move(move))
    for index in active_indices:
        games[index].outcome = games[index].board.outcome()


def play_openings(
    engine: InferenceEngine, move_count: int, moves_per_game: int, opening_plies: int, seed: int, split: Split = "test"
) -> PlayedGames:
    """Play random opening i as White (game 2i) and as Black (game 2i + 1), until the model has made `move_count` moves.

    A game does not depend on the other games of its batch.
    """
    log = _GameLog()
    while len(log.turns) < move_count:
        expected_moves_per_game = len(log.turns) / len(log.games) if log.turns else moves_per_game
        required_opening_count = math.ceil((move_count - len(log.turns)) / expected_moves_per_game / 2)
        opening_count = min(_MAX_OPENINGS_PER_BATCH, required_opening_count)
        first_index = len(log.games)
        openings = generate_games(seed, first_index // 2, opening_count, split=split, max_plies=opening_plies)
        for opening in np.split(openings.moves, openings.offsets[1:-1]):
            log.games += [ArenaGame(opening.tolist(), color) for color in (chess.WHITE, chess.BLACK)]
        _play_batch(engine, log, first_index, moves_per_game, seed)
    return log.sort_turns()


def play_games(engine: InferenceEngine, games: list[ArenaGame], moves_per_game: int, seed: int) -> PlayedGames:
    """Play `games` from their openings in one batch."""
    log = _GameLog(games)
    _play_batch(engine, log, 0, moves_per_game, seed)
    return log.sort_turns()
