"""The time of a move, and of a step in analysis, through `tinychess serve` over HTTP.

python benchmarks/serve.py [MODEL...]           # print the table; by default for both records
python benchmarks/serve.py --write [MODEL...]   # also write it into docs/browser.md
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import chess
from common import (
    DOCS_DIRECTORY,
    SUBMISSIONS_DIRECTORY,
    TINYCHESS_COMMAND,
    Row,
    format_table,
    replace_marked_lines,
    time_call,
)
from run import describe_hardware

from tinychess.play.pgn_format import find_outcome

COLUMNS = ("model", "from ply", "move, median ms", "move, slowest ms", "Analyse, ms", "Look inside, ms", "curves, ms")
_FIRST_PLIES = (2, 100, 500)
_TURN_COUNT = 20


@contextmanager
def _start_server(model: Path) -> Iterator[http.client.HTTPConnection]:
    command = [*TINYCHESS_COMMAND, "serve", str(model), "--port", "0", "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            if not url:
                raise RuntimeError(f"{' '.join(command)} did not start.")
            with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
                yield connection
        finally:
            process.terminate()


def _time_request(connection: http.client.HTTPConnection, endpoint: str, moves: list[str], **fields: str) -> float:
    """Return the milliseconds from sending a request to having its whole response."""

    def send_request() -> dict[str, object]:
        body = json.dumps({"line": {"moves": moves}, **fields}).encode()
        connection.request("POST", f"/api/{endpoint}", body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())

    response, seconds = time_call(send_request)
    if "error" in response:
        raise RuntimeError(f"/api/{endpoint} failed: {response['error']}")
    return 1000 * seconds


def _generate_unfinished_game(ply_count: int) -> list[str]:
    """Return random moves, none of which ends the game."""
    generator = random.Random(0)
    board = chess.Board()
    while board.ply() < ply_count:
        moves = list(board.legal_moves)
        non_captures = [move for move in moves if not board.is_capture(move)]
        board.push(generator.choice(non_captures if non_captures and board.halfmove_clock < 60 else moves))
        if find_outcome(board):
            board.pop()
            board.pop()
    return [move.uci() for move in board.move_stack]


def _measure_model(model: Path, game: list[str]) -> Iterator[Row]:
    with _start_server(model) as connection:
        for first_ply in _FIRST_PLIES:
            # A turn is the two requests that the page sends. The first turn, which reads the game so far, is not timed.
            plies = range(first_ply - 2, first_ply + 2 * _TURN_COUNT, 2)
            turns = [
                _time_request(connection, "move", game[:ply], move=game[ply])
                + _time_request(connection, "reply", game[: ply + 1], level="best")
                for ply in plies
            ][1:]
            steps = [
                statistics.median(_time_request(connection, endpoint, game[:ply]) for ply in plies)
                for endpoint in ("analysis", "inspection")
            ]
            curves = _time_request(connection, "curves", game[: plies[-1]])
            durations = statistics.median(turns), max(turns), *steps, curves
            yield f"`{model.name}`", f"{first_ply:,}", *(f"{duration:,.0f}" for duration in durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    records = [SUBMISSIONS_DIRECTORY / name for name in ("record", "record-transformer")]
    parser.add_argument("models", nargs="*", type=Path, default=records, metavar="MODEL")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    game = _generate_unfinished_game(_FIRST_PLIES[-1] + 2 * _TURN_COUNT)
    rows = [row for model in options.models for row in _measure_model(model, game)]
    lines = [f"{describe_hardware()}.", "", *format_table(COLUMNS, rows)]
    print("\n".join(lines))
    if options.write:
        replace_marked_lines(DOCS_DIRECTORY / "browser.md", "serve", lines)


if __name__ == "__main__":
    main()
