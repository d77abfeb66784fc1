"""A candidate of a search space: a preset, and the keys to search in it. Field names are TOML keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from tinychess.artifacts.limits import MAX_PARAMETERS
from tinychess.artifacts.presets import list_shipped_files
from tinychess.artifacts.recipe import Recipe, apply_recipe_changes, parse_recipe
from tinychess.errors import ConfigError
from tinychess.models.registry import DEFAULT_FAMILY_NAME, find_other_family_keys
from tinychess.models.solver import fit_model
from tinychess.sweep.dimensions import (
    Dimension,
    Range,
    list_boundary_values,
    parse_dimensions,
    scale_number,
    scale_range,
)
from tinychess.tokenizers.vocabulary import Vocabulary
from tinychess.utils.config import flatten_table, iterate_leaves, parse_seconds, require, require_at_most
from tinychess.utils.json_types import JsonObject, JsonValue

SIZE_KEY = "params"  # the only searched key that is not a recipe's: the solver fits a model to it
TOKENIZER_KEY = "tokenizer.name"
MAX_WINNER_FACTOR = 1_000_000
MAX_FIRST_TRIALS = 1000  # of one candidate
_UNSCALABLE_KEY_PREFIXES = ("model.", "tokenizer.", "data.filters.")


def _fit_recipe(recipe: Recipe, parameter_count: JsonValue) -> Recipe:
    """Return `recipe` with the solver's model for `parameter_count`, or for the recipe's cap if that is lower."""
    if not isinstance(parameter_count, int | float) or isinstance(parameter_count, bool):
        raise ConfigError(f"{SIZE_KEY} must be a number, not {parameter_count!r}.")
    require(parameter_count >= 1, f"{SIZE_KEY} must be at least 1, not {parameter_count}.")
    require_at_most(SIZE_KEY, parameter_count, MAX_PARAMETERS)
    cap = int(min(parameter_count, recipe.max_params or parameter_count))
    model = fit_model(recipe.model, recipe.tokenizer, cap, recipe.model.layers)
    if model is None:
        raise ConfigError(f"No {recipe.model.layers}-layer {recipe.model.family} fits {cap:,} parameters.")
    return replace(recipe, model=model)


def _scale_setting(key: str, value: JsonValue, factor: JsonValue) -> float:
    message = f"winner.{key} must be a factor for a training setting: a number above 0, for a numeric key."
    if not isinstance(value, int | float) or not isinstance(factor, int | float):
        raise ConfigError(message)
    has_boolean = isinstance(value, bool) or isinstance(factor, bool)
    require(factor > 0 and not has_boolean and not key.startswith(_UNSCALABLE_KEY_PREFIXES), message)
    require_at_most(f"winner.{key}", factor, MAX_WINNER_FACTOR)
    return scale_number(value, factor)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A preset, and the keys to search in it."""

    preset: str
    name: str = ""  # defaults to the preset's
    tokenizers: tuple[str, ...] = ()  # `load_space` replaces the candidate with one for each of these
    fallback: bool = False  # `load_space` keeps the candidate only if the command's flags leave no other
    settings: JsonObject = field(default_factory=dict)  # fixed overrides of the preset
    search: JsonObject = field(default_factory=dict)
    first: tuple[JsonObject, ...] = ()  # trials to run before any is sampled; other keys keep the preset's value
    winner: JsonObject = field(default_factory=dict)  # the winner's long run has its trial's values times these
    min_trial_time: str | None = None  # with shorter trials, only the `first` ones run
    # `load_space` sets these two.
    inherited: JsonObject = field(default_factory=dict)  # the values that --init determines
    base: JsonObject = field(default_factory=dict)  # the preset's tables with `settings` and `inherited`

    def __post_init__(self) -> None:
        require_at_most("The number of `first` trials", len(self.first), MAX_FIRST_TRIALS)
        if self.min_trial_time is not None:
            parse_seconds(self.min_trial_time)

    @property
    def family_name(self) -> str:
        return str(flatten_table(self.base).get("model.family", DEFAULT_FAMILY_NAME))

    @property
    def tokenizer_names(self) -> list[str]:
        """The searched tokenizers, or else the preset's."""
        base_name = flatten_table(self.base).get(TOKENIZER_KEY, Vocabulary().name)
        return list(map(str, list_boundary_values(parse_dimensions(self.search).get(TOKENIZER_KEY, [base_name]))))

    @cached_property
    def base_values(self) -> JsonObject:
        """The value of each dotted key, and of `SIZE_KEY`, in a trial that changes nothing."""
        recipe = parse_recipe(self.base)
        return flatten_table(recipe.to_table()) | {SIZE_KEY: recipe.parameter_count}

    @cached_property
    def relative_ranges(self) -> dict[str, Range]:
        dimensions = parse_dimensions(self.search).items()
        return {key: dimension for key, dimension in dimensions if isinstance(dimension, Range) and dimension.relative}

    @cached_property
    def dimensions(self) -> dict[str, Dimension]:
        """The searched values of each key. No range is relative."""
        ranges = {
            key: scale_range(factors, self._get_base_number(key)) for key, factors in self.relative_ranges.items()
        }
        return parse_dimensions(self.search) | ranges

    def _get_base_number(self, key: str) -> float:
        value = self.base_values.get(key)
        if not isinstance(value, int | float) or isinstance(value, bool) or value <= 0:
            raise ConfigError(f"search.{key} is relative, so the preset's value must be above 0, not {value!r}.")
        return value

    def can_sample_trials(self, trial_seconds: float) -> bool:
        """Whether trials of this length can distinguish the searched values."""
        return bool(self.search) and (not self.min_trial_time or trial_seconds >= parse_seconds(self.min_trial_time))

    def locate_preset(self, space_directory: Path) -> str | Path:
        """Return the preset's name if it is shipped, and otherwise its path."""
        return self.preset if self.preset in list_shipped_files("presets") else space_directory / self.preset

    def build_recipe(self, searched_values: Mapping[str, JsonValue]) -> Recipe:
        changes = {key: value for key, value in searched_values.items() if key != SIZE_KEY}
        recipe = parse_recipe(apply_recipe_changes(self.base, changes))
        if SIZE_KEY in searched_values:
            is_over_cap = 0 < recipe.max_params < recipe.parameter_count
            if is_over_cap or searched_values[SIZE_KEY] != recipe.parameter_count:
                recipe = _fit_recipe(recipe, searched_values[SIZE_KEY])
        require(
            not recipe.max_params or recipe.parameter_count <= recipe.max_params,
            f"The model has {recipe.parameter_count:,} parameters, over the cap of {recipe.max_params:,}.",
        )
        require_at_most("The model's parameter count", recipe.parameter_count, MAX_PARAMETERS)
        return recipe

    def _resolve_first_value(self, key: str, value: JsonValue) -> JsonValue:
        """For a key with a relative range, `value` is a factor too."""
        require(key in self.dimensions, f"first.{key} is not a key of the candidate's search.")
        written_dimension = self.relative_ranges.get(key, self.dimensions[key])
        require(value in written_dimension, f"first.{key} = {value!r} lies outside what is searched.")
        return scale_number(self._get_base_number(key), cast(float, value)) if key in self.relative_ranges else value

    def list_first_trials(self) -> list[JsonObject]:
        """Return the values of each `first` trial. A searched key that it omits is left to the sampler only if the
        preset's value is outside the key's dimension."""
        dimensions = self.dimensions
        trials = []
        for table in self.first:
            values = self.base_values | {
                key: self._resolve_first_value(key, value) for key, value in iterate_leaves(table)
            }
            trials.append({key: values[key] for key in dimensions if values.get(key) in dimensions[key]})
        return trials

    def build_winner_table(self, trial_recipe: Recipe) -> JsonObject:
        """Return the tables of `trial_recipe`, with the `winner` factors applied."""
        table = trial_recipe.to_table()
        values = flatten_table(table)
        other_family_keys = find_other_family_keys(trial_recipe.family)
        changes: JsonObject = {}
        for key, factor in iterate_leaves(self.winner):
            require(not key.startswith("stop."), f"winner.{key} has no effect: the winner trains for the time left.")
            if key not in other_family_keys:  # `require_effective_space` refuses those, except in a stored sweep
                changes[key] = _scale_setting(key, values.get(key), factor)
        return apply_recipe_changes(table, changes)

    def build_boundary_recipes(self) -> list[Recipe]:
        """Return recipes that together have every choice and both bounds of every range, varying one key at a time."""
        values_by_key = {key: list_boundary_values(dimension) for key, dimension in self.dimensions.items()}
        baseline = {key: values[-1] if key == SIZE_KEY else values[0] for key, values in values_by_key.items()}
        variants = [baseline | {key: value} for key, values in values_by_key.items() for value in values]
        return [self.build_recipe(searched_values) for searched_values in (baseline, *variants)]
