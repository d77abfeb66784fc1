"""`tinychess package`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.output import print_json, print_table

if TYPE_CHECKING:
    from tinychess.api.package import PackageResult


def print_entry(result: "PackageResult") -> None:
    from tinychess.evaluation.figures import parse_score
    from tinychess.reports.tables import build_score_table

    table = build_score_table(parse_score(result["score"]))
    print_table(table.columns, table.rows)
    print("", *result["findings"], f"Entry: {result['entry']} ({result['params']:,} parameters)", sep="\n")


def package(
    run: Annotated[Path, Argument(help="A run's directory.")],
    out: Annotated[Path | None, Option(help="The entry's directory. [default: submissions/RUN]")] = None,
    author: options.Author = None,
    description: Annotated[
        str | None, Option(help="Your custom model in your own words, for the card. [default: the preset's]")
    ] = None,
    data: Annotated[
        list[str] | None, Option(help="Real games whose test split gives the human rows. [default: the run's own]")
    ] = None,
    no_human_suites: Annotated[bool, Option("--no-human-suites", help="Omit the card's human rows.")] = False,
    force: Annotated[bool, Option("--force", help="Replace an existing entry; other files stay.")] = False,
    positions: Annotated[
        int | None,
        Option(min=1, help="Test positions per suite, for the card. [default: 5,000; fewer for a large model]"),
    ] = None,
    device: options.Device = "auto",
    trust_remote_code: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Write a run as a self-contained leaderboard entry, with a model card."""
    from tinychess.api import package as api

    result = api.package(
        run,
        out=out,
        author=author,
        description=description,
        data=data,
        human_suites=not no_human_suites,
        force=force,
        positions=positions,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        print_json(result)
    else:
        print_entry(result)
