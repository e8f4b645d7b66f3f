"""The float32 gradients of a weighted sum of divergences, in one loop whose vector lanes are dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32, int64, types

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu import vector
from gausscore_server.kernels.cpu.vector import LANES, load, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

_RAMP = np.repeat(np.array([0, 1], np.float32), LANES)  # loaded at n, it keeps the last n lanes
_derivatives = arithmetic.bind(inline, {name: getattr(vector, name) for name in arithmetic.PRIMITIVES}).derivatives


@inline
def _add(totals: Any, at: int, mean: Lanes, variance: Lanes) -> None:
    store(totals[0], at, load(totals[0], at) + mean)
    store(totals[1], at, load(totals[1], at) + variance)


def _three(array: Any) -> Any:
    return types.UniTuple(types.UniTuple(array, 2), 3)


@kernel(int64, _three(reads(float32, 2)), reads(int64, 2), reads(float32), _three(writes(float32, 2)))
def _accumulate(kind: int, inputs: Any, rows: Ints, weights: Floats, totals: Any) -> None:
    """Add each score's gradient, times its weight, to its `rows` of heads, relations and tails; d ≥ LANES."""
    head, relation, tail = inputs
    d = head[0].shape[1]
    for cell in range(len(weights)):
        for first in range(0, d, LANES):
            at = min(first, d - LANES)  # the last vector overlaps the one before it, with no weight where it does
            h, r, t = rows[0, cell] * d + at, rows[1, cell] * d + at, rows[2, cell] * d + at
            weight = load(_RAMP, at + LANES - first) * weights[cell]
            x = load(head[0], h) - load(tail[0], t) - load(relation[0], r)
            by_x, by_query, by_item = _derivatives(kind, x, load(head[1], h) + load(tail[1], t), load(relation[1], r))
            by_x, by_query = (weight + weight) * by_x, weight * by_query
            _add(totals[0], h, by_x, by_query)
            _add(totals[1], r, 0.0 - by_x, weight * by_item)
            _add(totals[2], t, 0.0 - by_x, by_query)


def _as_rows(values: Floats) -> Floats:
    """Contiguous rows of at least LANES numbers."""
    rows = values.reshape(-1, values.shape[-1])
    if rows.shape[1] >= LANES:
        return np.ascontiguousarray(rows)
    padded = np.ones((len(rows), LANES), np.float32)
    padded[:, : rows.shape[1]] = rows
    return padded


def differentiate(kind: int, operands: Sequence[tuple[Floats, Floats]], weights: Floats) -> list[Sequence[Floats]]:
    """The gradients by the means and the variances of a pair's or a triple's operands, which broadcast to `weights`."""
    dimension = operands[0][0].shape[-1]
    origin = np.zeros((1, dimension), np.float32)
    triple = [*operands, (origin, origin)][:3]  # a pair is a triple whose tail is a point at the origin
    inputs = tuple(tuple(map(_as_rows, each)) for each in triple)
    totals = tuple(tuple(np.zeros(part.shape, np.float32) for part in each) for each in inputs)
    rows = np.empty((3, *weights.shape), np.int64)
    for own, (mean, _) in zip(rows, triple, strict=True):
        own[...] = np.arange(mean.size // dimension).reshape(mean.shape[:-1])
    _accumulate(kind, inputs, rows.reshape(3, -1), weights.ravel(), totals)
    return [
        [part[:, :dimension].reshape(mean.shape) for part in total]
        for (mean, _), total in zip(operands, totals, strict=False)
    ]


def cells_a_slice(dimension: int, rows_a_cell: float) -> int:
    """Rows cost more than terms. Taking few at a time also keeps their totals in cache until they are added up."""
    return int((1 << 21) / (max(dimension, LANES) * (1 + 16 * rows_a_cell)))
