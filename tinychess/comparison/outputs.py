"""The files that `compare` writes, and the existing files that each may replace. It imports neither numpy nor torch."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from tinychess.comparison.tables import CSV_COLUMNS, MARKDOWN_HEADER
from tinychess.reports.outputs import OutputFile, require_files_replaceable
from tinychess.utils.config import require

OutputFormat = Literal["html", "svg", "pdf", "csv", "markdown"]

CREATOR = "tinychess compare"  # in the metadata of a figure
PAGE_TITLE = "Comparison of recipes"
_REPORT_FORMATS: dict[str, OutputFormat] = {".html": "html", ".htm": "html", ".svg": "svg", ".pdf": "pdf"}
_MAX_READ_BYTES = 1 << 28
# Each matches from the start of a file. A PDF's metadata is near its end.
_SIGNATURES: dict[OutputFormat, str] = {
    "html": rf"<!doctype html>.{{0,1000}}?style-src 'unsafe-inline'\">\s*<title>{PAGE_TITLE}</title>",
    "svg": rf"<\?xml.{{0,2000}}?<dc:title>{CREATOR}</dc:title>",
    "pdf": rf"%PDF.*/Creator \({CREATOR}\)",
    "csv": ",".join(CSV_COLUMNS),
    "markdown": MARKDOWN_HEADER,
}


class Output(NamedTuple):
    flag: str
    path: Path
    format: OutputFormat


def list_outputs(report_paths: Sequence[Path], csv_path: Path | None, markdown_path: Path | None) -> list[Output]:
    outputs = []
    for path in dict.fromkeys(report_paths):
        suffix = path.suffix.lower()
        require(suffix in _REPORT_FORMATS, f"--report {path} must end in .html, .svg or .pdf.")
        outputs.append(Output("--report", path, _REPORT_FORMATS[suffix]))
    if csv_path:
        outputs.append(Output("--csv", csv_path, "csv"))
    if markdown_path:
        outputs.append(Output("--markdown", markdown_path, "markdown"))
    return outputs


def _is_previous_output(output_format: OutputFormat, path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(_SIGNATURES[output_format].encode(), file.read(_MAX_READ_BYTES), re.DOTALL) is not None


def require_outputs_replaceable(outputs: Sequence[Output], input_names: Sequence[str], *, force: bool) -> None:
    files = [OutputFile(output.flag, output.path, partial(_is_previous_output, output.format)) for output in outputs]
    require_files_replaceable(files, input_names, force=force)
