"""Time tinychess beside its peers, and write the tables in docs/speed.md. Run it on an idle machine.

python benchmarks/run.py part-*.pgn.zst                  # about an hour
python benchmarks/run.py part-*.pgn.zst --only training  # the other tables stay as they are
"""

import argparse
import platform
import re
import sys
from pathlib import Path

import data_prepare
import evaluation
import gpu
import machines
import play
import race
import sizes
import starting
import torch
import training
from common import DOCS_DIRECTORY, format_row, format_table, replace_marked_lines

# Each module has COLUMNS and `measure_rows(options)`.
_MODULES = starting, training, machines, gpu, race, data_prepare, evaluation, play, sizes
BENCHMARKS = {module.__name__: module for module in _MODULES}
_CPU_EXTENSIONS = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 BF16"}


def describe_hardware() -> str:
    if training.DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name_match = re.search(r"model name\s*: (.*)", cpu_info)
    cpu_name = name_match[1] if name_match else platform.processor()
    extensions = [label for flag, label in _CPU_EXTENSIONS.items() if flag in cpu_info]
    return ", ".join([cpu_name, f"{torch.get_num_threads()} cores", *extensions])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=lambda name: Path(name).resolve(), help="real games with ratings")
    parser.add_argument("--only", choices=BENCHMARKS, action="append")
    parser.add_argument("--seconds", type=float, default=12, help="the training time for each throughput")
    parser.add_argument("--minutes", type=float, default=10, help="the duration of the race and of the sweep")
    parser.add_argument("--omlchet", type=Path, metavar="RUN", help="a run to play with; by default, one of 100 steps")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    for name in options.only or BENCHMARKS:
        benchmark = BENCHMARKS[name]
        lines = [f"{describe_hardware()}; torch {torch.__version__}.", "", *format_table(benchmark.COLUMNS, [])]
        for row in benchmark.measure_rows(options):
            lines.append(format_row(row))
            print(lines[-1], flush=True)
        replace_marked_lines(DOCS_DIRECTORY / "speed.md", name, lines)


if __name__ == "__main__":
    main()
