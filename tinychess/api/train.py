"""Training one recipe, with one seed or several."""

import re
import time as clock
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from tinychess.artifacts import runs
from tinychess.artifacts.applicability import refuse_settings, require_effective
from tinychess.artifacts.directories import is_own_record, require_own_directory
from tinychess.artifacts.limits import MAX_BRANCHES, MAX_PARAMETERS, MAX_VALUES
from tinychess.artifacts.presets import add_inherited_values, merge_preset_files, read_preset_files
from tinychess.artifacts.recipe import Recipe, apply_recipe_changes, parse_recipe
from tinychess.artifacts.records import Row, RunRecord, StopReason
from tinychess.artifacts.resolution import require_effective_preset, resolve_resumed_recipe
from tinychess.errors import ConfigError, DivergedError
from tinychess.games.settings import DataSettings
from tinychess.sweep.parent import read_parent
from tinychess.training.job import TrainingJob
from tinychess.training.progress import ProgressReport, ValidationReport
from tinychess.training.tracking import track_run
from tinychess.utils.config import flatten_table, parse_count, require, require_at_most
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import to_json_object
from tinychess.utils.time_limits import limit_reading_time

if TYPE_CHECKING:
    from tinychess.games.corpus import Corpus
    from tinychess.games.import_statistics import ImportProgressCallback

MAX_SEEDS = 100

Sources = str | Path | Sequence[str | Path] | None
Settings = Mapping[str, JsonValue]


class TrainResult(TypedDict):
    """The run's directory, and its `RunRecord` as a dictionary."""

    run: str
    recipe: JsonObject
    params: int
    data: JsonObject | None
    ancestors: list[JsonObject] | None
    code: JsonObject
    machine: JsonObject
    stop_reason: StopReason
    step: int
    moves: int
    tokens: int
    seconds: float
    step_seconds: float
    progress: float
    moves_per_second: float
    validation: Row | None
    pre_anneal: NotRequired[Row]
    branches: NotRequired[list["TrainResult"]]
    seeds: NotRequired[list["TrainResult"]]


@dataclass(frozen=True)
class _Request:
    """The arguments that decide a run's recipe. `settings` and `flags` have dotted keys."""

    preset: str | Path
    settings: Settings
    flags: Settings
    source_names: list[str]
    branches: Sequence[int]


@dataclass(frozen=True)
class _RunPlan:
    directory: Path
    recipe: Recipe
    data_fingerprint: str | None  # of the corpus that a resumed run started with


def _list_source_names(data: Sources) -> list[str]:
    sources = [data] if isinstance(data, str | Path) else data or []
    return [str(source) for source in sources]


def _has_dataset(source_names: list[str]) -> bool:
    from tinychess.games.corpus import is_corpus

    return not all(name == "-" or Path(name).is_file() or is_corpus(Path(name)) for name in source_names)


def open_data(
    data: Sources,
    settings: DataSettings,
    progress: "ImportProgressCallback | None" = None,
    *,
    resume_fingerprint: str | None = None,
) -> "Corpus | None":
    source_names = _list_source_names(data)
    if not source_names:
        return None
    from tinychess.games.sources import open_games

    # A preset's subset and split describe its own data set, and do not apply to the user's files.
    has_dataset = _has_dataset(source_names)
    corpus = open_games(
        source_names,
        settings.filters,
        subset=settings.subset if has_dataset else None,
        split=settings.split if has_dataset else None,
        column=settings.column,
        progress=progress,
        resume_fingerprint=resume_fingerprint,
    )
    if settings.labelled:
        from tinychess.api.label import label_from_sources

        label_from_sources(corpus, source_names)
    return corpus


def parse_cap(max_params: str | float) -> int:
    """Return a count, or 0 for `none`."""
    return 0 if str(max_params).lower() in ("0", "none") else parse_count(max_params)


def _merge_flags(settings: Settings | None, flags: Settings) -> JsonObject:
    return flatten_table(settings or {}) | {key: value for key, value in flags.items() if value is not None}


def _read_preset_table(preset: str | Path, changes: Settings, needs_parent: bool) -> JsonObject:
    preset_files = read_preset_files(preset)
    table = merge_preset_files(preset_files)
    if not needs_parent or not any(file.inherited_keys for file in preset_files):
        return table
    init = changes.get("init", table.get("init"))
    require(init, f"The {preset} preset adapts a trained model. Name one with --init, such as submissions/record.")
    parent_recipe = read_parent(str(init)).recipe
    if parent_recipe is None:
        raise ConfigError(f"--init {init} has no record of its settings, which the {preset} preset takes from it.")
    return merge_preset_files(add_inherited_values(preset_files, parent_recipe))


def build_recipe(
    preset: str | Path, settings: Settings | None, flags: Settings, *, needs_parent: bool = False
) -> Recipe:
    """Return `preset` changed by `settings`, and then by the `flags` that are not None. Both have dotted keys.

    Only with `needs_parent` does the preset's `inherit` read the recipe of `init`.
    """
    changes = _merge_flags(settings, flags)
    recipe = parse_recipe(apply_recipe_changes(_read_preset_table(preset, changes, needs_parent), changes))
    require(
        not recipe.max_params or recipe.parameter_count <= recipe.max_params,
        f"This model has {recipe.parameter_count:,} parameters, over the cap of {recipe.max_params:,}. "
        "`tinychess budget` lists shapes that fit; --max-params none lifts the cap.",
    )
    require_at_most("The model's parameter count", recipe.parameter_count, MAX_PARAMETERS)
    return recipe


def _require_applied_settings(request: _Request) -> None:
    """Refuse the settings that the command's other arguments would override or ignore."""
    settings = request.settings
    flags = request.flags
    reasons = {key: "a flag also sets it" for key, value in flags.items() if value not in (None, settings.get(key))}
    if request.branches:
        reasons |= {key: "--branches says how long to train" for key in settings if key.startswith("stop.")}
        reasons["schedule.warmup_fraction"] = "branches share one warm-up, which schedule.warmup_steps sets"
    if request.source_names and not _has_dataset(request.source_names):
        reasons |= dict.fromkeys(("data.subset", "data.split"), "--data names files or corpora, not a data set")
    refuse_settings(settings, reasons)


def _read_previous_record(directory: Path) -> RunRecord | None:
    is_resumable = is_own_record(directory / runs.RUN_RECORD, "run") and runs.has_checkpoint(directory)
    return runs.read_run_record(directory) if is_resumable else None


def _resolve_recipe(request: _Request, previous_record: RunRecord | None) -> Recipe:
    """Return the stored recipe if the command resumes it, and otherwise a new one in which every setting applies."""
    preset = request.preset
    settings = request.settings
    if previous_record:
        all_settings = _merge_flags(settings, request.flags)
        is_trunk = bool(request.branches)
        if recipe := resolve_resumed_recipe(preset, all_settings, previous_record.recipe, is_trunk=is_trunk):
            return recipe
    recipe = build_recipe(preset, settings, request.flags, needs_parent=True)
    require(recipe.init or not request.flags["partial_init"], "--partial-init has no effect without --init.")
    has_data = bool(request.source_names)
    require(has_data or request.flags["data.filters.player"] is None, "--player has no effect without --data.")
    require_effective(recipe, settings, has_data)
    require_effective_preset(preset, recipe, has_data, settings)
    _require_applied_settings(request)
    return recipe


def _plan_run(request: _Request, directory: Path) -> _RunPlan:
    has_branches = bool(request.branches)
    previous_record = _read_previous_record(directory / runs.TRUNK_DIRECTORY if has_branches else directory)
    recipe = _resolve_recipe(request, previous_record)
    if has_branches:
        require_own_directory(directory, runs.BRANCHES_RECORD, "set of branches")
    else:
        require(
            request.source_names or not recipe.stop.epochs,
            "Generated games have no epochs. Give --data, or else --time or --steps.",
        )
        require_own_directory(directory, runs.RUN_RECORD, "run")
    previous_data = previous_record.data if previous_record else None
    return _RunPlan(directory, recipe, previous_data.fingerprint if previous_data else None)


def _require_seeds_directory(directory: Path) -> None:
    """Only subdirectories are written, so a set of seeds may also hold the user's reports."""
    require(directory.is_dir() or not directory.exists(), f"{directory} is a file. Choose another --out.")
    require(not runs.is_run(directory), f"{directory} holds a single run, not a set of seeds. Choose another --out.")
    names = [path.name for path in directory.glob("*") if not path.name.startswith(".")]
    require(
        not names or any(re.fullmatch(r"seed-[0-9]+", name) for name in names),
        f"{directory} is not empty and is not a set of seeds. Choose another --out.",
    )


def _plan_seed_runs(request: _Request, directory: Path, seed_count: int) -> list[_RunPlan]:
    """Plan `seed_count` runs with consecutive seeds, from the one that the command or its preset gives."""
    require(seed_count >= 1, f"--seeds must be at least 1, not {seed_count}.")
    require_at_most("--seeds", seed_count, MAX_SEEDS)
    _require_seeds_directory(directory)
    _require_applied_settings(request)
    first_seed = build_recipe(request.preset, request.settings, request.flags).seed
    settings = {key: value for key, value in request.settings.items() if key != "seed"}
    return [
        _plan_run(
            replace(request, settings=settings, flags={**request.flags, "seed": seed}), directory / f"seed-{seed}"
        )
        for seed in range(first_seed, first_seed + seed_count)
    ]


def _train_seeds(plans: list[_RunPlan], train_run: Callable[[_RunPlan, float], TrainResult]) -> TrainResult:
    """A seed that diverges does not stop the later ones, which could otherwise never be trained."""
    from tinychess.training.initialization import build_objective

    if plans[0].recipe.stop.seconds:
        build_objective(plans[0].recipe)  # imports the model's libraries, so that the first run has no less time
    results = []
    errors = []
    for plan in plans:
        try:
            results.append(train_run(plan, clock.monotonic()))
        except DivergedError as error:
            errors.append(error)
    if errors:
        raise DivergedError(f"{len(errors)} of {len(plans)} seeds diverged. {errors[0]}")
    result = results[0].copy()
    result["seeds"] = results
    return result


def _build_result(directory: Path, record: RunRecord) -> TrainResult:
    return cast(TrainResult, {"run": str(directory), **to_json_object(record)})


def _run_job(job: TrainingJob, branches: Sequence[int]) -> TrainResult:
    from tinychess.training.branches import train_branches
    from tinychess.training.session import run_training

    if not branches:
        return _build_result(job.directory, run_training(job))
    branch_results = [_build_result(directory, record) for directory, record in train_branches(job, branches).items()]
    result = branch_results[-1].copy()
    result["branches"] = branch_results
    return result


def train(
    preset: str | Path,
    *,
    out: str | Path | None = None,
    data: Sources = None,
    player: str | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    init: str | Path | None = None,
    partial_init: bool = False,
    max_params: str | float | None = None,
    settings: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = False,
    branches: Sequence[int] = (),
    wandb: str | None = None,
    on_reading: "ImportProgressCallback | None" = None,
    on_run_start: Callable[[Path], None] = lambda directory: None,
    on_progress: Callable[[Row], None] = lambda row: None,
    on_validation: Callable[[Row], None] = lambda row: None,
) -> TrainResult:
    """Train a preset in the directory `out`, or resume the run there, and return the run's record.

    `settings` changes any key of the preset, as in `{"model.width": 64}`. `branches` are budgets in steps that share
    one trunk; the record is then the longest one's, with all of them under `branches`. `seeds` is a number of runs,
    each in `out/seed-N` and with the whole of `time`; the record is then the first one's, with all under `seeds`.
    With `partial_init`, the model that `init` names may have other tokens, heads or depth. With `player`, only that
    person's moves are learned.
    """
    start_time = clock.monotonic()
    flags: JsonObject = {
        "data.filters.player": player,
        "stop.time": time,
        "stop.steps": steps,
        "stop.epochs": epochs,
        "seed": seed,
        "init": None if init is None else str(init),
        "partial_init": partial_init or None,
        "max_params": None if max_params is None else parse_cap(max_params),
    }
    directory = Path(out) if out else Path("runs") / Path(preset).resolve().stem
    require_at_most("The number of --branches", len(branches), MAX_BRANCHES)
    require_at_most("A budget in --branches", max(branches, default=None), MAX_VALUES["stop.steps"])
    require(not (branches and (time or steps or epochs)), "--branches says how long to train; give no other limit.")
    request = _Request(preset, flatten_table(settings or {}), flags, _list_source_names(data or None), branches)
    # Every run is checked before --data is read, which can take minutes.
    plans = [_plan_run(request, directory)] if seeds is None else _plan_seed_runs(request, directory, seeds)
    recipe = plans[0].recipe
    if seeds is None:
        on_reading = limit_reading_time(on_reading, start_time, recipe.stop.seconds)
    corpus = open_data(data, recipe.data, on_reading, resume_fingerprint=plans[0].data_fingerprint)

    from tinychess.evaluation.validation import create_scorer

    def train_run(plan: _RunPlan, run_start_time: float) -> TrainResult:
        on_run_start(plan.directory)
        with track_run(wandb, plan.directory, plan.recipe.to_table()) as log_row:

            def report_progress(report: ProgressReport) -> None:
                log_row(report.to_row())
                on_progress(report.to_row())

            def report_validation(report: ValidationReport) -> None:
                log_row(report.to_row())
                on_validation(report.to_row())

            job = TrainingJob(
                recipe=plan.recipe,
                corpus=corpus,
                directory=plan.directory,
                device=device,
                precision=precision,
                compile=compile,
                start_time=run_start_time,
                create_scorer=create_scorer,
                on_progress=report_progress,
                on_validation=report_validation,
            )
            return _run_job(job, branches)

    return train_run(plans[0], start_time) if seeds is None else _train_seeds(plans, train_run)
