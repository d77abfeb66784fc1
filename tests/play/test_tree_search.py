"""The tree search. The model is untrained, so what the search finds comes from its own logic."""

from functools import cache

import chess
import pytest
from play_support import get_value_model

from tinychess.play.player import Player


@cache
def get_player():
    return Player(*get_value_model())


def run_search(game, node_count, **options):
    search = get_player().start_search(game, **options)
    while search.node_count < node_count and not search.is_solved:
        search.run_batch(node_count - search.node_count)
    return search


def test_a_mate_in_two_is_proven():
    fen = "7k/8/5K2/8/8/8/8/R7 w - - 0 1"
    search = run_search(fen, 3000)
    line = search.get_line(search.list_best_moves(1)[0])
    board = chess.Board(fen)
    for move in line.moves:
        board.push_uci(move.uci())
    assert board.is_checkmate()
    assert (line.mate_in, len(line.moves), line.expected_score) == (2, 3, 1)


def test_a_forced_loss_is_proven_and_a_move_that_allows_mate_is_avoided():
    search = run_search("7k/8/6K1/8/8/8/8/R7 b - - 0 1", 50)
    assert search.is_solved
    assert search.get_line(chess.Move.from_uci("h8g8")).mate_in == -1
    safe_move, losing_move = map(chess.Move.from_uci, ("h7h6", "b7b6"))
    assert (
        get_player().move("7k/1p4pp/8/8/8/8/8/3R2K1 b - - 0 1", among=[safe_move, losing_move], nodes=50) == safe_move
    )


@pytest.mark.parametrize(
    ("game", "move"),
    [
        ("Nf3 Nf6 Ng1", "f6g8"),  # repetition
        ("7k/8/8/8/8/8/8/K5Q1 w - - 0 1", "g1g6"),  # stalemate
        ("7k/8/8/8/8/8/8/K5Q1 w - - 99 90", "g1g2"),  # the fifty-move rule
        ("7k/8/8/8/8/8/1r6/K7 w - - 0 1", "a1b2"),  # insufficient material
    ],
)
def test_a_draw_by_the_rules_scores_one_half(game, move):
    move = chess.Move.from_uci(move)
    assert run_search(game, 5, among=[move]).get_line(move) == ([move], 0.5, None)


def test_one_node_gives_the_likeliest_move():
    assert get_player().move("e4 e5", nodes=1) == get_player().move("e4 e5")
