"""Randomness without state: each draw is a function of its keys, such as seed, step and example.

Stored runs depend on these exact values, so they are plain integer arithmetic and not a library's
generator, whose stream may change between versions.
"""

import random
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

Seeds = NDArray[np.uint64]


class Purpose(IntEnum):
    """A first key that keeps the draws for different purposes apart."""

    ORDER = 1
    EXAMPLE = 2
    DROPOUT = 3
    HOLD_OUT = 4
    EVALUATION = 5
    GROUPING = 6
    SHOTS = 7
    BOOTSTRAP = 8
    STEP = 100  # the numbers below are left to the jobs


def mix(*keys: ArrayLike) -> Seeds:
    """Hash non-negative integers to 64 bits with SplitMix64's rounds. Arrays broadcast."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def uniform(*keys: ArrayLike) -> NDArray[np.float64]:
    """Numbers in [0, 1), one for each element of the broadcast keys."""
    return (mix(*keys) >> np.uint64(11)) * 2.0**-53


def seed_global_generators(seed: int) -> None:
    """Seed Python's and NumPy's, for a user's code that draws from them."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def permute(positions: ArrayLike, size: int, *keys: int) -> NDArray[np.int64]:
    """Where `positions` go in a shuffle of range(size), without ever holding the shuffle.

    A Feistel network permutes the next power of four; results beyond `size` go through again.
    """
    values = np.array(positions, dtype=np.uint64, ndmin=1)
    if len(values) and int(values.max()) >= size:
        raise IndexError(f"position {values.max()} is outside a shuffle of {size}")
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low_half = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = mix(*keys, np.arange(6))
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & low_half
        for round_key in round_keys:
            left, right = right, left ^ (mix(round_key ^ right) & low_half)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
