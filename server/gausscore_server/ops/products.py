"""The gradients of all queries against all items as two matrix products, where the similarity allows it.

Under the KL divergences and the Wasserstein distance, each derivative in `kernels/arithmetic.py` is a sum of
a number of the query times a number of the item, once x² is expanded. Its weighted sum over the items is then
the matrix of weights times a table of the items' numbers, and likewise over the queries.

Expanding x² cancels digits. With the means centred, the rounding error grows by at most a small multiple of
μ²/v, where μ and v belong to the side whose variance divides. That ratio decides the type to compute in.
"""

from collections.abc import Sequence

import numpy as np

from gausscore_server.kernels.arithmetic import KL, REVERSE_KL, WASSERSTEIN
from gausscore_server.ops.gaussians import Array, Gaussians
from gausscore_server.ops.operands import Comparison

_LEAST_ROWS = 32  # on each side; with fewer, making the tables costs more than the products save
_LARGEST_RATIO = 256  # of μ²/v, for the products to be taken in the operands' own type


def applies(kind: int, comparison: Comparison) -> bool:
    """Whether a comparison is of many queries with many items, under a similarity that has these products."""
    if kind not in (KL, REVERSE_KL, WASSERSTEIN) or len(comparison.shape) != 2:
        return False
    height, width = comparison.shape
    is_outer = sorted(operand.rows for operand in comparison.operands) == [(1, width), (height, 1)]
    return is_outer and min(height, width) >= _LEAST_ROWS


def tile_side(dimension: int) -> int:
    """The side of a square of weights whose products take about a slice."""
    return min(1024, int((2**26 / dimension) ** 0.5), (1 << 17) // dimension)


def differentiate(kind: int, operands: Sequence[Gaussians], weights: Array) -> list[Sequence[Array]] | None:
    """As `Plain.differentiate`, or None if the products would lose too many digits even in float64."""
    order = -1 if kind == REVERSE_KL else 1  # which is the KL divergence with the roles exchanged
    query, item = operands[::order]
    weights = weights if query.mean.shape[:2] == (len(weights), 1) else weights.T
    query, item = (Gaussians(*(part.reshape(-1, part.shape[-1]) for part in each)) for each in (query, item))
    centre = item.mean.mean(0)
    ratio = (np.square(item.mean - centre) / item.variance).max() * np.finfo(np.float64).eps
    if not ratio <= _LARGEST_RATIO * np.finfo(weights.dtype).eps:
        return None
    dtype = weights.dtype if ratio <= _LARGEST_RATIO * np.finfo(np.float64).eps else np.dtype(np.float64)
    query, item = (Gaussians(np.subtract(m, centre, dtype=dtype), np.asarray(v, dtype)) for m, v in (query, item))
    weights = weights.astype(dtype, copy=False)
    if kind == WASSERSTEIN:
        found = [_wasserstein(query, item, weights), _wasserstein(item, query, weights.T)]
    else:
        found = [_kl_by_query(query, item, weights), _kl_by_item(item, query, weights.T)]
    return [[part.reshape(operands[i].mean.shape) for part in parts] for i, parts in enumerate(found[::order])]


def _weighted_sums(weights: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
    """For each row of weights: their sum, and the sums of the rows of two tables under them."""
    sums = weights @ np.hstack([first, second])
    return weights.sum(1, keepdims=True), sums[:, : first.shape[1]], sums[:, first.shape[1] :]


def _kl_by_query(query: Gaussians, item: Gaussians, weights: Array) -> Gaussians:
    precision = 1 / item.variance
    total, precisions, scaled_means = _weighted_sums(weights, precision, item.mean * precision)
    return Gaussians(2 * (query.mean * precisions - scaled_means), precisions - total / query.variance)


def _kl_by_item(item: Gaussians, query: Gaussians, weights: Array) -> Gaussians:
    total, means, moments = _weighted_sums(weights, query.mean, np.square(query.mean) + query.variance)
    offset = total * item.mean - means
    squares = moments + item.mean * (offset - means)  # the weighted sum of x² + the query's variance
    return Gaussians(2 * offset / item.variance, (total - squares / item.variance) / item.variance)


def _wasserstein(own: Gaussians, other: Gaussians, weights: Array) -> Gaussians:
    total, means, deviations = _weighted_sums(weights, other.mean, np.sqrt(other.variance))
    return Gaussians(2 * (total * own.mean - means), total - deviations / np.sqrt(own.variance))
