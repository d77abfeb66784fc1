"""The games of a training step: human games, labelled games, continuations of human openings, and generated games."""

from dataclasses import dataclass

import numpy as np
from numba import int64

from tinychess.games.games import Games, GameStore, LabelledGames, Positions, Split
from tinychess.games.generated import SPLIT_PLIES, generate_games
from tinychess.games.settings import STYLES, DataSettings
from tinychess.rules.hashing import update_hash
from tinychess.utils.jit import jit

NO_LABEL_SCORE = -32768  # the first score of a position without a label, in a game that has labels
_CONDITION_FIELDS = ("white_rating", "black_rating", "base_seconds", "increment_seconds")


@jit
def _compute_shuffled_indices(seed: int, size: int, start: int, count: int) -> np.ndarray:
    """Return `count` items from index `start` of a sequence that is a new permutation of `range(size)` each epoch.

    A Feistel network with cycle walking needs no memory, however many games there are.
    """
    half_bit_count = 1
    while 1 << 2 * half_bit_count < size:
        half_bit_count += 1
    half_mask = (1 << half_bit_count) - 1
    indices = np.empty(count, np.int64)
    for offset in range(count):
        epoch_key = update_hash(np.uint64(seed), (start + offset) // size)
        value = (start + offset) % size
        while True:
            for round_index in range(4):
                low_half = value & half_mask
                round_hash = int64(update_hash(epoch_key, 4 * low_half + round_index))
                value = low_half << half_bit_count | (value >> half_bit_count ^ round_hash & half_mask)
            if value < size:
                break
        indices[offset] = value
    return indices


@dataclass(frozen=True, eq=False)
class GameSample:
    games: Games
    is_human: np.ndarray  # bool (games,): people chose all of the game's moves
    is_complete: np.ndarray  # bool (games,): it is a human game, and has not been truncated
    labels: np.ndarray | None = None  # the engine labels of all labelled games, which `label_offsets` index
    label_offsets: np.ndarray | None = None  # (games,): the index of the game's first label, or -1 if it has none

    def compute_target_mask(self, positions: Positions) -> np.ndarray:
        """Return a mask that is false where a move must not be learned: another player's, or one with no label.

        `positions` are in `games`, or in truncated copies of them.
        """
        mask = positions.compute_player_mask()
        if self.labels is not None and self.label_offsets is not None:
            offsets = self.label_offsets[positions.game_indices]
            rows = np.flatnonzero((offsets >= 0) & (positions.plies < self.games.lengths[positions.game_indices]))
            mask[rows] = self.labels["scores"][offsets[rows] + positions.plies[rows], 0] != NO_LABEL_SCORE
        return mask

    def take(self, game_indices: np.ndarray) -> "GameSample":
        return GameSample(
            games=self.games.take(game_indices),
            is_human=self.is_human[game_indices],
            is_complete=self.is_complete[game_indices],
            labels=self.labels,
            label_offsets=None if self.label_offsets is None else self.label_offsets[game_indices],
        )


@dataclass(frozen=True, eq=False)
class GameMixer:
    """A stateless source: the games of a step depend only on the step number, which is all that a resume needs."""

    settings: DataSettings
    real_games: GameStore | None
    split: Split
    seed: int
    games_per_step: int
    labelled_games: LabelledGames | None = None

    def count_real_games(self, share: float) -> int:
        """Return how many of a step's games a `share` stands for, or 0 if there are no real games."""
        if self.real_games is None or not len(self.real_games) or not share:
            return 0
        return max(1, round(share * self.games_per_step))

    def sample_games(self, step: int) -> GameSample:
        """Return the games of `step`: first the human games, then the labelled games, then the generated ones."""
        settings = self.settings
        rng = np.random.default_rng([self.seed, step])
        human_count = self.count_real_games(settings.human)
        labelled_count = 0
        if self.labelled_games:
            labelled_count = min(self.count_real_games(settings.labelled), self.games_per_step - human_count)
        parts = []

        is_complete = np.zeros(self.games_per_step, bool)
        if human_count and self.real_games is not None:
            games = self.real_games.take(self._get_step_indices(step, len(self.real_games), human_count))
            drops_conditions = rng.random(human_count) < settings.rating_dropout
            for field in _CONDITION_FIELDS:
                games.info[field][drops_conditions] = 0
            is_complete[:human_count] = games.lengths <= settings.max_plies
            parts.append(games.take(np.arange(human_count), settings.max_plies))

        labels = label_offsets = None
        if labelled_count and self.labelled_games:
            game_indices = self._get_step_indices(step, len(self.labelled_games), labelled_count)
            parts.append(self.labelled_games.games.take(game_indices, settings.max_plies))
            labels = self.labelled_games.labels
            label_offsets = np.full(self.games_per_step, -1)
            label_offsets[human_count : human_count + labelled_count] = self.labelled_games.games.offsets[game_indices]

        parts += self._generate_games(step, rng, self.games_per_step - human_count - labelled_count)
        is_human = np.arange(self.games_per_step) < human_count
        return GameSample(Games.concatenate(parts), is_human, is_complete, labels, label_offsets)

    def _get_step_indices(self, step: int, total_count: int, count_per_step: int) -> np.ndarray:
        return _compute_shuffled_indices(self.seed, total_count, step * count_per_step, count_per_step)

    def _generate_games(self, step: int, rng: np.random.Generator, game_count: int) -> list[Games]:
        """Return one part for each style. The share `settings.continuations` starts with a real opening."""
        settings = self.settings
        style_names = list(settings.styles)
        style_weights = np.array(list(settings.styles.values()))
        style_indices = rng.choice(len(style_names), game_count, p=style_weights / style_weights.sum())
        max_plies = rng.integers(min(settings.min_plies, settings.max_plies), settings.max_plies + 1, game_count)

        openings = None
        continuation_count = min(self.count_real_games(settings.continuations), game_count)
        if continuation_count and self.real_games is not None:
            opening_plies = np.zeros(game_count, np.int64)
            opening_plies[:continuation_count] = rng.integers(
                SPLIT_PLIES, settings.opening_plies + 1, continuation_count
            )
            openings = self.real_games.take(rng.integers(len(self.real_games), size=game_count), opening_plies)

        parts = []
        first_index = step * self.games_per_step
        for style_index in np.unique(style_indices):
            game_indices = np.flatnonzero(style_indices == style_index)
            games = generate_games(
                self.seed,
                first_index,
                len(game_indices),
                split=self.split,
                max_plies=max_plies[game_indices],
                style=STYLES[style_names[style_index]],
                openings=None if openings is None else openings.take(game_indices),
            )
            parts.append(games)
            first_index += len(game_indices)
        return parts
