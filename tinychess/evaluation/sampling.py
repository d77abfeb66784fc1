"""Samples the positions of a suite. A seed always gives the same ones, and a larger sample extends a smaller one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tinychess.games.games import Games, GameStore, Positions, Split, compute_offsets
from tinychess.games.generated import generate_games
from tinychess.games.settings import MoveWeights
from tinychess.rules.situations import SITUATIONS

PositionFilter = Callable[[Positions], np.ndarray]  # returns a mask of the eligible positions

_GAMES_PER_CHUNK = 128  # a different value would change the positions of every seed
_INVERSE_GOLDEN_RATIO = 0.6180339887
_MIN_SITUATION_PLY = 5


class Chunk(NamedTuple):
    games: Games
    game_ids: np.ndarray  # the same for every model, so that results can be paired


@dataclass(frozen=True, eq=False)
class Sample:
    positions: Positions
    game_ids: np.ndarray  # for each position

    def __len__(self) -> int:
        return len(self.positions)

    @classmethod
    def concatenate(cls, parts: Sequence["Sample"]) -> "Sample":
        if not parts:
            empty = np.empty(0, np.int64)
            no_games = Games.from_moves(np.empty(0, np.uint16), compute_offsets(empty))
            return cls(Positions(no_games, empty, empty), empty)
        game_offsets = compute_offsets([len(part.positions.games) for part in parts])[:-1]
        game_indices = [part.positions.game_indices + offset for part, offset in zip(parts, game_offsets, strict=True)]
        positions = Positions(
            Games.concatenate([part.positions.games for part in parts]),
            np.concatenate(game_indices),
            np.concatenate([part.positions.plies for part in parts]),
        )
        return cls(positions, np.concatenate([part.game_ids for part in parts]))

    @classmethod
    def from_chunk(cls, chunk: Chunk, positions: Positions) -> "Sample":
        """Keep only the games of `chunk` that have one of `positions`, each with all of its moves."""
        used_indices, game_indices = np.unique(positions.game_indices, return_inverse=True)
        games = chunk.games.take(used_indices)
        return cls(Positions(games, game_indices, positions.plies), chunk.game_ids[positions.game_indices])


@dataclass(frozen=True, eq=False)
class HumanGames:
    """Real games to score on. `excluded_indices` is sorted, and names those that the model has seen."""

    store: GameStore
    excluded_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def iterate_chunks(self, seed: int) -> Iterator[Chunk]:
        """Yield every game once, from a random start, with a stride that is coprime to the number of games."""
        game_count = len(self.store)
        first_index = np.random.default_rng(seed).integers(max(game_count, 1))
        stride = round(game_count * _INVERSE_GOLDEN_RATIO)
        while game_count and math.gcd(stride, game_count) != 1:
            stride += 1
        for start in range(0, game_count, _GAMES_PER_CHUNK):
            steps = np.arange(start, min(game_count, start + _GAMES_PER_CHUNK))
            game_indices = (first_index + stride * steps) % game_count
            yield Chunk(self.store.take(game_indices), game_indices)


def generate_chunks(
    seed: int, split: Split, max_plies: int, styles: Sequence[MoveWeights], game_count: int
) -> Iterator[Chunk]:
    """Yield `game_count` random games, rounded up to whole chunks. The chunks cycle through `styles`."""
    for chunk_index, start in enumerate(range(0, game_count, _GAMES_PER_CHUNK)):
        style = styles[chunk_index % len(styles)]
        games = generate_games(seed, start, _GAMES_PER_CHUNK, split=split, max_plies=max_plies, style=style)
        yield Chunk(games, start + np.arange(_GAMES_PER_CHUNK))


def sample_chunks(
    chunks: Iterable[Chunk],
    position_filter: PositionFilter,
    probability: float,
    position_count: int,
    seed: int,
    excluded_ids: np.ndarray | None = None,
) -> Sample:
    """Select each eligible position with `probability`, up to `position_count`. `excluded_ids` must be sorted."""
    parts = []
    rng = np.random.default_rng([seed, 1])
    remaining_count = position_count
    for chunk in chunks:
        positions = chunk.games.list_positions()
        is_selected = position_filter(positions) & (rng.random(len(positions)) < probability)
        if excluded_ids is not None and len(excluded_ids):
            nearest_ids = excluded_ids[np.searchsorted(excluded_ids, chunk.game_ids) % len(excluded_ids)]
            is_selected &= (nearest_ids != chunk.game_ids)[positions.game_indices]
        parts.append(Sample.from_chunk(chunk, positions[np.flatnonzero(is_selected)[:remaining_count]]))
        remaining_count -= len(parts[-1])
        if remaining_count == 0:
            break
    return Sample.concatenate(parts)


def sample_human_games(
    human_games: HumanGames, position_filter: PositionFilter, probability: float, position_count: int, seed: int
) -> Sample:
    """Like `sample_chunks`, but raise `probability` until the games yield `position_count` positions or it is 1."""
    while True:
        chunks = human_games.iterate_chunks(seed)
        sample = sample_chunks(chunks, position_filter, probability, position_count, seed, human_games.excluded_indices)
        if len(sample) == position_count or probability >= 1:
            return sample
        probability *= max(1.25, position_count / max(1, len(sample)))


def sample_situations(
    chunks: Iterable[Chunk], rules: Sequence[str], positions_per_rule: int, seed: int
) -> dict[str, Sample]:
    """Select up to `positions_per_rule` positions for each rule, at most one from each game."""
    parts: dict[str, list[Sample]] = {rule: [] for rule in rules}
    remaining_counts = dict.fromkeys(rules, positions_per_rule)
    rng = np.random.default_rng([seed, 2])
    for chunk in chunks:
        positions = chunk.games.list_positions()
        situations, legal_move_counts = chunk.games.position_summary
        is_eligible = (legal_move_counts > 0) & (positions.plies >= _MIN_SITUATION_PLY)
        permutation = rng.permutation(len(positions))
        for rule in rules:
            if not remaining_counts[rule]:
                continue
            is_candidate = is_eligible & (situations >> SITUATIONS.index(rule) & 1 > 0)
            candidate_indices = permutation[is_candidate[permutation]]
            _, first_in_game = np.unique(positions.game_indices[candidate_indices], return_index=True)
            selected_indices = candidate_indices[first_in_game][: remaining_counts[rule]]
            parts[rule].append(Sample.from_chunk(chunk, positions[selected_indices]))
            remaining_counts[rule] -= len(selected_indices)
        if not any(remaining_counts.values()):
            break
    return {rule: Sample.concatenate(parts[rule]) for rule in rules}
