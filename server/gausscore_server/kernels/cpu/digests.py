"""The digest of a set of pairs of integers: the XOR of a 128-bit hash of each pair.

Order plays no part, and XOR undoes itself. So when pairs join a set or leave it, its digest changes by theirs.
These digests are part of the version of a format 2 model, so they must never change.
"""

import numpy as np
from numba import int64

from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import inline, kernel, reads


def digest_pairs(firsts: Ints | int, seconds: Ints) -> int:
    """The digest of distinct pairs. A single first value stands for all."""
    high, low = _digest(np.ascontiguousarray(firsts, np.int64), np.ascontiguousarray(seconds, np.int64))
    return high << 64 | low


@inline
def _mix(value: np.uint64) -> np.uint64:
    """One step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    value += np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel(reads(int64), reads(int64))
def _digest(firsts: Ints, seconds: Ints) -> tuple[int, int]:
    high = low = np.uint64(0)
    for i in range(len(seconds)):
        first, second = np.uint64(firsts[min(i, len(firsts) - 1)]), np.uint64(seconds[i])
        high ^= _mix(_mix(first) ^ second)
        low ^= _mix(_mix(~second) + first)
    return high, low  # type: ignore[return-value]
