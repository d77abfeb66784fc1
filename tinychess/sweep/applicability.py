"""Refuses the settings of a search space, or of `--set`, that would have no effect in a sweep."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tinychess.artifacts.applicability import DATA_SOURCE_KEYS, find_ineffective_settings, is_key_under
from tinychess.artifacts.recipe import Recipe
from tinychess.artifacts.resolution import require_effective_preset
from tinychess.errors import ConfigError
from tinychess.sweep.candidate import SIZE_KEY, Candidate
from tinychess.sweep.space import STOP_KEYS, Space
from tinychess.utils.config import flatten_table
from tinychess.utils.json_types import JsonValue

Reasons = dict[str, str]  # by dotted key

_STOP_REASONS = dict.fromkeys(
    (f"stop.{key}" for key in ("time", "seconds", "epochs", *STOP_KEYS)),
    "all trials have one limit, which is trial_share or the stop.steps, stop.tokens or stop.flops that the space sets "
    "before its [[candidates]]",
)
_SEED_REASONS = {"seed": "--seed sets it"}
_SEARCH_REASONS = dict.fromkeys(
    ("schedule.validations", "schedule.validation_games", "schedule.scored_positions"),
    "every trial is validated in the same way, on trial_positions",
) | dict.fromkeys(("description", "trained_on"), "it does not change training")
_WINNER_REASONS = {"max_params": "the winner keeps its trial's model"}


def _intersect_reasons(all_reasons: list[Reasons]) -> Reasons:
    return {key: reason for key, reason in all_reasons[0].items() if all(key in other for other in all_reasons)}


def _find_recipe_reasons(recipes: list[Recipe], has_data: bool) -> Reasons:
    return _intersect_reasons([find_ineffective_settings(recipe, has_data) for recipe in recipes])


def _find_solver_reasons(candidate: Candidate, recipe: Recipe) -> Reasons:
    if SIZE_KEY not in candidate.dimensions:
        return {}
    return dict.fromkeys(recipe.family.solver_keys, f"the space searches {SIZE_KEY}, so the solver chooses it")


def _find_search_reasons(candidate: Candidate) -> Reasons:
    """A fixed value does affect a key whose range is relative to it."""
    keys = [key for key in candidate.dimensions if key not in candidate.relative_ranges]
    return dict.fromkeys(keys, f"the candidate {candidate.name} searches it")


def _refuse_keys(keys: Iterable[str], reasons: Reasons, prefix: str) -> None:
    for key in keys:
        if key in reasons:
            raise ConfigError(f"{prefix}{key} has no effect: {reasons[key]}. Remove the setting.")


def _list_nonzero_keys(settings: Mapping[str, JsonValue]) -> list[str]:
    """A value of 0 or false enables nothing, so it is accepted even where its key is ignored."""
    return [key for key, value in flatten_table(settings).items() if value]


def _require_effective_fixed_settings(candidate: Candidate, recipes: list[Recipe], has_data: bool) -> None:
    # Like a preset, a space serves sweeps with and without real games.
    reasons = _find_recipe_reasons(recipes, has_data=True)
    for key, reason in _find_recipe_reasons(recipes, has_data).items():
        if is_key_under(key, DATA_SOURCE_KEYS):
            reasons[key] = reason
    _refuse_keys(_list_nonzero_keys(candidate.settings), reasons, "settings.")

    # A `first` trial takes the fixed value of each searched key that it omits.
    overrides = _find_search_reasons(candidate) | _find_solver_reasons(candidate, recipes[0])
    for trial in map(flatten_table, candidate.first):
        overrides = {
            key: reason
            for key, reason in overrides.items()
            if (key if key in candidate.dimensions else SIZE_KEY) in trial
        }
    overrides |= _STOP_REASONS | _SEED_REASONS | {"max_params": "the space's own max_params sets it"}
    _refuse_keys(flatten_table(candidate.settings), overrides, "settings.")


def _require_effective_candidate(candidate: Candidate, recipes: list[Recipe], has_data: bool) -> None:
    _require_effective_fixed_settings(candidate, recipes, has_data)
    reasons = _find_recipe_reasons(recipes, has_data) | _STOP_REASONS
    _refuse_keys(
        candidate.dimensions, reasons | _SEARCH_REASONS | _find_solver_reasons(candidate, recipes[0]), "search."
    )
    tables = [flatten_table(recipe.to_table()) for recipe in recipes]
    zero_reasons = {key: "it multiplies 0" for key in tables[0] if not any(table.get(key) for table in tables)}
    _refuse_keys(flatten_table(candidate.winner), zero_reasons | reasons | _WINNER_REASONS, "winner.")


def require_effective_space(space: Space, directory: Path, settings: Mapping[str, JsonValue], has_data: bool) -> None:
    """Refuse a key that would affect no trial. `settings` are those of `--set`, and `directory` holds the space."""
    recipe_reasons = []
    override_reasons = []
    for candidate in space.candidates:
        recipes = candidate.build_boundary_recipes()
        recipe_reasons.append(_find_recipe_reasons(recipes, has_data))
        override_reasons.append(_find_solver_reasons(candidate, recipes[0]) | _find_search_reasons(candidate))
        try:
            _require_effective_candidate(candidate, recipes, has_data)
            overrides = flatten_table(candidate.settings) | flatten_table(settings)
            _require_effective_in_any_recipe(candidate.locate_preset(directory), recipes, has_data, overrides)
        except ConfigError as error:
            raise ConfigError(f"candidate {candidate.name}: {error}") from None
    _refuse_keys(flatten_table(settings), _STOP_REASONS | _SEED_REASONS, "--set ")
    for reasons in override_reasons:
        _refuse_keys(flatten_table(settings), reasons, "--set ")
    _refuse_keys(_list_nonzero_keys(settings), _intersect_reasons(recipe_reasons), "--set ")


def _require_effective_in_any_recipe(
    preset: str | Path, recipes: list[Recipe], has_data: bool, overrides: Mapping[str, JsonValue]
) -> None:
    errors = []
    for recipe in recipes:
        try:
            return require_effective_preset(preset, recipe, has_data, overrides)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]
