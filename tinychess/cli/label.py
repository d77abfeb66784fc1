"""`tinychess data label`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from tinychess.cli import options
from tinychess.cli.output import print_json, sanitize_text
from tinychess.utils.config import require

_ENGINE_PARAMETERS = ("engine", "depth", "playout_plies", "games", "time", "workers", "played_by", "trust_remote_code")


def _label_from_evaluations(context: Context, corpus: Path, sources: list[str], as_json: bool) -> None:
    for name in _ENGINE_PARAMETERS:
        source = context.get_parameter_source(name)
        require(not source or source.name == "DEFAULT", f"--{name.replace('_', '-')} has no effect with --evals.")

    from tinychess.api.label import label_from_evaluations
    from tinychess.cli.progress import ProgressBar

    with ProgressBar() as bar:
        summary = label_from_evaluations(corpus, sources, lambda count: bar.update(0, f"{count:,} games read"))
    if as_json:
        return print_json(asdict(summary))
    print(f"{corpus}: [%eval] comments label {summary.positions:,} positions of {summary.games:,} training games.")


def label(
    context: Context,
    corpus: Annotated[Path, Argument(help="A corpus from `tinychess data prepare`. Labels go to CORPUS.labels.")],
    engine: Annotated[str, Option(help="The name or path of a UCI engine.")] = "stockfish",
    depth: Annotated[int, Option(help="The depth of the search for the best move.")] = 6,
    playout_plies: Annotated[int, Option(help="Play a won game on for up to this many plies, towards mate.")] = 80,
    games: Annotated[str | None, Option(metavar="N", help="Label only the first N training games: 50k.")] = None,
    time: Annotated[str | None, Option(help="Stop after about this long: 90s, 20m, 1h30m.")] = None,
    workers: Annotated[int | None, Option(help="Engine processes.  [default: one a core]")] = None,
    played_by: Annotated[
        str | None, Option(metavar="PLAYER", help="Label games that `random` or a model plays on from the openings.")
    ] = None,
    trust_remote_code: options.Trust = False,
    evals: Annotated[
        list[str] | None, Option(metavar="FILE", help="Take the [%eval] comments of this PGN, and run no engine.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Label a corpus with an engine's best moves and scores. The same command continues where it stopped."""
    if evals:
        return _label_from_evaluations(context, corpus, evals, as_json)

    from tinychess.api import label as api
    from tinychess.cli.progress import ProgressBar

    with ProgressBar() as bar:

        def show_progress(progress: api.LabellingProgress) -> None:
            speed = progress.new_positions / progress.seconds
            text = f"{progress.labelled_games:,} games labelled, {speed:,.0f} positions/s"
            bar.update(progress.labelled_games / progress.planned_games, text)

        result = api.label_games(
            corpus,
            engine=engine,
            depth=depth,
            playout_plies=playout_plies,
            games=games,
            time=time,
            workers=workers,
            played_by=played_by,
            trust_remote_code=trust_remote_code,
            on_progress=show_progress,
        )
    if as_json:
        return print_json(asdict(result))
    print(
        f"{result.directory}: {result.labelled_games:,} of {result.planned_games:,} games are labelled by "
        f"{sanitize_text(result.engine)}. "
        f"This command added {result.new_positions:,} positions in {result.seconds:.0f} s."
    )
