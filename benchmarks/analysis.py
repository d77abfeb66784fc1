"""`analyse`, set-up positions and the search, on small and large inputs. It needs Linux and GNU time.

python benchmarks/analysis.py games.pgn.zst           # print the table, for submissions/record
python benchmarks/analysis.py games.pgn.zst --write   # also write it into docs/analysis.md
"""

import argparse
import random
import shlex
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import chess
from common import (
    CORES,
    DOCS_DIRECTORY,
    SUBMISSIONS_DIRECTORY,
    TINYCHESS_COMMAND,
    Row,
    format_row,
    format_table,
    measure_command,
    replace_marked_lines,
    time_call,
)
from run import describe_hardware

import tinychess
from tinychess.analysis.inputs import InputGame, read_games
from tinychess.play.player import Player

COLUMNS = ("work", "command", "its peak memory", "from Python")
_SEARCHED_GAME = "e2e4 c7c5 g1f3 d7d6 d2d4 c5d4 f3d4 g8f6"


def _measure_work(label: str, command: list[object], call_api: Callable[[], object]) -> Row:
    measurement = measure_command(command, len(CORES))
    _, api_seconds = time_call(call_api)
    memory = f"{measurement.peak_memory_bytes / 1e6:,.0f} MB"
    return label, f"{measurement.seconds:.1f} s", memory, f"{api_seconds:.1f} s"


def _measure_analysis(label: str, model: Path, source: str | Path, **options: object) -> Row:
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    command = [*TINYCHESS_COMMAND, "analyse", model, source, *flags, *([] if "pgn" in options else ["--json"])]
    return _measure_work(f"`analyse`, {label}", command, partial(tinychess.analyse, model, source, **options))


def _generate_long_game(ply_count: int) -> str:
    """Random moves that neither capture nor end the game."""
    generator = random.Random(0)
    board = chess.Board()
    while board.ply() < ply_count:
        moves = list(board.legal_moves)
        board.push(generator.choice([move for move in moves if not board.is_capture(move)] or moves))
        if not any(board.legal_moves):
            board.pop()
            board.pop()
    return " ".join(map(chess.Move.uci, board.move_stack))


def _list_fens(path: Path, count: int) -> list[str]:
    games = (game for game in read_games(path) if isinstance(game, InputGame))
    return list(
        islice((node.board().fen() for game in games for node in islice(game.game.mainline(), 9, 99, 9)), count)
    )


def _run_search(player: Player, node_count: int) -> None:
    search = player.start_search(_SEARCHED_GAME)
    while search.node_count < node_count:
        search.run_batch(node_count - search.node_count)


def _measure_search(model: Path, player: Player, node_count: int) -> Row:
    lines = [f"setoption name Threads value {len(CORES)}", "setoption name Search value true"]
    lines += [f"position startpos moves {_SEARCHED_GAME}", f"go nodes {node_count}"]
    pipeline = f"printf '%s\\n' {shlex.join(lines)} | {shlex.join([*TINYCHESS_COMMAND, 'uci', str(model)])}"
    label = f"`uci`, a search of {node_count:,} nodes"
    return _measure_work(label, ["sh", "-c", pipeline], partial(_run_search, player, node_count))


def measure_rows(path: Path, model: Path, game_count: int, directory: Path) -> Iterator[Row]:
    """Every size is a multiple of `game_count`."""
    player = tinychess.load(model)
    tinychess.analyse(model, "e4")  # so that the timed calls import and compile nothing
    yield _measure_analysis("one position", model, "startpos")
    for count in (game_count // 10, game_count):
        yield _measure_analysis(f"{count:,} games", model, path, games=count)
    pgn_options = {"games": game_count, "pgn": directory / "annotated.pgn", "force": True}
    yield _measure_analysis(f"{game_count:,} games, as annotated PGN", model, path, **pgn_options)
    for count in (game_count // 10, game_count):
        transformer = SUBMISSIONS_DIRECTORY / "record-transformer"
        yield _measure_analysis(f"{count:,} games, `record-transformer`", transformer, path, games=count)
    for ply_count in (game_count // 5, 2 * game_count):
        yield _measure_analysis(f"one game of {ply_count:,} plies", model, _generate_long_game(ply_count))
    for count in (game_count, 10 * game_count) if player.capabilities.setups else ():
        (directory / "positions.epd").write_text("\n".join(_list_fens(path, count)))
        yield _measure_analysis(f"{count:,} FENs", model, directory / "positions.epd")
    for node_count in (2 * game_count, 20 * game_count) if player.capabilities.value else ():
        yield _measure_search(model, player, node_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="real games as PGN")
    parser.add_argument("--model", type=Path, default=SUBMISSIONS_DIRECTORY / "record")
    parser.add_argument("--games", type=int, default=1000, help="the large input; the other sizes follow from it")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    lines = [f"{describe_hardware()}; the model is `{options.model.name}`.", "", *format_table(COLUMNS, [])]
    with tempfile.TemporaryDirectory() as directory:
        for row in measure_rows(options.file, options.model, options.games, Path(directory)):
            lines.append(format_row(row))
            print(lines[-1], flush=True)
    if options.write:
        replace_marked_lines(DOCS_DIRECTORY / "analysis.md", "analysis", lines)


if __name__ == "__main__":
    main()
