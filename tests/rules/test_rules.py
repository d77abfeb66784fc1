"""Move generation and notation, against published perft counts, python-chess and the arena's recorded output."""

import json
from pathlib import Path

import chess
import numpy as np
import pytest
from support import generate_varied_games, iterate_boards

from tinychess.errors import DataError
from tinychess.games.games import Games
from tinychess.rules import situations
from tinychess.rules.movegen import count_perft_nodes
from tinychess.rules.moves import format_san, format_uci
from tinychess.rules.position import Position


def parse_position(fen):
    board = chess.Board(fen)
    pieces = board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings
    sides = board.occupied_co[board.turn], board.occupied_co[not board.turn]
    en_passant = 0 if board.ep_square is None else 1 << board.ep_square
    fields = np.array([*pieces, *sides, board.castling_rights, en_passant, board.turn == chess.BLACK], np.uint64)
    return Position(*fields.view(np.int64).tolist())


@pytest.mark.parametrize(
    ("fen", "depth", "expected_count"),
    [
        (chess.STARTING_FEN, 5, 4_865_609),
        ("r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1", 4, 4_085_603),
        ("8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1", 6, 11_030_083),
        ("r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq - 0 1", 5, 15_833_292),
        ("rnbq1k1r/pp1Pbppp/2p5/8/2B5/8/PPP1NnPP/RNBQK2R w KQ - 1 8", 4, 2_103_487),
        ("r4rk1/1pp1qppp/p1np1n2/2b1p1B1/2B1P1b1/P1NP1N2/1PP1QPPP/R4RK1 w - - 0 10", 4, 3_894_594),
    ],
)
def test_perft_matches_published_counts(fen, depth, expected_count):
    assert count_perft_nodes(parse_position(fen), depth) == expected_count


def test_legal_moves_and_san_match_python_chess():
    games = generate_varied_games(3)
    moves, offsets = games.list_positions().list_legal_moves(annotated=True)
    for index, board in enumerate(iterate_boards(games)):
        actual = {format_uci(move): format_san(move) for move in moves[offsets[index] : offsets[index + 1]].tolist()}
        assert actual == {move.uci(): board.san(move) for move in board.legal_moves}


def test_situations_and_move_counts_match_python_chess():
    games = generate_varied_games(4, seed=1)
    summary = games.position_summary
    for index, board in enumerate(iterate_boards(games)):
        legal_moves = list(board.legal_moves)
        expected = {
            situations.IN_CHECK: board.is_check(),
            situations.DOUBLE_CHECK: len(board.checkers()) > 1,
            situations.CASTLING_ALLOWED: any(map(board.is_castling, legal_moves)),
            situations.EN_PASSANT_ALLOWED: board.has_legal_en_passant(),
            situations.PROMOTION: any(move.promotion for move in legal_moves),
            situations.SINGLE_MOVE: len(legal_moves) == 1,
        }
        assert {bit: bool(summary.situations[index] & bit) for bit in expected} == expected
        assert summary.legal_move_counts[index] == len(legal_moves)
    assert games.position_summary is summary


def test_arena_notation_matches_recorded_histories():
    for line in (Path(__file__).parents[1] / "arena" / "histories.jsonl").read_text().splitlines():
        record = json.loads(line)
        assert Games.from_uci([record["moves"].split()]).spelled(0, "arena") == record["history"].split()


def test_illegal_move_error_names_move_and_ply():
    with pytest.raises(DataError, match="e1g1 is not a legal move at ply 3"):
        Games.from_uci([["e2e4", "e7e5", "e1g1"]])
