"""`tinychess analyse`. Each game is printed when it has been analysed, so a large file takes little memory."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tinychess.analysis.records import (
    AnalysisResult,
    GameRecord,
    PositionRecord,
    format_probability,
    format_top_moves,
)
from tinychess.cli import options
from tinychess.cli.output import print_table, sanitize_text
from tinychess.cli.play import Force, Model
from tinychess.errors import DataError

_MAX_REPORTED_SKIP_COUNT = 10
_INPUT_HELP = "A FEN, moves in SAN or UCI, a PGN or EPD file (which may be compressed), `startpos`, or - for stdin."


def _format_row(position: PositionRecord) -> dict[str, str]:
    played = position["played"]
    move_number = f"{position['move_number']}{'.' if position['turn'] == 'white' else '...'}"
    return {
        "move": f"{move_number} {played['san'] if played else '?' if position['top'] else ''}",
        "top moves": format_top_moves(position),
        "played": format_probability(played["probability"]) if played else "",
        "rank": str(played["rank"]) if played else "",
        "White's score": "" if position["value"] is None else format_probability(position["value"]),
        "illegal": f"{position['illegal_probability']:.3%}",
    }


def _print_game(record: GameRecord) -> None:
    tags = record["tags"]
    title = record["location"]
    if "White" in tags or "Black" in tags:
        title += f": {tags.get('White', '?')} against {tags.get('Black', '?')}"
    if "FEN" in tags:
        title += f", from {record['fen']}"
    print(sanitize_text(title))
    rows = [_format_row(position) for position in record["positions"]]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    cells = ([row[column] for column in columns] for row in rows)
    print_table(columns, cells, text_column_count=1 + ("top moves" in columns))


def _report_skipped_games(result: AnalysisResult) -> None:
    skipped = result["skipped"]
    for game in skipped[:_MAX_REPORTED_SKIP_COUNT]:
        print(sanitize_text(f"Skipped {game['location']}: {game['reason']}"), file=sys.stderr)
    if len(skipped) > _MAX_REPORTED_SKIP_COUNT:
        print(f"Skipped {len(skipped):,} games in all; --json lists them.", file=sys.stderr)


def analyse(
    model: Model,
    source: Annotated[str, Argument(metavar="INPUT", help=_INPUT_HELP)],
    top: Annotated[int, Option(help="How many of the model's likeliest moves to list.")] = 3,
    rating: Annotated[int | None, Option(help="Predict people of this rating. [default: its best play]")] = None,
    games: Annotated[int | None, Option(help="Read only the first games of the input.")] = None,
    pgn: Annotated[Path | None, Option(help="Write the games as annotated PGN, in place of the table.")] = None,
    force: Force = False,
    strict: Annotated[bool, Option("--strict", help="Stop at a game that cannot be analysed.")] = False,
    trust_remote_code: options.Trust = False,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Show a model's top moves, its value and the probability of each move that was played."""
    from tinychess.api import analyse as api
    from tinychess.cli.progress import ProgressBar

    stdout = sys.stdout  # a progress bar redirects sys.stdout to its own stream
    bar = ProgressBar()
    game_count = 0

    def print_record(record: GameRecord) -> None:
        nonlocal game_count
        with redirect_stdout(stdout):
            if as_json:
                print(", " if game_count else '{"games": [', json.dumps(record), sep="", end="")
            elif pgn is None:
                print(end="\n" if game_count else "")
                _print_game(record)
        game_count += 1
        bar.update(0, f"{game_count:,} games analysed")

    with ExitStack() as stack:
        if not stdout.isatty() or (pgn is not None and not as_json):
            stack.enter_context(bar)
        stack.enter_context(redirect_stdout(sys.stderr))  # a model's own code may print
        try:
            result = api.analyse(
                model,
                source,
                top=top,
                rating=rating,
                games=games,
                pgn=pgn,
                force=force,
                strict=strict,
                device=device,
                trust_remote_code=trust_remote_code,
                on_game=print_record,
            )
        except DataError as error:  # it may quote the input
            raise DataError(sanitize_text(str(error))) from None
    _report_skipped_games(result)
    if as_json:
        print("], " + json.dumps({key: value for key, value in result.items() if key != "games"}).removeprefix("{"))
    elif pgn is not None:
        print(f"Analysed {result['position_count']:,} positions of {result['game_count']:,} games into {pgn}.")
