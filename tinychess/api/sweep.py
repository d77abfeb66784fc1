"""`sweep`: search, train the winner further, score it and package it."""

import glob
import time as clock
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast, get_args

from tinychess.api.train import Sources, open_data, parse_cap
from tinychess.artifacts.directories import require_own_directory
from tinychess.artifacts.limits import MAX_PARAMETERS
from tinychess.artifacts.recipe import parse_recipe, parse_stored_recipe
from tinychess.artifacts.runs import read_run_record
from tinychess.submission.destination import require_author, require_free_destination
from tinychess.sweep.applicability import require_effective_space
from tinychess.sweep.identity import (
    DATA_KEY,
    FINGERPRINT_LENGTH,
    ResolvedSweep,
    SweepRequest,
    build_complete_recipes,
    compute_name,
)
from tinychess.sweep.listener import Listener
from tinychess.sweep.parent import read_parent
from tinychess.sweep.plan import list_enqueued_trials
from tinychess.sweep.records import (
    DATABASE_FILE,
    REPORT_FILE,
    SWEEP_RECORD,
    SWEEP_SUFFIX,
    TRIALS_DIRECTORY,
    ObjectiveName,
    SweepOutcome,
    SweepRecord,
    Winner,
)
from tinychess.sweep.restriction import Restriction
from tinychess.sweep.space import Space, locate_space
from tinychess.sweep.state import SweepState, read_entry_hash, read_sweep_record
from tinychess.utils.config import build_unknown_name_error, flatten_table, parse_count, require, require_at_most
from tinychess.utils.files import lock_directory, remove_temporary_files
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import to_json_object
from tinychess.utils.time_limits import limit_reading_time

if TYPE_CHECKING:
    from tinychess.games.corpus import Corpus
    from tinychess.sweep.stages import Stages

__all__ = ["Listener", "sweep"]

MAX_WORKERS_PER_GPU = 32
_DEFAULT_SPACE = "quick"
_FINE_TUNING_SPACE = "fine-tune"
_DEFAULT_PARENT_DIRECTORY = Path("submissions")


class SweepResult(TypedDict):
    """A `SweepOutcome` as a dictionary, with the paths of the sweep's files."""

    entry: str | None  # None if the winner cannot be entered
    entry_obstacle: str | None  # why the arena cannot use the winner
    entry_kept: bool  # whether the time that was last added gave no better model
    run: str  # the winner's run
    params: int
    score: JsonObject
    findings: list[str]
    winner: int  # the number of a trial
    trials: list[JsonObject]
    finalists: list[JsonObject]  # the winner first
    tokenizers: list[JsonObject]  # each tokenizer's best trial in each family, the winner first
    study: str
    seconds: float
    winner_step_seconds: float
    folder: str  # the sweep's directory
    report: str


def _get_sweep_directory(entry_directory: Path) -> Path:
    require(entry_directory.name not in ("", ".."), "The entry needs a directory of its own. Choose another --out.")
    return entry_directory.with_name(entry_directory.name + SWEEP_SUFFIX)


def _require_valid_outputs(entry_directory: Path) -> None:
    directory = _get_sweep_directory(entry_directory)
    require_own_directory(directory, SWEEP_RECORD, "sweep")
    if not (directory / SWEEP_RECORD).is_file():
        require_free_destination(entry_directory)


def _find_stored_sweeps(request: SweepRequest, space_name: str, out: str | Path | None) -> list[ResolvedSweep]:
    """Return the stored sweeps that differ from `request` at most in their games, the latest first."""
    if out:
        directories = [_get_sweep_directory(Path(out))]
    else:
        pattern = f"chess-{glob.escape(space_name)}-{'[0-9a-f]' * 6}{SWEEP_SUFFIX}"
        directories = list(_DEFAULT_PARENT_DIRECTORY.glob(pattern))
        directories.sort(key=lambda directory: directory.lstat().st_mtime, reverse=True)
    records = filter(None, map(read_sweep_record, directories))
    return list(filter(None, map(request.resolve_stored_sweep, records)))


def _resolve_sweep(
    request: SweepRequest, stored_sweeps: list[ResolvedSweep], data: Sources, listener: Listener, start_time: float
) -> tuple[ResolvedSweep, "Corpus | None"]:
    """Open the games, and return the stored sweep that used them, or else a new one."""
    is_stdin = "-" in ([data] if isinstance(data, str | Path) else data or [])
    corpus = None

    def open_corpus(resolved: ResolvedSweep) -> str | None:
        """Return the fingerprint of the games."""
        nonlocal corpus
        if corpus is None or not is_stdin:  # standard input can be read only once
            settings = parse_recipe(resolved.space.candidates[0].base).data
            on_reading = limit_reading_time(listener.reading, start_time, resolved.limit_seconds)
            stored_fingerprint = cast(str | None, resolved.identity.get(DATA_KEY))
            corpus = open_data(data, settings, on_reading, resume_fingerprint=stored_fingerprint)
        return corpus.fingerprint[:FINGERPRINT_LENGTH] if corpus else None

    for stored_sweep in stored_sweeps:
        if open_corpus(stored_sweep) == stored_sweep.identity.get(DATA_KEY):
            return stored_sweep, corpus
    new_sweep = request.resolve_new_sweep()
    # A stored sweep is not checked: an earlier release may have accepted settings that are now refused.
    require_effective_space(new_sweep.space, locate_space(request.space_name), request.settings, has_data=bool(data))
    identity = new_sweep.identity | {DATA_KEY: open_corpus(new_sweep)}
    return replace(new_sweep, identity=identity), corpus


def _require_loadable_parent(space: Space, corpus: "Corpus | None", directory: Path) -> None:
    """Refuse weights that do not fit a candidate, which would otherwise fail in every trial."""
    from tinychess.training.initialization import initialize_model

    for candidate in space.candidates:
        initialize_model(parse_recipe(candidate.base), corpus, directory)


def _require_measurable_objective(objective: ObjectiveName, corpus: "Corpus | None", init: str | Path | None) -> None:
    from tinychess.artifacts.loading import resolve_model_directory
    from tinychess.artifacts.seen_games import SeenGames, read_seen_games
    from tinychess.sweep.scoring import ScoringInputs

    seen_games = SeenGames() if init is None else read_seen_games(resolve_model_directory(str(init)))
    ScoringInputs.from_corpus(corpus, seen_games.trained, objective).require_measurable()


def _require_same_storage(directory: Path, storage_url: str | None) -> None:
    """Trial numbers name directories, so a sweep cannot move to another study."""
    if (directory / TRIALS_DIRECTORY).is_dir():
        is_local = (directory / DATABASE_FILE).is_file()
        require(
            is_local or storage_url, f"{directory} has no {DATABASE_FILE}. Pass the --storage that it was started with."
        )
        require(not (is_local and storage_url), f"{directory} was started without --storage. Choose another --out.")


def _require_no_less_time(state: SweepState, limit_seconds: float) -> None:
    """A space with a `stop` accepts any --time until the winner's run has been planned."""
    is_planned = state.initial_limit_seconds or state.record.winner or state.record.extension
    require(
        state.record.outcome or not is_planned or limit_seconds >= state.limit_seconds,
        f"{state.directory} was stopped with --time {state.limit_seconds:g}s. Pass at least that, or another --out.",
    )


def _package_winner(stages: "Stages", winner: Winner, entry_directory: Path, author: str | None) -> SweepOutcome:
    """Score the winner, and package it in `entry_directory` if it can be entered. The outcome lists no trials."""
    from tinychess.api.package import package

    recipe = parse_stored_recipe(winner.recipe)
    is_own_entry = stages.state.has_written_entry(entry_directory)
    plan = stages.prepare_packaging(winner)
    packaged = None
    if recipe.is_enterable:
        packaged = package(
            plan.run_directory,
            out=entry_directory,
            author=author,
            data=plan.moved_corpus_path,
            force=is_own_entry,
            positions=plan.position_count,
            device=stages.device,
            deadline=plan.scoring_deadline,
            check_deadline=plan.check_deadline,
        )
    return SweepOutcome(
        entry=packaged["entry"] if packaged else None,
        entry_obstacle=recipe.entry_obstacle,
        parameter_count=recipe.parameter_count,
        score=packaged["score"] if packaged else stages.score_unpackaged_run(plan),
        findings=packaged["findings"] if packaged else [],
        winner_number=winner.trial.number,
        trials=[],
        finalists=winner.finalists,
        study_name=stages.study.study_name,
        seconds=0.0,
        winner_step_seconds=read_run_record(plan.run_directory).step_seconds if winner.has_long_run else 0.0,
    )


def _finish_winner(
    stages: "Stages", winner: Winner, start_time: float, entry_directory: Path, author: str | None
) -> None:
    """Train and package the winner, unless an earlier one is as good. Write the report, and store the outcome."""
    from tinychess.sweep.report import summarize_tokenizers, write_report
    from tinychess.sweep.study import list_finished_trials, summarize_trial

    state = stages.state
    extension = state.record.extension
    if extension is None or winner.run_path != extension.winner.run_path:
        stages.train_winner(winner, start_time)
        winner = stages.select_better_winner(winner)
        state.save_record(replace(state.record, winner=winner))
    is_kept = extension is not None and winner.run_path == extension.winner.run_path
    if extension and is_kept and read_entry_hash(entry_directory) == extension.checkpoint_sha256:
        outcome = extension.outcome
    else:
        outcome = _package_winner(stages, winner, entry_directory, author)
    outcome = replace(
        outcome,
        is_entry_kept=is_kept,
        trials=[summarize_trial(trial) for trial in list_finished_trials(stages.study)],
        tokenizers=summarize_tokenizers(stages.space, stages.study, winner.trial.number),
    )
    write_report(stages.space, stages.study, winner, outcome, state.directory)
    state.save_record(replace(state.record, outcome=replace(outcome, seconds=state.elapsed_seconds)))


def _build_result(record: SweepRecord, entry_directory: Path) -> SweepResult:
    assert record.outcome is not None and record.winner is not None
    directory = _get_sweep_directory(entry_directory)
    paths = {
        "entry": str(entry_directory) if record.outcome.entry else None,
        "run": str(directory / record.winner.run_path),
        "folder": str(directory),
        "report": str(directory / REPORT_FILE),
    }
    return cast(SweepResult, {**to_json_object(record.outcome), **paths})


def _build_restriction(
    family: str | None, tokenizer: str | None, params: str | float | None, init: str | Path | None, settings: JsonObject
) -> Restriction:
    parameter_count = None if params is None else parse_count(params)
    require_at_most("--params", parameter_count, MAX_PARAMETERS)
    require(init is None or params is None, "--params has no effect: --init determines the model. Remove --params.")
    for flag, value, key in (("--tokenizer", tokenizer, "tokenizer.name"), ("--init", init, "init")):
        is_repeated = value is not None and key in flatten_table(settings)
        require(not is_repeated, f"--set {key} and {flag} are one setting. Give one.")
    parent = None if init is None else read_parent(init)
    return Restriction(family=family, tokenizer=tokenizer, parameter_count=parameter_count, parent=parent)


def sweep(
    space: str | Path | None = None,
    *,
    data: Sources = None,
    time: str | float | None = None,
    family: str | None = None,
    tokenizer: str | None = None,
    params: str | float | None = None,
    init: str | Path | None = None,
    objective: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    author: str | None = None,
    max_params: str | float | None = None,
    settings: Mapping[str, JsonValue] | None = None,
    storage: str | None = None,
    workers_per_gpu: int = 2,
    device: str = "auto",
    listener: Listener | None = None,
) -> SweepResult:
    """Search `space`, train the winner further, and package it in `out`, all within `time`.

    `family` and `tokenizer` select among the space's candidates, and `params` gives every trial that many parameters.
    `init` names a run or an entry that every trial fine-tunes. `space` defaults to "quick", or "fine-tune" with `init`.
    `objective` is what the winner is best at: "balanced", "legality", "human" or "strength".

    The study, the runs and the report go to the directory `out` + ".sweep". The same call resumes a sweep that
    was stopped, and returns the result of one that finished. With the same `out` and a larger `time`, it continues
    until the sweep has used that time in all, and replaces the entry only with a better one.
    """
    start_time = clock.monotonic()
    listener = listener or Listener()
    settings = dict(settings or {})
    cap = None if max_params is None else parse_cap(max_params)
    require(cap is None or "max_params" not in settings, "--set max_params and --max-params are one setting. Give one.")
    if space is None:
        space = _DEFAULT_SPACE if init is None else _FINE_TUNING_SPACE
    require(space != _FINE_TUNING_SPACE or init is not None, f"The {_FINE_TUNING_SPACE} space needs --init RUN.")
    if objective is not None and objective not in get_args(ObjectiveName):
        raise build_unknown_name_error("objective", objective, get_args(ObjectiveName))
    require_author(author)
    require(workers_per_gpu > 0, f"--workers-per-gpu must be at least 1, not {workers_per_gpu}.")
    require_at_most("--workers-per-gpu", workers_per_gpu, MAX_WORKERS_PER_GPU)
    if storage:
        from tinychess.sweep.storage import parse_url

        parse_url(storage)
    if out:
        _require_valid_outputs(Path(out))

    request = SweepRequest(
        space_name=space,
        restriction=_build_restriction(family, tokenizer, params, init, settings),
        max_params=cap,
        settings=settings,
        seed=seed,
        time=time,
        objective=cast(ObjectiveName | None, objective),
        can_extend=bool(out),
    )
    space_name = Path(space).resolve().stem
    resolved, corpus = _resolve_sweep(
        request, _find_stored_sweeps(request, space_name, out), data, listener, start_time
    )
    limit_seconds = resolved.limit_seconds
    study_name = compute_name(space_name, resolved.identity)
    entry_directory = Path(out) if out else _DEFAULT_PARENT_DIRECTORY / study_name
    _require_valid_outputs(entry_directory)
    directory = _get_sweep_directory(entry_directory)
    if not (directory / SWEEP_RECORD).is_file():
        if init is not None:
            _require_loadable_parent(resolved.space, corpus, directory)
        if resolved.space.objective in ("human", "strength"):
            _require_measurable_objective(resolved.space.objective, corpus, init)

    with lock_directory(directory):
        state = SweepState(directory, resolved.identity, build_complete_recipes(resolved.space), start_time)
        _require_no_less_time(state, limit_seconds)
        if state.is_finished(entry_directory) and limit_seconds <= state.limit_seconds:
            return _build_result(state.record, entry_directory)
        require_free_destination(entry_directory, state.has_written_entry(entry_directory))
        _require_same_storage(directory, storage)
        remove_temporary_files(directory)

        from tinychess.sweep.stages import Stages
        from tinychess.sweep.storage import open_storage, translate_storage_errors
        from tinychess.sweep.study import enqueue_trials, open_study
        from tinychess.training.devices import select_device
        from tinychess.training.session import summarize_data

        # These two refuse a missing device and a corpus without training games, before any worker starts.
        select_device(device)
        summarize_data(corpus)
        if state.is_finished(entry_directory):
            state.begin_extension(limit_seconds)
        elif state.record.winner is None:
            state.record = replace(state.record, limit_seconds=limit_seconds)
        if not storage:
            state.save_record()  # before study.db exists, or a kill would leave a directory that is not recognised
        with translate_storage_errors(storage):
            study_storage = open_storage(storage, directory / DATABASE_FILE)
            study = open_study(study_storage, study_name)
            state.save_record()
            stages = Stages(
                space=resolved.space, corpus=corpus, study=study, state=state, device=device, listener=listener
            )
            if state.record.winner:  # its run was planned for the --time of an earlier command
                _finish_winner(stages, state.record.winner, start_time, entry_directory, author)
                if limit_seconds <= max(state.limit_seconds, state.record.seconds):
                    return _build_result(state.record, entry_directory)
                state.begin_extension(limit_seconds)
            enqueue_trials(study_storage, study, list_enqueued_trials(resolved.space, seed), state.record.machine_id)
            stages.run_search(storage, seed, workers_per_gpu)
            winner = stages.choose_winner()
            state.save_record(replace(state.record, winner=winner))
            _finish_winner(stages, winner, clock.monotonic(), entry_directory, author)
        return _build_result(state.record, entry_directory)
