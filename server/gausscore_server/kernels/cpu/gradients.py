"""The float32 gradients of a weighted sum of divergences, in one loop whose vector lanes are dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32, int64, types

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu import vector
from gausscore_server.kernels.cpu.lanes import load_first, store_first
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

_derivatives = arithmetic.bind(inline, {name: getattr(vector, name) for name in arithmetic.PRIMITIVES}).derivatives


@inline
def _read(gaussians: Any, at: int, count: int) -> tuple[Lanes, Lanes]:
    return load_first(gaussians[0], at, count, 0.0), load_first(gaussians[1], at, count, 1.0)


@inline
def _add(totals: Any, at: int, count: int, by_mean: Lanes, by_variance: Lanes) -> None:
    mean, variance = _read(totals, at, count)
    store_first(totals[0], at, count, mean + by_mean)
    store_first(totals[1], at, count, variance + by_variance)


def _three(array: Any) -> Any:
    return types.UniTuple(types.UniTuple(array, 2), 3)


@kernel(int64, _three(reads(float32, 2)), reads(int64, 2), reads(float32), _three(writes(float32, 2)))
def _accumulate(kind: int, inputs: Any, rows: Ints, weights: Floats, totals: Any) -> None:
    """Add each score's gradient, times its weight, to its `rows` of heads, relations and tails."""
    d = inputs[0][0].shape[1]
    for cell, weight in enumerate(weights):
        for j in range(0, d, LANES):
            h, r, t = rows[0, cell] * d + j, rows[1, cell] * d + j, rows[2, cell] * d + j
            head, relation, tail = _read(inputs[0], h, d - j), _read(inputs[1], r, d - j), _read(inputs[2], t, d - j)
            x = head[0] - tail[0] - relation[0]
            by_x, by_query, by_item = _derivatives(kind, x, head[1] + tail[1], relation[1])
            by_x, by_query = (weight + weight) * by_x, weight * by_query
            _add(totals[0], h, d - j, by_x, by_query)
            _add(totals[1], r, d - j, 0.0 - by_x, weight * by_item)
            _add(totals[2], t, d - j, 0.0 - by_x, by_query)


def differentiate(kind: int, operands: Sequence[tuple[Floats, Floats]], weights: Floats) -> list[Sequence[Floats]]:
    """The gradients by the means and the variances of a pair's or a triple's operands, which broadcast to `weights`."""
    dimension = operands[0][0].shape[-1]
    origin = np.zeros((1, dimension), np.float32)
    triple = [*operands, (origin, origin)][:3]  # a pair is a triple whose tail is a point at the origin
    inputs = tuple(tuple(np.ascontiguousarray(part).reshape(-1, dimension) for part in each) for each in triple)
    totals = tuple(tuple(np.zeros(part.shape, np.float32) for part in each) for each in inputs)
    rows = np.empty((3, *weights.shape), np.int64)
    for own, (mean, _) in zip(rows, triple, strict=True):
        own[...] = np.arange(mean.size // dimension).reshape(mean.shape[:-1])
    _accumulate(kind, inputs, rows.reshape(3, -1), weights.ravel(), totals)
    return [[part.reshape(mean.shape) for part in total] for (mean, _), total in zip(operands, totals, strict=False)]


def cells_a_slice(dimension: int, rows_a_cell: float) -> int:
    """Rows cost more than terms. Taking few at a time also keeps their totals in cache until they are added up."""
    return int((1 << 21) / (max(dimension, LANES) * (1 + 16 * rows_a_cell)))
