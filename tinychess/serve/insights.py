"""Builds the responses of the Analyse and Look inside views from an `Analyser`'s results."""

import chess

from tinychess.evaluation.mistakes import classify_text
from tinychess.inference.analyser import Analyser, Details
from tinychess.inference.board_probe import BelievedBoard
from tinychess.inference.move_decoder import get_notation
from tinychess.inference.position_analysis import PositionAnalysis
from tinychess.serve.levels import RATINGS
from tinychess.serve.messages import (
    Analysis,
    Answer,
    Belief,
    Curves,
    FlaggedSquare,
    Inspection,
    LegalMove,
    MoveByRating,
)

_INSPECTION_DETAILS = Details(illegal_move_count=5, believed_board=True, first_try=True)
_RATING_TABLE_MOVE_COUNT = 4
_MIN_CERTAIN_CONFIDENCE = 0.8


def _tabulate_ratings(analyses: list[PositionAnalysis]) -> list[MoveByRating]:
    """The moves with the highest probability at any rating. `analyses` has one item for each of RATINGS."""
    if not analyses:
        return []
    rows = [
        MoveByRating(san=san, probabilities=[analysis.get_probability(move) for analysis in analyses])
        for move, san, _ in analyses[0].list_moves()
    ]
    return sorted(rows, key=lambda row: -max(row.probabilities))[:_RATING_TABLE_MOVE_COUNT]


def analyse_position(analyser: Analyser, board: chess.Board, rating: int | None) -> Analysis:
    ratings = [rating, *RATINGS] if analyser.capabilities.ratings else [rating]
    analysis, *rated_analyses = analyser.analyse_positions([board] * len(ratings), ratings)
    moves = [
        LegalMove(uci=each.move.uci(), san=each.san, probability=each.probability) for each in analysis.list_moves()
    ]
    return Analysis(
        moves=moves,
        white_score=analysis.get_white_score(board.turn),
        moves_by_rating=_tabulate_ratings(rated_analyses),
    )


def compute_curves(analyser: Analyser, board: chess.Board, rating: int | None) -> Curves:
    (analyses,) = analyser.analyse_games([board], rating)
    scores = [analysis.get_white_score(ply % 2 == 0) for ply, analysis in enumerate(analyses, board.root().ply())]
    white_scores = [score for score in scores if score is not None]
    illegal_probabilities = [analysis.illegal_probability for analysis in analyses]
    return Curves(white_scores=white_scores or None, illegal_probabilities=illegal_probabilities)


def _describe_piece(piece: chess.Piece | None) -> str:
    return f"{chess.COLOR_NAMES[piece.color]} {chess.PIECE_NAMES[piece.piece_type]}" if piece else "empty"


def compare_boards(believed: BelievedBoard, board: chess.Board, probe_accuracy: float) -> Belief:
    squares = [
        FlaggedSquare(
            square=chess.square_name(square),
            believed_piece=_describe_piece(believed.board.piece_at(square)),
            true_piece=_describe_piece(board.piece_at(square)),
            confidence=confidence,
        )
        for square, confidence in enumerate(believed.confidences)
        if confidence < _MIN_CERTAIN_CONFIDENCE or believed.board.piece_at(square) != board.piece_at(square)
    ]
    squares.sort(key=lambda square: square.believed_piece == square.true_piece)
    return Belief(board_fen=believed.board.board_fen(), flagged_squares=squares, probe_accuracy=probe_accuracy)


def inspect_position(analyser: Analyser, board: chess.Board, rating: int | None) -> Inspection:
    (analysis,) = analyser.analyse_positions([board], rating, _INSPECTION_DETAILS)
    notation = get_notation(analyser.engine.tokenizer)

    def describe_illegal_answer(text: str, probability: float | None = None) -> Answer:
        mistake_class, uci = classify_text(board, text, notation)
        label = uci if uci and notation != "san" else text
        return Answer(label=label, uci=uci, mistake_class=mistake_class, probability=probability)

    first_try = None
    if analysis.first_try:
        text, move, is_legal = analysis.first_try
        if is_legal and move:
            first_try = Answer(label=board.san(move), uci=move.uci(), mistake_class=None)
        else:
            first_try = describe_illegal_answer(text)
    believed = analysis.believed_board
    return Inspection(
        illegal_probability=analysis.illegal_probability,
        illegal_moves=[describe_illegal_answer(move.text, move.probability) for move in analysis.illegal_moves],
        first_try=first_try,
        belief=compare_boards(believed, board, analyser.board_probe.accuracy) if believed else None,
    )
