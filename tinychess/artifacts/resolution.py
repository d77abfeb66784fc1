"""From a preset and the user's settings to the recipe that `train` starts or resumes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tinychess.artifacts.applicability import DATA_SOURCE_KEYS, find_ineffective_settings, is_key_under, refuse_settings
from tinychess.artifacts.presets import (
    PresetFile,
    add_inherited_values,
    list_archived_releases,
    merge_preset_files,
    read_preset_files,
)
from tinychess.artifacts.recipe import (
    Recipe,
    Schedule,
    apply_recipe_changes,
    get_missing_values,
    parse_recipe,
    parse_stored_recipe,
)
from tinychess.errors import ConfigError
from tinychess.games.settings import DataSettings
from tinychess.models.registry import Family, list_families, parse_family_sections
from tinychess.models.settings import ModelSettings, TrainingCodeSettings
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils import custom_code
from tinychess.utils.config import apply_overrides, flatten_table
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import to_json_object

SettingsWithCode = TypeVar("SettingsWithCode", ModelSettings, Vocabulary, TrainingCodeSettings)


def _parse_with_missing_values(
    preset_files: list[PresetFile], settings: Mapping[str, JsonValue], missing_values: JsonObject
) -> Recipe:
    """`missing_values` override the defaults and the shipped presets, but nothing that the user wrote."""
    table = merge_preset_files(file for file in preset_files if file.origin == "shipped")
    table = apply_overrides(table, missing_values)
    table = merge_preset_files((file for file in preset_files if file.origin != "shipped"), table)
    return parse_recipe(apply_recipe_changes(table, settings))


def _adopt_stored_code(requested: SettingsWithCode, stored: SettingsWithCode) -> SettingsWithCode:
    """Give `requested` the stored hash, if its file differs from the stored one only in line endings."""
    if not requested.code or not stored.code:
        return requested
    source_path = custom_code.get_trusted_path(requested.code)
    if not custom_code.matches_hash(source_path, stored.code):
        return requested
    custom_code.trust_file(source_path, stored.code)
    return replace(requested, code=stored.code)


def resolve_resumed_recipe(
    preset: str | Path,
    settings: Mapping[str, JsonValue],
    stored_table: Mapping[str, JsonValue],
    *,
    is_trunk: bool = False,
) -> Recipe | None:
    """Return the stored recipe, if `preset` and `settings` meant that recipe in the release that stored it."""
    stored = parse_stored_recipe(stored_table)
    missing_values = get_missing_values(stored_table)
    for release in (None, *list_archived_releases()):
        with suppress(ConfigError):  # the caller parses the command again, and reports any error then
            preset_files = add_inherited_values(read_preset_files(preset, release=release), stored)
            requested = _parse_with_missing_values(preset_files, settings, missing_values)
            comparable = replace(
                requested,
                description=stored.description,
                model=_adopt_stored_code(requested.model, stored.model),
                tokenizer=_adopt_stored_code(requested.tokenizer, stored.tokenizer),
                training=_adopt_stored_code(requested.training, stored.training),
            )
            if is_trunk:  # `train_branches` sets these two itself
                schedule = replace(requested.schedule, warmup_fraction=stored.schedule.warmup_fraction)
                comparable = replace(comparable, schedule=schedule, stop=stored.stop)
            if comparable == stored:
                return stored
    return None


def _get_default_values(family: Family) -> JsonObject:
    """Return the defaults, by dotted key, of all sections that have applicability rules, in every family.

    Where families share a key, `family`'s default applies.
    """
    values: JsonObject = {}
    shared_sections = {"tokenizer": Vocabulary(), "data": DataSettings(), "schedule": Schedule()}
    for each_family in (*list_families(), family):
        sections = {**shared_sections, **parse_family_sections({"model": {"family": each_family.name}})}
        values |= flatten_table({name: to_json_object(section) for name, section in sections.items()})
    return values


def require_effective_preset(
    preset: str | Path, recipe: Recipe, has_data: bool, settings: Mapping[str, JsonValue] | None = None
) -> None:
    """Refuse a setting in the user's own preset files that has no effect in `recipe`, nor in the preset as written.

    `settings` are the command's changes to the preset. A preset serves runs with and without real games, so without
    them only the keys that select games are refused.
    """
    preset_files = read_preset_files(preset)
    reasons = find_ineffective_settings(recipe, has_data=True)
    with suppress(ConfigError):  # the preset may be valid only with the command's settings
        as_written = parse_recipe(merge_preset_files(add_inherited_values(preset_files, recipe)))
        ineffective_as_written = find_ineffective_settings(as_written, has_data=True)
        reasons = {key: reason for key, reason in reasons.items() if key in ineffective_as_written}
    actual_reasons = find_ineffective_settings(recipe, has_data)
    reasons |= {key: reason for key, reason in actual_reasons.items() if is_key_under(key, DATA_SOURCE_KEYS)}
    if not has_data:  # every game is then generated, whatever data.human says
        reasons = {key: reason for key, reason in reasons.items() if key in actual_reasons}

    user_values = flatten_table(merge_preset_files(file for file in preset_files if file.origin == "user"))
    # `recipe` lacks the keys of other families, so those keep the values that the user wrote.
    values = user_values | flatten_table(settings or {}) | flatten_table(recipe.to_table())
    defaults = _get_default_values(recipe.family)
    refuse_settings({key: values[key] for key in user_values if values[key] != defaults.get(key)}, reasons)
