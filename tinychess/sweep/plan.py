"""The trials that a sweep enqueues before it starts. They depend on the space and the seed, and on no result."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from tinychess.sweep.candidate import Candidate
from tinychess.sweep.dimensions import Dimension, compute_quantile, count_values, list_values
from tinychess.sweep.space import CANDIDATE_KEY, Space
from tinychess.utils.config import flatten_table
from tinychess.utils.json_types import JsonObject

_DEFAULT_TRIAL_COUNT = 20  # for a space with a `stop`


def _iterate_grid(dimensions: dict[str, Dimension]) -> Iterator[JsonObject]:
    for values in itertools.product(*map(list_values, dimensions.values())):
        yield dict(zip(dimensions, values, strict=True))


def _iterate_latin_hypercubes(dimensions: dict[str, Dimension], size: int, rng: random.Random) -> Iterator[JsonObject]:
    """Yield points indefinitely. Each block of `size` has one point in each of `size` equal parts of a dimension."""
    while True:
        strata = {key: rng.sample(range(size), size) for key in dimensions}
        for index in range(size):
            yield {
                key: compute_quantile(dimension, (strata[key][index] + rng.random()) / size)
                for key, dimension in dimensions.items()
            }


def _iterate_distinct_trials(candidate: Candidate, trial_count: int, seed: int) -> Iterator[JsonObject]:
    """Yield the `first` trials and then sampled ones, until the candidate has no other combination of values."""
    dimensions = candidate.dimensions
    first_trials = candidate.list_first_trials()
    rng = random.Random(f"{seed} {candidate.name}")
    points = _iterate_latin_hypercubes(dimensions, max(1, trial_count - len(first_trials)), rng)
    first_points = _iterate_latin_hypercubes(dimensions, max(1, len(first_trials)), rng)
    completed_first_trials = (point | values for values, point in zip(first_trials, first_points, strict=False))
    combination_count = math.prod(map(count_values, dimensions.values()))
    seen_values = set()
    for trial in itertools.chain(completed_first_trials, points):
        if (values := tuple(trial.values())) not in seen_values:
            seen_values.add(values)
            yield trial
        if len(seen_values) >= combination_count:
            return


def _interleave_candidates(space: Space, trials_by_candidate: Sequence[Iterator[JsonObject]]) -> Iterator[JsonObject]:
    """Yield optuna parameters, round-robin over the candidates."""
    for group in itertools.zip_longest(*trials_by_candidate):
        for candidate, values in zip(space.candidates, group, strict=True):
            if values is not None:
                yield {CANDIDATE_KEY: candidate.name, **flatten_table(values, f"{candidate.name}.")}


def list_enqueued_trials(space: Space, seed: int) -> list[JsonObject]:
    """Return the optuna parameters of all trials of a planned space, or of the `first` trials of any other."""
    candidates = space.candidates
    if not space.is_planned:
        return list(_interleave_candidates(space, [iter(candidate.list_first_trials()) for candidate in candidates]))
    if space.grid:
        return list(_interleave_candidates(space, [_iterate_grid(candidate.dimensions) for candidate in candidates]))
    trial_count = space.trial_count or max(_DEFAULT_TRIAL_COUNT, space.min_trial_count)
    count_per_candidate = math.ceil(trial_count / len(candidates))
    trials_by_candidate = [_iterate_distinct_trials(candidate, count_per_candidate, seed) for candidate in candidates]
    return list(itertools.islice(_interleave_candidates(space, trials_by_candidate), trial_count))
