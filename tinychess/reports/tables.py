"""Results as rows of text, for the terminal, the model card and the HTML report. It imports neither numpy nor torch."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tinychess.evaluation.figures import (
    GameEndPredictions,
    GameResults,
    Legality,
    Mean,
    MoveMatchFigures,
    PuzzleFigures,
    PuzzleGroup,
    Rate,
    RuleFigures,
    SuiteFigures,
)
from tinychess.evaluation.results import ModelResult

_LEGALITY_COLUMNS = ["positions", "legal", "first try (95%)", "legal", "with retries (95%)"]


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    text_column_count: int = 1  # the leading columns that hold text, and are left-aligned


def format_percent(fraction: float | None) -> str:
    """A fraction below 1 is never rounded up to 100, which would hide a mistake."""
    if fraction is None:
        return "-"
    return f"{min(100 * fraction, 99.99) if fraction < 1 else 100:.2f}"


def format_rate(rate: Rate) -> str:
    """Format a rate and its interval as `99.85% (99.71-99.92)`."""
    if rate.interval is None:
        return "-"
    low, high = rate.interval
    return f"{format_percent(rate.rate)}% ({format_percent(low)}-{format_percent(high)})"


def _format_mean(mean: Mean, precision: int) -> str:
    if mean.value is None or not math.isfinite(mean.value):
        return "-"
    if mean.interval is None:
        return f"{mean.value:.{precision}f}"
    low, high = mean.interval
    return f"{mean.value:.{precision}f} ({low:.{precision}f}-{high:.{precision}f})"


def _format_rate_cells(rate: Rate | None) -> list[str]:
    return [f"{rate.count:,}", format_rate(rate)] if rate else ["", ""]


def _format_legality_cells(legality: Legality) -> list[str]:
    first_try_cells = _format_rate_cells(legality.first_try)
    return [f"{legality.position_count:,}", *first_try_cells, *_format_rate_cells(legality.with_retry)]


def _build_score_rows(name: str, figures: SuiteFigures) -> list[list[str]]:
    label = f"{name} (in SAN)" if figures.notation == "san" else name
    if figures.is_official:
        label += f" ({figures.distinct_position_count} distinct positions)"
    if figures.puzzles:
        puzzles = figures.puzzles.overall
        legality = figures.legality
        return [
            [f"{label}, solved", f"{puzzles.puzzle_count:,}", *_format_rate_cells(puzzles.solved), "", ""],
            [f"{label}, legal", f"{legality.position_count:,}", *_format_rate_cells(legality.first_try), "", ""],
        ]
    if figures.move_match:
        match = figures.move_match.overall
        return [
            [f"{label}, {kind}", f"{figures.legality.position_count:,}", *_format_rate_cells(rate), "", ""]
            for kind, rate in (("first answer", match.first_answer), ("best legal move", match.best_legal))
        ]
    rows = [[label, *_format_legality_cells(figures.legality)]]
    if figures.by_color and not figures.game_results:
        for color, legality in figures.by_color.items():
            rows.append([f"{label}, as {color.title()}", *_format_legality_cells(legality)])
    return rows


def build_score_table(suites: Mapping[str, SuiteFigures]) -> Table:
    """Return a row for each suite and colour, and for both kinds of move match."""
    rows = [row for name, figures in suites.items() for row in _build_score_rows(name, figures)]
    return Table("Score", ["suite", "positions", "right", "first try (95%)", "right", "with retries (95%)"], rows)


def _build_rule_tables(rules: Mapping[str, RuleFigures]) -> list[Table]:
    """Return each rule's own moves, and then the legality of any move in its positions."""
    forbidding_rows = []
    allowing_rows = []
    legality_rows = []
    for rule, figures in rules.items():
        legality = figures.legality
        label_cells = [rule, f"{legality.position_count:,}"]
        if figures.forbidden:
            other_count = legality.position_count - legality.first_try.count - figures.forbidden.count
            forbidding_rows.append([*label_cells, *_format_rate_cells(figures.forbidden), f"{other_count:,}"])
        if figures.probability:
            probability_cell = _format_mean(figures.probability, 3)
            allowing_rows.append([*label_cells, *_format_rate_cells(figures.offered), probability_cell])
        legality_rows.append([rule, *_format_legality_cells(legality)])
    forbidding_columns = ["played it", "at first try (95%)", "other illegal moves"]
    allowing_columns = ["offered", "gives it probability (95%)", "mean probability"]
    tables = [
        Table("Rules that forbid a move", ["rule", "positions", *forbidding_columns], forbidding_rows),
        Table("Rules that allow a move", ["rule", "positions", *allowing_columns], allowing_rows),
        Table("Legality of any move in each rule's positions", ["rule", *_LEGALITY_COLUMNS], legality_rows),
    ]
    return [table for table in tables if table.rows]


def _build_move_match_table(figures: MoveMatchFigures) -> Table:
    groups = {"all": figures.overall}
    if figures.allie:
        groups["Allie protocol"] = figures.allie
    groups |= {f"rating {name}": match for name, match in figures.by_rating.items()}
    groups |= figures.by_phase
    rows = [
        [
            name,
            f"{match.legality.position_count:,}",
            format_rate(match.first_answer),
            format_rate(match.best_legal),
            _format_mean(match.negative_log_likelihood, 3),
            _format_mean(match.legal_probability, 4),
        ]
        for name, match in groups.items()
    ]
    columns = ["moves", "positions", "first answer", "top-1 (best legal)", "NLL (over legal)", "valid mass"]
    return Table("Move match", columns, rows)


def _build_game_end_table(predictions: GameEndPredictions, position_count: int) -> Table:
    rows = [
        ["at the end of a game", f"{predictions.final_position_count:,}", *_format_rate_cells(predictions.at_end)],
        ["before it", f"{position_count:,}", *_format_rate_cells(predictions.before_end)],
    ]
    return Table("Game end accuracy", ["says the game is over", "positions", "said", "share (95%)"], rows)


def _build_game_result_table(results: GameResults, game_count: int) -> Table:
    rates = {
        "won": results.wins,
        "drawn": results.draws,
        "lost": results.losses,
        "never needed a move played for it": results.clean_games,
    }
    rows = [[label, *_format_rate_cells(rate)] for label, rate in rates.items()]
    rows += [[f"ended by {termination}", f"{count:,}", ""] for termination, count in results.termination_counts.items()]
    return Table("Full games", [f"of {game_count:,} games", "games", "share (95%)"], rows)


def _format_puzzle_rating(group: PuzzleGroup) -> str:
    low, high = group.rating_interval
    if group.rating is None:
        return f"above {low:.0f}" if low is not None else f"below {high:.0f}"
    return f"{group.rating:.0f} ({'-inf' if low is None else round(low)} to {'inf' if high is None else round(high)})"


def _build_puzzle_tables(name: str, figures: PuzzleFigures) -> list[Table]:
    def build_table(title: str, first_column: str, groups: Mapping[str, PuzzleGroup]) -> Table:
        rows = [
            [label, f"{group.puzzle_count:,}", *_format_rate_cells(group.solved), _format_puzzle_rating(group)]
            for label, group in groups.items()
        ]
        return Table(title, [first_column, "puzzles", "solved", "share (95%)", "puzzle rating (95%)"], rows)

    puzzle_count = figures.overall.puzzle_count
    source = {0: "after their games' moves", puzzle_count: "from the FEN"}.get(
        figures.from_fen_count, f"{figures.from_fen_count:,} of them from the FEN"
    )
    tables = [
        build_table(f"{name} by rating, {source}", "rating", {"all": figures.overall} | figures.by_rating),
        build_table(f"{name} by theme", "theme", figures.by_theme),
    ]
    return [table for table in tables if table.rows]


def build_detail_tables(suites: Mapping[str, SuiteFigures]) -> list[Table]:
    """Return the figures that `build_score_table` omits."""
    all_figures = suites.values()
    tables = [table for figures in all_figures if figures.rules for table in _build_rule_tables(figures.rules)]
    tables += [_build_move_match_table(figures.move_match) for figures in all_figures if figures.move_match]
    for figures in all_figures:
        if figures.move_match and figures.move_match.game_ends:
            tables.append(_build_game_end_table(figures.move_match.game_ends, figures.legality.position_count))
    for figures in all_figures:
        if figures.game_results:
            tables.append(_build_game_result_table(figures.game_results, figures.game_count))
    for name, figures in suites.items():
        if figures.puzzles:
            tables += _build_puzzle_tables(name, figures.puzzles)
    illegal_rows = [
        [name, *(f"{count:,}" for count in figures.illegal_counts.values())]
        for name, figures in suites.items()
        if any(figures.illegal_counts.values())
    ]
    if illegal_rows:
        mistake_classes = next(iter(all_figures)).illegal_counts
        tables.append(Table("Illegal first tries", ["suite", *mistake_classes], illegal_rows))
    return tables


def list_model_notes(result: ModelResult) -> list[str]:
    """Return the sentences that precede one model's tables."""
    metadata = result.metadata
    notes = [f"{metadata.parameter_count:,} parameters."]
    if result.flags:
        notes.append(f"Flags: {', '.join(result.flags)}.")
    if batching := metadata.batching:
        mode = f"Batched, {batching.speedup}x as fast" if batching.is_used else f"Not batched: {batching.reason}"
        notes.append(f"Its own code ran, on transformers {metadata.transformers_version}. {mode}.")
    excluded_count = max(figures.excluded_game_count or 0 for figures in result.summaries.values())
    if excluded_count:
        notes.append(
            f"{excluded_count:,} games of --data were left out: it or an ancestor trained or was validated on them."
        )
    return notes
