"""Asks a model every move of each puzzle's solution, and computes its solve rates and its puzzle rating."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import chess
import numpy as np

from tinychess.evaluation.figures import PuzzleFigures, PuzzleGroup
from tinychess.evaluation.mistakes import classify_text
from tinychess.evaluation.puzzle_file import Puzzle
from tinychess.evaluation.ratings import compute_expected_scores, solve_rating
from tinychess.evaluation.results import Mistake
from tinychess.evaluation.statistics import compute_score_interval, estimate_rate
from tinychess.inference.analyser import Analyser, Details
from tinychess.inference.position_analysis import FirstTry, PositionAnalysis

_PUZZLES_PER_CHUNK = 512
_RATING_STEP = 200
_DETAILS = Details(first_try=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class PuzzleAnswers:
    is_solved: np.ndarray  # (puzzles,)
    is_first_move_right: np.ndarray  # (puzzles,)
    puzzle_indices: np.ndarray  # (positions,): of each position in which the solver is to move
    is_legal: np.ndarray  # (positions,): the unmasked first try
    mistakes: list[Mistake]


def list_solver_boards(puzzle: Puzzle) -> list[chess.Board]:
    """Return the position before each of the solver's moves, with the moves that lead to it."""
    board = chess.Board() if puzzle.history else chess.Board(puzzle.fen)
    for move in (puzzle.history or "").split():
        board.push(chess.Move.from_uci(move))
    boards = []
    for move_index, move in enumerate(puzzle.moves):
        if move_index % 2:
            boards.append(board.copy())
        board.push(chess.Move.from_uci(move))
    return boards


def _gives_mate(board: chess.Board, move: chess.Move) -> bool:
    next_board = board.copy(stack=False)
    next_board.push(move)
    return next_board.is_checkmate()


def _count_right_moves(puzzle: Puzzle, boards: list[chess.Board], analyses: list[PositionAnalysis]) -> int:
    """Count the solver's moves before its first wrong one. Any mate solves the puzzle, as on Lichess."""
    for index, (board, analysis, solution) in enumerate(zip(boards, analyses, puzzle.moves[1::2], strict=True)):
        assert analysis.best_move is not None
        if analysis.best_move.uci() != solution:
            return len(boards) if _gives_mate(board, analysis.best_move) else index
    return len(boards)


def _build_mistake(puzzle: Puzzle, board: chess.Board, first_try: FirstTry, notation: str, index: int) -> Mistake:
    classification = classify_text(board, first_try.text, notation)
    return Mistake(
        position_index=index,
        attempt=1,
        mistake_class=classification.mistake_class,
        move=classification.move,
        text=first_try.text,
        ply=board.ply(),
        game=" ".join(move.uci() for move in board.move_stack),
        fen=None if puzzle.history else puzzle.fen,
    )


def _analyse_puzzles(
    analyser: Analyser, puzzles: Sequence[Puzzle]
) -> Iterator[tuple[Puzzle, list[chess.Board], list[PositionAnalysis]]]:
    for start in range(0, len(puzzles), _PUZZLES_PER_CHUNK):
        chunk = puzzles[start : start + _PUZZLES_PER_CHUNK]
        board_lists = list(map(list_solver_boards, chunk))
        all_boards = [board for boards in board_lists for board in boards]
        analyses = iter(analyser.analyse_positions(all_boards, details=_DETAILS))
        for puzzle, boards in zip(chunk, board_lists, strict=True):
            yield puzzle, boards, [next(analyses) for _ in boards]


def ask_puzzles(analyser: Analyser, puzzles: Sequence[Puzzle]) -> PuzzleAnswers:
    """The model's move is its likeliest legal one. Every position is asked, even after a wrong move."""
    right_counts = []
    is_legal: list[bool] = []
    mistakes = []
    for puzzle, boards, analyses in _analyse_puzzles(analyser, puzzles):
        right_counts.append(_count_right_moves(puzzle, boards, analyses))
        for board, analysis in zip(boards, analyses, strict=True):
            first_try = analysis.first_try
            assert first_try is not None
            if not first_try.is_legal:
                mistakes.append(_build_mistake(puzzle, board, first_try, analyser.engine.notation, len(is_legal)))
            is_legal.append(first_try.is_legal)
    position_counts = np.array([len(puzzle.moves) // 2 for puzzle in puzzles])
    return PuzzleAnswers(
        is_solved=np.array(right_counts) == position_counts,
        is_first_move_right=np.array(right_counts) > 0,
        puzzle_indices=np.repeat(np.arange(len(puzzles)), position_counts),
        is_legal=np.array(is_legal),
        mistakes=mistakes,
    )


def summarize_puzzles(ratings: np.ndarray, is_solved: np.ndarray) -> PuzzleGroup:
    """The rating is that of a player who would be expected to solve as many of these puzzles."""
    puzzle_count = len(ratings)
    score = float(is_solved.mean())
    rating = solve_rating(score, ratings)
    probabilities = np.full(puzzle_count, score) if rating is None else compute_expected_scores(rating, ratings)
    # The residuals widen the interval if the model's successes follow the ratings less than Elo's curve says.
    variance = max(np.sum(probabilities * (1 - probabilities)), np.sum((is_solved - probabilities) ** 2))
    low, high = compute_score_interval(score, float(variance) / puzzle_count**2, puzzle_count, 0.0, 1.0)
    return PuzzleGroup(
        puzzle_count=puzzle_count,
        solved=estimate_rate(is_solved, np.arange(puzzle_count)),
        rating=rating,
        rating_interval=(solve_rating(low, ratings), solve_rating(high, ratings)),
    )


def compute_puzzle_figures(puzzles: Sequence[Puzzle], answers: PuzzleAnswers) -> PuzzleFigures:
    ratings = np.array([puzzle.rating for puzzle in puzzles])
    range_starts = (ratings // _RATING_STEP * _RATING_STEP).astype(int)
    indices_by_theme = defaultdict(list)
    for index, puzzle in enumerate(puzzles):
        for theme in puzzle.themes:
            indices_by_theme[theme].append(index)

    def summarize_selection(selection: np.ndarray | list[int]) -> PuzzleGroup:
        return summarize_puzzles(ratings[selection], answers.is_solved[selection])

    themes = sorted(indices_by_theme, key=lambda theme: (-len(indices_by_theme[theme]), theme))
    return PuzzleFigures(
        overall=summarize_puzzles(ratings, answers.is_solved),
        first_move=estimate_rate(answers.is_first_move_right, np.arange(len(puzzles))),
        from_fen_count=sum(not puzzle.history for puzzle in puzzles),
        by_rating={
            f"{start}-{start + _RATING_STEP - 1}": summarize_selection(range_starts == start)
            for start in np.unique(range_starts).tolist()
        },
        by_theme={theme: summarize_selection(indices_by_theme[theme]) for theme in themes},
    )
