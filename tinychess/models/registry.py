"""The model families by name. A family is imported on first use, and importing one does not import torch."""

import os
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from importlib import import_module
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, get_type_hints

from tinychess.errors import ConfigError
from tinychess.models.base import FlopRates, ModelCost, ModelFamily
from tinychess.models.settings import ModelSettings, TrainingSettings
from tinychess.tokenizers.vocabulary import CUSTOM_TOKENIZER, Vocabulary
from tinychess.utils.config import build_settings, build_unknown_name_error, require

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Family = ModelFamily[ModelSettings, TrainingSettings]

# To add a family, add its line here.
_BUILTIN_PACKAGES = {
    "board": "tinychess.models.board",
    "transformer": "tinychess.models.transformer",
}
# Registers families outside tinychess, as `name=package,name=package`. Worker processes inherit it.
FAMILIES_VARIABLE = "TINYCHESS_FAMILIES"
DEFAULT_FAMILY_NAME = "board"
FAMILY_SECTIONS = ("model", "batch", "loss", "optimizer")  # the tables whose keys depend on the family


def _get_family_packages() -> dict[str, str]:
    packages = dict(_BUILTIN_PACKAGES)
    for item in filter(None, os.environ.get(FAMILIES_VARIABLE, "").split(",")):
        name, _, package = (part.strip() for part in item.partition("="))
        require(name and package, f"{FAMILIES_VARIABLE} takes name=package, not {item!r}.")
        require(name not in packages, f"{FAMILIES_VARIABLE} repeats the family name {name!r}. Choose another name.")
        packages[name] = package
    return packages


@cache
def _import_family(name: str, package: str) -> Family:
    try:
        family: Family = import_module(f"{package}.family").FAMILY
    except ModuleNotFoundError as error:
        raise ConfigError(f"Cannot import the {name} family from {package}: {error}. Check PYTHONPATH.") from None
    require(family.name == name, f"{package} defines the family {family.name!r}. Register it under that name.")
    return family


def list_family_names() -> list[str]:
    return list(_get_family_packages())


def get_family(name: object) -> Family:
    packages = _get_family_packages()
    if not isinstance(name, str) or name not in packages:
        raise build_unknown_name_error("family", name, packages)
    return _import_family(name, packages[name])


def list_families() -> list[Family]:
    return [get_family(name) for name in list_family_names()]


def find_family_presets() -> dict[str, Traversable]:
    """Return the preset.toml of each family that has one, by the family's name."""
    presets = {family.name: files(family.package_name) / "preset.toml" for family in list_families()}
    return {name: file for name, file in presets.items() if file.is_file()}


@cache
def _get_section_classes(family: Family) -> dict[str, type]:
    type_hints = get_type_hints(family.settings_class)
    return {section: type_hints[section] for section in FAMILY_SECTIONS}


def list_setting_keys(family: Family) -> list[str]:
    """Return the family's dotted keys in `FAMILY_SECTIONS`, including the shared ones."""
    return [
        f"{section}.{field.name}"
        for section, section_class in _get_section_classes(family).items()
        for field in fields(section_class)
    ]


def find_other_family_keys(family: Family) -> dict[str, str]:
    """Return the [batch], [loss] and [optimizer] keys that only other families have, each with that as the reason."""
    own_keys = set(list_setting_keys(family))
    return {
        key: f"only the {other.name} family uses it, and this model is a {family.name}"
        for other in list_families()
        for key in list_setting_keys(other)
        if key not in own_keys and not key.startswith("model.")
    }


def parse_family_sections(table: Mapping[str, object]) -> dict[str, object]:
    """Parse a recipe's `FAMILY_SECTIONS` with the classes of the family that it names.

    Other families' keys are dropped: release 0.1.0 stored them in every recipe, and one sweep can span families.
    """
    model_table = table.get("model", {})
    if not isinstance(model_table, Mapping):
        raise ConfigError(f"model must be a table, not {model_table!r}.")
    family = get_family(model_table.get("family", DEFAULT_FAMILY_NAME))
    dropped_keys = find_other_family_keys(family)
    sections: dict[str, object] = {}
    for section, section_class in _get_section_classes(family).items():
        values = table.get(section, {})
        if isinstance(values, Mapping):
            values = {key: value for key, value in values.items() if f"{section}.{key}" not in dropped_keys}
        sections[section] = build_settings(section_class, values, section)
    return sections


def require_compatible_tokenizer(family: Family, tokenizer_name: str) -> None:
    choices = " or ".join(name for name in family.tokenizer_names if name != CUSTOM_TOKENIZER)
    require(
        tokenizer_name in family.tokenizer_names,
        f"The {family.name} family takes the tokenizer {choices}, not {tokenizer_name}.",
    )


def compute_model_cost(model_settings: ModelSettings, vocabulary: Vocabulary) -> ModelCost:
    """A custom model is built and run, which needs torch and trust in its code."""
    family = get_family(model_settings.family)
    if model_settings.code is None:
        return family.estimate_cost(model_settings, vocabulary)
    from tinychess.models.building import count_built_parameters
    from tinychess.models.flop_counting import measure_custom_flop_rates

    parameter_count, embedding_parameter_count = count_built_parameters(model_settings, vocabulary)
    return ModelCost(
        parameter_count=parameter_count,
        embedding_parameter_count=embedding_parameter_count,
        flop_rates=measure_custom_flop_rates(family, model_settings, vocabulary, parameter_count),
    )


def compute_flop_rates(model_settings: ModelSettings, vocabulary: Vocabulary) -> FlopRates:
    return compute_model_cost(model_settings, vocabulary).flop_rates


def count_parameters(model_settings: ModelSettings, vocabulary: Vocabulary) -> int:
    """A custom model is built without weights, and is not run."""
    if model_settings.code is None:
        return compute_model_cost(model_settings, vocabulary).parameter_count
    from tinychess.models.building import count_built_parameters

    return count_built_parameters(model_settings, vocabulary)[0]


def find_model_family(model: "PreTrainedModel") -> Family | None:
    """Return the first family that recognises a loaded model, or None for a model of any other architecture."""
    return next((family for family in list_families() if family.recognizes_model(model)), None)
