"""A ranking of models as a table, as CSV, and as the JSON lines of `--mistakes`."""

import json
from collections.abc import Mapping, Sequence

from tinychess.evaluation.figures import SuiteFigures
from tinychess.evaluation.ranking import Ranking, get_ranking_rate
from tinychess.evaluation.results import Mistake
from tinychess.evaluation.statistics import PairedDifference
from tinychess.reports.formatting import format_csv, format_difference
from tinychess.reports.outputs import CSV_COLUMNS
from tinychess.reports.tables import Table, format_percent
from tinychess.utils.json_types import JsonObject
from tinychess.utils.records import to_json_object

LEAD_CAVEAT = (
    "A lead compares two sets of weights, not their recipes: two seeds of one recipe can differ as much. "
    "To compare recipes, use `tinychess train --seeds 3` and `tinychess compare`."
)


def _format_suite_column(name: str, figures: SuiteFigures) -> str:
    if figures.is_official:
        return f"{name} (retries)"
    if figures.puzzles:
        return f"{name} (solved)"
    return f"{name} (best legal)" if figures.move_match else name


def _format_lead(lead: PairedDifference | None) -> str:
    if lead is None:
        return "-"
    verdict = "noise" if lead.is_noise else "better weights"
    return f"{format_difference(lead.difference, lead.interval)} {verdict}"


def build_ranking_table(ranking: Ranking) -> Table:
    rows = [
        [
            str(rank),
            result.model,
            ", ".join(result.flags),
            f"{result.metadata.parameter_count:,}",
            *(format_percent(get_ranking_rate(figures).rate) for figures in result.summaries.values()),
            format_percent(ranking.compute_overall_rate(result)),
            _format_lead(lead),
        ]
        for rank, (result, lead) in enumerate(zip(ranking.scored, ranking.leads, strict=True), 1)
    ]
    suites = ranking.scored[0].summaries if ranking.scored else {}
    suite_columns = [_format_suite_column(name, figures) for name, figures in suites.items()]
    columns = ["#", "model", "flags", "params", *suite_columns, "overall", "lead over the next (95%)"]
    title = f"Ranking, in % legal at first try unless marked, by {', '.join(ranking.ranked_by)}"
    return Table(title, columns, rows, text_column_count=3)


def _build_suite_cells(suite_name: str, figures: SuiteFigures) -> JsonObject:
    """Return a column for each scalar figure and two for each interval. Nested figures are omitted."""
    cells: JsonObject = {}
    for key, value in figures.to_json().items():
        if key.endswith("_interval"):
            prefix = f"{suite_name}.{key.removesuffix('_interval')}"
            cells[f"{prefix}_low"], cells[f"{prefix}_high"] = value if isinstance(value, Sequence) else (None, None)
        elif not isinstance(value, Mapping | list):
            cells[f"{suite_name}.{key}"] = value
    return cells


def format_ranking_csv(ranking: Ranking) -> str:
    rows: list[JsonObject] = []
    for rank, (result, lead) in enumerate(zip(ranking.scored, ranking.leads, strict=True), 1):
        row: JsonObject = {
            "rank": rank,
            "model": result.model,
            "params": result.metadata.parameter_count,
            "flags": "; ".join(result.flags),
            "overall": ranking.compute_overall_rate(result),
        }
        if lead:
            low, high = lead.interval
            row |= {"lead": lead.difference, "lead_low": low, "lead_high": high, "lead_is_noise": lead.is_noise}
        for name, figures in result.summaries.items():
            row |= _build_suite_cells(name, figures)
        rows.append(row)
    rows += [{"model": failure.model, "error": failure.error} for failure in ranking.failed]
    columns = dict.fromkeys([*CSV_COLUMNS, *(column for row in rows for column in row)])
    return format_csv(list(columns), rows)


def format_mistake(model_name: str, suite_name: str, mistake: Mistake) -> str:
    return json.dumps({"model": model_name, "suite": suite_name, **to_json_object(mistake)})


def format_mistakes(ranking: Ranking) -> str:
    """Return one line of JSON for each failed attempt."""
    return "".join(
        format_mistake(result.model, suite_name, mistake) + "\n"
        for result in ranking.scored
        for suite_name, score in result.scores.items()
        for mistake in score.mistakes
    )
