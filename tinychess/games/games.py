"""Batches of games in memory, and positions within them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np

from tinychess.errors import DataError
from tinychess.rules import replay
from tinychess.rules.moves import NO_MOVE, NOTATION_FORMATTERS, parse_uci

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

UNKNOWN_RESULT, WHITE_WINS, BLACK_WINS, DRAW = range(4)
WHITE_BIT, BLACK_BIT = 1, 2  # of `Games.player_colors`
# 0 is "unknown" in every field.
GAME_INFO_DTYPE = np.dtype(
    [
        ("white_rating", "<u2"),
        ("black_rating", "<u2"),
        ("base_seconds", "<u4"),
        ("increment_seconds", "<u2"),
        ("result", "u1"),
        ("date", "<u4"),  # yyyymmdd
    ]
)


def compute_offsets(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the start offset of each concatenated segment, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` over the pairs of `starts` and `lengths`."""
    offsets = compute_offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def _concatenate_optional(parts: list[tuple[np.ndarray | None, int]], fill_value: np.generic) -> np.ndarray | None:
    """`parts` holds arrays with their lengths. A missing one is filled, unless all are missing."""
    if all(array is None for array, _ in parts):
        return None
    return np.concatenate([np.full(length, fill_value) if array is None else array for array, length in parts])


class PositionSummary(NamedTuple):
    situations: np.ndarray  # int32 (positions,): bit masks; see rules.situations
    legal_move_counts: np.ndarray  # int32 (positions,)


@dataclass(frozen=True, eq=False)
class Games:
    """Legal games from the standard start position, with their moves concatenated."""

    moves: np.ndarray  # uint16; see rules.moves
    offsets: np.ndarray  # int64 (games + 1,), from 0
    info: np.ndarray  # GAME_INFO_DTYPE (games,)
    clocks: np.ndarray | None = None  # float32, like `moves`: the player's seconds left after the move; NaN if unknown
    player_colors: np.ndarray | None = None  # uint8 (games,): the sides of the `player` filter's person

    @classmethod
    def from_moves(cls, moves: np.ndarray, offsets: np.ndarray) -> "Games":
        """Build games with unknown `info` and no clocks."""
        return cls(moves, offsets, np.zeros(len(offsets) - 1, GAME_INFO_DTYPE))

    @classmethod
    def from_uci(cls, games: Iterable[Sequence[str]]) -> "Games":
        """Build games from lists of UCI moves. An illegal move raises DataError."""
        move_lists = list(games)
        moves = np.array([parse_uci(move) for game in move_lists for move in game], np.int64).astype(np.uint16)
        offsets = compute_offsets([len(game) for game in move_lists])
        for game_index, ply in enumerate(replay.find_first_illegal_plies(moves, offsets)):
            if ply >= 0:
                raise DataError(f"{move_lists[game_index][ply]} is not a legal move at ply {ply + 1}.")
        return cls.from_moves(moves, offsets)

    @classmethod
    def concatenate(cls, parts: Sequence["Games"]) -> "Games":
        moves = np.concatenate([part.moves for part in parts])
        offsets = compute_offsets(np.concatenate([part.lengths for part in parts]))
        info = np.concatenate([part.info for part in parts])
        clocks = _concatenate_optional([(part.clocks, len(part.moves)) for part in parts], np.float32(np.nan))
        both_colors = np.uint8(WHITE_BIT | BLACK_BIT)
        player_colors = _concatenate_optional([(part.player_colors, len(part)) for part in parts], both_colors)
        return cls(moves, offsets, info, clocks, player_colors)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def annotated_moves(self) -> np.ndarray:
        """`moves` with pieces and marks; see rules.moves."""
        return replay.annotate_games(self.moves, self.offsets)

    @cached_property
    def position_summary(self) -> PositionSummary:
        """The situations and the legal move count of each of `list_positions()`."""
        return PositionSummary(*replay.classify_positions(self.moves, self.offsets))

    def take(self, game_indices: np.ndarray, max_plies: np.ndarray | int | None = None) -> "Games":
        """Select games by index, each truncated to `max_plies` if that is given."""
        starts = self.offsets[game_indices]
        lengths = self.offsets[game_indices + 1] - starts
        if max_plies is not None:
            lengths = np.minimum(lengths, max_plies)
        move_indices = concatenate_ranges(starts, lengths)
        clocks = None if self.clocks is None else self.clocks[move_indices]
        player_colors = None if self.player_colors is None else self.player_colors[game_indices]
        return Games(self.moves[move_indices], compute_offsets(lengths), self.info[game_indices], clocks, player_colors)

    def spelled(self, game_index: int, notation: str = "uci") -> list[str]:
        """Format one game's moves in `uci`, `san` or `arena` notation."""
        moves = self.moves if notation == "uci" else self.annotated_moves
        game_moves = moves[self.offsets[game_index] : self.offsets[game_index + 1]]
        return list(map(NOTATION_FORMATTERS[notation], game_moves.tolist()))

    def list_positions(self) -> "Positions":
        """Return every position of every game, the start and the final position included."""
        position_counts = self.lengths + 1
        game_indices = np.repeat(np.arange(len(self)), position_counts)
        return Positions(self, game_indices, concatenate_ranges(np.zeros_like(position_counts), position_counts))

    def list_final_positions(self) -> "Positions":
        return Positions(self, np.arange(len(self)), self.lengths)


@dataclass(frozen=True, eq=False)
class Positions:
    """Position i is game `game_indices[i]` after `plies[i]` plies. Replay is fastest when sorted by game and ply."""

    games: Games
    game_indices: np.ndarray  # int64
    plies: np.ndarray  # int64

    def __len__(self) -> int:
        return len(self.game_indices)

    def __getitem__(self, selection: np.ndarray | slice) -> "Positions":
        game_indices = np.ascontiguousarray(self.game_indices[selection])
        return Positions(self.games, game_indices, np.ascontiguousarray(self.plies[selection]))

    def trim_games(self) -> "Positions":
        """Return the same positions, with only the games and moves that lead to them."""
        used_indices, new_indices = np.unique(self.game_indices, return_inverse=True)
        max_plies = np.zeros(len(used_indices), np.int64)
        np.maximum.at(max_plies, new_indices, self.plies)
        return Positions(self.games.take(used_indices, max_plies), new_indices, self.plies)

    def list_legal_moves(self, *, annotated: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated legal moves of all positions, and the offsets of each position's moves."""
        return replay.list_legal_moves(self.games.moves, self.games.offsets, self.game_indices, self.plies, annotated)

    def compute_player_mask(self) -> np.ndarray:
        """Return a mask of the positions in which the `player` filter's person is to move: all, without that filter."""
        if self.games.player_colors is None:
            return np.ones(len(self), bool)
        return self.games.player_colors[self.game_indices] & np.where(self.plies % 2, BLACK_BIT, WHITE_BIT) > 0

    def get_played_moves(self) -> np.ndarray:
        """Return the move that was played in each position, or NO_MOVE at the end of a game."""
        move_indices = self.games.offsets[self.game_indices] + self.plies
        has_move = move_indices < self.games.offsets[self.game_indices + 1]
        played_moves = np.full(len(self), NO_MOVE, np.int32)
        played_moves[has_move] = self.games.moves[move_indices[has_move]]
        return played_moves


@dataclass(frozen=True, eq=False)
class LabelledGames:
    """Games with an engine's label for each move."""

    games: Games
    labels: np.ndarray  # labels.targets.LABEL_DTYPE, like `games.moves`: the label of the position before each move
    source_hashes: np.ndarray  # uint64 (games,): the move hash of the corpus game that each one starts with
    shard_sizes: tuple[tuple[str, int], ...] = ()  # of a whole stored split: each file's name and number of games

    def __len__(self) -> int:
        return len(self.games)

    def take(self, game_indices: np.ndarray) -> "LabelledGames":
        label_indices = concatenate_ranges(self.games.offsets[game_indices], self.games.lengths[game_indices])
        return LabelledGames(
            self.games.take(game_indices), self.labels[label_indices], self.source_hashes[game_indices]
        )


class GameStore(Protocol):
    """Real games with access by index: `Games`, or one split of a corpus on disk."""

    def __len__(self) -> int: ...

    def take(self, game_indices: np.ndarray, max_plies: np.ndarray | int | None = None) -> Games: ...
