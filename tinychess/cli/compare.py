"""`tinychess compare`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.data import show_reading_progress
from tinychess.cli.evaluate import print_titled_table, show_step, split_output_path
from tinychess.cli.output import print_json, sanitize_text
from tinychess.utils.config import require

if TYPE_CHECKING:
    from tinychess.comparison.results import Comparison


def _print_comparison(comparison: "Comparison", printed_flag: str | None) -> None:
    from tinychess.comparison import tables

    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)
    if printed_flag == "--json":
        print_json(comparison.as_json())
    elif printed_flag == "--markdown":
        print(tables.format_comparison_markdown(comparison), end="")
    elif printed_flag == "--csv":
        print(tables.format_comparison_csv(comparison), end="")
        for note in comparison.notes:
            print(sanitize_text(note), file=sys.stderr)
    else:
        for table in tables.build_tables(comparison):
            print_titled_table(table)
        for sentences in (tables.list_notes(comparison), tables.list_conclusions(comparison)):
            print("", *map(sanitize_text, sentences), sep="\n")


def compare(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="Runs, sweeps, or directories that hold them.", show_default=False)
    ],
    suite: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A suite of eval except official, `all`, or a TOML file. Repeat it or use commas. By default, the "
            "ranked suites and move-match.",
        ),
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The suite that decides the verdicts. [default: overall]")
    ] = None,
    baseline: Annotated[bool, Option("--baseline", help="Compare each group with the first only.")] = False,
    split: Annotated[
        str, Option(metavar="NAME", help="validation, to choose between recipes, or test, for a final report.")
    ] = "validation",
    positions: Annotated[str | None, Option(metavar="COUNT", help="Positions in each suite.")] = None,
    seed: Annotated[int | None, Option(help="Selects the positions of each suite.")] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="SOURCE", help="Real games, for human and move-match. [default: the runs' own corpus]"),
    ] = None,
    report: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Write an .html page, or .svg or .pdf figures. Repeatable.")
    ] = None,
    curve: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column of curves.csv or metrics.csv to plot. Repeat it or use commas."),
    ] = None,
    as_json: options.Json = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print the tables as CSV, or write them to the FILE.csv that follows.")
    ] = False,
    as_markdown: Annotated[
        bool, Option("--markdown", help="Print the tables as Markdown, or write them to the FILE.md that follows.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace output files that compare did not write.")] = False,
    trust_remote_code: options.Trust = False,
    device: options.Device = "auto",
) -> None:
    """Compare recipes over several seeds each, with intervals that cover seeds and positions."""
    run_names, csv_path = split_output_path(runs, "--csv", ".csv", is_given=as_csv)
    run_names, markdown_path = split_output_path(run_names, "--markdown", ".md", is_given=as_markdown)
    is_printed = {"--json": as_json, "--csv": as_csv and not csv_path, "--markdown": as_markdown and not markdown_path}
    printed_flags = [flag for flag, value in is_printed.items() if value]
    require(len(printed_flags) < 2, f"{' and '.join(printed_flags)} each print. Give --csv or --markdown a file.")

    from tinychess.api import compare as api

    with show_reading_progress() as on_reading:
        api.compare(
            run_names,
            suites=suite or (),
            metric=metric,
            baseline=baseline,
            split=split,
            positions=positions,
            seed=seed,
            data=data or (),
            report=report or (),
            curves=curve or (),
            csv=csv_path,
            markdown=markdown_path,
            force=force,
            trust_remote_code=trust_remote_code,
            device=device,
            on_step=show_step,
            on_reading=on_reading,
            on_result=lambda comparison: _print_comparison(comparison, next(iter(printed_flags), None)),
        )
