"""Whether the default precision without --compile is the fastest choice, on this CPU and with only AVX2."""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import MINIMAL_VALIDATION, Row, format_set_flags, run_command
from training import UNFILTERED

COLUMNS = ("instructions", "preset, moves/s", "default", "the other precision", "`--compile`")
_AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "haswell",  # with AVX2 vectors and -march=native, g++ 12 builds code that crashes
}


def _measure_speed(arguments: list[object], environment: dict[str, str], step_count: int) -> tuple[float, str]:
    """Return the moves a second in the second half of a run, which excludes compiling, and the run's precision."""
    settings = format_set_flags(MINIMAL_VALIDATION | {"schedule.validations": 2})
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory) / "run"
        flags = "--steps", step_count, "--device", "cpu", "--out", run_directory
        record = run_command("train", *arguments, *settings, *flags, **environment)
        with (run_directory / "metrics.csv").open() as file:
            halfway_row = next(csv.DictReader(file))
    move_count = record["moves"] - float(halfway_row["moves"])
    seconds = record["step_seconds"] - float(halfway_row["step_seconds"])
    return move_count / seconds, record["machine"]["precision"]


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    presets = ("board", [], 40), ("macher", ["--data", options.files[0], *format_set_flags(UNFILTERED)], 12)
    for label, environment in (("all", {}), ("AVX2", _AVX2_ENVIRONMENT)):
        for preset, data_flags, step_count in presets:
            arguments = [preset, *data_flags]
            default_speed, precision = _measure_speed(arguments, environment, step_count)
            other_precision = "fp32" if precision == "bf16" else "bf16"
            other_speed, _ = _measure_speed([*arguments, "--precision", other_precision], environment, 4)
            compiled_speed, _ = _measure_speed([*arguments, "--compile"], environment, 12)
            cells = f"{default_speed:,.0f} ({precision})", f"{other_speed:,.0f} ({other_precision})"
            yield label, f"`{preset}`", *cells, f"{compiled_speed:,.0f}"
