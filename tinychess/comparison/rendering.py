"""Renders a comparison in each output format. matplotlib is imported only for a format that has charts."""

import re
from collections.abc import Sequence

from tinychess.comparison.charts import Chart
from tinychess.comparison.outputs import PAGE_TITLE, OutputFormat
from tinychess.comparison.results import Comparison
from tinychess.comparison.tables import (
    build_tables,
    format_comparison_csv,
    format_comparison_markdown,
    list_conclusions,
    list_notes,
)
from tinychess.reports.pages import get_environment
from tinychess.utils.files import escape_surrogates


def _convert_to_inline_svg(document: str) -> str:
    """Remove the XML prolog and the metadata, which an HTML page does not take."""
    return re.sub(r"<metadata>.*?</metadata>", "", document[document.index("<svg") :], count=1, flags=re.DOTALL)


def _render_page(comparison: Comparison, charts: Sequence[Chart]) -> str:
    from tinychess.comparison.figures import render_svg

    template = get_environment().get_template("comparison.html.jinja")
    return template.render(
        title=PAGE_TITLE,
        conclusions=list_conclusions(comparison),
        tables=build_tables(comparison),
        notes=list_notes(comparison),
        images=[(chart.title, _convert_to_inline_svg(render_svg([chart], comparison.groups))) for chart in charts],
    )


def render_output(output_format: OutputFormat, comparison: Comparison, charts: Sequence[Chart]) -> bytes:
    if output_format == "csv":
        text = format_comparison_csv(comparison)
    elif output_format == "markdown":
        text = format_comparison_markdown(comparison)
    elif output_format == "html":
        text = _render_page(comparison, charts)
    else:
        from tinychess.comparison.figures import render_pdf, render_svg

        if output_format == "pdf":
            return render_pdf(charts, comparison.groups)
        text = render_svg(charts, comparison.groups)
    return escape_surrogates(text).encode()
