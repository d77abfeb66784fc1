"""The stable hash behind splits and generated games. Stored corpora depend on it, so its results never change."""

import numpy as np
from numba import uint64

from tinychess.utils.jit import jit_inner

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # the fractional part, times 2**64


@jit_inner
def update_hash(state: np.uint64, value: int) -> np.uint64:
    """Mix `value` into the hash `state` with SplitMix64's finaliser."""
    mixed = (uint64(state) ^ uint64(value)) + GOLDEN_RATIO
    mixed = (mixed ^ mixed >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> uint64(27)) * uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> uint64(31)


@jit_inner
def hash_span(values: np.ndarray, start: int, stop: int) -> np.uint64:
    state = GOLDEN_RATIO
    for index in range(start, stop):
        state = update_hash(state, values[index])
    return state


@jit_inner
def hash_to_fraction(state: np.uint64) -> float:
    """Map a hash to a number in [0, 1)."""
    return (uint64(state) >> uint64(11)) / (1 << 53)
