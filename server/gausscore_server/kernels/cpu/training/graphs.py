"""Loops over a graph's triples, which stay on the host whichever device trains: shuffling, and summing neighbours."""

import numpy as np
from numba import float32, int32, int64, uint64
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.lanes import load_first, store_first
from gausscore_server.kernels.cpu.memory import location, prefetch, stack
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, kernel, reads, writes
from gausscore_server.kernels.trainable import Ids

_AHEAD = 8  # triples between a prefetch and its use
_TOGETHER = 256  # places that go through the network at a time
_ODD = np.uint64(0x9E3779B97F4A7C15)


@kernel(reads(int32, 2), reads(uint64), int64, writes(int32, 2))
def shuffled(triples: Ids, keys: NDArray[np.uint64], first: int, out: Ids) -> None:
    """Fill `out` from place `first` of the random order of the triples that `keys` choose, without storing that order.

    A Feistel network with a round for each key permutes the numbers below a power of four. Applying it again until the
    result is below the number of triples permutes those.
    """
    half = np.uint64(1)
    while 1 << (2 * half) < len(triples):
        half += np.uint64(1)
    low = (np.uint64(1) << half) - np.uint64(1)
    places, waiting = stack(np.uint64, _TOGETHER), stack(np.int64, _TOGETHER)
    for start in range(0, len(out), _TOGETHER):
        count = min(_TOGETHER, len(out) - start)
        for i in range(count):
            places[i], waiting[i] = first + start + i, start + i
        while count:
            for key in keys:
                for i in range(count):  # one round for many places at once, which vectorises
                    right = places[i] & low
                    mixed = (right ^ key) * _ODD
                    mixed = ((mixed ^ (mixed >> np.uint64(32))) * _ODD) >> (np.uint64(64) - half)
                    places[i] = (right << half) | ((places[i] >> half) ^ mixed)
            left = np.uint64(0)
            for i in range(count):  # no branch, as it could not be predicted
                out[np.uint64(waiting[i]), 0], places[left], waiting[left] = places[i], places[i], waiting[i]
                left += np.uint64(places[i] >= np.uint64(len(triples)))
            count = np.int64(left)  # type: ignore[assignment]
    for i in range(len(out)):  # the first column holds each triple's place
        place = np.uint32(out[i, 0])
        for column in range(3):
            out[i, column] = triples[place, column]


@inline
def _add_row(source: Floats, row: int, sums: Floats, target: int) -> None:
    d = source.shape[1]
    for j in range(0, d, LANES):
        total = load_first(sums, target * d + j, d - j, 0.0) + load_first(source, row * d + j, d - j, 0.0)
        store_first(sums, target * d + j, d - j, total)


@kernel(reads(int32, 2), reads(float32, 2), writes(float32, 2))
def add_neighbours(triples: Ids, rows: Floats, sums: Floats) -> None:
    """Add the row of each triple's head to the sum of its tail, and the other way round."""
    d = rows.shape[1]
    for i in range(len(triples)):
        for column in (0, 2):
            ahead = triples[min(i + _AHEAD, len(triples) - 1), column] * d
            for j in range(0, d, 16):
                prefetch(location(rows, ahead + j))
                prefetch(location(sums, ahead + j))
            _add_row(rows, triples[i, column], sums, triples[i, 2 - column])
