"""Whole games against the arena's opponent."""

import random

import chess
import plain_arena
import pytest
import torch
from eval_models import get_trained_model

from tinychess.evaluation.playing import play_official_games, play_openings
from tinychess.inference.plain_engine import PlainEngine
from tinychess.models.engines import create_engine
from tinychess.rules.moves import format_uci


@pytest.mark.parametrize(("name", "move_count"), [("board", 40), ("square-pair", 40), ("uci", 12), ("piece-uci", 12)])
def test_official_games_match_the_reference_and_restore_random_states(name, move_count):
    model, tokenizer = get_trained_model(name)
    expected = plain_arena.play_official_games(model, tokenizer, move_count)
    python_state = random.getstate()
    torch_state = torch.get_rng_state()
    played = play_official_games(create_engine(model, tokenizer), move_count, 25, 42)
    moves = map(format_uci, played.positions.get_played_moves().tolist())
    assert list(zip(moves, map(len, played.results.failed_texts), strict=True)) == expected
    assert random.getstate() == python_state
    assert torch.equal(torch.get_rng_state(), torch_state)


@pytest.mark.parametrize("name", ["square-pair", "piece-square"])
def test_prefix_cache_does_not_change_a_transformers_games(name):
    cached = play_openings(create_engine(*get_trained_model(name)), 60, 16, 6, 0)
    uncached = play_openings(PlainEngine(*get_trained_model(name)), 60, 16, 6, 0)
    assert [game.moves for game in cached.games] == [game.moves for game in uncached.games]
    assert (cached.results.first_moves == uncached.results.first_moves).all()
    retry_pairs = []
    for cached_texts, uncached_texts in zip(cached.results.failed_texts, uncached.results.failed_texts, strict=True):
        retry_pairs += zip(cached_texts[1:], uncached_texts[1:], strict=True)
    # A batched engine stops generating as soon as the move is determined.
    assert all(full_text.startswith(prefix) for prefix, full_text in retry_pairs)
    assert len(set(retry_pairs)) > 20


def test_each_opening_is_played_with_both_colors_independently_of_the_batch():
    engine = create_engine(*get_trained_model("board"))
    small_batch = play_openings(engine, 20, 10, 6, 0).games
    large_batch = play_openings(engine, 90, 10, 6, 0).games
    assert [game.moves for game in small_batch[:2]] == [game.moves for game in large_batch[:2]]
    assert large_batch[0].moves[:6] == large_batch[1].moves[:6] != large_batch[2].moves[:6]
    assert [game.color for game in large_batch[:2]] == [chess.WHITE, chess.BLACK]
