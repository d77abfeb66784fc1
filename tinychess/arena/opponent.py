"""The arena's opponent: minimax to depth 2 on material, pawn squares and mobility."""

import chess
import numpy as np

from tinychess.rules.bitboards import clear_lowest_bit, count_bits, find_lowest_square
from tinychess.rules.movegen import allocate_move_buffer, count_legal_moves, write_legal_moves
from tinychess.rules.position import Position, apply_move, find_checkers, is_insufficient_material
from tinychess.utils.jit import jit, jit_inner

_MATE_SCORE = 30000
_PAWN_SQUARE_BONUS = np.array(
    [
        [0] * 8,
        [50] * 8,
        [10, 10, 20, 30, 30, 20, 10, 10],
        [5, 5, 10, 25, 25, 10, 5, 5],
        [0, 0, 0, 20, 20, 0, 0, 0],
        [5, -5, -10, 0, 0, -10, -5, 5],
        [5, 10, 10, -20, -20, 10, 10, 5],
        [0] * 8,
    ]
).ravel()
_MIN_FIVEFOLD_PLIES = 16  # the fewest reversible plies in which a position can occur five times


@jit_inner
def _score_material(position: Position, pieces: int, black: int) -> int:
    score = 320 * count_bits(position.knights & pieces) + 330 * count_bits(position.bishops & pieces)
    score += 500 * count_bits(position.rooks & pieces) + 900 * count_bits(position.queens & pieces)
    pawns = position.pawns & pieces
    while pawns:
        square = find_lowest_square(pawns)
        pawns = clear_lowest_bit(pawns)
        score += 100 + _PAWN_SQUARE_BONUS[square if black else 63 - square]
    return score


@jit_inner
def _evaluate_position(position: Position, move_count: int) -> int:
    """Return the static score for the side to move, which has `move_count` legal moves."""
    if move_count == 0:
        return -_MATE_SCORE if find_checkers(position) else 0
    if is_insufficient_material(position):
        return 0
    own_material = _score_material(position, position.own, position.black)
    return own_material - _score_material(position, position.enemy, 1 - position.black) + move_count


@jit
def _search_moves(fields: np.ndarray, is_exact: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the legal moves, their depth-2 scores and their static scores, for the side to move.

    `fields` holds those of a Position. Unless `is_exact`, a move that is not the best gets any score below the best.
    """
    pawns, knights, bishops, rooks, queens, kings, own, enemy, castling, en_passant, black = fields
    position = Position(pawns, knights, bishops, rooks, queens, kings, own, enemy, castling, en_passant, black)
    moves = allocate_move_buffer()
    replies = allocate_move_buffer()
    scratch = allocate_move_buffer()
    scores = allocate_move_buffer()
    static_scores = allocate_move_buffer()
    move_count = write_legal_moves(position, moves)
    best_score = -_MATE_SCORE
    for index in range(move_count):
        next_position = apply_move(position, moves[index])
        reply_count = write_legal_moves(next_position, replies)
        scores[index] = static_scores[index] = -_evaluate_position(next_position, reply_count)
        if reply_count and not is_insufficient_material(next_position):
            scores[index] = _MATE_SCORE
            for reply_index in range(reply_count):
                leaf = apply_move(next_position, replies[reply_index])
                scores[index] = min(scores[index], _evaluate_position(leaf, count_legal_moves(leaf, scratch)))
                if scores[index] < best_score and not is_exact:
                    break
        best_score = max(best_score, scores[index])
    return moves[:move_count], scores[:move_count], static_scores[:move_count]


def decode_move(move: int) -> chess.Move:
    return chess.Move(move & 63, move >> 6 & 63, move >> 12 & 7 or None)


def encode_move(move: chess.Move) -> int:
    return move.from_square | move.to_square << 6 | (move.promotion or 0) << 12


def pack_position(board: chess.Board) -> np.ndarray:
    """Return the fields of the board's Position as int64."""
    pieces = board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings
    sides = board.occupied_co[board.turn], board.occupied_co[not board.turn]
    en_passant = 0 if board.ep_square is None else 1 << board.ep_square
    fields = [*pieces, *sides, board.clean_castling_rights(), en_passant, board.turn == chess.BLACK]
    return np.array(fields, np.uint64).view(np.int64)


def _is_automatic_draw_after(board: chess.Board, move: chess.Move) -> bool:
    board.push(move)
    is_draw = board.is_seventyfive_moves() or board.is_fivefold_repetition()
    board.pop()
    return is_draw


def choose_opponent_move(board: chess.Board) -> chess.Move:
    """Return the opponent's move for either colour, in a game that is not over."""
    may_draw = board.halfmove_clock + 1 >= _MIN_FIVEFOLD_PLIES
    moves, scores, static_scores = _search_moves(pack_position(board), may_draw)
    if may_draw:
        ends_game = [_is_automatic_draw_after(board, decode_move(move)) for move in moves.tolist()]
        scores = np.where(ends_game, static_scores, scores)
    best_moves = [decode_move(move) for move in moves[scores == scores.max()].tolist()]
    if len(best_moves) == 1:
        return best_moves[0]
    # Ties go to the first move in python-chess's order, with captures and checks sorted first.
    tied_moves = [move for move in board.legal_moves if move in best_moves]
    return max(tied_moves, key=lambda move: (board.is_capture(move), board.gives_check(move)))
