"""Games that a model plays against itself, in one batch."""

import chess
import numpy as np

from tinychess.arena.opponent import decode_move, encode_move
from tinychess.games.games import Games, compute_offsets
from tinychess.inference.analyser import Analyser
from tinychess.play.pgn_format import find_outcome

MAX_SELF_PLAY_PLIES = 200


def _replay_moves(moves: np.ndarray) -> chess.Board:
    board = chess.Board()
    for move in moves.tolist():
        board.push(decode_move(move))
    return board


def continue_by_self_play(analyser: Analyser, openings: Games) -> Games:
    """Both sides play the model's likeliest legal move, until the game ends or has MAX_SELF_PLAY_PLIES plies."""
    boards = [_replay_moves(moves) for moves in np.split(openings.moves, openings.offsets[1:-1])]
    active_boards = boards
    while active_boards := [
        board for board in active_boards if board.ply() < MAX_SELF_PLAY_PLIES and not find_outcome(board)
    ]:
        for board, analysis in zip(active_boards, analyser.analyse_positions(active_boards), strict=True):
            assert analysis.best_move is not None
            board.push(analysis.best_move)
    moves = np.array([encode_move(move) for board in boards for move in board.move_stack], np.uint16)
    return Games.from_moves(moves, compute_offsets([board.ply() for board in boards]))
