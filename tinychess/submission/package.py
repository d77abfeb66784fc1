"""Writing a run as a leaderboard entry."""

from dataclasses import asdict
from pathlib import Path

from tinychess.artifacts import runs
from tinychess.artifacts.ancestry import build_stage, read_ancestors
from tinychess.artifacts.loading import Run
from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.records import ENTRY_FORMAT, DataRecord, EntryRecord, Stage
from tinychess.artifacts.seen_games import SeenGames
from tinychess.errors import EntryError
from tinychess.models.base import CHALLENGE_CAP
from tinychess.submission import card
from tinychess.submission.custom_files import build_training_files, list_custom_file_names
from tinychess.submission.destination import require_free_destination
from tinychess.submission.findings import Finding, select_errors
from tinychess.submission.model_files import build_code_files, list_model_file_names, write_model_files
from tinychess.submission.reproduction import format_recipe_files
from tinychess.submission.timed_check import check_by_deadline
from tinychess.utils.config import get_subtable
from tinychess.utils.files import atomic_directory_update, compute_file_sha256, write_text
from tinychess.utils.json_types import JsonObject
from tinychess.utils.source_files import read_matching_sources


def require_enterable(recipe: Recipe) -> None:
    if not recipe.is_enterable:
        raise EntryError(
            f"This {recipe.tokenizer.name} model cannot be an entry: {recipe.entry_obstacle}. "
            "Train with square-pair, piece-square or uci, or train the board family with san."
        )
    if 0 < recipe.max_params < recipe.parameter_count:
        raise EntryError(
            f"The model has {recipe.parameter_count:,} parameters, over the cap of {recipe.max_params:,}. "
            "`tinychess budget` lists shapes that fit."
        )


def _build_entry_record(
    run: Run, stages: list[Stage], weights_path: Path, test_data: DataRecord | None, score: JsonObject
) -> EntryRecord:
    """Build the run's record as of the packaged checkpoint, without the paths of the user's machine."""
    *ancestors, stage = stages
    assert stage.recipe and stage.totals
    return EntryRecord(
        recipe=stage.recipe,
        params=run.recipe.parameter_count,
        data=stage.data,
        ancestors=ancestors,
        code=run.record.code,
        machine=run.record.machine,
        **asdict(stage.totals),
        checkpoint_sha256=compute_file_sha256(run.checkpoint_path),
        weights_sha256=compute_file_sha256(weights_path),
        test_data=test_data,
        score=score,
    )


def _list_owned_names(directory: Path, recipe: Recipe, stages: list[Stage]) -> set[str]:
    """Return the files that the new entry writes, and those that the entry in `directory` wrote."""
    names = {runs.ENTRY_RECORD, runs.TRAINED_GAMES, runs.VALIDATION_GAMES, card.CARD_FILE}
    names |= list_model_file_names(recipe.tokenizer.name)
    names |= format_recipe_files(stages).keys()
    if old_record := runs.read_model_record(directory):
        names |= list_model_file_names(get_subtable(old_record.recipe, "tokenizer").get("name"))
        old_stages = [*(old_record.ancestors or []), Stage(name=directory.name, recipe=old_record.recipe)]
        names |= format_recipe_files(old_stages).keys()
        names |= list_custom_file_names(directory, old_record.recipe)
    return names


def _read_training_files(run: Run, code_files: dict[str, bytes]) -> dict[str, bytes]:
    """Read the run's own copy, which needs no trust because it is not run."""
    if run.recipe.training.code is None:
        return {}
    sources = read_matching_sources(run.directory / "training.py", run.recipe.training.code)
    return build_training_files(sources, code_files)


def write_entry(
    run: Run,
    directory: Path,
    score: JsonObject,
    *,
    seen_games: SeenGames,
    test_data: DataRecord | None = None,
    author: str | None = None,
    description: str | None = None,
    replace: bool = False,
    check_deadline: float | None = None,
) -> list[Finding]:
    """Write the entry atomically, keep any other files in `directory`, and return the findings of `check`."""
    require_enterable(run.recipe)
    require_free_destination(directory, replace)
    directory_existed = directory.exists()
    name = directory.resolve().name
    stages = [*read_ancestors(run.directory), build_stage(name, run.record, run.checkpoint.totals)]
    code_files = build_code_files(run.model, run.tokenizer)
    training_files = _read_training_files(run, code_files)
    owned_names = {*_list_owned_names(directory, run.recipe, stages), *code_files, *training_files}
    with atomic_directory_update(directory, owned_names) as temporary_directory:
        write_model_files(run.model, run.tokenizer, temporary_directory)
        for file_name, content in training_files.items():
            (temporary_directory / file_name).write_bytes(content)
        record = _build_entry_record(run, stages, temporary_directory / runs.ENTRY_WEIGHTS, test_data, score)
        ENTRY_FORMAT.write_file(temporary_directory / runs.ENTRY_RECORD, record)
        for file_name, text in format_recipe_files(stages).items():
            write_text(temporary_directory / file_name, text)
        card_text = card.render_model_card(name, run.recipe, record, stages, author, description)
        write_text(temporary_directory / card.CARD_FILE, card_text)
        seen_games.write_files(temporary_directory)
        # The run's custom code is already loaded, so it is trusted.
        is_custom = bool(run.recipe.inference_files)
        findings = check_by_deadline(temporary_directory, trust=is_custom, deadline=check_deadline)
        is_for_arena = 0 < run.recipe.max_params <= CHALLENGE_CAP
        if is_for_arena and (errors := select_errors(findings)):
            raise EntryError(f"The arena would refuse or misread this entry: {errors[0].problem} {errors[0].fix}")
        if not directory_existed:
            require_free_destination(directory, replace)  # another command may have written there meanwhile
    return findings
