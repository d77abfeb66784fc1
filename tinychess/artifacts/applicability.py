"""Settings that have no effect in a recipe, so that setting one is refused.

Add a rule with each new key: here for a shared key, and in `ModelFamily.list_applicability_rules` for a family's own.
"""

from collections.abc import Mapping
from dataclasses import replace

from tinychess.artifacts.recipe import Recipe
from tinychess.errors import ConfigError
from tinychess.models.base import ApplicabilityRule as Rule
from tinychess.models.registry import find_other_family_keys
from tinychess.tokenizers.vocabulary import CUSTOM_TOKENIZER
from tinychess.utils.config import flatten_table
from tinychess.utils.json_types import JsonValue

DATA_SOURCE_KEYS = ("data.filters", "data.subset", "data.split", "data.column")
_GENERATED_GAME_KEYS = (
    "data.continuations",
    "data.opening_plies",
    "data.styles",
    "data.min_plies",
    "batch.emphasis",
    "loss.uniform",
)
_HUMAN_GAME_KEYS = ("data.rating_dropout", "loss.imitation")
_REAL_GAME_KEYS = ("data.human", "data.continuations", "data.opening_plies", *_HUMAN_GAME_KEYS, *DATA_SOURCE_KEYS)


def _list_custom_model_rules(recipe: Recipe) -> list[Rule]:
    if not recipe.model.code:
        return [Rule(True, ("model.own",), "model.file names no custom model")]
    from tinychess.models.building import list_unused_settings

    unused_keys = tuple(f"model.{name}" for name in list_unused_settings(recipe.model))
    return [Rule(True, unused_keys, "the config class in model.py has no argument for it")]


def _list_training_code_rules(recipe: Recipe) -> list[Rule]:
    if not recipe.training.code:
        return [Rule(True, ("training.own",), "training.file names no file that has code")]
    from tinychess.models.optimizer_rules import list_optimizer_rules

    return list_optimizer_rules(recipe)


def _list_tokenizer_rules(recipe: Recipe) -> list[Rule]:
    tokenizer = recipe.tokenizer
    is_custom = tokenizer.name == CUSTOM_TOKENIZER
    is_builtin = not is_custom and tokenizer.name != "pretrained"
    ignores_padding = is_custom or (is_builtin and replace(tokenizer, pad_to=0).size == tokenizer.size)
    ignores_separator = not is_builtin or tokenizer.has_whole_moves
    return [
        Rule(tokenizer.name != "pretrained", ("tokenizer.source",), "tokenizer.name is not pretrained"),
        Rule(ignores_padding, ("tokenizer.pad_to",), f"it adds no token to the {tokenizer.name} tokenizer"),
        Rule(ignores_separator, ("tokenizer.separator",), f"the {tokenizer.name} tokenizer does not use it"),
        Rule(not is_custom and not tokenizer.ratings, ("data.rating_dropout",), "tokenizer.ratings is false"),
    ]


def _list_training_rules(recipe: Recipe, has_data: bool) -> list[Rule]:
    data = recipe.data
    return [
        Rule(not recipe.init, ("partial_init",), "there is no --init"),
        Rule(not has_data, _REAL_GAME_KEYS, "it applies to real games, and there is no --data"),
        Rule(not data.human, _HUMAN_GAME_KEYS, "it applies to real games, and data.human is 0"),
        Rule(has_data and data.human == 1, _GENERATED_GAME_KEYS, "data.human is 1, so no game is generated"),
        Rule(not data.labelled, ("data.color_flips",), "it applies to labelled games, and data.labelled is 0"),
        Rule(not data.continuations, ("data.opening_plies",), "data.continuations is 0"),
        Rule(recipe.batch.micro_batches == 1, ("batch.length_buckets",), "batch.micro_batches is 1"),
        Rule(not recipe.schedule.anneal_fraction, ("schedule.anneal",), "schedule.anneal_fraction is 0"),
    ]


def is_key_under(key: str, prefixes: tuple[str, ...]) -> bool:
    """Whether the dotted `key` is one of `prefixes`, or is in a table that one of them names."""
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def find_ineffective_settings(recipe: Recipe, has_data: bool) -> dict[str, str]:
    """Return the dotted keys that have no effect in `recipe`, other families' keys included, each with the reason."""
    rules = [
        *_list_custom_model_rules(recipe),
        *_list_training_code_rules(recipe),
        *recipe.family.list_applicability_rules(recipe, has_data),
        *_list_training_rules(recipe, has_data),
        *_list_tokenizer_rules(recipe),
    ]
    reasons = find_other_family_keys(recipe.family)
    for key in flatten_table(recipe.to_table()):
        for rule in rules:
            if rule.condition and is_key_under(key, rule.keys):
                reasons.setdefault(key, rule.reason)
    return reasons


def refuse_settings(settings: Mapping[str, JsonValue], reasons: Mapping[str, str]) -> None:
    """Refuse the first of `settings` that is in `reasons`. A value of 0 or false enables nothing, and is accepted."""
    for key, value in flatten_table(settings).items():
        if value and key in reasons:
            raise ConfigError(f"{key} has no effect: {reasons[key]}. Remove the setting.")


def require_effective(recipe: Recipe, settings: Mapping[str, JsonValue], has_data: bool) -> None:
    """Refuse any of the user's `settings` that has no effect in `recipe`."""
    refuse_settings(settings, find_ineffective_settings(recipe, has_data))
