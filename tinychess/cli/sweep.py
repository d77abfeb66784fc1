"""`tinychess sweep`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinychess.cli import options
from tinychess.cli.output import print_json, print_table
from tinychess.utils.config import parse_settings
from tinychess.utils.json_types import JsonObject

if TYPE_CHECKING:
    from tinychess.api.sweep import Listener, SweepResult
    from tinychess.cli.progress import ProgressBar
    from tinychess.reports.tables import Table
    from tinychess.reports.trials import TrialSummary


def _parse_trial(content: JsonObject) -> "TrialSummary":
    from tinychess.reports.trials import TrialSummary
    from tinychess.utils.records import from_json_object

    return from_json_object(TrialSummary, content, "A trial's summary")


def _create_listener(progress_bar: "ProgressBar") -> "Listener":
    from tinychess.api.sweep import Listener
    from tinychess.cli.progress import describe_scores
    from tinychess.reports.trials import format_estimate

    def print_trial(content: JsonObject) -> None:
        trial = _parse_trial(content)
        outcome = trial.failure or (describe_scores(trial.scores) if trial.scores else "no score")
        if trial.value is not None:
            outcome = f"objective {format_estimate(trial.value, trial.standard_error)}, {outcome}"
        progress_bar.print_note(f"trial {trial.number}, {trial.label}: {trial.state}; {outcome}")

    def print_winner(content: JsonObject) -> None:
        trial = _parse_trial(content)
        progress_bar.print_note(f"Training trial {trial.number} ({trial.label}) further.")

    return Listener(
        progressed=progress_bar.update,
        reading=progress_bar.show_reading,
        trial_ended=print_trial,
        winner_chosen=print_winner,
        validated=progress_bar.print_validation,
    )


def _print_titled_table(title: str, table: "Table") -> None:
    print(f"\n{title}:\n")
    print_table(table.columns, table.rows, text_column_count=table.text_column_count)


def _left_align_last_column(table: "Table") -> "Table":
    lines = [table.columns, *table.rows]
    width = max(len(line[-1]) for line in lines)
    columns, *rows = ([*line[:-1], line[-1].ljust(width)] for line in lines)
    return table._replace(columns=columns, rows=rows)


def _print_result(result: "SweepResult") -> None:
    from tinychess.evaluation.figures import parse_score
    from tinychess.reports import trials as reports
    from tinychess.reports.tables import build_score_table
    from tinychess.utils.records import from_json_object

    trials = [_parse_trial(content) for content in result["trials"]]
    table = reports.build_trial_score_table(trials, result["winner"])
    print_table(table.columns, table.rows, text_column_count=table.text_column_count)
    if len(result["finalists"]) > 1:
        finalists = [from_json_object(reports.Finalist, content, "A finalist") for content in result["finalists"]]
        title = "The finalists, on all the validation positions that each was scored on"
        _print_titled_table(title, reports.build_finalist_table(finalists, trials))
    title = "The winner, on test positions that took no part in choosing it"
    _print_titled_table(title, build_score_table(parse_score(result["score"])))
    if result["tokenizers"]:
        summaries = [from_json_object(reports.TokenizerSummary, each, "A tokenizer") for each in result["tokenizers"]]
        title = "The best trial of each tokenizer, on validation positions and before any long run"
        _print_titled_table(title, _left_align_last_column(reports.build_tokenizer_table(summaries, result["winner"])))
    print("", *result["findings"], f"Report: {result['report']}", sep="\n")
    if result["entry_kept"]:
        print("The added time gave no better model, so the previous winner stays.")
    if result["entry"]:
        print(f"Entry: {result['entry']} ({result['params']:,} parameters)")
    else:
        print(f"Run: {result['run']} ({result['params']:,} parameters)\nNo entry: {result['entry_obstacle']}.")


def sweep(
    space: Annotated[
        str | None,
        Argument(help="quick, tokenizers, gpu-hour, or your own TOML file. [default: quick; with --init, fine-tune]"),
    ] = None,
    data: options.Data = None,
    time: Annotated[
        str | None,
        Option(help="The sweep's total time. More of it, with the same --out, continues one. [default: the space's]"),
    ] = None,
    family: Annotated[str | None, Option(help="Search only this model family, such as board or transformer.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="Search only this tokenizer, such as square-pair, san or uci.")
    ] = None,
    params: Annotated[str | None, Option(help="Give every trial this many parameters, such as 600k.")] = None,
    init: Annotated[str | None, Option(help="Search a fine-tune of this run, entry or Hub model.")] = None,
    objective: Annotated[
        str | None,
        Option(
            help="Choose the winner for legality, human (likeness) or strength. [default: the space's, or balanced]"
        ),
    ] = None,
    seed: Annotated[int, Option(help="Determines the trials, their initial weights and the order of games.")] = 0,
    out: Annotated[
        Path | None, Option(help="The entry's directory; the study goes to OUT.sweep. [default: under submissions/]")
    ] = None,
    author: options.Author = None,
    max_params: options.Cap = None,
    settings: options.Settings = None,
    storage: Annotated[
        str | None, Option(envvar="TINYCHESS_STORAGE", help="A database URL, to share the study between machines.")
    ] = None,
    workers_per_gpu: Annotated[int, Option(help="Concurrent trials on each GPU.")] = 2,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Search for the best model, train it further, score it and package it. The same command resumes."""
    from tinychess.api import sweep as api
    from tinychess.cli.progress import ProgressBar

    with ProgressBar() as progress_bar:
        result = api.sweep(
            space,
            data=data,
            time=time,
            family=family,
            tokenizer=tokenizer,
            params=params,
            init=init,
            objective=objective,
            seed=seed,
            out=out,
            author=author,
            max_params=max_params,
            settings=parse_settings(settings or []),
            storage=storage,
            workers_per_gpu=workers_per_gpu,
            device=device,
            listener=_create_listener(progress_bar),
        )
    if as_json:
        print_json(result)
    else:
        _print_result(result)
