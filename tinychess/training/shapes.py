"""The few fixed shapes to which a run's batches are padded."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from tinychess.models.batch_layout import BatchLayout, Sizes
from tinychess.models.objective import Batch

SAMPLE_STEP_COUNT = 12
_HEADROOM_DEVIATIONS = 3  # about one batch in a hundred then exceeds the common sizes
_GROWTH_FACTOR = 1.25
_SIZE_MULTIPLE = 16


def _round_size(size: float) -> int:
    return _SIZE_MULTIPLE * max(1, math.ceil(size / _SIZE_MULTIPLE))


def get_shape_key(batch: Batch) -> Hashable:
    """Return a value that is equal for two padded batches only if one CUDA graph can compute both."""
    return tuple(tuple(field.shape) if isinstance(field, Tensor) else field for field in batch)


class ShapePlan:
    """Common sizes that fit nearly every batch, and overflow sizes for the rest, which grow when they must."""

    def __init__(self, layout: BatchLayout[Batch], sample_steps: Sequence[Sequence[Batch]]) -> None:
        self._layout = layout
        sizes = np.array([np.max([layout.measure_batch(batch) for batch in step], axis=0) for step in sample_steps])
        upper_bounds = np.maximum(sizes.mean(0) + _HEADROOM_DEVIATIONS * sizes.std(0), sizes.max(0))
        self._common_sizes = tuple(map(_round_size, upper_bounds))
        self._overflow_sizes = tuple(_round_size(_GROWTH_FACTOR * size) for size in self._common_sizes)

    def has_common_shape(self, batch: Batch) -> bool:
        sizes = self._layout.measure_batch(batch)
        return all(size <= limit for size, limit in zip(sizes, self._common_sizes, strict=True))

    def _grow_overflow_sizes(self, sizes: Sizes) -> Sizes:
        self._overflow_sizes = tuple(
            limit if size <= limit else _round_size(_GROWTH_FACTOR * size)
            for size, limit in zip(sizes, self._overflow_sizes, strict=True)
        )
        return self._overflow_sizes

    def pad_batch(self, batch: Batch) -> Batch:
        if self.has_common_shape(batch):
            return self._layout.pad_batch(batch, self._common_sizes)
        return self._layout.pad_batch(batch, self._grow_overflow_sizes(self._layout.measure_batch(batch)))
