"""A python-chess board, with its start position and its moves, as the arrays that a model's prompts are built from."""

from dataclasses import dataclass

import chess
import numpy as np

from tinychess.arena.opponent import encode_move, pack_position
from tinychess.errors import DataError
from tinychess.games.games import compute_offsets
from tinychess.games.records import MAX_PLIES
from tinychess.games.uncompiled import annotate_move, list_annotated_moves
from tinychess.rules.line_replay import replay_line
from tinychess.rules.moves import MATE
from tinychess.rules.validation import is_start_position, require_valid_position

_NO_MOVES = np.empty(0, np.uint16)
_FIRST_CASTLING_ROOK = 13


@dataclass(frozen=True, eq=False)
class ReplayedGame:
    """The positions from `first_ply` to the end. Position i's legal moves are `offsets[i] : offsets[i + 1]`."""

    setup: chess.Board | None  # the position at ply 0, unless it is the standard start position
    moves: np.ndarray  # annotated
    first_ply: int
    legal_moves: np.ndarray  # annotated
    offsets: np.ndarray

    @property
    def plies(self) -> range:
        return range(self.first_ply, len(self.moves) + 1)

    @property
    def is_checkmate(self) -> bool:
        """Of the final position."""
        if len(self.moves):
            return bool(self.moves[-1] & MATE)
        return self.setup is not None and self.setup.is_checkmate()

    def get_legal_moves(self, ply: int) -> np.ndarray:
        index = ply - self.first_ply
        return self.legal_moves[self.offsets[index] : self.offsets[index + 1]]


def _replay_uncompiled(
    root: chess.Board, moves: list[chess.Move], first_ply: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `replay_line`, with python-chess."""
    board = root.copy()
    annotated_moves = []
    move_lists = [np.empty(0, np.int32)]
    for ply, move in enumerate([*moves, chess.Move.null()]):
        if ply >= first_ply:
            move_lists.append(list_annotated_moves(board))
        if not board.is_legal(move):
            break
        annotated_moves.append(annotate_move(board, move))
        board.push(move)
    offsets = compute_offsets([len(move_list) for move_list in move_lists[1:]])
    return np.array(annotated_moves, np.int32), np.concatenate(move_lists), offsets


def replay_game(board: chess.Board, first_ply: int, use_kernels: bool) -> ReplayedGame:
    """Raises DataError unless `board` is a valid standard position followed by legal moves."""
    if len(board.move_stack) > MAX_PLIES:
        raise DataError(f"A game must have at most {MAX_PLIES:,} plies.")
    root = board.root()
    require_valid_position(root)
    if use_kernels:
        moves = np.fromiter(map(encode_move, board.move_stack), np.uint16, len(board.move_stack))
        annotated_moves, legal_moves, offsets = replay_line(pack_position(root), moves, first_ply)
    else:
        annotated_moves, legal_moves, offsets = _replay_uncompiled(root, board.move_stack, first_ply)
    ply = len(annotated_moves)
    if ply < len(board.move_stack):
        raise DataError(f"{board.move_stack[ply]} is not a legal move at ply {ply + 1}.")
    return ReplayedGame(None if is_start_position(root) else root, annotated_moves, first_ply, legal_moves, offsets)


def list_legal_moves(board: chess.Board, use_kernels: bool) -> np.ndarray:
    """The annotated legal moves of a valid position."""
    if not use_kernels:
        return list_annotated_moves(board)
    _, legal_moves, _ = replay_line(pack_position(board), _NO_MOVES, 0)
    return legal_moves


def classify_squares(board: chess.Board) -> np.ndarray:
    """(64,): each square's piece class, as `encode_placements` defines it."""
    classes = np.zeros(64, np.uint8)
    castling_rooks = board.clean_castling_rights()
    for square, piece in board.piece_map().items():
        is_black = piece.color == chess.BLACK
        can_castle = castling_rooks & chess.BB_SQUARES[square]
        classes[square] = _FIRST_CASTLING_ROOK + is_black if can_castle else piece.piece_type + 6 * is_black
    return classes


def split_en_passant(board: chess.Board) -> tuple[chess.Board, np.ndarray]:
    """A position with no en passant right, and the annotated moves that lead from it to `board`: none, or one.

    A list of pieces cannot express the right, so the pawn's double step follows the list as an ordinary move.
    """
    if board.ep_square is None or not board.has_legal_en_passant():
        return board, np.empty(0, np.int32)
    step = 8 if board.turn == chess.BLACK else -8
    double_step = chess.Move(board.ep_square - step, board.ep_square + step)
    previous = board.copy(stack=False)
    previous.set_piece_at(double_step.from_square, previous.remove_piece_at(double_step.to_square))
    previous.turn = not board.turn
    previous.ep_square = None
    return previous, np.array([annotate_move(previous, double_step)], np.int32)
