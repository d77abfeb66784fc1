"""A user's game against a model. It is saved after every change."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import chess

from tinychess.play.move_text import parse_move
from tinychess.play.pgn_format import GameResult, find_user_game_result, format_user_game
from tinychess.play.pgn_output import PgnOutput
from tinychess.play.sampling import SamplingSettings
from tinychess.utils.config import require

if TYPE_CHECKING:
    from tinychess.play.player import Player


class InteractiveGame:
    def __init__(
        self,
        player: "Player",
        settings: SamplingSettings,
        user_color: chess.Color,
        output: PgnOutput,
        start: chess.Board | None = None,
    ) -> None:
        self.player = player
        self.settings = settings
        self.user_color = user_color
        self.output = output
        self.board = chess.Board() if start is None else start.copy()
        self._has_resigned = False
        player.require_settings(settings)
        player.require_readable(self.board)

    def find_result(self) -> GameResult | None:
        """None if the game is not over."""
        return find_user_game_result(self.board, self.user_color, self._has_resigned)

    def list_top_moves(self, move_count: int) -> list[tuple[str, float]]:
        """The model's likeliest moves for the side to move, in SAN, with their probabilities."""
        probabilities = self.player.probabilities(self.board, rating=self.settings.rating)
        return [(self.board.san(move), probability) for move, probability in list(probabilities.items())[:move_count]]

    def play_user_move(self, text: str) -> None:
        self.board.push(parse_move(self.board, text))
        self._save_pgn()

    def play_model_move(self) -> str:
        """Returns the move in SAN."""
        san = self.board.san_and_push(self.player.move(self.board, **asdict(self.settings)))
        self._save_pgn()
        return san

    def undo_turn(self) -> None:
        """Take back the user's last move and the model's reply."""
        require(len(self.board.move_stack) >= 2, "You have no move to take back.")
        self.board.pop()
        self.board.pop()
        self._save_pgn()

    def resign_game(self) -> None:
        self._has_resigned = True
        self._save_pgn()

    def _save_pgn(self) -> None:
        self.output.replace_text(format_user_game(self.board, self.user_color, self.player.name, self._has_resigned))
