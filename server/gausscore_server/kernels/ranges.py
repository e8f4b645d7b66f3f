"""The range of a table's values, from which `preparation` proves that the kernels stay within float32's range."""

from typing import TypeAlias

import numpy as np
from numba import float32

from gausscore_server.kernels.interface import Floats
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
