"""Classifies generated text that is not a legal move."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import chess

from tinychess.arena.opponent import decode_move
from tinychess.arena.protocol import extract_move
from tinychess.evaluation.forbidden_moves import FORBIDDING_RULES, is_forbidden_move
from tinychess.evaluation.results import Mistake
from tinychess.games.games import Positions
from tinychess.inference.generation import GenerationResults

# Ordered from the furthest from a legal move to the nearest. They are JSON keys and values.
MISTAKE_CLASSES = ("unreadable", "no piece", "wrong colour", "wrong shape", "blocked", "leaves check", "bad promotion")
_SAN_PATTERN = re.compile(r"([NBRQK]?)([a-h]?)([1-8]?)x?([a-h][1-8])(?:=?([NBRQ]))?")
_CASTLING_TARGET_FILES = {"O-O": "g", "O-O-O": "c"}


class Classification(NamedTuple):
    mistake_class: str
    move: str | None  # the parsed move in UCI, if the text names one


def _classify_castling(board: chess.Board, source: int, target: int) -> str:
    if chess.Move(source, target) in board.legal_moves:
        return "bad promotion"
    rook_square = source + 3 if target > source else source - 4
    if not board.clean_castling_rights() >> rook_square & 1:
        return "wrong shape"
    return "blocked" if chess.between(source, rook_square) & board.occupied else "leaves check"


def _classify_pawn_move(board: chess.Board, source: int, target: int) -> str | None:
    """Return None if the move passes the tests that are specific to pawns."""
    is_target_occupied = board.occupied >> target & 1
    if chess.BB_PAWN_ATTACKS[board.turn][source] >> target & 1:
        return None if is_target_occupied or target == board.ep_square else "wrong shape"
    step = 8 if board.turn == chess.WHITE else -8
    start_rank = 1 if board.turn == chess.WHITE else 6
    is_double_step = target == source + 2 * step and chess.square_rank(source) == start_rank
    if target != source + step and not is_double_step:
        return "wrong shape"
    return "blocked" if is_target_occupied else None


def _is_attacked_on_empty_board(piece: chess.Piece, source: int, target: int) -> bool:
    board = chess.BaseBoard.empty()
    board.set_piece_at(source, piece)
    return bool(board.attacks_mask(source) >> target & 1)


def _classify_move(board: chess.Board, move: chess.Move) -> str:
    """`move` is one that the arena rejects."""
    source = move.from_square
    target = move.to_square
    piece = board.piece_at(source)
    if piece is None:
        return "no piece"
    if piece.color != board.turn:
        return "wrong colour"
    king_start_square = chess.E1 if board.turn == chess.WHITE else chess.E8
    if piece.piece_type == chess.KING and source == king_start_square and abs(source - target) == 2:
        return _classify_castling(board, source, target)
    if piece.piece_type == chess.PAWN:
        if mistake_class := _classify_pawn_move(board, source, target):
            return mistake_class
    elif not _is_attacked_on_empty_board(piece, source, target):
        return "wrong shape"
    if chess.between(source, target) & board.occupied or board.color_at(target) == board.turn:
        return "blocked"
    return "leaves check" if board.is_into_check(chess.Move(source, target)) else "bad promotion"


def _classify_san_text(board: chess.Board, text: str) -> Classification:
    """Of the moves that `text` could denote, classify the one that is nearest to legal."""
    word = "".join(text.split()[:1]).rstrip("+#")
    if word in _CASTLING_TARGET_FILES:
        back_rank = "1" if board.turn == chess.WHITE else "8"
        word = f"Ke{back_rank}{_CASTLING_TARGET_FILES[word]}{back_rank}"
    match = _SAN_PATTERN.fullmatch(word)
    if not match:
        return Classification("unreadable", None)
    piece_letter, source_file, source_rank, target, promotion = match.groups()
    if not piece_letter and not source_file:
        source_file = target[0]
    piece_type = chess.PIECE_SYMBOLS.index(piece_letter.lower() or "p")
    moves = [
        chess.Move.from_uci(source + target + (promotion or "").lower())
        for source in map(chess.square_name, board.pieces(piece_type, board.turn))
        if source.startswith(source_file) and source.endswith(source_rank) and source != target
    ]
    if any(move in board.legal_moves for move in moves):  # it is ambiguous, or has the wrong capture mark
        return Classification("unreadable", None)
    return max(
        (Classification(_classify_move(board, move), move.uci()) for move in moves),
        key=lambda classification: MISTAKE_CLASSES.index(classification.mistake_class),
        default=Classification("no piece", None),
    )


def classify_text(board: chess.Board, text: str, notation: str = "arena") -> Classification:
    """`text` is a failed attempt in the position `board`."""
    if notation == "san":
        return _classify_san_text(board, text)
    uci = extract_move(text)
    if uci is None:
        return Classification("unreadable", None)
    # Move.from_uci would reject a move whose two squares are equal.
    promotion = chess.PIECE_SYMBOLS.index(uci[4]) if uci[4:] else None
    move = chess.Move(chess.parse_square(uci[:2]), chess.parse_square(uci[2:4]), promotion)
    return Classification(_classify_move(board, move), uci)


def iterate_mistakes(
    positions: Positions, results: GenerationResults, notation: str, position_rules: Sequence[str] = ()
) -> Iterator[Mistake]:
    """Yield every failed attempt. `position_rules` is empty, or has the rule that each position tests.

    Consecutive positions of one game share a board.
    """
    games = positions.games
    board = chess.Board()
    board_game_index = -1
    uci_moves: list[str] = []
    for position_index, texts in enumerate(results.failed_texts):
        if not texts:
            continue
        game_index = int(positions.game_indices[position_index])
        ply = int(positions.plies[position_index])
        if game_index != board_game_index or ply < board.ply():
            board = chess.Board()
            board_game_index = game_index
            uci_moves = games.spelled(game_index)
        offset = games.offsets[game_index]
        for move in games.moves[offset + board.ply() : offset + ply].tolist():
            board.push(decode_move(move))
        game_text = " ".join(uci_moves[:ply])
        rule = position_rules[position_index] if position_rules else None
        for attempt, text in enumerate(texts, 1):
            classification = classify_text(board, text, notation)
            yield Mistake(
                position_index=position_index,
                attempt=attempt,
                mistake_class=classification.mistake_class,
                move=classification.move,
                text=text,
                ply=ply,
                game=game_text,
                rule=rule,
                is_forbidden=is_forbidden_move(rule, board, classification.move) if rule in FORBIDDING_RULES else None,
            )
