"""Finding the depths and widths that fit under a cap on parameters."""

import math
from bisect import bisect_right
from dataclasses import replace

from tinychess.models.base import GPU_SIZE_MULTIPLE
from tinychess.models.registry import count_parameters, get_family
from tinychess.models.settings import ModelSettings
from tinychess.tokenizers.vocabulary import Vocabulary

MIN_CAP_FRACTION = 0.98  # a model with at least this fraction of the cap's parameters fills the cap
_LAYER_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 96)
_WIDTHS = [*range(8, 256, 8), *range(256, 512, 32), *range(512, 32768, 64)]
_FEED_FORWARD_MULTIPLES = (64, 16, 8)
_MISALIGNMENT_PENALTY = 0.3  # a size that suits a GPU is worth this change in the logarithm of the feed-forward size
_MIN_WIDTH_PER_LAYER = 6
_MAX_WIDTH_PER_LAYER = 160


def _scale_model(base: ModelSettings, layer_count: int, width: int) -> ModelSettings:
    return get_family(base.family).scale_settings(base, layer_count, width)


def get_smallest_model(base: ModelSettings, layer_count: int = 1) -> ModelSettings:
    return replace(_scale_model(base, layer_count, _WIDTHS[0]), feed_forward=1)


def _fill_feed_forward(model: ModelSettings, vocabulary: Vocabulary, cap: int) -> ModelSettings | None:
    """Return `model` with the largest feed-forward size that fits, rounded down if it then still fills the cap."""
    base_count = count_parameters(replace(model, feed_forward=1), vocabulary)
    count_per_unit = count_parameters(replace(model, feed_forward=2), vocabulary) - base_count
    max_size = 1 + (cap - base_count) // count_per_unit if count_per_unit else model.feed_forward
    if max_size < 1:
        return None
    rounded_sizes = [max_size - max_size % step for step in _FEED_FORWARD_MULTIPLES if max_size >= 4 * step]
    filling_sizes = [
        size for size in rounded_sizes if base_count + (size - 1) * count_per_unit >= MIN_CAP_FRACTION * cap
    ]
    filled = replace(model, feed_forward=filling_sizes[0] if filling_sizes else max_size)
    # A custom model's parameter count need not be linear in `feed_forward`.
    return filled if count_parameters(filled, vocabulary) <= cap else None


def _count_misaligned_sizes(model: ModelSettings) -> int:
    return sum(size % GPU_SIZE_MULTIPLE != 0 for size in get_family(model.family).list_matrix_sizes(model))


def fit_model(base: ModelSettings, vocabulary: Vocabulary, cap: int, layer_count: int) -> ModelSettings | None:
    """Return the model of this depth under `cap` that is closest to its family's proportions, or None if none fits."""
    first_over_cap = bisect_right(
        _WIDTHS, cap, key=lambda width: count_parameters(_scale_model(base, layer_count, width), vocabulary)
    )
    candidates = []
    for width in _WIDTHS[max(0, first_over_cap - 1) : first_over_cap + 1]:
        proportional = _scale_model(base, layer_count, width)
        if filled := _fill_feed_forward(proportional, vocabulary, cap):
            distortion = abs(math.log(filled.feed_forward / proportional.feed_forward))
            candidates.append((distortion + _MISALIGNMENT_PENALTY * _count_misaligned_sizes(filled), filled))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _is_well_proportioned(model: ModelSettings) -> bool:
    is_deep_enough = model.layers > 1 and model.width <= _MAX_WIDTH_PER_LAYER * model.layers
    return is_deep_enough and 2 * model.feed_forward >= model.width


def list_fitting_models(base: ModelSettings, vocabulary: Vocabulary, cap: int) -> list[ModelSettings]:
    """Return one model for each reasonable depth. They fill the cap, unless it is so small that none can."""
    models: list[ModelSettings] = []
    for layer_count in _LAYER_COUNTS:
        model = fit_model(base, vocabulary, cap, layer_count)
        if model is None or (models and model.width < _MIN_WIDTH_PER_LAYER * layer_count):
            break
        models.append(model)
    filling_models = [model for model in models if count_parameters(model, vocabulary) >= MIN_CAP_FRACTION * cap]
    return list(filter(_is_well_proportioned, filling_models)) or filling_models[:1] or models[:1]
