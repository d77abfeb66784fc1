"""A comparison as tables and sentences, and as CSV and Markdown. It imports neither numpy nor torch."""

import json
import re

from tinychess.comparison.results import Comparison, Difference, MetricMean
from tinychess.reports.formatting import format_csv, format_difference
from tinychess.reports.tables import Table, format_percent
from tinychess.utils.json_types import JsonObject, JsonValue

CSV_COLUMNS = (
    *("table", "split", "group", "against", "run", "seed", "metric", "value", "low", "high"),
    *("covers_seeds", "verdict", "setting", "setting_value"),
)
MARKDOWN_HEADER = "<!-- tinychess compare -->"
_HASH_PATTERN = re.compile(r"[0-9a-f]{64}")
_SHORT_HASH_LENGTH = 12


def _format_setting(value: JsonValue) -> str:
    if isinstance(value, str):
        return value[:_SHORT_HASH_LENGTH] if _HASH_PATTERN.fullmatch(value) else value
    return "-" if value is None else json.dumps(value)


def _format_mean(mean: MetricMean) -> str:
    low, high = mean.interval
    return f"{format_percent(mean.mean)} ({format_percent(low)}-{format_percent(high)})"


def _describe_coverage(covers_seeds: bool) -> str:
    return "seeds and positions" if covers_seeds else "positions only"


def _build_group_table(comparison: Comparison) -> Table:
    rows = [
        [
            group.label,
            group.name,
            _describe_coverage(group.means[comparison.primary_metric].covers_seeds),
            str(len(group.runs)),
            f"{group.parameter_count:,}",
        ]
        for group in comparison.groups
    ]
    return Table("Groups", ["group", "runs", "intervals cover", "seeds", "params"], rows, text_column_count=3)


def _build_settings_table(comparison: Comparison) -> Table:
    rows = [[key, *map(_format_setting, values.values())] for key, values in comparison.settings.items()]
    return Table("Settings that differ", ["setting", *(group.label for group in comparison.groups)], rows)


def _build_run_table(comparison: Comparison) -> Table:
    rows = [
        [group.label, run.run, str(run.seed), f"{run.step:,}", *map(format_percent, run.rates.values())]
        for group in comparison.groups
        for run in group.runs
    ]
    columns = ["group", "run", "seed", "steps", *(metric.name for metric in comparison.metrics)]
    return Table("Each run, in %", columns, rows, text_column_count=2)


def _build_mean_table(comparison: Comparison) -> Table:
    rows = [
        [
            metric.name,
            f"{metric.position_count:,}",
            *(_format_mean(group.means[metric.name]) for group in comparison.groups),
        ]
        for metric in comparison.metrics
    ]
    columns = ["metric", "positions", *(group.label for group in comparison.groups)]
    return Table(f"Means on the {comparison.split} split, in % (95% interval)", columns, rows)


def _build_difference_table(comparison: Comparison) -> Table:
    rows = [
        [
            f"{difference.group} - {difference.against}",
            difference.metric,
            difference.verdict or "",
            format_difference(difference.difference, difference.interval),
        ]
        for difference in comparison.differences
    ]
    columns = ["groups", "metric", "verdict", "difference (95% interval)"]
    return Table("Differences, in percentage points", columns, rows, text_column_count=3)


def build_tables(comparison: Comparison) -> list[Table]:
    """A comparison of one group has no table of settings or of differences."""
    builders = (_build_group_table, _build_settings_table, _build_run_table, _build_mean_table, _build_difference_table)
    return [table for build_table in builders if (table := build_table(comparison)).rows]


def _describe_verdict(difference: Difference) -> str:
    winner, loser = difference.group, difference.against
    if difference.difference < 0:
        winner, loser = loser, winner
    if difference.verdict == "unresolved":
        remedy = "more seeds or positions" if difference.covers_seeds else "more positions"
        pair = f"{difference.against} and {difference.group}"
        return f"{pair} are within noise on {difference.metric}; {remedy} may separate them."
    if difference.covers_seeds:
        return f"Recipe {winner} is better than recipe {loser} on {difference.metric}."
    return f"The weights of {winner} are better than those of {loser} on {difference.metric}; the recipe may not be."


def list_conclusions(comparison: Comparison) -> list[str]:
    conclusions = [_describe_verdict(difference) for difference in comparison.differences if difference.verdict]
    if len(comparison.groups) == 1 and len(comparison.groups[0].runs) > 1:
        conclusions.append("All the runs have one recipe, so the differences between them are seed noise.")
    if single_run_labels := [group.label for group in comparison.groups if len(group.runs) == 1]:
        conclusions.append(
            f"One run cannot show how much its recipe varies with the seed. For a verdict on the recipe of "
            f"{', '.join(single_run_labels)}, train it with --seeds 3."
        )
    return conclusions


def list_notes(comparison: Comparison) -> list[str]:
    """Return the meaning of the tables, and then the comparison's own notes."""
    names_by_description: dict[str, list[str]] = {}
    for metric in comparison.metrics:
        names_by_description.setdefault(metric.description, []).append(metric.name)
    notes = [f"{', '.join(names)}: {description}." for description, names in names_by_description.items()]
    pair_count = sum(difference.verdict is not None for difference in comparison.differences)
    if pair_count and len(comparison.metrics) > 1:
        notes.append(
            f"Only {comparison.primary_metric} gets a verdict, because one of several intervals often excludes 0 by "
            "chance. --metric chooses another."
        )
    if pair_count > 1:
        notes.append(f"The intervals of the differences are widened to hold for all {pair_count} pairs together.")
    if comparison.split == "test":
        notes.append("These are test positions. A recipe that is chosen on them scores too well on them.")
    return notes + comparison.notes


def _list_csv_rows(comparison: Comparison) -> list[JsonObject]:
    rows: list[JsonObject] = []
    for group in comparison.groups:
        for name, mean in group.means.items():
            low, high = mean.interval
            estimate: JsonObject = {"value": mean.mean, "low": low, "high": high, "covers_seeds": mean.covers_seeds}
            rows.append({"table": "mean", "group": group.label, "run": group.name, "metric": name, **estimate})
    for difference in comparison.differences:
        low, high = difference.interval
        estimate = {"value": difference.difference, "low": low, "high": high, "covers_seeds": difference.covers_seeds}
        pair: JsonObject = {"group": difference.group, "against": difference.against, "verdict": difference.verdict}
        rows.append({"table": "difference", "metric": difference.metric, **pair, **estimate})
    rows += [
        {"table": "run", "group": group.label, "run": run.run, "seed": run.seed, "metric": name, "value": rate}
        for group in comparison.groups
        for run in group.runs
        for name, rate in run.rates.items()
    ]
    rows += [
        {"table": "setting", "group": label, "setting": key, "setting_value": value}
        for key, values in comparison.settings.items()
        for label, value in values.items()
    ]
    return rows


def format_comparison_csv(comparison: Comparison) -> str:
    """Return every table in one long format, whose column `table` names the kind of each row."""
    return format_csv(CSV_COLUMNS, [row | {"split": comparison.split} for row in _list_csv_rows(comparison)])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?! )", r"\\\g<0>", " ".join(text.split()))


def _format_markdown_table(table: Table) -> str:
    alignments = ["---" if index < table.text_column_count else "---:" for index in range(len(table.columns))]
    header, *body = [[_escape_markdown(cell) for cell in row] for row in (table.columns, *table.rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, alignments, *body)]
    return "\n".join([f"## {table.title}", "", *lines])


def format_comparison_markdown(comparison: Comparison) -> str:
    sentences = [*list_conclusions(comparison), *list_notes(comparison)]
    bullet_list = "\n".join(f"- {_escape_markdown(sentence)}" for sentence in sentences)
    tables = map(_format_markdown_table, build_tables(comparison))
    return "\n\n".join([MARKDOWN_HEADER, *tables, "## Conclusions and notes", bullet_list]) + "\n"
