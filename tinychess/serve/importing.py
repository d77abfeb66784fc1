"""Converts pasted text or an opened file to the page's games."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import chess.pgn

from tinychess.analysis.comments import read_comments
from tinychess.analysis.inputs import InputGame, SkippedGame, decode_text, parse_games
from tinychess.errors import DataError, TinychessError
from tinychess.evaluation.results import Mistake
from tinychess.serve.messages import MAX_GAME_COUNT, MAX_INPUT_BYTES, ImportedGame, ImportResult, Line, ReportedMistake
from tinychess.serve.positions import build_line, require_ply_limit
from tinychess.utils.config import build_dataclass

BoardCheck = Callable[[chess.Board], None]  # raises TinychessError if the model cannot read the board

_JSON_OBJECT_START = re.compile(r'\s*\{\s*"')
_EMBEDDED_COMMAND = re.compile(r"\[%[^\[\]]*\]")  # such as [%clk 0:03:00]
_UCI_MOVE = re.compile(r"([a-h][1-8]){2}[qrbn]?")


@dataclass(frozen=True, kw_only=True)
class _MistakeLine(Mistake):
    """A line of `eval --mistakes`."""

    model: str
    suite: str


def _parse_mistake(text: str) -> ImportedGame:
    mistake = build_dataclass(_MistakeLine, json.loads(text), is_stored=True)
    if mistake.move is not None and not _UCI_MOVE.fullmatch(mistake.move):
        raise DataError(f"move must be in UCI, not {mistake.move!r}.")
    moves = mistake.game.split()
    reported_mistake = ReportedMistake(
        model=mistake.model,
        suite=mistake.suite,
        ply=len(moves),
        attempt=mistake.attempt,
        move=mistake.move,
        text=mistake.text,
        mistake_class=mistake.mistake_class,
    )
    title = f"{mistake.move or 'No move'} after {len(moves)} plies: {mistake.mistake_class}"
    line = Line(start_fen=mistake.fen or chess.STARTING_FEN, moves=moves)
    return ImportedGame(title=title, line=line, mistake=reported_mistake)


def _iterate_mistakes(text: str) -> Iterator[ImportedGame | SkippedGame]:
    for line_number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            yield _parse_mistake(line)
        except TinychessError as error:
            yield SkippedGame(f"line {line_number}", f"It is not a line of eval --mistakes. {error}")
        except (ValueError, RecursionError):
            yield SkippedGame(f"line {line_number}", "It is not valid JSON.")


def _get_comment(node: chess.pgn.GameNode) -> str:
    return " ".join(_EMBEDDED_COMMAND.sub("", read_comments(node)).split())


def _convert_game(input_game: InputGame) -> ImportedGame:
    game = input_game.game
    tags = {name: value for name, value in game.headers.items() if value.strip("?.*")}
    if "White" in tags or "Black" in tags:
        title = f"{tags.get('White', '?')} vs {tags.get('Black', '?')}"
    else:
        title = "Moves" if input_game.board.move_stack else "Position"
    return ImportedGame(
        title=title,
        details=" · ".join(tags[name] for name in ("Event", "Date", "Result") if name in tags),
        line=build_line(input_game.board),
        comments=[_get_comment(node) for node in (game, *game.mainline())],
    )


def _iterate_games(text: str, require_readable: BoardCheck) -> Iterator[ImportedGame | SkippedGame]:
    for item in parse_games(text):
        if isinstance(item, SkippedGame):
            yield item
            continue
        try:
            require_ply_limit(len(item.board.move_stack))
            require_readable(item.board)
            yield _convert_game(item)
        except TinychessError as error:
            yield SkippedGame(item.location, str(error))


def import_games(content: bytes, require_readable: BoardCheck, *, is_truncated: bool = False) -> ImportResult:
    """`content` is a FEN, moves, PGN or lines of `eval --mistakes`. Raises DataError if it holds no usable game.

    If it `is_truncated`, its last game may be incomplete, and is dropped.
    """
    text = decode_text(content)
    all_items = _iterate_mistakes(text) if _JSON_OBJECT_START.match(text) else _iterate_games(text, require_readable)
    items = list(islice(all_items, MAX_GAME_COUNT + 1))
    has_more = is_truncated or len(items) > MAX_GAME_COUNT
    if has_more:
        del items[-1:]
    games = [item for item in items if isinstance(item, ImportedGame)]
    problems = [f"{item.location}: {item.reason}" for item in items if isinstance(item, SkippedGame)]
    if not games and problems:
        raise DataError(problems[0])
    if not games:
        source = f"The input's first {MAX_INPUT_BYTES:,} bytes have" if is_truncated else "The input has"
        raise DataError(f"{source} no FEN, no moves and no complete PGN game.")
    warnings = [f"Only the first {len(items)} games were read."] if has_more else []
    if problems:
        warnings.append(f"Skipped {len(problems)} of {len(items)} games. The first is {problems[0]}")
    return ImportResult(games=games, warning=" ".join(warnings))
