"""The existing files that an output of `eval` or `compare` may replace. It imports neither numpy nor torch."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from tinychess.utils.config import require
from tinychess.utils.files import require_replaceable

OutputFlag = Literal["--csv", "--report", "--mistakes"]

CSV_COLUMNS = ("rank", "model", "params", "flags", "error", "overall", "lead", "lead_low", "lead_high", "lead_is_noise")
_HEADER_BYTES = 1 << 14
# The start of each kind of output. A model that makes no mistake gives an empty --mistakes file.
_HEADER_PATTERNS: dict[OutputFlag, bytes] = {
    "--csv": ",".join(CSV_COLUMNS).encode(),
    "--report": rb"(?s)<!doctype html>.*?default-src 'none'; style-src 'unsafe-inline'\">\s*<title>Evaluation( of |<)",
    "--mistakes": rb'\Z|\{"model": ".*", "suite": ".*", "position": \d+, "attempt": \d, "class": ',
}


class OutputFile(NamedTuple):
    flag: str
    path: Path
    is_previous_output: Callable[[Path], bool]  # whether the same command wrote an existing file


def _is_previous_output(flag: OutputFlag, path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(_HEADER_PATTERNS[flag], file.read(_HEADER_BYTES)) is not None


def _expand_inputs(names: Sequence[str]) -> list[Path]:
    paths = [Path(name).expanduser() for name in names]
    # Path.glob refuses an absolute pattern.
    matches = [Path(match) for path in paths for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    return [path for path in (*paths, *matches) if path.exists()]


def _require_not_input(output: OutputFile, inputs: list[Path]) -> None:
    flag, path, is_previous_output = output
    for input_path in inputs:
        is_inside = input_path.resolve() in path.resolve().parents and not is_previous_output(path)
        require(not path.samefile(input_path), f"{flag} {path} is an input of this command. Write to another file.")
        require(not is_inside, f"{flag} {path} is part of the input {input_path}. Write to another file.")


def require_files_replaceable(outputs: Sequence[OutputFile], input_names: Sequence[str], *, force: bool) -> None:
    """Refuse an output that is an input or another output, and without `force` any file that is not a previous one."""
    inputs = _expand_inputs(input_names)
    flags_by_path: dict[str, str] = {}
    for output in outputs:
        flag, path, is_previous_output = output
        first_flag = flags_by_path.setdefault(os.path.normcase(path.resolve()), flag)
        require(first_flag == flag, f"{first_flag} and {flag} both name {path}. Give each its own file.")
        if path.is_file():
            _require_not_input(output, inputs)
        require_replaceable(path, force=force, is_own=is_previous_output)


def require_outputs_replaceable(outputs: Mapping[OutputFlag, Path], input_names: Sequence[str], *, force: bool) -> None:
    """Apply `require_files_replaceable` to the outputs of `eval`."""
    files = [OutputFile(flag, path, partial(_is_previous_output, flag)) for flag, path in outputs.items()]
    require_files_replaceable(files, input_names, force=force)
