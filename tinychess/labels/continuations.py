"""Games that start with the opening of a corpus game, and that a random mover or a model plays on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinychess.games.games import Games
from tinychess.games.generated import SPLIT_PLIES, generate_games
from tinychess.games.settings import STYLES

_MAX_OPENING_PLIES = 24
_MAX_RANDOM_GAME_PLIES = 80


class ContinuationPlayer(NamedTuple):
    name: str  # part of a file name
    play_games: Callable[[Games, int], Games]  # (openings, the first one's index in the corpus) -> whole games

    def continue_games(self, games: Games, first_index: int) -> Games:
        """Replace all but the opening of each of `games`. The opening's length depends only on the game's index."""
        game_indices = np.arange(len(games))
        opening_plies = SPLIT_PLIES + (first_index + game_indices) % (_MAX_OPENING_PLIES - SPLIT_PLIES + 1)
        return self.play_games(games.take(game_indices, opening_plies), first_index)


def _play_random_moves(openings: Games, first_index: int) -> Games:
    return generate_games(
        0,
        first_index,
        len(openings),
        split="train",
        max_plies=_MAX_RANDOM_GAME_PLIES,
        style=STYLES["captures"],
        openings=openings,
    )


RANDOM_PLAYER = ContinuationPlayer("random", _play_random_moves)
