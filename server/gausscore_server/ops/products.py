"""All queries against all items by matrix products: two for the gradients, and one for the scores.

Once x² is expanded, each derivative of the KL divergences and of the Wasserstein distance is a sum of a number of
the query times a number of the item. Its weighted sum over the items is then the matrix of weights times a table
of the items' numbers, and likewise over the queries. The KL divergence itself expands in the same way.

Expanding x² cancels digits. With the means centred, the rounding error grows by a small multiple of μ²/v, where μ
and v belong to the side whose variance divides. If that ratio is too large, the products are taken in float64,
or the work is done term by term.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gausscore_server.kernels.arithmetic import KINDS, KL, REVERSE_KL, WASSERSTEIN
from gausscore_server.kernels.cpu.matmul import multiply
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops.comparing import Scorer
from gausscore_server.ops.gaussians import Array, Gaussians
from gausscore_server.ops.operands import Comparison
from gausscore_server.ops.steps import Steps, pause

_Sums = Callable[[Array, Array], tuple[Array, Array, Array]]  # `_weighted_sums`, with its weights
_LEAST_ROWS = 32  # on each side; with fewer, making the tables costs more than the products save
_LARGEST_RATIO = 256  # of μ²/v, for the products to be taken in the operands' own type
_LARGEST_MEAN_RATIO = 6  # of its mean over a row's dimensions, for the scores to keep the accuracy of a scan
_LARGEST_FACTOR = 1e15  # so that no sum of products overflows float32


def applies(kind: int, comparison: Comparison) -> bool:
    """Whether a comparison is of many queries with many items, under a similarity that has these products."""
    if kind not in (KL, REVERSE_KL, WASSERSTEIN) or len(comparison.shape) != 2:
        return False
    height, width = comparison.shape
    is_outer = sorted(operand.rows for operand in comparison.operands) == [(1, width), (height, 1)]
    return is_outer and min(height, width, tile_side(comparison.dimension)) >= _LEAST_ROWS


def tile_side(dimension: int) -> int:
    """The side of a square of weights whose products take about a slice."""
    return min(1024, int((2**26 / dimension) ** 0.5), max(1, (1 << 17) // dimension))


def scores(otherwise: Scorer, pace: Pace, comparison: Comparison, role: int | None) -> Steps[Array]:
    """The scores of (n, 1) queries with (1, m) items: by products where they keep their accuracy, else `otherwise`.

    Equal items tie, but the last bits differ from those of a scan. So these scores must be compared with no others.
    """
    kind, side = KINDS.index(comparison.scoring.similarity), tile_side(comparison.dimension)
    if kind not in (KL, REVERSE_KL) or comparison.dtype != np.float32 or not applies(kind, comparison):
        return (yield from otherwise(comparison, role))
    found = np.empty(comparison.shape, np.float32)
    with np.errstate(all="ignore"):
        centre = comparison.operands[0].gaussians.mean[:side, 0].mean(0)
    for block in comparison.blocks(side * side, side):
        yield from pause(*block)
        if not _score_tile(kind, comparison.take(block), centre, found[block], pace):
            del found
            return (yield from otherwise(comparison, role))
    return found


@np.errstate(all="ignore")
def _score_tile(kind: int, comparison: Comparison, centre: Array, out: Array, pace: Pace) -> bool:
    scoring, order = comparison.scoring, -1 if kind == REVERSE_KL else 1
    query, item = (_as_rows(operand.gaussians) for operand in comparison.operands[::order])
    query_mean, item_mean, precision = query.mean - centre, item.mean - centre, 1 / item.variance
    scaled_mean = item_mean * precision
    ratios = np.einsum("ij,ij->i", item_mean, scaled_mean)
    query_own = scoring.constant(comparison.dimension) - np.log(query.variance).sum(1)
    item_own = ratios + np.log(item.variance).sum(1)
    tables = (
        np.column_stack([np.square(query_mean) + query.variance, query_mean, query_own, np.ones_like(query_own)]),
        np.column_stack([precision, -2 * scaled_mean, np.ones_like(item_own), item_own]),
    )[::order]
    is_bounded = all(np.abs(table).max() <= _LARGEST_FACTOR for table in tables)
    if not (is_bounded and ratios.max() <= _LARGEST_MEAN_RATIO * comparison.dimension):
        return False
    multiply(tables[0] * (scoring.scale * scoring.formula.factor), tables[1].T, out, pace)
    return True


def _as_rows(gaussians: Gaussians) -> Gaussians:
    return Gaussians(*(part.reshape(-1, part.shape[-1]) for part in gaussians))


def differentiate(kind: int, operands: Sequence[Gaussians], weights: Array, pace: Pace) -> list[Sequence[Array]] | None:
    """As `Plain.differentiate`, or None if the products would lose too many digits even in float64."""
    order = -1 if kind == REVERSE_KL else 1  # which is the KL divergence with the roles exchanged
    query, item = operands[::order]
    weights = weights if query.mean.shape[:2] == (len(weights), 1) else weights.T
    query, item = _as_rows(query), _as_rows(item)
    centre = item.mean.mean(0)
    ratio = (np.square(item.mean - centre) / item.variance).max() * np.finfo(np.float64).eps
    if not ratio <= _LARGEST_RATIO * np.finfo(weights.dtype).eps:
        return None
    dtype = weights.dtype if ratio <= _LARGEST_RATIO * np.finfo(np.float64).eps else np.dtype(np.float64)
    query, item = (Gaussians(np.subtract(m, centre, dtype=dtype), np.asarray(v, dtype)) for m, v in (query, item))
    weights = weights.astype(dtype, copy=False)
    by_query, by_item = (_wasserstein, _wasserstein) if kind == WASSERSTEIN else (_kl_by_query, _kl_by_item)
    found = [
        by_query(query, item, partial(_weighted_sums, weights, pace)),
        by_item(item, query, partial(_weighted_sums, weights.T, pace)),
    ]
    return [[part.reshape(operands[i].mean.shape) for part in parts] for i, parts in enumerate(found[::order])]


def _weighted_sums(weights: Array, pace: Pace, first: Array, second: Array) -> tuple[Array, Array, Array]:
    """For each row of weights: their sum, and the sums of the rows of two tables under them."""
    table = np.hstack([first, second, np.ones_like(first[:, :1])])
    sums = multiply(weights, table, pace=pace) if weights.dtype == np.float32 else weights @ table
    return sums[:, -1:], sums[:, : first.shape[1]], sums[:, first.shape[1] : -1]


def _kl_by_query(query: Gaussians, item: Gaussians, sums: _Sums) -> Gaussians:
    precision = 1 / item.variance
    total, precisions, scaled_means = sums(precision, item.mean * precision)
    return Gaussians(2 * (query.mean * precisions - scaled_means), precisions - total / query.variance)


def _kl_by_item(item: Gaussians, query: Gaussians, sums: _Sums) -> Gaussians:
    total, means, moments = sums(query.mean, np.square(query.mean) + query.variance)
    offset = total * item.mean - means
    squares = moments + item.mean * (offset - means)  # the weighted sum of x² + the query's variance
    return Gaussians(2 * offset / item.variance, (total - squares / item.variance) / item.variance)


def _wasserstein(own: Gaussians, other: Gaussians, sums: _Sums) -> Gaussians:
    total, means, deviations = sums(other.mean, np.sqrt(other.variance))
    return Gaussians(2 * (total * own.mean - means), total - deviations / np.sqrt(own.variance))
