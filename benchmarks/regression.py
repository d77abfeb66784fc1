"""This checkout beside another installation of tinychess, such as the last release. Run it on an idle machine.

python benchmarks/regression.py OTHER_PYTHON part-*.pgn.zst

Both sides use only the documented interfaces, on one core. They alternate, and each side's best time counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import MINIMAL_VALIDATION, SUBMISSIONS_DIRECTORY, limit_cores, time_call

# Each program prints the seconds of its second call. The first loads the compiled code.
_TRAINING_PROGRAM = """
import tinychess
for steps in 2, {step_count}:
    result = tinychess.train({preset!r}, data={data!r}, steps=steps, out=f"run-{{steps}}", settings={settings!r})
print(result["step_seconds"])
"""
_EVALUATION_PROGRAM = """
import time, tinychess
for positions in 50, {position_count}:
    start_time = time.perf_counter()
    assert tinychess.evaluate([{entry!r}], suites=[{suite!r}], positions=positions).scored
print(time.perf_counter() - start_time)
"""


def list_workloads(files: list[str], entries_directory: Path) -> dict[str, list[str]]:
    """Return Python's arguments for each workload."""
    workloads = {"`data prepare`": ["-m", "tinychess", "data", "prepare", *files, "--out", "corpus"]}
    runs = ("board", None, 100), ("record", None, 20), ("transformer", None, 50), ("macher", files[-1], 10)
    for preset, data, step_count in runs:
        program = _TRAINING_PROGRAM.format(preset=preset, data=data, step_count=step_count, settings=MINIMAL_VALIDATION)
        workloads[f"`train {preset}`, {step_count} steps"] = ["-c", program]
    for name, suite, position_count in (
        ("record", "diverse", 30_000),
        ("record", "deep", 30_000),
        ("record-transformer", "diverse", 20_000),
        ("record-transformer", "deep", 10_000),
    ):
        entry = str(entries_directory / name)
        program = _EVALUATION_PROGRAM.format(entry=entry, suite=suite, position_count=position_count)
        workloads[f"`eval {name}`, {position_count:,} `{suite}` positions"] = ["-c", program]
    return workloads


def time_workload(python: str, arguments: list[str]) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory, limit_cores(1):
        command = [python, *arguments]
        stdout, seconds = time_call(lambda: subprocess.check_output(command, cwd=directory, env=environment))
    return float(stdout) if arguments[0] == "-c" else seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other_python", type=os.path.abspath)
    parser.add_argument("files", nargs="+", type=lambda name: str(Path(name).resolve()), help="real games")
    parser.add_argument("--entries", type=Path, default=SUBMISSIONS_DIRECTORY, help="the older side's submissions/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only the workloads whose label holds this text")
    options = parser.parse_args()
    print("| work | other, s | this, s | change |\n| --- | ---: | ---: | ---: |")
    for label, arguments in list_workloads(options.files, options.entries.resolve()).items():
        if options.only not in label:
            continue
        pythons = options.other_python, sys.executable
        rounds = [[time_workload(python, arguments) for python in pythons] for _ in range(options.rounds)]
        other_seconds, seconds = map(min, zip(*rounds, strict=True))
        print(f"| {label} | {other_seconds:.2f} | {seconds:.2f} | {seconds / other_seconds - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
