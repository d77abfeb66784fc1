"""Search spaces: the recipes that a sweep may try. Field names are TOML keys.

It imports neither torch nor optuna, so that an invalid space is refused at once.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from tinychess.artifacts.limits import MAX_CARD_POSITIONS, MAX_PARAMETERS, MAX_VALUES
from tinychess.artifacts.presets import find_archived_spaces, find_toml, merge_preset_files, read_preset_files
from tinychess.artifacts.recipe import Recipe, Stop, apply_recipe_changes, parse_recipe
from tinychess.errors import ConfigError
from tinychess.models.base import CHALLENGE_CAP
from tinychess.models.registry import get_family
from tinychess.sweep.candidate import TOKENIZER_KEY, Candidate
from tinychess.sweep.dimensions import Dimension, count_values
from tinychess.sweep.records import ObjectiveName
from tinychess.sweep.restriction import Restriction, expand_tokenizers, restrict_candidates
from tinychess.utils.config import build_settings, flatten_table, parse_seconds, read_toml, require, require_at_most
from tinychess.utils.json_types import JsonObject, JsonValue

CANDIDATE_KEY = "candidate"  # the optuna parameter that selects a candidate
MAX_SECONDS = MAX_VALUES["stop.seconds"]
MAX_CANDIDATES = 64
MAX_PLANNED_TRIALS = 1000
MAX_RESCORING_ROUNDS = 100
STOP_KEYS = ("steps", "tokens", "flops")  # the limits of a trial that do not depend on the clock


@dataclass(frozen=True, kw_only=True)
class Space:
    candidates: tuple[Candidate, ...]
    description: str = ""
    time: str = "10m"
    objective: ObjectiveName = "balanced"
    max_params: int = CHALLENGE_CAP  # 0 is no cap
    search_share: float = 0.2  # of the time; the remainder is for the winner
    candidate_share: float | None = None  # of the time; the search takes at most this for each candidate
    trial_share: float = 0.03  # of the time, for each trial
    stop: JsonObject = field(default_factory=dict)  # one of STOP_KEYS for each trial, in place of a share of the time
    trial_count: int | None = None
    grid: bool = False  # whether every combination of the searched values is a trial
    trial_positions: int = 1000  # in each suite, at the end of a trial and in each round of rescoring
    rescoring_rounds: int = 5  # the maximum
    final_positions: int = 5000  # in each suite of the model card

    def __post_init__(self) -> None:
        require(self.candidates, "A search space needs at least one [[candidates]] table.")
        require(0 < self.search_share < 1, f"search_share must be above 0 and below 1, not {self.search_share}.")
        require(
            self.candidate_share is None or 0 < self.candidate_share <= self.search_share,
            f"candidate_share must be above 0 and at most search_share ({self.search_share}), not "
            f"{self.candidate_share}.",
        )
        require(
            self.is_planned or 0 < self.trial_share <= self.search_share,
            f"trial_share must be above 0 and at most search_share ({self.search_share}), not {self.trial_share}.",
        )
        require(
            min(self.trial_positions, self.final_positions) > 0,
            "trial_positions and final_positions must be at least 1.",
        )
        require_at_most("The number of candidates", len(self.candidates), MAX_CANDIDATES)
        require_at_most("trial_positions", self.trial_positions, MAX_VALUES["schedule.scored_positions"])
        require_at_most("final_positions", self.final_positions, MAX_CARD_POSITIONS)
        require_at_most("max_params", self.max_params, MAX_PARAMETERS)
        require_at_most("time in seconds", parse_seconds(self.time), MAX_SECONDS)
        require(self.rescoring_rounds >= 0, f"rescoring_rounds must be 0 or more, not {self.rescoring_rounds}.")
        require_at_most("rescoring_rounds", self.rescoring_rounds, MAX_RESCORING_ROUNDS)
        require(self.trial_count is None or self.trial_count > 0, "trial_count must be at least 1.")
        require_at_most("trial_count", self.trial_count, MAX_PLANNED_TRIALS)
        self._validate_stop()

    def _validate_stop(self) -> None:
        require(
            len(self.stop) <= 1 and self.stop.keys() <= set(STOP_KEYS),
            f"stop must have exactly one of the keys {', '.join(STOP_KEYS)}, but has {', '.join(self.stop)}.",
        )
        for key in self.stop:
            require_at_most(f"stop.{key}", getattr(self.trial_stop, key), MAX_VALUES[f"stop.{key}"])

    @property
    def trial_stop(self) -> Stop | None:
        """The limit of every trial, or None if trials get a share of the time."""
        return build_settings(Stop, self.stop, "stop") if self.stop else None

    @property
    def is_planned(self) -> bool:
        """Whether all trials are determined before the search, which then runs every one of them."""
        return bool(self.stop or self.trial_count or self.grid)

    @property
    def effective_search_share(self) -> float:
        return min(self.search_share, (self.candidate_share or 1) * len(self.candidates))

    @cached_property
    def has_enterable_recipe(self) -> bool:
        """Whether a trial can give a model that the arena can use. If so, no other trial can win."""
        recipes = (recipe for candidate in self.candidates for recipe in candidate.build_boundary_recipes())
        return any(not recipe.entry_obstacle for recipe in recipes)

    @property
    def min_trial_count(self) -> int:
        """The fewest trials that cover every candidate and its `first` trials, if candidates take turns."""
        return len(self.candidates) * max(1, *(len(candidate.first) for candidate in self.candidates))

    def get_candidate(self, name: JsonValue) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.name == name)

    def sample_recipe(self, suggest_value: Callable[[str, Dimension], JsonValue]) -> Recipe:
        """`suggest_value` takes the name of an optuna parameter and its dimension."""
        candidate = self.get_candidate(suggest_value(CANDIDATE_KEY, [candidate.name for candidate in self.candidates]))
        return candidate.build_recipe(
            {
                key: suggest_value(f"{candidate.name}.{key}", dimension)
                for key, dimension in candidate.dimensions.items()
            }
        )


def _list_written_candidates(space: Space, directory: Path, changes: Mapping[str, JsonValue]) -> list[Candidate]:
    """Return the candidates of the space's file, named, and with one for each of their `tokenizers`."""
    candidates: list[Candidate] = []
    fixed_tokenizer = flatten_table(changes).get(TOKENIZER_KEY)
    for candidate in space.candidates:
        for key in ("base", "inherited"):
            require(not getattr(candidate, key), f"candidates.{key} is not a setting. Put fixed changes in `settings`.")
        candidate = replace(candidate, name=candidate.name or (directory / candidate.preset).resolve().stem)
        if candidate.tokenizers:
            candidates += expand_tokenizers(
                candidate, [str(fixed_tokenizer)] if fixed_tokenizer else candidate.tokenizers
            )
        else:
            candidates.append(candidate)
    require_at_most("The number of candidates", len(candidates), MAX_CANDIDATES)
    return candidates


def _resolve_base(
    candidate: Candidate, *, directory: Path, changes: Mapping[str, JsonValue], release: str | None
) -> Candidate:
    base = merge_preset_files(read_preset_files(candidate.preset, directory, release=release))
    for values in (candidate.settings, candidate.inherited, changes):
        base = apply_recipe_changes(base, values)
    return replace(candidate, base=base)


def _validate_candidate(candidate: Candidate) -> list[Recipe]:
    """Build every kind of recipe that the candidate can produce, and return its boundary recipes."""
    try:
        recipes = candidate.build_boundary_recipes()
        candidate.list_first_trials()
        for recipe in recipes:
            parse_recipe(candidate.build_winner_table(recipe))
    except ConfigError as error:
        raise ConfigError(f"candidate {candidate.name}: {error}") from None
    return recipes


def _validate_grid(space: Space) -> None:
    require(space.trial_count is None, "trial_count has no effect: with grid = true, every combination is a trial.")
    trial_count: float = 0
    for candidate in space.candidates:
        require(not candidate.first, "first has no effect: with grid = true, every combination is a trial.")
        value_counts = {key: count_values(dimension) for key, dimension in candidate.dimensions.items()}
        for key, value_count in value_counts.items():
            require(value_count < math.inf, f"With grid = true, search.{key} must be a list or a range of integers.")
        trial_count += math.prod(value_counts.values())
    require_at_most("The number of trials in the grid", trial_count, MAX_PLANNED_TRIALS)


def _validate_plan(space: Space, given_keys: Collection[str]) -> None:
    """`given_keys` are the top-level keys of the space's file."""
    require(space.stop or "stop" not in given_keys, f"stop must have one of the keys {', '.join(STOP_KEYS)}.")
    if space.stop:
        for key in ("search_share", "candidate_share", "trial_share"):
            require(key not in given_keys, f"{key} has no effect: stop sets the length of each trial. Remove {key}.")
    elif space.is_planned:
        require(
            "trial_share" not in given_keys,
            "trial_share has no effect: with trial_count or grid, the trials divide search_share equally. Remove it.",
        )
    require(
        not (space.is_planned and any(candidate.min_trial_time for candidate in space.candidates)),
        "min_trial_time has no effect: with stop, trial_count or grid, every planned trial runs. Remove it.",
    )
    if space.grid:
        _validate_grid(space)
    elif space.trial_count:
        require(
            space.trial_count >= space.min_trial_count,
            f"trial_count must be at least {space.min_trial_count}, so that each candidate has a trial and the same "
            "number of them, `first` trials included.",
        )


def _resolve_space(
    space: Space, directory: Path, restriction: Restriction, changes: Mapping[str, JsonValue], release: str | None
) -> Space:
    changes = {"max_params": space.max_params, **changes}
    require(
        not space.max_params or (restriction.parameter_count or 0) <= space.max_params,
        f"--params is over the cap of {space.max_params:,}. Raise --max-params too.",
    )
    resolve_base = partial(_resolve_base, directory=directory, changes=changes, release=release)
    candidates = restrict_candidates(_list_written_candidates(space, directory, changes), restriction, resolve_base)
    recipes = [recipe for candidate in candidates for recipe in _validate_candidate(candidate)]
    names = {candidate.name for candidate in candidates}
    require(len(names) == len(candidates), "Two candidates have the same name. Set `name` in each.")
    data_sources = {(each.data.filters, each.data.subset, each.data.split, each.data.column) for each in recipes}
    require(
        len(data_sources) == 1, "All trials must read the same games: data.filters, subset, split and column differ."
    )
    return replace(space, candidates=tuple(candidates))


def locate_space(name: str | Path) -> Path:
    """Return the directory that the preset paths of a space are relative to."""
    return Path(str(find_toml(name, "spaces"))).parent


def load_space(
    name: str | Path,
    restriction: Restriction | None = None,
    *,
    max_params: int | None = None,
    changes: Mapping[str, JsonValue] | None = None,
    release: str | None = None,
) -> Space:
    """Load a shipped space by name or a user's by path, read its presets, and validate every choice.

    `release` is a key of `find_archived_spaces(name)`, and selects that release's space and presets.
    """
    restriction = restriction or Restriction()
    table = read_toml(find_archived_spaces(name)[release] if release else find_toml(name, "spaces"))
    if max_params is not None:
        table["max_params"] = max_params
    if restriction.family is not None:
        get_family(restriction.family)  # refuses an unknown name
    try:
        space = _resolve_space(build_settings(Space, table), locate_space(name), restriction, changes or {}, release)
        _validate_plan(space, table.keys())
        return space
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
