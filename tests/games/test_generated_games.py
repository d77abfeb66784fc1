"""Generated games are reproducible, and their splits are disjoint."""

import numpy as np

from tinychess.games.generated import generate_games


def test_generated_game_does_not_depend_on_its_batch():
    expected = generate_games(3, 0, 10, split="train", max_plies=60).spelled(7)
    assert generate_games(3, 7, 1, split="train", max_plies=60).spelled(0) == expected
    assert generate_games(4, 7, 1, split="train", max_plies=60).spelled(0) != expected


def generate_openings(split):
    games = generate_games(0, 0, 50_000, split=split, max_plies=5)
    return set(map(bytes, games.take(np.flatnonzero(games.lengths == 5)).moves.reshape(-1, 5)))


def test_generated_splits_share_no_opening():
    train, validation, test = map(generate_openings, ("train", "validation", "test"))
    assert not (train & validation or train & test or validation & test)
