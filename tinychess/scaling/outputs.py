"""Writing a fit's record and figures to its output directory."""

from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from tinychess.errors import FormatError
from tinychess.scaling.analysis import Analysis
from tinychess.scaling.figures import FIGURES, draw_figure, render_png
from tinychess.scaling.records import ScalingReport
from tinychess.utils.files import atomic_directory_update, require_replaceable, require_writable
from tinychess.utils.records import RecordFormat
from tinychess.utils.staging import recover_interrupted_writes

RECORD_NAME = "scaling.json"


@dataclass(frozen=True)
class _FigureList:
    """The only part of an earlier report that is read back."""

    figures: list[str] = field(default_factory=list)


_REPORT_FORMAT = RecordFormat("scaling", 1, ScalingReport)
_FIGURE_LIST_FORMAT = RecordFormat(_REPORT_FORMAT.kind, _REPORT_FORMAT.version, _FigureList)


def _list_own_files(output_directory: Path) -> set[str]:
    """Return the names of the files that an earlier fit wrote to `output_directory`, according to its record."""
    try:
        record = _FIGURE_LIST_FORMAT.read_file(output_directory / RECORD_NAME)
    except FormatError:
        return set()
    # PureWindowsPath splits at both separators, and the record may come from another system.
    figure_names = {PureWindowsPath(path).name for path in record.figures}
    return {RECORD_NAME} | (figure_names & {f"{name}.png" for name in FIGURES})


def write_outputs(output_directory: Path, analysis: Analysis, report: ScalingReport, force: bool) -> ScalingReport:
    """Atomically replace an earlier fit's files, keep every other file, and return `report` with the figures."""
    require_writable(output_directory / RECORD_NAME)
    images = {}
    notes = list(report.notes)
    for name, spec in FIGURES.items():
        if figure := draw_figure(name, analysis, report.optima):
            images[f"{name}.png"] = render_png(figure)
        else:
            notes.append(f"No {name} figure: that needs {spec.requirement}.")
    report = replace(report, notes=notes, figures=[str(output_directory / name) for name in images])

    recover_interrupted_writes(output_directory)
    own_names = _list_own_files(output_directory)
    new_names = [RECORD_NAME, *images]
    for name in new_names:
        require_replaceable(output_directory / name, force=force, is_own=lambda path: path.name in own_names)
    with atomic_directory_update(output_directory, {*own_names, *new_names}) as new_directory:
        _REPORT_FORMAT.write_file(new_directory / RECORD_NAME, report)
        for name, image in images.items():
            (new_directory / name).write_bytes(image)
    return report
