"""Listing the models that fit under a cap on parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

from tinychess.artifacts.applicability import require_effective
from tinychess.artifacts.presets import read_preset
from tinychess.artifacts.recipe import Recipe, apply_recipe_changes, parse_recipe
from tinychess.errors import ConfigError
from tinychess.models import registry, solver
from tinychess.models.base import CHALLENGE_CAP
from tinychess.models.settings import ModelSettings
from tinychess.tokenizers.vocabulary import TOKENIZER_NAMES, Vocabulary
from tinychess.utils import custom_code
from tinychess.utils.config import (
    apply_overrides,
    build_settings,
    flatten_table,
    get_subtable,
    parse_count,
    require,
    require_at_most,
)
from tinychess.utils.json_types import JsonValue

_MAX_CAP = 10**11
_CONTEXT_KEY = "model.context"


class BudgetRow(TypedDict):
    """One model. The row also has the [model] keys of its own family."""

    tokenizer: str
    family: str
    width: int
    layers: int
    heads: int
    feed_forward: int
    params: int
    vocabulary: int
    embedding_share: float
    tokens_per_move: float
    flops_per_move: int


class _Candidate(NamedTuple):
    model: ModelSettings
    vocabulary: Vocabulary


def _build_row(candidate: _Candidate) -> BudgetRow:
    model, vocabulary = candidate
    cost = registry.compute_model_cost(model, vocabulary)
    row = {
        "tokenizer": vocabulary.name,
        **{key: value for key, value in asdict(model).items() if key not in ("code", "own")},
        "params": cost.parameter_count,
        "vocabulary": vocabulary.size,
        "embedding_share": cost.embedding_parameter_count / cost.parameter_count,
        "tokens_per_move": vocabulary.tokens_per_move,
        "flops_per_move": cost.flop_rates.count_forward(1, vocabulary.tokens_per_move),
    }
    return cast(BudgetRow, row)


def _require_applied_settings(settings: Mapping[str, JsonValue], candidates: list[_Candidate]) -> None:
    """Refuse a setting that the listed models do not have, since it would be ignored."""
    tables = [
        flatten_table({"model": asdict(model), "tokenizer": asdict(vocabulary)}) for model, vocabulary in candidates
    ]
    for key, value in flatten_table(settings).items():
        is_applied = all(key in table and table[key] == value for table in tables)
        require(is_applied, f"--set {key} has no effect on this list of shapes. To count one model, add --preset.")


def _fit_candidates(bases: list[_Candidate], cap: int) -> list[_Candidate]:
    candidates = [
        _Candidate(model, base.vocabulary)
        for base in bases
        for model in solver.list_fitting_models(base.model, base.vocabulary, cap)
    ]
    if candidates:
        return candidates
    smallest_candidates = [_Candidate(solver.get_smallest_model(base.model), base.vocabulary) for base in bases]
    model, vocabulary = min(smallest_candidates, key=lambda candidate: registry.count_parameters(*candidate))
    raise ConfigError(
        f"No model fits {cap:,} parameters. The smallest has {registry.count_parameters(model, vocabulary):,}: the "
        f"{model.family} family with {vocabulary.name}, 1 layer of width {model.width}."
    )


def _apply_context(recipes: list[Recipe], context: int) -> list[Recipe]:
    """Set model.context in the recipes whose family has that key."""
    families = {
        family.name: family for family in registry.list_families() if _CONTEXT_KEY in registry.list_setting_keys(family)
    }
    require(
        any(recipe.model.family in families for recipe in recipes),
        f"--context applies only to the {' or '.join(families)} family.",
    )
    updated_recipes = []
    for recipe in recipes:
        if family := families.get(recipe.model.family):
            require_at_most("--context", context, family.max_values.get(_CONTEXT_KEY, context))
            model = build_settings(type(recipe.model), asdict(recipe.model) | {"context": context}, "model")
            recipe = replace(recipe, model=model)
        updated_recipes.append(recipe)
    return updated_recipes


def _list_bases(
    recipes: list[Recipe], tokenizer_names: Sequence[str], settings: Mapping[str, JsonValue]
) -> list[_Candidate]:
    """Pair each recipe's model with each compatible one of `tokenizer_names`, or with its own if that is empty."""
    tokenizer_table = get_subtable(apply_overrides({}, settings), "tokenizer")
    vocabularies = [
        build_settings(Vocabulary, tokenizer_table | {"name": name}, "tokenizer") for name in tokenizer_names
    ]
    return [
        _Candidate(recipe.model, vocabulary)
        for recipe in recipes
        for vocabulary in vocabularies or [recipe.tokenizer]
        if vocabulary.name in registry.get_family(recipe.model.family).tokenizer_names
    ]


def budget(
    max_params: str | float = CHALLENGE_CAP,
    *,
    like: str | Path | None = None,
    tokenizer: str | None = None,
    family: str | None = None,
    context: int | None = None,
    preset: str | Path | None = None,
    settings: Mapping[str, JsonValue] | None = None,
    trust_remote_code: bool = False,
) -> list[BudgetRow]:
    """Return the models that use 98-100% of `max_params`, for each tokenizer and family; or the one row of `preset`.

    Each model is its family's preset, or the preset or directory `like`, at another depth and width. `context` sets
    model.context, in tokens. Counting a custom model runs its code: `trust_remote_code` allows that for this call.
    """
    overrides = settings or {}
    cap = parse_count(max_params)
    require_at_most("--max-params", cap, _MAX_CAP)
    require(not (like and family), f"{like} already names its family. Remove --family.")
    if family:
        registry.get_family(family)

    def read_recipe(name: str | Path) -> Recipe:
        return parse_recipe(apply_recipe_changes(read_preset(name, trust=trust_remote_code), overrides))

    with custom_code.temporary_trust():
        if preset is not None:
            has_other_options = like or tokenizer or family or context is not None
            require(not has_other_options, "--preset is one model. Change it with --set key=value.")
            require(cap == CHALLENGE_CAP, "--max-params has no effect with --preset, which counts one model.")
            recipe = read_recipe(preset)
            require_effective(recipe, overrides, has_data=True)
            return [_build_row(_Candidate(recipe.model, recipe.tokenizer))]
        base_name = like or family
        recipes = [read_recipe(name) for name in ([base_name] if base_name else registry.list_family_names())]
        if context is not None:
            recipes = _apply_context(recipes, context)
        if tokenizer and base_name:
            registry.require_compatible_tokenizer(registry.get_family(recipes[0].model.family), tokenizer)
        default_tokenizer_names = () if like else TOKENIZER_NAMES
        bases = _list_bases(recipes, [tokenizer] if tokenizer else default_tokenizer_names, overrides)
        candidates = _fit_candidates(bases, cap)
        _require_applied_settings(overrides, candidates)
        return [_build_row(candidate) for candidate in candidates]
