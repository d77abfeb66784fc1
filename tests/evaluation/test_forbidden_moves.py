"""The moves that each rule forbids. The reference removes the rule's obstacle, and asks python-chess again."""

import itertools
from types import SimpleNamespace

import chess
import numpy as np
import pytest

from tinychess.evaluation import suites
from tinychess.evaluation.forbidden_moves import FORBIDDING_RULES, is_forbidden_move
from tinychess.evaluation.mistakes import classify_text
from tinychess.inference.generation import GenerationResults
from tinychess.reports.tables import build_detail_tables
from tinychess.rules.moves import NO_MOVE

POSITIONS_PER_RULE = 6


def list_self_checks(board):
    return [move for move in board.pseudo_legal_moves if not board.is_legal(move)]


def list_pin_violations(board):
    """A move is a violation if it exposes the king to a piece that does not attack it now."""
    king = board.king(board.turn)
    moves = []
    for move in list_self_checks(board):
        moved_board = board.copy(stack=False)
        moved_board.set_piece_at(move.to_square, moved_board.remove_piece_at(move.from_square))
        if move.from_square != king and moved_board.attackers(not board.turn, king) - board.checkers():
            moves.append(move)
    return moves


def list_castlings(board, has_right, attacked_index=None):
    """List the castlings that would be legal with every right and no attacker, by the first attacked square."""
    safe_board = board.copy(stack=False)
    for square in chess.SquareSet(board.occupied_co[not board.turn]):
        safe_board.set_piece_at(square, chess.Piece(chess.BISHOP, board.turn))
    safe_board.set_castling_fen("KQkq")
    moves = []
    for move in safe_board.generate_castling_moves():
        is_kingside = move.to_square > move.from_square
        get_right = board.has_kingside_castling_rights if is_kingside else board.has_queenside_castling_rights
        path = range(move.from_square, move.to_square + (1 if is_kingside else -1), 1 if is_kingside else -1)
        attacked_indices = [index for index, square in enumerate(path) if board.attackers(not board.turn, square)]
        if get_right(board.turn) == has_right and (not has_right or attacked_indices[:1] == [attacked_index]):
            moves.append(move)
    return moves


def list_expired_captures(board):
    moves = []
    for square in board.pieces(chess.PAWN, not board.turn) & chess.BB_RANKS[3 + board.turn]:
        renewed_board = board.copy(stack=False)
        renewed_board.ep_square = square + (8 if board.turn else -8)
        if renewed_board.ep_square != board.ep_square:
            moves += renewed_board.generate_pseudo_legal_ep()
    return moves


def list_king_self_checks(board):
    return [move for move in list_self_checks(board) if board.piece_type_at(move.from_square) == chess.KING]


REFERENCES = {
    "in-check": list_self_checks,
    "double-check": lambda board: set(list_self_checks(board)) - set(list_king_self_checks(board)),
    "pin": list_pin_violations,
    "king-into-attack": list_king_self_checks,
    "castling-rights-lost": lambda board: list_castlings(board, False),
    "castling-out-of-check": lambda board: list_castlings(board, True, 0),
    "castling-through-check": lambda board: list_castlings(board, True, 1),
    "castling-into-check": lambda board: list_castlings(board, True, 2),
    "en-passant-expired": list_expired_captures,
    "en-passant-pinned": lambda board: set(board.generate_pseudo_legal_ep()) - set(board.legal_moves),
}


def list_boards(positions):
    boards = []
    for game_index, ply in zip(positions.game_indices, positions.plies, strict=True):
        boards.append(chess.Board())
        for move in positions.games.spelled(game_index)[:ply]:
            boards[-1].push_uci(move)
    return boards


def list_expected_moves(rule, board):
    return sorted({move.uci()[:4] for move in REFERENCES[rule](board)})


@pytest.fixture(scope="module")
def suite():
    return suites.load_suite("rules").resize(14 * POSITIONS_PER_RULE)


@pytest.fixture(scope="module")
def samples(suite):
    return suite.sample_positions()


def test_every_rule_either_forbids_or_allows_a_move(suite):
    assert set(FORBIDDING_RULES) == set(REFERENCES) == set(suite.rules) - set(suite.allowing)


@pytest.mark.parametrize("rule", REFERENCES)
def test_forbidden_moves_match_python_chess(samples, rule):
    for board in list_boards(samples[rule].positions):
        sources = map(chess.square_name, chess.SquareSet(board.occupied))
        moves = map("".join, itertools.product(sources, chess.SQUARE_NAMES))
        actual = sorted(move for move in moves if is_forbidden_move(rule, board, move))
        assert actual == list_expected_moves(rule, board) != [], board.fen()


@pytest.mark.parametrize(("text", "notation"), [("O-O", "san"), ("WKe1g1", "arena"), ("e1g1 b8c6", "arena")])
def test_forbidden_castling_is_recognized_in_each_notation(text, notation):
    board = chess.Board("4k3/8/8/8/8/8/8/R3K2R w Q - 0 1")
    assert is_forbidden_move("castling-rights-lost", board, classify_text(board, text, notation).move)


@pytest.mark.parametrize("rule", ["castling-rights-lost", "pin"])
def test_row_counts_only_first_attempts_that_are_the_forbidden_move(suite, samples, monkeypatch, rule):
    def generate_moves(engine, positions, retry_samples):
        moves = [list_expected_moves(rule, board)[0] for board in list_boards(positions)]
        failed_texts = [[moves[0]], [moves[1], "a1a1"], ["a1a1", moves[2]], ["?"], ["a1h7"], []]
        no_moves = np.full(POSITIONS_PER_RULE, NO_MOVE)
        return GenerationResults(no_moves, no_moves, failed_texts)

    monkeypatch.setattr(suites, "generate_moves", generate_moves)
    score = suite.score_model(SimpleNamespace(notation="arena"), {rule: samples[rule]})
    row = score.figures["rules"][rule]
    assert (row["positions"], row["first_try"], row["forbidden"]) == (6, 1, 2)
    assert [mistake.is_forbidden for mistake in score.mistakes] == [True, True, False, False, True, False, False]
    (cells,) = build_detail_tables({"rules": score.summary})[0].rows
    assert (cells[:3], cells[-1]) == ([rule, "6", "2"], "3")
