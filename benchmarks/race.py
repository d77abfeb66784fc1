"""Time to a good model. Two runs train at once, on one core each."""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import DOCS_DIRECTORY, Row, count_illegal_moves, format_set_flags, run_single_threaded
from matplotlib.figure import Figure

COLUMNS = ("work", "tinychess", "peer", "ratio")
_LEGEND_LABELS = {"board": "tinychess: the board preset, generated games", "macher": "the macher recipe, real games"}
_BOARD_POSITION_COUNT = 200_000
_PEER_POSITION_COUNT = 5000
_SHORT_RUN_POSITION_COUNTS = {"diverse": 50_000, "in-check": 20_000}


def _plot_curves(run_directories: dict[str, Path]) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for preset, run_directory in run_directories.items():
        with (run_directory / "metrics.csv").open() as file:
            points = [(float(row["seconds"]) / 60, float(row["illegal_diverse"])) for row in csv.DictReader(file)]
        axes.semilogy(*zip(*points, strict=True), marker=".", label=_LEGEND_LABELS[preset])
    axes.set(xlabel="minutes of training on one CPU core", ylabel="probability on illegal moves", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc=(0.4, 0.68))
    figure.savefig(DOCS_DIRECTORY / "race.png", dpi=110)


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    preset_flags = {"board": format_set_flags({"batch.micro_batches": 1}), "macher": ["--data", options.files[0]]}
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(2) as pool:

        def train_preset(preset: str, minutes: float = options.minutes, validation_count: int = 15) -> Path:
            run_directory = Path(directory) / f"{preset}-{minutes}"
            settings = format_set_flags({"schedule.validations": validation_count, "schedule.validation_games": 64})
            flags = "--time", f"{minutes}m", "--out", run_directory, *preset_flags[preset], *settings
            run_single_threaded("train", preset, *flags)
            return run_directory

        run_directories = dict(zip(preset_flags, pool.map(train_preset, preset_flags), strict=True))
        _plot_curves(run_directories)
        position_counts = _BOARD_POSITION_COUNT, _PEER_POSITION_COUNT
        board_errors, peer_errors = pool.map(
            count_illegal_moves, run_directories.values(), ["diverse"] * 2, position_counts
        )
        ratio = (peer_errors / _PEER_POSITION_COUNT) / (max(board_errors, 1) / _BOARD_POSITION_COUNT)
        yield (
            f"errors on `diverse` after {options.minutes:g} minutes",
            f"{board_errors:,} in {_BOARD_POSITION_COUNT:,} (`board`)",
            f"{peer_errors:,} in {_PEER_POSITION_COUNT:,} (`macher`)",
            f"{'' if board_errors else 'over '}{ratio:,.0f}x fewer",
        )

        short_run = train_preset("board", options.minutes / 10, 1)
        cells = [
            f"{1 - count_illegal_moves(short_run, suite, position_count) / position_count:.3%} of {position_count:,}"
            for suite, position_count in _SHORT_RUN_POSITION_COUNTS.items()
        ]
        label = f"`diverse` and `in-check` after {options.minutes * 6:g} s, the whole command"
        yield label, "; ".join(cells), "none here", ""
