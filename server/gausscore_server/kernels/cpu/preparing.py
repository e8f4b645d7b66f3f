"""`preparation` on the host, with a query's dimensions in the lanes. A GPU's server uses it for rows in its memory."""

from typing import Any, TypeAlias

import numpy as np
from numba import boolean, float32, float64, int64, types
from numpy.typing import NDArray

from gausscore_server.kernels import arithmetic, preparation
from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu import lanes, vector
from gausscore_server.kernels.cpu.lanes import lane_max, lane_sum, load_first, store_first
from gausscore_server.kernels.cpu.vector import LANES, floats
from gausscore_server.kernels.interface import QUERIES, Floats, Ints, Queries, Recipe
from gausscore_server.kernels.jit import inline, kernel, reads, writes

Source: TypeAlias = tuple[Floats, Floats, Ints]
"""Means and variances, each (n, d), and the row of them that each query takes."""
Totals: TypeAlias = tuple[Lanes, Lanes, Lanes, Lanes]
"""Those of `preparation.accumulate`."""

RECIPE, EXTENT = types.NamedTuple((int64, int64, float64, float64, float64), Recipe), reads(float32, 3)
SOURCE = types.Tuple((reads(float32, 2), reads(float32, 2), types.Array(int64, 1, "A", readonly=True)))


@inline
def zeros_like(_: Lanes) -> Lanes:
    return floats(0)


assert LANES == preparation.WIDTH
_bound = preparation.bind(
    inline,
    {name: getattr(vector, name) for name in arithmetic.PRIMITIVES}
    | {"select": lanes.select, "minimum": lanes.minimum, "maximum": lanes.maximum, "zeros_like": zeros_like},
)
coefficients, accumulate = _bound.coefficients, _bound.accumulate
group_size, is_bounded = _bound.group_size, _bound.is_bounded


@inline
def _load_two(first: Floats, second: Floats, at: int, apart: int, count: int) -> tuple[Lanes, Lanes]:
    """`count` lanes of `first` from a flat index, and as many of `second` from `apart` floats further on."""
    return load_first(first, at, count, 1), load_first(second, at + apart, count, 1)


@inline
def no_totals() -> Totals:
    return floats(0), floats(0), floats(1), floats(1)


@inline
def prepare_query(
    recipe: Recipe, extent: Floats, parts: Any, q: int, out: Queries, slot: int, totals: Totals
) -> Totals:
    """Prepare query q of two sources in a slot of `out`, except its group size. Add its bounds to `totals`."""
    (first, second), d, sign = parts, out.mean.shape[1], floats(recipe.sign)
    one_start, other_start = first[2][q] * d, second[2][q] * d
    totals = floats(0), totals[1], totals[2], totals[3]
    for j in range(0, d, LANES):
        count = min(LANES, d - j)
        one = _load_two(first[0], first[1], one_start + j, 0, count)
        other = _load_two(second[0], second[1], other_start + j, 0, count)
        query = coefficients(recipe.rule, sign, one, other)
        means, variances = _load_two(extent, extent, j, d, count), _load_two(extent, extent, 2 * d + j, d, count)
        totals = accumulate(recipe.form, totals, (1 << count) - 1, query, means, variances)
        store_first(out.mean, slot * d + j, count, query[0])
        store_first(out.a, slot * d + j, count, query[1])
        store_first(out.w, slot * d + j, count, query[2])
    out.offset[slot] = (lane_sum(totals[0]) + np.float32(d * recipe.constant)) * np.float32(recipe.factor)
    return totals


@inline
def across_lanes(totals: Totals) -> tuple[float, float, float, float]:
    return lane_sum(totals[0]), lane_sum(totals[1]), -lane_max(0 - totals[2]), lane_max(totals[3])


@kernel(RECIPE, EXTENT, SOURCE, SOURCE, QUERIES, writes(boolean))
def _prepare(
    recipe: Recipe, extent: Floats, first: Source, second: Source, out: Queries, bounded: NDArray[np.bool_]
) -> None:
    for q in range(len(bounded)):
        totals = across_lanes(prepare_query(recipe, extent, (first, second), q, out, q, no_totals()))
        out.group[q] = group_size(recipe.form, totals[1], totals[2], totals[3])
        bounded[q] = is_bounded(totals, out.mean.shape[1], recipe.factor)


def blank(recipe: Recipe, count: int, dimension: int) -> Queries:
    """Queries that are yet to be written."""
    parts = np.empty((3, count, dimension), np.float32)
    offset, group = np.empty(count, np.float32), np.empty(count, np.int64)
    return Queries(recipe.form, recipe.factor, parts[0], parts[1], parts[2], offset, group)


def prepare(recipe: Recipe, extent: Floats, first: Source, second: Source) -> tuple[Queries, NDArray[np.bool_]]:
    """The queries, and whether each is sure to have finite scores with a table of this extent."""
    count = len(first[2])
    queries, bounded = blank(recipe, count, first[0].shape[1]), np.empty(count, np.bool_)
    _prepare(recipe, extent, first, second, queries, bounded)
    return queries, bounded
