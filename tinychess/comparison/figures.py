"""Draws a comparison's charts with matplotlib, as SVG and as PDF. Each run is a line in its group's style."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from tinychess.comparison.charts import Chart, Panel
from tinychess.comparison.outputs import CREATOR
from tinychess.comparison.results import GroupResult

_WIDTH_INCHES = 11.0
_CHART_HEIGHT_INCHES = 3.0
_LEGEND_ROW_INCHES = 0.2
_LEGEND_COLUMN_COUNT = 3
_MAX_NAME_LENGTH = 36
_MAX_MARKED_POINT_COUNT = 20
_MIN_LOG_AXIS_RATIO = 20  # of the largest value to the smallest
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's palette
_LINE_STYLES: Final = ("-", "--", ":", "-.")


@contextmanager
def _configure_matplotlib() -> Iterator[None]:
    """Names are drawn as plain text, and equal charts give equal files."""
    with warnings.catch_warnings(), matplotlib.rc_context():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "text.parse_math": False,
                "svg.fonttype": "none",
                "svg.hashsalt": CREATOR,
                "pdf.fonttype": 42,
                "font.size": 9,
            }
        )
        yield


def _sanitize_label(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _create_line(group_index: int) -> Line2D:
    style_index, color_index = divmod(group_index, len(_COLORS))
    return Line2D([], [], color=_COLORS[color_index], linestyle=_LINE_STYLES[style_index], linewidth=1.2)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    for line in panel.lines:
        if not line.points:
            continue
        artist = _create_line(line.group_index)
        artist.set_data(*zip(*line.points, strict=True))
        artist.set(alpha=0.75, marker="o" if len(line.points) <= _MAX_MARKED_POINT_COUNT else "", markersize=2.5)
        axes.add_line(artist)
    axes.autoscale()
    axes.set_xlim(left=0)
    axes.set_title(_sanitize_label(panel.title), fontsize="medium")
    axes.set_xlabel(panel.x_label)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] >= 1000 else StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.25)


def _configure_y_axis(axes: Axes, chart: Chart) -> None:
    values = [y for panel in chart.panels for line in panel.lines for _, y in line.points]
    if chart.allows_log_scale and values and 0 < _MIN_LOG_AXIS_RATIO * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if max(values) < 1000 * min(values) else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set_ylabel(_sanitize_label(chart.y_label))


def _format_legend_label(group: GroupResult) -> str:
    name = group.name if len(group.name) <= _MAX_NAME_LENGTH else "…" + group.name[1 - _MAX_NAME_LENGTH :]
    return _sanitize_label(f"{group.label}: {name} (n = {len(group.runs)})")


def _draw_chart(subfigure: SubFigure, chart: Chart) -> None:
    axes_row = subfigure.subplots(1, len(chart.panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.04})[0]
    for axes, panel in zip(axes_row, chart.panels, strict=True):
        _draw_panel(axes, panel)
    _configure_y_axis(axes_row[0], chart)
    subfigure.suptitle(_sanitize_label(chart.title), fontweight="bold")


def _draw_figure(charts: Sequence[Chart], groups: Sequence[GroupResult]) -> Figure:
    legend_inches = _LEGEND_ROW_INCHES * len(groups[::_LEGEND_COLUMN_COUNT])
    figure = Figure(figsize=(_WIDTH_INCHES, _CHART_HEIGHT_INCHES * len(charts) + legend_inches), layout="constrained")
    subfigures = figure.subfigures(len(charts), 1, squeeze=False)[:, 0]
    for subfigure, chart in zip(subfigures, charts, strict=True):
        _draw_chart(subfigure, chart)
    handles = [_create_line(index) for index in range(len(groups))]
    labels = [_format_legend_label(group) for group in groups]
    figure.legend(handles, labels, loc="outside lower center", ncols=_LEGEND_COLUMN_COUNT, frameon=False)
    return figure


def render_svg(charts: Sequence[Chart], groups: Sequence[GroupResult]) -> str:
    """Return one image, with a row for each chart."""
    image = io.StringIO()
    with _configure_matplotlib():
        _draw_figure(charts, groups).savefig(image, format="svg", metadata={"Creator": CREATOR, "Date": None})
    return image.getvalue()


def render_pdf(charts: Sequence[Chart], groups: Sequence[GroupResult]) -> bytes:
    """Return a document with a page for each chart."""
    document = io.BytesIO()
    with _configure_matplotlib(), PdfPages(document, metadata={"Creator": CREATOR, "CreationDate": None}) as pages:
        for chart in charts:
            pages.savefig(_draw_figure([chart], groups))
    return document.getvalue()
