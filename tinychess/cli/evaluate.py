"""`tinychess eval` and `tinychess check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tinychess.cli.data import AllowTruncated, Json, Player, show_reading_progress
from tinychess.cli.options import Trust
from tinychess.cli.output import print_json, print_table, sanitize_text
from tinychess.errors import EntryError
from tinychess.evaluation.limits import MAX_POSITIONS
from tinychess.reports.outputs import OutputFlag, require_outputs_replaceable
from tinychess.utils.config import parse_count, parse_seconds, require, require_at_most
from tinychess.utils.files import write_text

if TYPE_CHECKING:
    from tinychess.evaluation.isolation import Limits
    from tinychess.evaluation.ranking import Ranking
    from tinychess.evaluation.results import EvaluationProgress
    from tinychess.reports.tables import Table

_LOG_INTERVAL_SECONDS = 10.0

TimeLimit = Annotated[str, Option(metavar="TIME", help="The timeout for one entry's own code.")]
MemoryLimit = Annotated[float, Option(metavar="GB", help="The memory limit for one entry's own code.")]
EntryPython = Annotated[
    str | None, Option(metavar="PYTHON", help="Run entries' own code in this Python, which has tinychess too.")
]


def _build_limits(time_limit: str, memory_gb: float, python: str | None) -> "Limits":
    from tinychess.evaluation.isolation import Limits

    return Limits(seconds=parse_seconds(time_limit), memory_gb=memory_gb, python=python or sys.executable)


def print_titled_table(table: "Table") -> None:
    print(f"\n{sanitize_text(table.title)}")
    columns = [sanitize_text(column) for column in table.columns]
    rows = [[sanitize_text(cell) for cell in row] for row in table.rows]
    print_table(columns, rows, text_column_count=table.text_column_count)


def _print_ranking(ranking: "Ranking", is_comparison: bool) -> None:
    from tinychess.reports.rankings import LEAD_CAVEAT, build_ranking_table
    from tinychess.reports.tables import build_detail_tables, build_score_table, list_model_notes

    for result in ranking.scored:
        print(sanitize_text(result.model))
        for note in list_model_notes(result):
            print(f"  {sanitize_text(note)}")
        print_titled_table(build_score_table(result.summaries))
        if is_comparison:
            print()
        else:
            for table in build_detail_tables(result.summaries):
                print_titled_table(table)
    if is_comparison and ranking.scored:
        print_titled_table(build_ranking_table(ranking))
        print(LEAD_CAVEAT)
    for failure in ranking.failed:
        print(sanitize_text(f"Not scored: {failure.model}: {failure.error}"))


def _format_output(ranking: "Ranking", flag: OutputFlag) -> str:
    from tinychess.reports.pages import render_evaluation_page
    from tinychess.reports.rankings import format_mistakes, format_ranking_csv

    formatters = {"--csv": format_ranking_csv, "--mistakes": format_mistakes, "--report": render_evaluation_page}
    return formatters[flag](ranking)


def split_output_path(arguments: list[str], flag: str, suffix: str, *, is_given: bool) -> tuple[list[str], Path | None]:
    """Return the other arguments and the file of `flag`. That file is optional, so typer parses it as an argument."""
    file_names = [name for name in arguments if is_given and name.lower().endswith(suffix) and not Path(name).is_dir()]
    require(len(file_names) < 2, f"{flag} writes one file, not {len(file_names)}.")
    return [name for name in arguments if name not in file_names], Path(file_names[0]) if file_names else None


def show_step(model: str, step: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{sanitize_text(f'{model[-50:]}: {step}')}", end="", file=sys.stderr, flush=True)


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class _ProgressPrinter:
    """Rewrites one line of a terminal. To a log or a notebook, it appends a line every _LOG_INTERVAL_SECONDS."""

    def __init__(self) -> None:
        self._logged_seconds: dict[str, float] = {}  # by model

    def print_progress(self, model: str, progress: "EvaluationProgress") -> None:
        text = f"{progress.suite}, {progress.fraction:.0%} of {progress.position_count:,} positions"
        if progress.remaining_seconds is not None:
            text += f", about {_format_duration(progress.remaining_seconds)} left"
        if sys.stderr.isatty():
            show_step(model, text)
        elif progress.seconds >= self._logged_seconds.get(model, 0) + _LOG_INTERVAL_SECONDS:
            self._logged_seconds[model] = progress.seconds
            print(sanitize_text(f"{model}: {text}"), file=sys.stderr, flush=True)


def evaluate(
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL...", help="Runs, entry directories or Hub names.", show_default=False)
    ] = None,
    org: Annotated[str | None, Option(metavar="NAME", help="Also score every entry of a Hub organisation.")] = None,
    suite: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="official, diverse, deep, in-check, human, both-colors, full-games, rules, move-match, puzzles, "
            "puzzles-fen, or a TOML file. Repeat it or use commas. By default, all that can run.",
        ),
    ] = None,
    positions: Annotated[
        str | None, Option(metavar="COUNT", help="Positions, or puzzles, in each suite except official.")
    ] = None,
    seed: Annotated[int | None, Option(help="Selects the positions of each suite except official.")] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="SOURCE", help="Real games, for human and move-match, or a Lichess puzzle CSV."),
    ] = None,
    player: Player = None,
    allow_truncated: AllowTruncated = False,
    as_json: Json = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print a row for each model, or write them to the FILE.csv that follows.")
    ] = False,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write one self-contained HTML page.")] = None,
    mistakes: Annotated[
        Path | None, Option(metavar="FILE", help="Write every illegal move with its game, as JSON lines.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace output files that eval did not write.")] = False,
    trust_remote_code: Trust = False,
    time_limit: TimeLimit = "30m",
    memory_limit: MemoryLimit = 8.0,
    entry_python: EntryPython = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
) -> None:
    """Score models as the arena does, and on positions that it never tries."""
    model_names, csv_path = split_output_path(models or [], "--csv", ".csv", is_given=as_csv)
    require(csv_path or not (as_csv and as_json), "--json and --csv both print. Give --csv a FILE.csv.")
    optional_paths: dict[OutputFlag, Path | None] = {"--csv": csv_path, "--mistakes": mistakes, "--report": report}
    output_paths = {flag: path for flag, path in optional_paths.items() if path}
    suite_names = [part.strip() for name_list in suite or [] for part in name_list.split(",")]
    input_names = [*model_names, *(data or []), *(name for name in suite_names if name.endswith(".toml"))]
    require_outputs_replaceable(output_paths, input_names, force=force)
    limits = _build_limits(time_limit, memory_limit, entry_python)
    position_count = None if positions is None else parse_count(positions)
    require_at_most("--positions", position_count, MAX_POSITIONS)

    from tinychess.api import evaluate as api

    with show_reading_progress() as on_reading:
        ranking = api.evaluate(
            model_names,
            organisation=org,
            suites=suite_names,
            positions=position_count,
            seed=seed,
            data=data or (),
            player=player,
            allow_truncated=allow_truncated,
            trust_remote_code=trust_remote_code,
            limits=limits,
            device=device,
            on_step=show_step,
            on_progress=_ProgressPrinter().print_progress,
            on_reading=on_reading,
        )
    is_comparison = bool(org) or ranking.model_count > 1
    if ranking.failed and not is_comparison:
        raise EntryError(sanitize_text(f"{ranking.failed[0].model}: {ranking.failed[0].error}"))
    try:
        if ranking.scored:
            for flag, path in output_paths.items():
                require_outputs_replaceable({flag: path}, input_names, force=force)  # it may have been created since
                write_text(path, _format_output(ranking, flag))
    finally:  # a failed write must not lose the scores
        if as_json:
            print_json(ranking.as_json() if is_comparison else ranking.scored[0].as_json())
        elif as_csv and not csv_path:
            print(_format_output(ranking, "--csv"), end="")
        else:
            _print_ranking(ranking, is_comparison)
    if not ranking.scored:
        raise EntryError("None of the models could be scored.")


def check(
    directory: Annotated[
        Path, Argument(metavar="DIRECTORY", help="An entry, a run, or a directory from `tinychess new`.")
    ],
    as_json: Json = False,
    trust_remote_code: Trust = False,
    time_limit: TimeLimit = "5m",
    memory_limit: MemoryLimit = 8.0,
    entry_python: EntryPython = None,
) -> None:
    """Find what the arena would refuse or misread in an entry, or what is damaged in a run."""
    limits = _build_limits(time_limit, memory_limit, entry_python)
    if not directory.is_dir():
        raise EntryError(f"{directory} is not a directory.")

    from tinychess.api.evaluate import check_directory
    from tinychess.submission.findings import is_code_not_run

    findings = check_directory(directory, trust_remote_code=trust_remote_code, limits=limits)
    error_count = sum(finding.severity == "error" for finding in findings)
    is_static_only = any(map(is_code_not_run, findings))
    if as_json:
        summary = {"folder": str(directory), "passed": not error_count, "static_only": is_static_only}
        print_json(summary | {"findings": [finding.to_json() for finding in findings]})
    else:
        for finding in findings:
            print(f"{finding.severity}: {sanitize_text(finding.problem)}\n  Fix: {sanitize_text(finding.fix)}")
        success_status = "passes the static checks" if is_static_only else "passes"
        status = "fails" if error_count else success_status
        print(f"{directory} {status}. Errors: {error_count}. Warnings: {len(findings) - error_count}.")
    if error_count:
        raise typer.Exit(1)
