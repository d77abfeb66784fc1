"""The HTML page of an evaluation, and what other pages share. No page has a script or loads an external resource."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest

import chess.svg
from jinja2 import Environment, PackageLoader, StrictUndefined

from tinychess.evaluation.figures import RuleFigures, SuiteFigures
from tinychess.evaluation.ranking import Ranking
from tinychess.evaluation.results import Mistake, ModelResult
from tinychess.reports.drawing import Bar, BoardDiagram, LineChart, Series, build_board_diagram, build_line_chart
from tinychess.reports.rankings import LEAD_CAVEAT, build_ranking_table, format_mistake
from tinychess.reports.tables import Table, build_detail_tables, build_score_table, format_rate, list_model_notes
from tinychess.serve.address import format_inspection_url

_MAX_DIAGRAM_COUNT = 12  # for each model
_MAX_EXAMPLE_COUNT = 200  # for each model, those with a diagram included
COLOR_COUNT = 6  # the CSS classes c0 to c5
_MIN_PLOTTED_POSITION_COUNT = 20  # in a range of plies


@dataclass(frozen=True, kw_only=True)
class _SummaryCard:
    suite_name: str
    rate: str
    interval: str
    metric_name: str
    counts: str


@dataclass(frozen=True)
class _MistakeExample:
    model_name: str
    suite_name: str
    mistake: Mistake

    @property
    def diagram(self) -> BoardDiagram:
        return build_board_diagram(self.mistake.game, self.mistake.move, self.mistake.fen)

    @property
    def url(self) -> str:
        return format_inspection_url(format_mistake(self.model_name, self.suite_name, self.mistake))


@dataclass(frozen=True, kw_only=True)
class _ModelSection:
    name: str
    notes: list[str]
    cards: list[_SummaryCard]
    score_table: Table
    ply_chart: LineChart | None
    rule_bars: list[Bar]
    examples: list[_MistakeExample]
    listed_examples: list[_MistakeExample]  # further ones, without a diagram
    serve_command: str
    illegal_count: int
    detail_tables: list[Table]
    suites: dict[str, SuiteFigures]


@cache
def get_environment() -> Environment:
    loader = PackageLoader("tinychess.reports")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def _build_ply_chart(result: ModelResult) -> LineChart | None:
    all_series: list[Series] = []
    for name, score in result.scores.items():
        if not score.by_ply or score.summary.rules or score.summary.move_match or score.summary.is_official:
            continue
        large_ranges = [each for each in score.by_ply if each.legality.position_count >= _MIN_PLOTTED_POSITION_COUNT]
        points = []
        error_bars = []
        for ply_range in large_ranges or score.by_ply:
            first_try = ply_range.legality.first_try
            assert first_try.rate is not None and first_try.interval is not None  # no range is empty
            low, high = first_try.interval
            points.append((ply_range.mean_ply, 100 * first_try.rate))
            error_bars.append((100 * low, 100 * high))
        all_series.append(Series(name, points, f"c{len(all_series) % COLOR_COUNT}", error_bars))
    return build_line_chart(all_series, "plies played", "legal at first try (%)")


def _build_rule_bars(rules: Mapping[str, RuleFigures]) -> list[Bar]:
    """Return the rate of each rule's forbidden move, scaled so that the largest upper bound is 100."""
    rates = [figures.forbidden for figures in rules.values() if figures.forbidden]
    unit = max((rate.interval[1] for rate in rates if rate.interval), default=1) / 100
    bars = []
    for rule, figures in rules.items():
        forbidden = figures.forbidden
        if forbidden is None or forbidden.rate is None or forbidden.interval is None:
            continue
        low, high = forbidden.interval
        text = f"{forbidden.count} of {figures.legality.position_count}"
        bars.append(Bar(label=rule, length=forbidden.rate / unit, text=text, error_bar=(low / unit, high / unit)))
    return bars


def _select_examples(result: ModelResult) -> list[_MistakeExample]:
    """Select failed first attempts in distinct positions, round-robin over suites and mistake classes."""
    groups: dict[tuple[str, str], dict[tuple[str | None, str], _MistakeExample]] = defaultdict(dict)
    for suite_name, score in result.scores.items():
        for mistake in score.mistakes:
            if mistake.attempt == 1:
                example = _MistakeExample(result.model, suite_name, mistake)
                groups[suite_name, mistake.mistake_class].setdefault((mistake.fen, mistake.game), example)
    interleaved = chain.from_iterable(zip_longest(*(group.values() for group in groups.values())))
    return [example for example in interleaved if example][:_MAX_EXAMPLE_COUNT]


def build_card(suite_name: str, figures: SuiteFigures) -> _SummaryCard:
    rate = figures.legality.first_try
    metric_name = "legal at first try"
    total_count = figures.legality.position_count
    if figures.move_match:
        rate = figures.move_match.overall.best_legal
        metric_name = "best legal move matched"
    elif figures.puzzles:
        rate = figures.puzzles.overall.solved
        metric_name = "solved"
        total_count = figures.puzzles.overall.puzzle_count
    rate_text, _, interval_text = format_rate(rate).partition(" ")
    counts = f"{rate.count:,} of {total_count:,}"
    if figures.is_official:
        counts += f", {figures.distinct_position_count} distinct"
    return _SummaryCard(
        suite_name=suite_name,
        rate=rate_text,
        interval=interval_text,
        metric_name=metric_name,
        counts=counts,
    )


def _format_serve_command(model_name: str) -> str:
    return shlex.join(["tinychess", "serve", f"./{model_name}" if model_name.startswith("-") else model_name])


def _build_section(result: ModelResult) -> _ModelSection:
    suites = result.summaries
    examples = _select_examples(result)
    return _ModelSection(
        name=result.model,
        notes=list_model_notes(result),
        cards=[build_card(name, figures) for name, figures in suites.items()],
        score_table=build_score_table(suites),
        ply_chart=_build_ply_chart(result),
        rule_bars=_build_rule_bars(next((figures.rules for figures in suites.values() if figures.rules), {})),
        examples=examples[:_MAX_DIAGRAM_COUNT],
        listed_examples=examples[_MAX_DIAGRAM_COUNT:],
        serve_command=_format_serve_command(result.model),
        illegal_count=sum(sum(figures.illegal_counts.values()) for figures in suites.values()),
        detail_tables=build_detail_tables(suites),
        suites=suites,
    )


def render_evaluation_page(ranking: Ranking) -> str:
    is_comparison = ranking.model_count > 1
    template = get_environment().get_template("evaluation.html.jinja")
    return template.render(
        title="Evaluation" if is_comparison else f"Evaluation of {ranking.scored[0].model}",
        ranking_table=build_ranking_table(ranking) if is_comparison else None,
        lead_caveat=LEAD_CAVEAT,
        failures=ranking.failed,
        sections=[_build_section(result) for result in ranking.scored],
        pieces=chess.svg.PIECES.values(),
    )
