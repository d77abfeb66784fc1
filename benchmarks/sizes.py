"""Small and large inputs, each as a whole command and as a call from Python. It needs Linux and GNU time."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from common import (
    CORES,
    MINIMAL_VALIDATION,
    TINYCHESS_COMMAND,
    Row,
    Settings,
    format_set_flags,
    measure_command,
    run_command,
    time_call,
)
from data_prepare import write_repeated_games

import tinychess

COLUMNS = ("work", "command", "its peak memory", "from Python")
_MODEL_SIZES = {
    "100k": {"tokenizer.name": "square-pair", "model.width": 48, "model.heads": 3, "model.feed_forward": 160},
    "90M": {"model.width": 768, "model.heads": 12, "model.layers": 12, "model.feed_forward": 3072, "max_params": 0},
}
_PRESETS = ("board", "transformer")


def _measure_both_interfaces(label: str, arguments: list[object], call_api: Callable[[], object]) -> Row:
    command = measure_command([*TINYCHESS_COMMAND, *arguments, "--json"], len(CORES))
    _, api_seconds = time_call(call_api)
    return label, f"{command.seconds:.1f} s", f"{command.peak_memory_bytes / 1e6:,.0f} MB", f"{api_seconds:.1f} s"


def _measure_training(
    label: str, run_directory: Path, preset: str, step_count: int, settings: Settings, data: Path | None = None
) -> Row:
    settings = {**MINIMAL_VALIDATION, **settings}
    arguments = ["train", preset, "--steps", step_count, "--out", run_directory, *format_set_flags(settings)]
    if data:
        arguments += ["--data", data]
    api_directory = run_directory.with_suffix(".python")
    call_api = partial(tinychess.train, preset, steps=step_count, out=api_directory, settings=settings, data=data)
    return _measure_both_interfaces(f"`train {preset}`, {step_count} steps, {label}", arguments, call_api)


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for preset in _PRESETS:  # so that the timed calls from Python import nothing
            tinychess.train(preset, steps=1, out=directory / preset, settings=MINIMAL_VALIDATION)

        write_repeated_games([options.files[0]], 40, directory / "large.pgn.zst")
        run_command("data", "prepare", options.files[0], "--out", directory / "small", "--first-games", 10)
        run_command("data", "prepare", directory / "large.pgn.zst", "--out", directory / "large", "--keep-duplicates")
        for label, name in (("10 games", "small"), ("40 copies of the file", "large")):
            yield _measure_training(label, directory / f"{name}-run", "board", 20, {}, directory / name)

        for preset in _PRESETS:
            for ply_count in (10, 500):
                settings = {"data.min_plies": ply_count, "data.max_plies": ply_count}
                yield _measure_training(f"{ply_count} plies", directory / f"{preset}-{ply_count}", preset, 20, settings)

        for size, settings in _MODEL_SIZES.items():
            run_directory = directory / size
            yield _measure_training(f"about {size} parameters", run_directory, "transformer", 2, settings)
            yield _measure_both_interfaces(
                f"`eval`, 200 `diverse` positions, about {size} parameters",
                ["eval", run_directory, "--suite", "diverse", "--positions", 200],
                partial(tinychess.evaluate, [run_directory], suites=["diverse"], positions=200),
            )
