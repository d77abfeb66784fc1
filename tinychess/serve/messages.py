"""The JSON requests and responses between the page and the server. Field names are JSON keys; moves are in UCI."""

from dataclasses import dataclass, field
from typing import Literal

import chess

from tinychess.inference.analyser import Capabilities

MAX_INPUT_BYTES = 2_000_000
MAX_PLY_COUNT = 2_000
MAX_GAME_COUNT = 500

ColorName = Literal["white", "black"]


@dataclass(frozen=True, kw_only=True)
class Line:
    """A position with its history. The server keeps no game: each request carries its own."""

    start_fen: str = chess.STARTING_FEN
    moves: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LineRequest:
    line: Line


@dataclass(frozen=True, kw_only=True)
class MoveRequest(LineRequest):
    move: str  # as the user typed it


@dataclass(frozen=True, kw_only=True)
class ReplyRequest(LineRequest):
    level: str


@dataclass(frozen=True, kw_only=True)
class PgnRequest(LineRequest):
    user_color: ColorName
    has_resigned: bool = False


@dataclass(frozen=True, kw_only=True)
class AnalysisRequest(LineRequest):
    rating: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    result: str  # as in PGN
    winner: str | None
    termination: str


@dataclass(frozen=True, kw_only=True)
class Position:
    fen: str
    uci: str | None  # of the move that led here
    san: str | None
    is_check: bool
    legal_moves: list[str]
    outcome: Outcome | None


@dataclass(frozen=True)
class PositionList:
    positions: list[Position]


@dataclass(frozen=True)
class PgnText:
    pgn: str


@dataclass(frozen=True, kw_only=True)
class LevelDescription:
    name: str
    label: str
    description: str


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    name: str
    parameter_count: int
    capabilities: Capabilities
    levels: list[LevelDescription]
    default_level: str
    ratings: list[int]  # empty if the model reads none
    start_position: Position
    max_input_bytes: int = MAX_INPUT_BYTES


@dataclass(frozen=True, kw_only=True)
class LegalMove:
    uci: str
    san: str
    probability: float


@dataclass(frozen=True, kw_only=True)
class MoveByRating:
    san: str
    probabilities: list[float]  # one for each of ModelDescription.ratings


@dataclass(frozen=True, kw_only=True)
class Analysis:
    moves: list[LegalMove]  # likeliest first
    white_score: float | None
    moves_by_rating: list[MoveByRating]


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What the model may write when no move is masked."""

    label: str
    uci: str | None
    mistake_class: str | None  # None if it is legal
    probability: float | None = None


@dataclass(frozen=True, kw_only=True)
class FlaggedSquare:
    square: str
    believed_piece: str  # such as "white knight" or "empty"
    true_piece: str
    confidence: float


@dataclass(frozen=True, kw_only=True)
class Belief:
    board_fen: str
    flagged_squares: list[FlaggedSquare]  # wrong squares, then uncertain ones
    probe_accuracy: float


@dataclass(frozen=True, kw_only=True)
class Inspection:
    illegal_probability: float
    illegal_moves: list[Answer]
    first_try: Answer | None
    belief: Belief | None


@dataclass(frozen=True, kw_only=True)
class Curves:
    """One value for each position of a line."""

    white_scores: list[float] | None
    illegal_probabilities: list[float]


@dataclass(frozen=True, kw_only=True)
class ReportedMistake:
    model: str
    suite: str
    ply: int
    attempt: int
    move: str | None
    text: str
    mistake_class: str


@dataclass(frozen=True, kw_only=True)
class ImportedGame:
    title: str
    details: str = ""
    line: Line
    comments: list[str] = field(default_factory=list)  # by ply; the first precedes the moves
    mistake: ReportedMistake | None = None


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    games: list[ImportedGame]
    warning: str
