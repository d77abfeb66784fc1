"""The arena's notation and opponent, against its recorded outputs and against the reference in plain_arena."""

import json
import random
from pathlib import Path

import chess
import plain_arena

from tinychess.arena.opponent import choose_opponent_move
from tinychess.arena.protocol import extract_move, is_move_complete
from tinychess.games.games import Games
from tinychess.games.generated import generate_games


def read_recordings(name):
    return [json.loads(line) for line in Path(__file__).with_name(f"{name}.jsonl").read_text().splitlines()]


def test_extract_move_matches_recordings():
    for recording in read_recordings("move-extraction"):
        assert extract_move(recording["text"]) == recording["move"], recording
        assert plain_arena.extract_move(recording["text"]) == recording["move"], recording


def test_history_notation_matches_recordings():
    for recording in read_recordings("histories"):
        moves = recording["moves"].split()
        assert " ".join(Games.from_uci([moves]).spelled(0, "arena")) == recording["history"]
        assert " ".join(plain_arena.format_history(plain_arena.build_board(moves))) == recording["history"]


def test_opponent_matches_recordings():
    recordings = read_recordings("opponent-replies")
    assert len(recordings) == 347
    for recording in recordings:
        board = plain_arena.build_board(recording["moves"].split())
        assert choose_opponent_move(board).uci() == recording["reply"], recording


def test_opponent_matches_reference_search_for_both_colors_and_in_endgames():
    games = generate_games(5, 0, 3, split="test", max_plies=202)
    for game_index in range(len(games)):
        for ply in (8, 9, 60, 61, 200, 201):
            board = plain_arena.build_board(games.spelled(game_index)[:ply])
            if not board.is_game_over():
                assert choose_opponent_move(board) == plain_arena.search_best_move(board)[1], board.fen()


def test_opponent_stops_searching_at_an_automatic_draw():
    # Every move loses at least the knight, unless it is the 150th reversible ply, after which nothing is searched.
    boards = [chess.Board(f"n6k/8/8/8/8/8/6K1/R6R b - - {halfmove_clock} 99") for halfmove_clock in (0, 149)]
    boards.append(plain_arena.build_board(["e2e4", "e7e5", *["d1h5", "g8f6", "h5d1", "f6g8"] * 4][:-1]))
    for board in boards:
        assert choose_opponent_move(board) == plain_arena.search_best_move(board)[1]


def test_no_suffix_changes_a_complete_move():
    rng = random.Random(0)
    complete_count = 0
    for _ in range(3000):
        text = "".join(rng.choices(["e2", "e4", "b8", " ", "=Q", "(x)", "B", "e", "4"], k=8))
        for length in range(len(text)):
            if is_move_complete(text[:length]):
                assert extract_move(text[:length]) == extract_move(text)
                complete_count += 1
    assert complete_count > 1000
