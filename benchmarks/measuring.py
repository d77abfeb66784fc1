"""The commands that measure and adapt a model, on a small input and on one ten times as large, with peak memory.

python benchmarks/measuring.py part-*.pgn.zst                 # about fifteen minutes
python benchmarks/measuring.py part-00.pgn.zst --only puzzles --scale 0.1
"""

import argparse
import csv
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import chess
import numpy as np
from common import (
    CORES,
    MINIMAL_VALIDATION,
    SUBMISSIONS_DIRECTORY,
    TINYCHESS_COMMAND,
    Row,
    format_row,
    format_set_flags,
    format_table,
    measure_command,
)

import tinychess
from tinychess.api.data import prepare
from tinychess.games.games import Games
from tinychess.games.sources import open_games

COLUMNS = ("command", "small input", "seconds", "peak memory", "large input", "seconds", "peak memory")
_RECORD = SUBMISSIONS_DIRECTORY / "record"
_SOURCE_GAME_COUNT = 20_000
_MIN_GAME_PLIES = 24
_PUZZLE_PLIES = 4
_PLAYER_COUNT = 20
_SETUP_FLAGS = format_set_flags({"tokenizer.setups": True, "tokenizer.ratings": True, "model.value_head": True})

Arguments = Sequence[object]


@dataclass(frozen=True)
class _Inputs:
    """Writes the benchmarks' files into `directory`. They are made from real games, and only their sizes matter."""

    directory: Path
    game_files: list[Path]

    @cached_property
    def games(self) -> Games:
        store = open_games([str(path) for path in self.game_files]).split("train")
        games = store.take(np.arange(min(len(store), _SOURCE_GAME_COUNT)))
        return games.take(np.flatnonzero(games.lengths >= _MIN_GAME_PLIES))

    def create_path(self, suffix: str = "") -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory)) / f"output{suffix}"

    def write_puzzles(self, row_count: int, distinct_count: int) -> Path:
        """Each puzzle is the last moves of a game."""
        rows = []
        for game_index in range(min(distinct_count, len(self.games))):
            moves = self.games.spelled(game_index)
            history = moves[:-_PUZZLE_PLIES]
            board = chess.Board()
            for move in history:
                board.push(chess.Move.from_uci(move))
            rating = 600 + game_index % 2000
            rows.append([board.fen(), " ".join(moves[-_PUZZLE_PLIES:]), rating, "short", " ".join(history)])
        path = self.create_path(".csv")
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(
                [["FEN", "Moves", "Rating", "Themes", "History"], *islice(cycle(rows), row_count)]
            )
        return path

    def write_pgn(self, game_count: int, has_evaluations: bool = False) -> Path:
        """Games repeat if there are too few. Each has White `player-N`."""
        path = self.create_path(".pgn")
        with path.open("w") as file:
            for game_index in islice(cycle(range(len(self.games))), game_count):
                moves = self.games.spelled(game_index, "san")
                if has_evaluations:
                    moves = [f"{move} {{ [%eval 0.{ply % 40:02}] }}" for ply, move in enumerate(moves)]
                file.write(f'[Event "?"]\n[White "player-{game_index % _PLAYER_COUNT}"]\n\n1. {" ".join(moves)} *\n\n')
        return path

    @cached_property
    def setup_model(self) -> Path:
        """`record` with the set-up token, and with no training on it."""
        path = self.create_path()
        settings = MINIMAL_VALIDATION | {"tokenizer.setups": True, "schedule.warmup_fraction": 0}
        tinychess.train("fine-tune", init=_RECORD, partial_init=True, steps=1, settings=settings, out=path)
        return path

    @cached_property
    def external_entry(self) -> Path:
        """An edited model.py makes an entry run as another person's code."""
        path = shutil.copytree(SUBMISSIONS_DIRECTORY / "record-transformer", self.create_path())
        with (path / "model.py").open("a") as file:
            file.write("# edited\n")
        return path


def _build_puzzle_command(inputs: _Inputs, size: int) -> Arguments:
    return "eval", _RECORD, "--suite", "puzzles", "--data", inputs.write_puzzles(size, size)


def _build_fen_puzzle_command(inputs: _Inputs, size: int) -> Arguments:
    return "eval", inputs.setup_model, "--suite", "puzzles-fen", "--data", inputs.write_puzzles(size, size)


def _build_puzzle_sampling_command(inputs: _Inputs, size: int) -> Arguments:
    return "eval", _RECORD, "--suite", "puzzles", "--data", inputs.write_puzzles(size, 2000), "--positions", 100


def _build_external_command(inputs: _Inputs, size: int) -> Arguments:
    return "eval", inputs.external_entry, "--trust-remote-code", "--positions", size


def _build_match_command(inputs: _Inputs, size: int) -> Arguments:
    flags = "--games", size, "--openings", inputs.game_files[0], "--pgn", inputs.create_path(".pgn")
    return "match", _RECORD, "stockfish:skill=0,depth=1", *flags


def _build_ladder_command(inputs: _Inputs, size: int) -> Arguments:
    return "match", _RECORD, "--games", size, "--pgn", inputs.create_path(".pgn")


def _build_player_command(inputs: _Inputs, size: int) -> Arguments:
    return "data", "prepare", inputs.write_pgn(size), "--player", "player-0", "--out", inputs.create_path()


def _build_evaluation_command(inputs: _Inputs, size: int) -> Arguments:
    path = inputs.write_pgn(size, has_evaluations=True)
    return "data", "label", prepare([str(path)], inputs.create_path()).path, "--evals", path


def _build_fine_tuning_command(inputs: _Inputs, size: int) -> Arguments:
    flags = "--data", inputs.write_pgn(_PLAYER_COUNT * size), "--player", "player-0", "--out", inputs.create_path()
    return "train", "fine-tune", "--init", _RECORD, *flags


def _build_partial_init_command(inputs: _Inputs, size: int) -> Arguments:
    settings = format_set_flags(MINIMAL_VALIDATION | {"model.layers": size, "batch.games": 2})
    flags = "--init", _RECORD, "--partial-init", "--steps", 1, "--max-params", "none", "--out", inputs.create_path()
    return "train", "fine-tune", *flags, *settings, *_SETUP_FLAGS


@dataclass(frozen=True)
class _Benchmark:
    label: str
    build_command: Callable[[_Inputs, int], Arguments]
    small_size: int
    unit: str


_BENCHMARKS = {
    "puzzles": _Benchmark("`eval --suite puzzles`", _build_puzzle_command, 1000, "puzzles"),
    "puzzles-fen": _Benchmark("`eval --suite puzzles-fen`", _build_fen_puzzle_command, 1000, "puzzles"),
    "puzzle-file": _Benchmark("100 puzzles of a large file", _build_puzzle_sampling_command, 100_000, "rows"),
    "external": _Benchmark("`eval --trust-remote-code`", _build_external_command, 200, "positions a suite"),
    "match": _Benchmark("`match --openings`", _build_match_command, 20, "games"),
    "ladder": _Benchmark("`match` on the default ladder", _build_ladder_command, 2, "games an opponent"),
    "player": _Benchmark("`data prepare --player`", _build_player_command, 40_000, "games"),
    "evals": _Benchmark("`data label --evals`", _build_evaluation_command, 10_000, "games"),
    "fine-tune": _Benchmark("`train fine-tune --player`", _build_fine_tuning_command, 80, "games"),
    "partial-init": _Benchmark("`train --partial-init`, one step", _build_partial_init_command, 2, "layers"),
}


def measure_rows(options: argparse.Namespace, names: Sequence[str] = (), scale: float = 1.0) -> Iterator[Row]:
    """The times are those of whole commands, with their imports."""
    with tempfile.TemporaryDirectory() as directory:
        inputs = _Inputs(Path(directory), options.files)
        for benchmark in map(_BENCHMARKS.__getitem__, names or _BENCHMARKS):
            small_size = max(1, round(scale * benchmark.small_size))
            cells = []
            for size in (small_size, 10 * small_size):
                result = measure_command([*TINYCHESS_COMMAND, *benchmark.build_command(inputs, size)], len(CORES))
                memory_cell = f"{result.peak_memory_bytes / 1e6:,.0f} MB"
                cells += [f"{size:,} {benchmark.unit}", f"{result.seconds:.1f}", memory_cell]
            yield benchmark.label, *cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=lambda name: Path(name).resolve(), help="real games as PGN")
    parser.add_argument("--only", choices=_BENCHMARKS, action="append", default=[])
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every input's size")
    options = parser.parse_args()
    print(*format_table(COLUMNS, []), sep="\n")
    for row in measure_rows(options, options.only, options.scale):
        print(format_row(row), flush=True)


if __name__ == "__main__":
    main()
