"""What keeps the kernels inside float32's range: a table's extent, and each query's safe group size."""

import math
from typing import TypeAlias

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, SPAN, WEIGHTED
from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats, Ints
from gausscore_server.kernels.jit import kernel, reads, writes

Extent: TypeAlias = Floats
"""Shape (2, 2, d): of a table's MEAN and VARIANCE, the lowest and the highest value in each dimension."""

LARGEST = 1e37
"""No sum in a kernel may pass this, which leaves float32 a margin for normalisation."""


def empty_extent(dimension: int) -> Extent:
    extent = np.empty((2, 2, dimension), np.float32)
    extent[:, 0], extent[:, 1] = np.inf, -np.inf
    return extent


@kernel(writes(float32, 2), reads(float32, 2))
def widen(bounds: Floats, values: Floats) -> None:
    """Widen (2, d) lowest and highest values to cover (n, d) finite `values`."""
    low, high = bounds[0], bounds[1]
    for row in values:
        for j in range(len(row)):
            value = row[j]
            low[j] = min(low[j], value)
            high[j] = max(high[j], value)


@kernel(
    int64, reads(float32, 2), reads(float32, 2), reads(float32, 2), reads(float32, 3), writes(int64), writes(float32)
)
def _choose(form: int, mean: Floats, a: Floats, w: Floats, extent: Extent, groups: Ints, bounds: Floats) -> None:
    for q in range(len(mean)):
        lowest, highest, largest = np.float32(1), np.float32(1), np.float32(0)
        for j in range(mean.shape[1]):
            x = max(mean[q, j] - extent[MEAN, 0, j], extent[MEAN, 1, j] - mean[q, j])
            low, high = a[q, j] + extent[VARIANCE, 0, j], a[q, j] + extent[VARIANCE, 1, j]
            if form == WEIGHTED:
                term = w[q, j] * (x * x + extent[VARIANCE, 1, j])
            elif form == FRACTION:
                term = (x * x + w[q, j]) / low
            elif form == DISTANCE:
                term = x * x + a[q, j] * a[q, j] + extent[VARIANCE, 1, j]
            else:
                raise ValueError("unknown form")
            lowest, highest, largest = min(lowest, low), max(highest, high), max(largest, term)
        defined = form == DISTANCE or (lowest > 0 and highest < LARGEST)
        bounds[q] = (largest + np.float32(100)) * mean.shape[1] if defined else np.inf  # 100 covers a logarithm
        # FRACTION's total is the product times a sum of terms: it needs a margin above, and digits below.
        up = 124 - math.log2(1 + SPAN * largest) if form == FRACTION else 124
        down = 90 if form == FRACTION else 124
        steps = min(up / math.log2(highest * 1.001), down / -math.log2(lowest * 0.999))
        groups[q] = 16 if form == DISTANCE or steps >= 16 else 4 if steps >= 4 else 1


def choose_groups(form: int, mean: Floats, a: Floats, w: Floats, extent: Extent) -> tuple[Ints, Floats]:
    """Each query's `Queries.group`, and a bound on its sum against any row: infinite where none holds.

    Both depend only on that query and on the whole table, never on the other queries in its batch.
    """
    groups, bounds = np.empty(len(mean), np.int64), np.empty(len(mean), np.float32)
    _choose(form, mean, a, w, extent, groups, bounds)
    return groups, bounds
