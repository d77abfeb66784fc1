"""Small recipes and games for tests."""

import json
import os
import subprocess
from pathlib import Path

import chess
import chess.pgn
import pytest

from tinychess.games.games import Games
from tinychess.games.generated import generate_games
from tinychess.games.settings import STYLES

SHORT_RUN_SETTINGS = {
    "batch.games": 4,
    "data.max_plies": 40,
    "schedule.validations": 1,
    "schedule.validation_games": 4,
    "schedule.scored_positions": 0,
}
_TINY_MODELS = {
    "board": {"model.layers": 1, "model.width": 8, "model.heads": 2, "model.move_width": 16},
    "transformer": {"model.layers": 1, "model.width": 16, "model.heads": 2, "model.feed_forward": 16},
}
TINY_SETTINGS = {family: SHORT_RUN_SETTINGS | model_settings for family, model_settings in _TINY_MODELS.items()}


def run_arena_probe(python, histories, entries, cache_directory):
    """Run arena_probe.py in an interpreter without tinychess, and pair each entry with its output."""
    if not python:
        pytest.skip("TINYCHESS_ARENA_PYTHON does not name a Python with transformers 4.57.6")
    command = [python, Path(__file__).with_name("arena_probe.py"), json.dumps(histories), *entries]
    environment = os.environ | {"HF_MODULES_CACHE": str(cache_directory)}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    return zip(entries, map(json.loads, process.stdout.splitlines()), strict=True)


def format_set_flags(settings):
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={str(value).lower()}")]


def generate_varied_games(games_per_style=10, max_plies=200, seed=0):
    """Generate games with many checks, pins, castlings, en passant captures and promotions."""
    parts = [
        generate_games(seed, 0, games_per_style, split="train", max_plies=max_plies, style=style)
        for style in STYLES.values()
    ]
    return Games.concatenate(parts)


def iterate_boards(games):
    """Yield a python-chess board for each of `games.list_positions()`. The next iteration mutates it."""
    for game_index in range(len(games)):
        board = chess.Board()
        yield board
        for move in games.spelled(game_index):
            board.push_uci(move)
            yield board


def write_pgn(path, game_count, seed=0, max_plies=40):
    """Write generated games with the tags of high-rated rapid Lichess games, which every preset's filters accept."""
    games = generate_games(seed, 0, game_count, split="train", max_plies=max_plies)
    with path.open("w") as file:
        for game_index in range(game_count):
            game = chess.pgn.Game()
            game.add_line(map(chess.Move.from_uci, games.spelled(game_index)))
            result = game.end().board().result().replace("*", "1-0")
            game.headers.update(Event="Rated Rapid game", Site=f"https://lichess.org/{game_index:08}", Result=result)
            game.headers.update(WhiteElo="2100", BlackElo="2250", TimeControl="600+5", Termination="Normal")
            print(game, end="\n\n", file=file)
    return path


def write_evaluated_pgn(path, game_count):
    """As `write_pgn`, with an evaluation after every move except the first two."""
    games = generate_games(0, 0, game_count, split="train", max_plies=30)
    with path.open("w") as file:
        for game_index in range(game_count):
            node = game = chess.pgn.Game()
            for ply, move in enumerate(games.spelled(game_index)):
                node = node.add_variation(chess.Move.from_uci(move), comment="[%eval 0.25]" if ply >= 2 else "")
            print(game, end="\n\n", file=file)
    return path
