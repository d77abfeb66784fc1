"""`match --openings FILE`: the first distinct openings of a PGN or EPD file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path

import chess

from tinychess.analysis.inputs import InputGame, SkippedGame, read_games
from tinychess.errors import DataError
from tinychess.play.match import OpeningSummary
from tinychess.play.match_players import MatchPlayer
from tinychess.play.pgn_format import find_outcome
from tinychess.utils.config import require

MAX_OPENING_PLIES = 40
_WHOLE_GAME_OPENING_PLIES = 8
_INSPECTED_GAME_COUNT = 20  # the first entries, which show whether a file holds openings or whole games
_MAX_READ_FACTOR = 20  # the search for distinct openings ends after this many entries for each one that is needed


@dataclass(frozen=True)
class OpeningBook:
    boards: list[chess.Board]
    summary: OpeningSummary

    def require_readable(self, players: Sequence[MatchPlayer]) -> None:
        for board in self.boards:
            for player in players:
                player.require_readable(board)

    def cycle_boards(self) -> Iterator[chess.Board]:
        return cycle(self.boards)


def _get_board(game: InputGame | SkippedGame) -> chess.Board:
    if isinstance(game, SkippedGame):
        raise DataError(f"{game.location}: {game.reason}")
    return game.board


def _choose_ply_limit(path: Path, first_boards: list[chess.Board], requested_plies: int | None) -> int | None:
    max_ply_count = max((len(board.move_stack) for board in first_boards), default=1)
    if requested_plies is None:
        return _WHOLE_GAME_OPENING_PLIES if max_ply_count > MAX_OPENING_PLIES else None
    require(max_ply_count, f"--opening-plies has no effect: {path} holds positions without moves. Remove it.")
    return requested_plies


def read_opening_book(path: Path, ply_limit: int | None, opening_count: int) -> OpeningBook:
    """Read up to `opening_count` openings, in the file's order, that end in distinct positions of unfinished games."""
    boards = map(_get_board, read_games(path))
    first_boards = list(islice(boards, _INSPECTED_GAME_COUNT))
    ply_limit = _choose_ply_limit(path, first_boards, ply_limit)
    openings: dict[str, chess.Board] = {}
    for board in chain(first_boards, islice(boards, _MAX_READ_FACTOR * opening_count)):
        while len(board.move_stack) > (MAX_OPENING_PLIES if ply_limit is None else ply_limit):
            board.pop()
        if not find_outcome(board):
            openings.setdefault(board.epd(), board)
        if len(openings) == opening_count:
            break
    if not openings:
        raise DataError(f"{path} holds no opening after which the game goes on.")
    return OpeningBook(list(openings.values()), {"file": str(path), "count": len(openings), "plies": ply_limit})
