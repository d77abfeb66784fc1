"""How to train an entry again: a preset for each recorded stage, and the commands that the model card lists."""

import re
import shlex
from collections.abc import Mapping

import tomli_w

from tinychess.artifacts.records import DataRecord, Stage
from tinychess.labels.records import LabelSummary
from tinychess.submission.custom_files import ENTRY_FILE_NAMES
from tinychess.utils.config import apply_overrides, flatten_table, get_subtable
from tinychess.utils.files import escape_surrogates, is_hub_name
from tinychess.utils.json_types import JsonValue

RECIPE_FILE = "recipe.toml"  # the last stage's
RECIPE_FILE_PATTERN = re.compile(r"recipe(-stage-\d+)?\.toml")


def get_recipe_file_name(stage_number: int, stage_count: int) -> str:
    return RECIPE_FILE if stage_number == stage_count else f"recipe-stage-{stage_number}.toml"


def format_recipe(table: Mapping[str, JsonValue], file_names: Mapping[str, str] = ENTRY_FILE_NAMES) -> str:
    """Format a stored recipe as a preset. Custom code is named by the files that are beside it in the entry."""
    settings = {key: value for key, value in flatten_table(table).items() if value is not None}
    if not is_hub_name(str(settings.get("init", ""))):  # a local run is not part of the entry
        settings.pop("init", None)
    for section, file_name in file_names.items():
        if settings.pop(f"{section}.code", None):
            settings[f"{section}.file"] = file_name
    encodable_settings = {
        key: escape_surrogates(value) if isinstance(value, str) else value for key, value in settings.items()
    }
    return tomli_w.dumps(apply_overrides({}, encodable_settings))


def list_missing_training_files(stages: list[Stage]) -> dict[int, str]:
    """Return a file name, by stage number, for each training.py other than the last stage's, which the entry has."""
    code_hashes = [get_subtable(stage.recipe or {}, "training").get("code") for stage in stages]
    return {
        stage_number: f"training-stage-{stage_number}.py"
        for stage_number, code_hash in enumerate(code_hashes, 1)
        if code_hash not in (None, code_hashes[-1])
    }


def format_recipe_files(stages: list[Stage]) -> dict[str, str]:
    """Return the preset of each stage that has a record, by file name."""
    missing_files = list_missing_training_files(stages)
    recipe_files = {}
    for stage_number, stage in enumerate(stages, 1):
        if stage.recipe:
            file_names = ENTRY_FILE_NAMES | {"training": missing_files.get(stage_number, ENTRY_FILE_NAMES["training"])}
            recipe_files[get_recipe_file_name(stage_number, len(stages))] = format_recipe(stage.recipe, file_names)
    return recipe_files


def _list_source_arguments(data: DataRecord) -> list[str]:
    """Return the names of the sources on one line each, so that none can end the card's code block."""
    return [" ".join(source.split()) for source in data.sources]


def _list_labelling_commands(data: DataRecord, labels: LabelSummary, recipe_file: str, corpus: str) -> list[list[str]]:
    search_flags = ["--depth", str(labels.depth), "--playout-plies", str(labels.playout_plies)]
    sources = _list_source_arguments(data)
    commands = [["data", "prepare", *sources, "--filters", recipe_file, "--out", corpus]]
    if labels.games:
        commands.append(["data", "label", corpus, *search_flags, "--games", str(labels.games)])
    for continuation in labels.continuations or ():
        game_flags = ["--games", str(continuation.games), "--played-by", continuation.player]
        commands.append(["data", "label", corpus, *search_flags, *game_flags])
    if labels.evaluations:
        commands.append(["data", "label", corpus, *(argument for name in sources for argument in ("--evals", name))])
    return commands


def list_training_commands(stages: list[Stage]) -> list[str]:
    """Return the shell commands that repeat every recorded stage, each from the weights of the one before."""
    commands: list[list[str]] = []
    corpora: dict[tuple[str, LabelSummary], str] = {}  # by fingerprint and labels, so that stages can share one
    init_flags: list[str] = []
    for stage_number, stage in enumerate(stages, 1):
        if not stage.recipe:
            continue
        name = "again" if len(stages) == 1 else f"stage-{stage_number}"
        recipe_file = get_recipe_file_name(stage_number, len(stages))
        sources = _list_source_arguments(stage.data) if stage.data else []
        if stage.data and stage.data.labels:  # labels belong to a corpus, so `train` cannot read the sources itself
            corpus_key = stage.data.fingerprint, stage.data.labels
            if corpus_key not in corpora:
                corpora[corpus_key] = f"data/{name}"
                commands += _list_labelling_commands(stage.data, stage.data.labels, recipe_file, corpora[corpus_key])
            sources = [corpora[corpus_key]]
        data_flags = [argument for source in sources for argument in ("--data", source)]
        commands.append(["train", recipe_file, *data_flags, *init_flags, "--out", f"runs/{name}"])
        init_flags = ["--init", f"runs/{name}"]
    return [shlex.join(["tinychess", *arguments]) for arguments in commands]
