"""From the candidates that a space's file lists to those that a command's flags select."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tinychess.artifacts.applicability import is_key_under
from tinychess.artifacts.presets import list_shipped_files
from tinychess.artifacts.recipe import Recipe
from tinychess.errors import ConfigError
from tinychess.models.solver import MIN_CAP_FRACTION
from tinychess.sweep.candidate import SIZE_KEY, TOKENIZER_KEY, Candidate
from tinychess.sweep.parent import Parent
from tinychess.utils.config import apply_overrides, flatten_table, get_subtable, iterate_leaves, require
from tinychess.utils.json_types import JsonObject


@dataclass(frozen=True, kw_only=True)
class Restriction:
    family: str | None = None
    tokenizer: str | None = None
    parameter_count: int | None = None
    parent: Parent | None = None


def expand_tokenizers(candidate: Candidate, tokenizer_names: Sequence[str]) -> Iterator[Candidate]:
    """Yield a candidate for each tokenizer. Its preset is the shipped `PRESET-TOKENIZER`, if there is one."""
    require(
        TOKENIZER_KEY not in flatten_table(candidate.settings) | flatten_table(candidate.search),
        f"candidate {candidate.name}: tokenizers sets {TOKENIZER_KEY}. Remove that key from settings and search.",
    )
    shipped_presets = list_shipped_files("presets")
    for tokenizer_name in tokenizer_names:
        tuned_preset = f"{candidate.preset}-{tokenizer_name}"
        yield replace(
            candidate,
            preset=tuned_preset if {candidate.preset, tuned_preset} <= shipped_presets.keys() else candidate.preset,
            name=f"{candidate.name}-{tokenizer_name}",
            tokenizers=(),
            settings=apply_overrides(candidate.settings, {TOKENIZER_KEY: tokenizer_name}),
        )


def _remove_keys(table: JsonObject, keys: tuple[str, ...]) -> JsonObject:
    return apply_overrides({}, {key: value for key, value in iterate_leaves(table) if not is_key_under(key, keys)})


def _remove_searched_keys(candidate: Candidate, *keys: str) -> Candidate:
    first_trials = tuple(_remove_keys(table, keys) for table in candidate.first)
    return replace(candidate, search=_remove_keys(candidate.search, keys), first=first_trials)


def _fix_tokenizer(candidate: Candidate, tokenizer_name: str) -> Candidate:
    """Replace a search over tokenizers with one of its choices."""
    if TOKENIZER_KEY not in flatten_table(candidate.search):
        return candidate
    first_trials = tuple(
        table for table in candidate.first if flatten_table(table).get(TOKENIZER_KEY) in (None, tokenizer_name)
    )
    settings = apply_overrides(candidate.settings, {TOKENIZER_KEY: tokenizer_name})
    return _remove_searched_keys(replace(candidate, first=first_trials, settings=settings), TOKENIZER_KEY)


def _fix_parameter_count(candidate: Candidate, parameter_count: int) -> Candidate:
    """A preset that already has about `parameter_count` parameters keeps its shape in the `first` trials."""
    preset_count = candidate.base_values[SIZE_KEY]
    assert isinstance(preset_count, int)
    is_preset_close = MIN_CAP_FRACTION * parameter_count <= preset_count <= parameter_count
    candidate = _remove_searched_keys(candidate, SIZE_KEY)
    return replace(
        candidate, search=candidate.search | {SIZE_KEY: [preset_count if is_preset_close else parameter_count]}
    )


def _inherit_model(candidate: Candidate, parent: Parent) -> Candidate:
    """Fix the model and the tokenizer at the parent's. A candidate's custom code stays: it may be a later edit."""
    inherited: JsonObject = {"init": parent.name}
    if parent.recipe:
        for section in ("model", "tokenizer"):
            values = get_subtable(parent.recipe.to_table(), section)
            has_custom_code = get_subtable(candidate.base, section).get("code")
            inherited[section] = _remove_keys(values, ("code", "own", "name")) if has_custom_code else values
    return replace(_remove_searched_keys(candidate, SIZE_KEY, "model", "tokenizer"), inherited=inherited)


def _select_by_flags(candidates: list[Candidate], family: str | None, tokenizer: str | None) -> list[Candidate]:
    selected = [candidate for candidate in candidates if family in (None, candidate.family_name)]
    require(selected, f"The space has no candidate of the {family} family.")
    if tokenizer is None:
        return selected
    tokenizer_names = dict.fromkeys(name for candidate in selected for name in candidate.tokenizer_names)
    if tokenizer not in tokenizer_names:
        subject = f"{family} candidate" if family else "candidate"
        raise ConfigError(f"No {subject} has the tokenizer {tokenizer!r}. Choose from {', '.join(tokenizer_names)}.")
    return [_fix_tokenizer(candidate, tokenizer) for candidate in selected if tokenizer in candidate.tokenizer_names]


def _select_for_parent(candidates: list[Candidate], recipe: Recipe, restriction: Restriction) -> list[Candidate]:
    """If no candidate of the parent's family has its tokenizer, the first one gives the training settings."""
    family = recipe.model.family
    tokenizer = recipe.tokenizer.name
    require(restriction.family in (None, family), f"--init names a model of the {family} family. Remove --family.")
    require(restriction.tokenizer in (None, tokenizer), f"--init names a {tokenizer} model. Remove --tokenizer.")
    selected = _select_by_flags(candidates, family, None)
    if any(tokenizer in candidate.tokenizer_names for candidate in selected):
        return _select_by_flags(selected, family, tokenizer)
    return selected[:1]


def restrict_candidates(
    candidates: list[Candidate], restriction: Restriction, resolve_base: Callable[[Candidate], Candidate]
) -> list[Candidate]:
    """`resolve_base` returns a candidate with its `base` set. The returned candidates have theirs."""
    parent = restriction.parent
    candidates = list(map(resolve_base, candidates))
    if parent and parent.recipe:
        candidates = _select_for_parent(candidates, parent.recipe, restriction)
    else:
        candidates = _select_by_flags(candidates, restriction.family, restriction.tokenizer)
    candidates = [candidate for candidate in candidates if not candidate.fallback] or candidates
    if parent:
        candidates = [_inherit_model(candidate, parent) for candidate in candidates]
    candidates = [resolve_base(replace(candidate, fallback=False)) for candidate in candidates]
    if restriction.parameter_count:
        return [_fix_parameter_count(candidate, restriction.parameter_count) for candidate in candidates]
    return candidates
