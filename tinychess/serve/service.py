"""The server's operations on one model. Each method takes a request of `messages` and returns its response."""

from contextlib import suppress
from dataclasses import asdict

import chess

from tinychess.play.history import GameParser
from tinychess.play.move_text import parse_move
from tinychess.play.pgn_format import find_outcome, format_user_game
from tinychess.play.player import Player
from tinychess.serve import importing, insights, positions
from tinychess.serve.levels import DEFAULT_LEVEL_NAME, RATINGS, build_levels
from tinychess.serve.messages import (
    Analysis,
    AnalysisRequest,
    Curves,
    ImportResult,
    Inspection,
    Line,
    LineRequest,
    ModelDescription,
    MoveRequest,
    PgnRequest,
    PgnText,
    Position,
    PositionList,
    ReplyRequest,
)
from tinychess.utils.config import build_unknown_name_error, require
from tinychess.utils.files import escape_surrogates


class ModelService:
    """It is not thread-safe."""

    def __init__(self, player: Player) -> None:
        self._player = player
        self._parser = GameParser()
        capabilities = player.capabilities
        self._levels = build_levels(capabilities)
        self.description = ModelDescription(
            name=escape_surrogates(player.name),
            parameter_count=sum(parameter.numel() for parameter in player.model.parameters()),
            capabilities=capabilities,
            levels=[level.description for level in self._levels.values()],
            default_level=DEFAULT_LEVEL_NAME,
            ratings=list(RATINGS) if capabilities.ratings else [],
            start_position=positions.describe_position(chess.Board()),
        )

    def warm_up(self) -> None:
        """Load the kernels and fit the board probe, so that no request waits for them."""
        line = Line(moves=["e2e4"])
        self.play_model_move(ReplyRequest(line=line, level=DEFAULT_LEVEL_NAME))
        with suppress(Exception):  # the model can still play, and Look inside will show the error
            self.inspect_position(AnalysisRequest(line=line))

    def _replay_line(self, line: Line) -> chess.Board:
        """The board is valid until the next call, which parses only the moves that differ."""
        positions.require_ply_limit(len(line.moves))
        return self._parser.parse_moves(line.moves, line.start_fen)

    def play_user_move(self, request: MoveRequest) -> Position:
        board = self._replay_line(request.line)
        return positions.describe_next_position(board, parse_move(board, request.move))

    def play_model_move(self, request: ReplyRequest) -> Position:
        if request.level not in self._levels:
            raise build_unknown_name_error("level", request.level, self._levels)
        board = self._replay_line(request.line)
        require(find_outcome(board) is None, "The game is over, so the model has no move.")
        move = self._player.move(board, **asdict(self._levels[request.level].settings))
        return positions.describe_next_position(board, move)

    def format_game(self, request: PgnRequest) -> PgnText:
        board = self._replay_line(request.line)
        return PgnText(format_user_game(board, request.user_color == "white", self._player.name, request.has_resigned))

    def import_games(self, content: bytes, *, is_truncated: bool) -> ImportResult:
        return importing.import_games(content, self._player.require_readable, is_truncated=is_truncated)

    def list_positions(self, request: LineRequest) -> PositionList:
        """Refuses a line that the model cannot read, so that the page keeps its current game."""
        board = self._replay_line(request.line)
        self._player.require_readable(board)
        return PositionList(positions.list_positions(board))

    def analyse_position(self, request: AnalysisRequest) -> Analysis:
        return insights.analyse_position(self._player.analyser, self._replay_line(request.line), request.rating)

    def inspect_position(self, request: AnalysisRequest) -> Inspection:
        return insights.inspect_position(self._player.analyser, self._replay_line(request.line), request.rating)

    def compute_curves(self, request: AnalysisRequest) -> Curves:
        return insights.compute_curves(self._player.analyser, self._replay_line(request.line), request.rating)
