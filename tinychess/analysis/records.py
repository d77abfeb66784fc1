"""The result of `tinychess.analyse`, which is also the command's JSON."""

from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from tinychess.analysis.inputs import InputGame
    from tinychess.inference.position_analysis import MoveProbability, PositionAnalysis

FORMAT_VERSION = 1


class MoveRecord(TypedDict):
    uci: str
    san: str
    probability: float  # among the legal moves
    rank: int  # 1 for the likeliest


class PositionRecord(TypedDict):
    move_number: int
    turn: Literal["white", "black"]
    played: MoveRecord | None  # None in a game's final position
    top: list[MoveRecord]
    value: float | None  # White's expected score; None without a value head
    illegal_probability: float


class GameRecord(TypedDict):
    location: str
    tags: dict[str, str]
    fen: str  # of the first position
    positions: list[PositionRecord]


class SkippedRecord(TypedDict):
    location: str
    reason: str


class AnalysisResult(TypedDict):
    version: int
    model: str
    rating: int | None
    capabilities: dict[str, bool]
    game_count: int
    position_count: int
    games: list[GameRecord]
    skipped: list[SkippedRecord]
    pgn: str | None


def _build_move_record(move: "MoveProbability", rank: int) -> MoveRecord:
    return {"uci": move.move.uci(), "san": move.san, "probability": move.probability, "rank": rank}


def _build_position_record(analysis: "PositionAnalysis", ply: int, top_move_count: int) -> PositionRecord:
    played_move = analysis.played_move
    return {
        "move_number": ply // 2 + 1,
        "turn": "black" if ply % 2 else "white",
        "played": played_move and _build_move_record(played_move, analysis.get_rank(played_move.move)),
        "top": [_build_move_record(move, rank) for rank, move in enumerate(analysis.list_moves(top_move_count), 1)],
        "value": analysis.get_white_score(ply % 2 == 0),
        "illegal_probability": analysis.illegal_probability,
    }


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")


def build_game_record(game: "InputGame", analyses: list["PositionAnalysis"], top_move_count: int) -> GameRecord:
    root = game.board.root()
    return {
        "location": game.location,
        "tags": {name: _replace_surrogates(value) for name, value in game.game.headers.items() if value.strip("?.")},
        "fen": root.fen(),
        "positions": [
            _build_position_record(analysis, ply, top_move_count) for ply, analysis in enumerate(analyses, root.ply())
        ],
    }


def format_probability(probability: float) -> str:
    return f"{probability:.1%}"


def format_top_moves(position: PositionRecord) -> str:
    return ", ".join(f"{move['san']} {format_probability(move['probability'])}" for move in position["top"])
