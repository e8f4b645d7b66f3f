"""The inner loop of k-means: points' nearest centres, from products that never leave the registers."""

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.cpu.memory import element, stack
from gausscore_server.kernels.cpu.vector import LANES, above, fma, load, lowest_bit, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

_POINTS = 4  # at a time
_SUMS = _POINTS * LANES


@inline
def _keep(sums: Floats, at: int, first: int, closest: Floats, labels: Ints) -> None:
    """Insert those of LANES centres, labelled from `first`, that are closer than the last in a point's sorted list."""
    closer = above(load(sums, at), closest[-1])
    while closer:
        lane, place = lowest_bit(closer), len(closest) - 1
        while place and closest[place - 1] < sums[at + lane]:
            closest[place], labels[place] = closest[place - 1], labels[place - 1]
            place -= 1
        closest[place], labels[place] = sums[at + lane], first + lane
        closer &= (closer - 1) & above(load(sums, at), closest[-1])


@kernel(reads(float32, 2), reads(int64), reads(float32, 3), int64, writes(float32, 2), writes(int64, 2))
def find_nearest(points: Floats, which: Ints, panels: Floats, first: int, closest: Floats, labels: Ints) -> None:
    """Offer some centres, labelled from `first`, to the lists of the points `which`.

    A panel has LANES centres as columns, and under them a row of minus half their squared lengths. The *closeness* of a
    point and a centre is their product plus that number, which falls as their distance grows.
    """
    sums, width, last = stack(np.float32, _SUMS), points.shape[1], len(which) - 1
    for place in range(0, len(which), _POINTS):
        p, q = which[place] * width, which[min(place + 1, last)] * width
        r, s = which[min(place + 2, last)] * width, which[min(place + 3, last)] * width
        for panel in range(len(panels)):
            start = panel * (width + 1) * LANES
            a = b = c = d = load(panels, start + width * LANES)
            for j in range(width):
                lanes = load(panels, start + j * LANES)
                a, b = fma(lanes, element(points, p + j), a), fma(lanes, element(points, q + j), b)
                c, d = fma(lanes, element(points, r + j), c), fma(lanes, element(points, s + j), d)
            for i, total in enumerate((a, b, c, d)):
                store(sums, i * LANES, total)
            for i, point in enumerate(which[place : place + _POINTS]):
                _keep(sums, i * LANES, first + panel * LANES, closest[point], labels[point])
