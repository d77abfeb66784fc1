"""Finding and reading presets. A preset is a recipe in TOML, which may extend another preset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Literal

from tinychess.artifacts.applicability import is_key_under
from tinychess.artifacts.recipe import Recipe, add_legacy_values, apply_recipe_changes, drop_other_family_keys
from tinychess.errors import ConfigError
from tinychess.models.registry import find_family_presets, find_other_family_keys
from tinychess.tokenizers.vocabulary import CUSTOM_TOKENIZER
from tinychess.utils import custom_code
from tinychess.utils.config import build_unknown_name_error, flatten_table, iterate_leaves, read_toml, require
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.source_files import MAIN_FILE, compute_code_hash, has_statements, read_sources

FileKind = Literal["presets", "spaces"]

_MAX_EXTENDS_DEPTH = 10
# An entry's recipe.toml holds every key. No hand-written preset is expected to hold all of these.
_STORED_RECIPE_KEYS = {
    "trained_on",
    "batch.checkpoint_activations",
    "optimizer.clip",
    "schedule.scored_positions",
    "tokenizer.pad_to",
    "data.filters.split_by",
}


@dataclass(frozen=True)
class PresetFile:
    table: JsonObject
    origin: Literal["shipped", "stored", "user"]  # "stored" is an entry's recipe.toml
    inherited_keys: tuple[str, ...] = ()  # the dotted keys and tables that it takes from the recipe of `--init`


def _get_shipped_directory(kind: FileKind) -> Traversable:
    directory = files("tinychess.search_spaces")
    return directory / "presets" if kind == "presets" else directory


def list_shipped_files(kind: FileKind) -> dict[str, Traversable]:
    """Return the presets or the search spaces that come with tinychess or with a registered family, by name."""
    toml_files = [file for file in _get_shipped_directory(kind).iterdir() if file.name.endswith(".toml")]
    family_presets = find_family_presets() if kind == "presets" else {}
    return family_presets | {file.name.removesuffix(".toml"): file for file in toml_files}


def find_toml(name: str | Path, kind: FileKind, base_directory: Path | None = None) -> Traversable:
    """Find a shipped file by its name, or a user's by its path or its directory's, relative to `base_directory`."""
    shipped_files = list_shipped_files(kind)
    if isinstance(name, str) and name in shipped_files:
        return shipped_files[name]
    path = (base_directory or Path()) / name
    if path.is_dir():
        path /= "preset.toml" if kind == "presets" else "space.toml"
    if path.is_file():
        return path
    require(path.suffix != ".toml", f"{path}: no such file.")
    raise build_unknown_name_error("preset" if kind == "presets" else "search space", str(name), shipped_files)


def list_archived_releases() -> list[str]:
    """Return the releases that have a directory `presets/RELEASE`, with their versions of presets retuned since."""
    children = _get_shipped_directory("presets").iterdir()
    return sorted(child.name for child in children if child.is_dir() and child.name[0].isdigit())


def find_archived_spaces(name: str | Path) -> dict[str, Traversable]:
    """Return the versions of the shipped search space `name` that earlier releases had, by release."""
    if not isinstance(name, str) or name not in list_shipped_files("spaces"):
        return {}
    files_by_release = {child.name: child / f"{name}.toml" for child in _get_shipped_directory("spaces").iterdir()}
    return {release: file for release, file in files_by_release.items() if release[0].isdigit() and file.is_file()}


def _read_code_hash(section: str, source_path: Path, trust: bool) -> str | None:
    require(source_path.is_file(), f"{section}.file names {source_path}, which is not a file.")
    sources = read_sources(source_path)
    if section == "training" and not has_statements(sources[MAIN_FILE]):
        return None
    return custom_code.trust_file(source_path) if trust else compute_code_hash(sources)


def _read_preset_file(file: Traversable, is_shipped: bool, trust: bool) -> PresetFile:
    table = read_toml(file)
    for section in ("model", "tokenizer", "training"):
        settings = table.get(section)
        if isinstance(settings, dict) and "file" in settings:
            source_path = Path(str(file)).parent / str(settings.pop("file"))
            settings["code"] = _read_code_hash(section, source_path, trust)
            if section == "tokenizer":
                settings["name"] = CUSTOM_TOKENIZER
    inherited_keys = table.pop("inherit", [])
    if not isinstance(inherited_keys, list) or not all(isinstance(key, str) for key in inherited_keys):
        raise ConfigError(f'{file}: inherit must be a list of keys, such as ["model"], not {inherited_keys!r}.')
    if is_shipped:
        return PresetFile(table, "shipped", tuple(map(str, inherited_keys)))
    if "extends" not in table and flatten_table(table).keys() >= _STORED_RECIPE_KEYS:
        return PresetFile(add_legacy_values(drop_other_family_keys(table)), "stored")
    return PresetFile(table, "user", tuple(map(str, inherited_keys)))


def add_inherited_values(preset_files: Iterable[PresetFile], parent: Recipe) -> list[PresetFile]:
    """Insert the values that each file inherits from `parent` after that file, so that later files override them."""
    parent_values = dict(iterate_leaves(parent.to_table()))
    known_keys = {*parent_values, *find_other_family_keys(parent.family)}
    completed_files = []
    for file in preset_files:
        for inherited_key in file.inherited_keys:
            if not any(is_key_under(key, (inherited_key,)) for key in known_keys):
                raise build_unknown_name_error("key in inherit", inherited_key, known_keys)
        values = {key: value for key, value in parent_values.items() if is_key_under(key, file.inherited_keys)}
        completed_files += [file, PresetFile(values, "stored")] if values else [file]
    return completed_files


def read_preset_files(
    name: str | Path, base_directory: Path | None = None, *, trust: bool = True, release: str | None = None
) -> list[PresetFile]:
    """Read a preset and those that it `extends`, base first. `release` selects archived versions of shipped presets."""
    preset_files: list[PresetFile] = []
    next_name: str | Path | None = name
    while next_name is not None:
        require(len(preset_files) < _MAX_EXTENDS_DEPTH, f"The preset {next_name} extends itself.")
        file = find_toml(next_name, "presets", base_directory)
        is_shipped = next_name in list_shipped_files("presets")
        base_directory = Path(str(file)).parent
        if is_shipped and release and (base_directory / release / file.name).is_file():
            file = base_directory / release / file.name
        preset_files.insert(0, _read_preset_file(file, is_shipped, trust))
        base_name = preset_files[0].table.pop("extends", None)
        next_name = None if base_name is None else str(base_name)
    return preset_files


def merge_preset_files(
    preset_files: Iterable[PresetFile], base_table: Mapping[str, JsonValue] | None = None
) -> JsonObject:
    table = dict(base_table or {})
    for preset_file in preset_files:
        table = apply_recipe_changes(table, preset_file.table)
    return table


def read_preset(name: str | Path, base_directory: Path | None = None, *, trust: bool = True) -> JsonObject:
    """Return a preset's tables, merged over those of the preset that it `extends`.

    With `trust=False`, custom code is hashed but not copied to the trusted cache, so reading never allows it to run.
    """
    return merge_preset_files(read_preset_files(name, base_directory, trust=trust))
