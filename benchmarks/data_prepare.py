"""`tinychess data prepare` beside Debian's `pgn-extract` and PyPI's `rust-pgn-reader-python-binding`, if installed."""

import argparse
import itertools
import json
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from common import CORES, TINYCHESS_COMMAND, CommandMeasurement, Row, limit_cores, measure_command

from tinychess.games.reading import archives, streams, text

COLUMNS = ("reader", "cores", "games", "seconds", "games/s", "peak memory", "tinychess on one core is")
_RUST_BATCH_SIZE = 1000  # it takes a list of games, and is faster on lists of this length than on longer ones
# Knight moves that return to the start position.
_WHITE_ROUND_TRIPS = (("Nf3", "Ng1"), ("Nc3", "Nb1"), ("Nh3", "Ng1"), ("Na3", "Nb1"))
_BLACK_ROUND_TRIPS = (("Nf6", "Ng8"), ("Nc6", "Nb8"))


def iterate_text_blocks(files: list[Path]) -> Iterator[bytes]:
    for path in files:
        with path.open("rb") as file:
            for _, stream in archives.iterate_members(str(path), file):
                yield from text.read_blocks(stream)


def write_repeated_games(files: list[Path], copy_count: int, path: Path) -> None:
    """Write `copy_count` copies of the games. Each has new ids and its own first moves, so that none is a duplicate."""
    game_ids = itertools.count(1)
    with streams.zstd.open(path, "wb", level=1) as file:
        for copy_index in range(copy_count):
            white_moves = _WHITE_ROUND_TRIPS[copy_index % 4]
            black_moves = _BLACK_ROUND_TRIPS[copy_index // 4 % 2]
            round_trip = [white_moves[0], black_moves[0], white_moves[1], black_moves[1]]
            opening = f"\n1. {' '.join(round_trip * (1 + copy_index // 8))} ".encode()
            for block in iterate_text_blocks(files):
                renamed = re.sub(
                    rb'\[Site "[^"]*"\]', lambda _: b'[Site "https://lichess.org/%08x"]' % next(game_ids), block
                )
                file.write(renamed.replace(b"\n1. ", opening))


def _measure_prepare(files: list[Path], directory: Path, core_count: int, *flags: str) -> CommandMeasurement:
    arguments = "data", "prepare", *files, "--out", directory / "corpus", "--force", "--json", *flags
    return measure_command([*TINYCHESS_COMMAND, *arguments], core_count)


def _measure_rust_reader(files: list[Path]) -> dict[str, float]:
    from rust_pgn_reader_python_binding import parse_games_from_strings

    with limit_cores(1):
        start_time = time.perf_counter()
        games = re.split(r"\n(?=\[Event )", b"".join(iterate_text_blocks(files)).decode(errors="replace"))
        parse_start_time = time.perf_counter()
        for start in range(0, len(games), _RUST_BATCH_SIZE):
            parse_games_from_strings(games[start : start + _RUST_BATCH_SIZE], num_threads=1)
        end_time = time.perf_counter()
    return {"from the files": end_time - start_time, "parsing alone": end_time - parse_start_time}


def _measure_peers(files: list[Path], directory: Path) -> Iterator[tuple[str, float]]:
    """Yield each installed peer's name and seconds, on one core."""
    if find_spec("rust_pgn_reader_python_binding"):
        for scope, seconds in _measure_rust_reader(files).items():
            yield f"the Rust reader, {scope}", seconds
    if executable := shutil.which("pgn-extract") or shutil.which("pgn-extract", path="/usr/games"):
        plain_path = directory / "plain.pgn"
        with plain_path.open("wb") as file:
            file.writelines(iterate_text_blocks(files))
        yield "`pgn-extract -r`", measure_command([executable, "-r", "-s", "--quiet", plain_path], 1).seconds


def _format_speed(label: str, core_count: int, game_count: int, seconds: float) -> Row:
    return label, str(core_count), f"{game_count:,}", f"{seconds:.1f}", f"{game_count / seconds:,.0f}"


def _count_games(measurement: CommandMeasurement) -> int:
    return json.loads(measurement.stdout)["games_read"]


def _format_row(label: str, core_count: int, measurement: CommandMeasurement) -> Row:
    cells = _format_speed(label, core_count, _count_games(measurement), measurement.seconds)
    return *cells, f"{measurement.peak_memory_bytes / 1e6:,.0f} MB", ""


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    files = options.files
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        _measure_prepare(files[-1:], directory, 1)  # compiles the parser
        baseline = _measure_prepare(files, directory, 1)
        yield _format_row("`data prepare`", 1, baseline)
        for label, seconds in _measure_peers(files, directory):
            yield *_format_speed(label, 1, _count_games(baseline), seconds), "", f"{seconds / baseline.seconds:.1f}x"
        filtered = _measure_prepare(files, directory, 1, "--min-rating", "2200")
        yield _format_row("`data prepare --min-rating 2200`", 1, filtered)
        yield _format_row("`data prepare`", len(CORES), _measure_prepare(files, directory, len(CORES)))
        large_path = directory / "large.pgn.zst"
        write_repeated_games(files, 10, large_path)
        for core_count in (1, len(CORES)):
            measurement = _measure_prepare([large_path], directory, core_count)
            yield _format_row("`data prepare`, ten times the games", core_count, measurement)
