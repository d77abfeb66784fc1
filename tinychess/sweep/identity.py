"""What identifies a sweep, and how a command finds the stored sweep that it resumes, whichever release wrote it."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tinychess.artifacts.presets import find_archived_spaces
from tinychess.artifacts.recipe import apply_recipe_changes, parse_recipe, parse_stored_recipe
from tinychess.artifacts.resolution import resolve_resumed_recipe
from tinychess.errors import ConfigError
from tinychess.games.settings import DataSettings
from tinychess.sweep.candidate import Candidate
from tinychess.sweep.records import ObjectiveName, SweepRecord
from tinychess.sweep.restriction import Restriction
from tinychess.sweep.space import MAX_SECONDS, Space, load_space, locate_space
from tinychess.utils.config import (
    apply_overrides,
    build_settings,
    flatten_table,
    get_subtable,
    parse_seconds,
    require_at_most,
)
from tinychess.utils.json_types import JsonObject, JsonValue
from tinychess.utils.records import to_json_object

DATA_KEY = "--data"
FINGERPRINT_LENGTH = 12
TIME_KEY = "--time"
# The keys that release 0.1.0 lacked are omitted at their defaults, so that its sweeps keep their names.
_OPTIONAL_SPACE_KEYS = ("stop", "trial_count", "grid", "rescoring_rounds", "candidate_share", "objective")
_OPTIONAL_CANDIDATE_KEYS = ("tokenizers", "fallback", "min_trial_time", "inherited")
_OPTIONAL_FLAGS = ("--tokenizer", "--params", "--init")
_PLACEHOLDER_STOP = {"stop.steps": 1}  # a sweep ignores its presets' [stop]


def _build_candidate_identity(candidate: Candidate) -> JsonObject:
    items = to_json_object(candidate).items()
    return {key: value for key, value in items if key != "name" and (value or key not in _OPTIONAL_CANDIDATE_KEYS)}


def build_identity(space: Space, flags: Mapping[str, JsonValue]) -> JsonObject:
    """Return all that must be equal for a command to resume a sweep, as it is stored in JSON."""
    flags = {flag: value for flag, value in flags.items() if value is not None or flag not in _OPTIONAL_FLAGS}
    candidates = {candidate.name: _build_candidate_identity(candidate) for candidate in space.candidates}
    table = to_json_object(space)
    defaults = to_json_object(Space(candidates=space.candidates))
    table = {key: value for key, value in table.items() if key not in _OPTIONAL_SPACE_KEYS or value != defaults[key]}
    if space.stop:  # no trial depends on the time, so a sweep may resume with more of it
        del table["time"]
    return {**flags, **table, "candidates": candidates, "description": ""}


def compute_name(space_name: str, identity: Mapping[str, JsonValue]) -> str:
    """Return the name of the study, and the default name of the entry."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"chess-{space_name}-{digest[:6]}"


def build_complete_recipes(space: Space) -> dict[str, JsonObject]:
    """Return each candidate's recipe with its defaults, for `SweepRecord.recipes`."""
    return {candidate.name: parse_recipe(candidate.base).to_table() for candidate in space.candidates}


def _parse_stored_space(identity: Mapping[str, JsonValue]) -> Space:
    table = {key: value for key, value in identity.items() if not key.startswith("--")}
    candidates = get_subtable(identity, "candidates")
    table["candidates"] = [get_subtable(candidates, name) | {"name": name} for name in candidates]
    return build_settings(Space, table)


def _get_stored_table(record: SweepRecord, candidate: Candidate) -> JsonObject:
    if record.recipes is not None:
        return record.recipes[candidate.name]
    # Release 0.1.0 stored only the preset's keys. A preset without styles used all of them.
    has_styles = "styles" in get_subtable(candidate.base, "data")
    return apply_overrides(candidate.base, {} if has_styles else {"data.styles": DataSettings().styles})


def _pin_stored_values(candidate: Candidate, stored_table: JsonObject) -> Candidate:
    """Set in `base` each key whose default has changed since `stored_table` was written."""
    current_values = flatten_table(parse_recipe(candidate.base).to_table())
    stored_values = flatten_table(parse_stored_recipe(stored_table).to_table())
    changes = {key: value for key, value in stored_values.items() if current_values.get(key) != value}
    return replace(candidate, base=apply_overrides(candidate.base, changes))


def _build_identity_without_bases(space: Space) -> JsonObject:
    candidates = tuple(replace(candidate, base={}) for candidate in space.candidates)
    return build_identity(replace(space, candidates=candidates), {})


@dataclass(frozen=True, kw_only=True)
class ResolvedSweep:
    space: Space
    identity: JsonObject
    limit_seconds: float  # the command's --time, which may exceed that of `identity`


@dataclass(frozen=True, kw_only=True)
class SweepRequest:
    """A command's arguments, except its games."""

    space_name: str | Path
    restriction: Restriction
    max_params: int | None
    settings: JsonObject  # of --set
    seed: int
    time: str | float | None
    objective: ObjectiveName | None = None  # overrides the space's
    can_extend: bool  # whether a stored sweep with a shorter --time matches

    @property
    def changes(self) -> JsonObject:
        """What the command sets in every candidate."""
        return self.settings | {"seed": self.seed}

    def resolve_new_sweep(self, release: str | None = None) -> ResolvedSweep:
        """Return the sweep that the command starts in `release`. Its identity lacks `DATA_KEY`."""
        restriction = self.restriction
        space = load_space(
            self.space_name, restriction, max_params=self.max_params, changes=self.changes, release=release
        )
        space = replace(space, objective=self.objective or space.objective)
        limit_seconds = parse_seconds(space.time if self.time is None else self.time)
        require_at_most("--time in seconds", limit_seconds, MAX_SECONDS)
        flags: JsonObject = {
            TIME_KEY: None if space.stop else limit_seconds,
            "--seed": self.seed,
            "--family": restriction.family,
            "--tokenizer": restriction.tokenizer,
            "--params": restriction.parameter_count,
            "--init": restriction.parent.weights_sha256[:FINGERPRINT_LENGTH] if restriction.parent else None,
        }
        return ResolvedSweep(space=space, identity=build_identity(space, flags), limit_seconds=limit_seconds)

    @cached_property
    def _sweeps_of_all_releases(self) -> list[ResolvedSweep]:
        sweeps = []
        for release in (None, *find_archived_spaces(self.space_name)):
            with suppress(ConfigError):  # if no stored sweep matches, the caller loads the current space again
                sweeps.append(self.resolve_new_sweep(release))
        return sweeps

    def _has_requested_flags(self, stored: JsonObject, requested: JsonObject) -> bool:
        stored_seconds = stored[TIME_KEY]
        requested_seconds = requested[TIME_KEY]
        if self.can_extend and isinstance(stored_seconds, float) and isinstance(requested_seconds, float):
            requested = requested | {TIME_KEY: min(stored_seconds, requested_seconds)}
        flags = [key for key in stored | requested if key.startswith("--") and key != DATA_KEY]
        return all(stored.get(flag) == requested.get(flag) for flag in flags)

    def _is_stored_recipe_requested(self, candidate: Candidate, stored_table: JsonObject, max_params: int) -> bool:
        settings = apply_overrides(candidate.settings, candidate.inherited)
        settings = apply_overrides(settings, {"max_params": max_params, **self.changes})
        resumed_recipe = resolve_resumed_recipe(
            candidate.locate_preset(locate_space(self.space_name)),
            apply_recipe_changes(settings, _PLACEHOLDER_STOP),
            apply_recipe_changes(stored_table, _PLACEHOLDER_STOP),
        )
        return resumed_recipe is not None

    def _match_stored_space(self, record: SweepRecord, requested: ResolvedSweep) -> Space | None:
        if not self._has_requested_flags(record.identity, requested.identity):
            return None
        stored_space = _parse_stored_space(record.identity)
        if _build_identity_without_bases(stored_space) != _build_identity_without_bases(requested.space):
            return None
        candidates = []
        for candidate in stored_space.candidates:
            stored_table = _get_stored_table(record, candidate)
            if not self._is_stored_recipe_requested(candidate, stored_table, stored_space.max_params):
                return None
            candidates.append(_pin_stored_values(candidate, stored_table))
        return replace(stored_space, candidates=tuple(candidates))

    def resolve_stored_sweep(self, record: SweepRecord) -> ResolvedSweep | None:
        """Return the stored sweep `record`, if this command meant it in the release that wrote it."""
        for requested in self._sweeps_of_all_releases:
            if space := self._match_stored_space(record, requested):
                return replace(requested, space=space, identity=record.identity)
        return None
