"""`tinychess data`: prepare, show and export."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer import Argument, Option

from tinychess.cli.options import Json
from tinychess.cli.output import print_json, print_table, sanitize_text
from tinychess.games.filters import SPEEDS, TERMINATIONS, Filters, get_explicit_settings
from tinychess.games.import_statistics import ImportCounts, ImportProgressCallback, NothingKeptError
from tinychess.utils.config import parse_count
from tinychess.utils.json_types import JsonObject, JsonValue

if TYPE_CHECKING:
    from tinychess.games.games import Split
    from tinychess.games.manifest import Manifest

app = typer.Typer(help="Prepare, inspect and export real games.", rich_markup_mode=None)

Sources = Annotated[
    list[str],
    Argument(metavar="SOURCE...", help="Files, directories, corpora, Hub data sets, or - for standard input."),
]
Column = Annotated[str | None, Option(help="The column of moves in a table.")]
AllowTruncated = Annotated[bool, Option("--allow-truncated", help="Keep the complete games of a truncated archive.")]
Player = Annotated[str | None, Option(metavar="NAME", help="Only this person's games, and only their moves in them.")]
_BAR_WIDTH = 40
_VALIDATION_HELP = f"[default: a source corpus's, else {Filters.validation_share}]"
_TEST_HELP = f"[default: a source corpus's, else {Filters.test_share}]"
_SPLIT_BY_HELP = "Split by a hash of the moves or the id.  [default: a source corpus's, else moves]"


def _print_progress(counts: ImportCounts) -> None:
    print(f"\r{counts.read:,} games read, {counts.kept:,} kept", end="", file=sys.stderr)


@contextmanager
def show_reading_progress() -> Iterator[ImportProgressCallback | None]:
    """Yield a callback that shows the game counts on a terminal, or None without one. The line is erased on exit."""
    if not sys.stderr.isatty():
        yield None
        return
    try:
        yield _print_progress
    finally:
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def _parse_filter_flags(flags: Mapping[str, JsonValue]) -> JsonObject:
    """Return the filters that the command line sets."""
    settings: JsonObject = {}
    for name, value in flags.items():
        if isinstance(value, list | tuple):
            value = [part.strip() for item in value for part in item.split(",")] or None
        if value is not None and value is not False:
            settings[name] = parse_count(str(value)) if name == "first_games" else value
    return settings


def _print_reasons(template: str, counts_by_reason: dict[str, int], locations: dict[str, list[str]]) -> None:
    for reason, count in counts_by_reason.items():
        print(template.format(count=count, reason=reason))
        for location in locations[reason]:
            print(f"  {location}")


def _print_manifest(manifest: "Manifest") -> None:
    from tinychess.games.games import SPLITS

    counts = manifest.counts
    print(f"{counts.read:,} games read, {counts.kept:,} kept, with {manifest.sizes['moves']:,} plies.")
    _print_reasons("Skipped {count:,}: {reason}", counts.skipped, counts.locations)
    _print_reasons("Taken as unknown in {count:,}: {reason}", counts.unread, counts.locations)
    print("Splits: " + ", ".join(f"{manifest.sizes[split]:,} {split}" for split in SPLITS))
    for source in manifest.sources:
        if moved_count := source.games_moved_to_train:
            print(f"The new split settings moved {moved_count:,} held-out games of {source.name} into train.")
    print(f"Fingerprint: {manifest.fingerprint[:16]}; of the splits: {manifest.split_fingerprint[:16]}")


def _print_histogram(name: str, histogram: dict[str, int], game_count: int) -> None:
    max_count = max(histogram.values())
    rows = [
        [label, "#" * round(_BAR_WIDTH * count / max_count), f"{count:,}", f"{count / game_count:.1%}"]
        for label, count in histogram.items()
    ]
    print()
    print_table([name.replace("_", " "), "", "games", "share"], rows, text_column_count=2)


@app.command()
def prepare(
    context: typer.Context,
    sources: Sources,
    out: Annotated[Path, Option(help="The output directory of the corpus.")],
    append: Annotated[bool, Option("--append", help="Add to the corpus at --out, under its filters.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the corpus at --out.")] = False,
    subset: Annotated[str | None, Option(help="The subset of a data set.")] = None,
    split: Annotated[str | None, Option(help="The split of a data set.  [default: train]")] = None,
    column: Column = None,
    filters: Annotated[Path | None, Option(help="A TOML file of filters, or a preset's name or file.")] = None,
    player: Player = None,
    min_rating: Annotated[int | None, Option(help="Both players are rated at least this.")] = None,
    max_rating: Annotated[int | None, Option(help="Both players are rated at most this.")] = None,
    min_duration_seconds: Annotated[int | None, Option(help="Base + 40 x increment is at least this.")] = None,
    max_duration_seconds: Annotated[int | None, Option(help="Base + 40 x increment is at most this.")] = None,
    speeds: Annotated[list[str] | None, Option(help=f"Any of {', '.join(SPEEDS)}.")] = None,
    rated: Annotated[bool, Option("--rated", help="Only rated games.")] = False,
    terminations: Annotated[list[str] | None, Option(help=f"Any of {', '.join(TERMINATIONS)}.")] = None,
    known_result: Annotated[bool, Option("--known-result", help="Only won, lost and drawn games.")] = False,
    no_bots: Annotated[bool, Option("--no-bots", help="Skip games with a BOT.")] = False,
    min_plies: Annotated[int | None, Option(help="Skip shorter games.")] = None,
    max_plies: Annotated[int | None, Option(help="Skip longer games.")] = None,
    exclude_months: Annotated[list[str] | None, Option(help="Months or years to exclude: 2019-12,2022.")] = None,
    first_games: Annotated[str | None, Option(metavar="N", help="Stop when this many are kept: 250k.")] = None,
    keep_duplicates: Annotated[bool, Option("--keep-duplicates", help="Keep repeated ids and moves.")] = False,
    validation_share: Annotated[float | None, Option(help=_VALIDATION_HELP)] = None,
    test_share: Annotated[float | None, Option(help=_TEST_HELP)] = None,
    split_by: Annotated[str | None, Option(help=_SPLIT_BY_HELP)] = None,
    strict: Annotated[
        bool, Option("--strict", help="Stop at a variant, a set-up position or an invalid move.")
    ] = False,
    allow_truncated: AllowTruncated = False,
    workers: Annotated[int | None, Option(help="Parser threads.  [default: one per core, up to 8]")] = None,
    as_json: Json = False,
) -> None:
    """Replay, filter and split games into a corpus."""
    settings = _parse_filter_flags({name: context.params[name] for name in Filters.__dataclass_fields__})
    from tinychess.api.filter_file import read_filter_file

    filter_file = read_filter_file(filters) if filters else None
    # Imported after the settings are validated, because they load numba.
    from tinychess.api import data
    from tinychess.games.summary import build_manifest_report

    options = data.ReadOptions(column=column, strict=strict, allow_truncated=allow_truncated, workers=workers)
    try:
        with show_reading_progress() as progress:
            corpus = data.prepare(
                sources,
                out,
                settings or None,
                append=append,
                force=force,
                subset=subset,
                split=split,
                filter_file=filter_file,
                options=options,
                progress=progress,
            )
    except NothingKeptError as error:
        if as_json:
            print_json(error.counts.build_report())
        raise
    if as_json:
        print_json(build_manifest_report(corpus.manifest))
    else:
        _print_manifest(corpus.manifest)


@app.command()
def show(
    sources: Sources, column: Column = None, allow_truncated: AllowTruncated = False, as_json: Json = False
) -> None:
    """Print counts, and histograms of rating, length and time control."""
    from tinychess.api import data

    with show_reading_progress() as progress:
        description = data.describe_sources(sources, column=column, allow_truncated=allow_truncated, progress=progress)
    if as_json:
        print_json(description.build_report())
        return
    manifest = description.manifest
    _print_manifest(manifest)
    active_filters = [f"{name} = {value}" for name, value in get_explicit_settings(manifest.filters).items()]
    print(f"Filters: {sanitize_text(', '.join(active_filters)) or 'none'}")
    for name, histogram in description.histograms.items():
        _print_histogram(name, histogram, manifest.counts.kept)


@app.command()
def export(
    sources: Sources,
    out: Annotated[Path, Option(help="A .pgn, .parquet, .txt, .jsonl or .csv file; text may add .zst or .gz.")],
    split: Annotated[str | None, Option(help="Only train, validation or test.")] = None,
    notation: Annotated[str | None, Option(help="arena, san or uci.  [default: san in PGN, else arena]")] = None,
    column: Column = None,
    allow_truncated: AllowTruncated = False,
    force: Annotated[bool, Option("--force", help="Replace the file at --out.")] = False,
) -> None:
    """Write games as PGN, Parquet or the challenge's rows."""
    from tinychess.api import data

    with show_reading_progress() as progress:
        game_count = data.export_sources(
            sources,
            out,
            split=cast("Split | None", split),  # export_sources validates it
            notation=notation,
            column=column,
            allow_truncated=allow_truncated,
            force=force,
            progress=progress,
        )
    print(f"Wrote {game_count:,} games to {out}.")
