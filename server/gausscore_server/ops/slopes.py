"""Float32 gradients on a CPU, in one fused loop whose vector lanes are dimensions: `autograd`'s tuned counterpart.

A term of the divergence depends on x², the query's variance q and the item's c. With its three partial
derivatives, every input's gradient follows from x = μh − μt − μr, q = vh + vt and c = vr.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32, int64, types

from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu.vector import LANES, floats, load, sqrt, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.gradients import Differentiator
from gausscore_server.ops.similarities import Scoring

KINDS = ("kl", "reverse_kl", "expected_likelihood", "wasserstein")
_KL, _REVERSE_KL, _LIKELIHOOD, _WASSERSTEIN = range(len(KINDS))
_RAMP = np.repeat(np.array([0, 1], np.float32), LANES)  # loaded at n, it keeps the last n lanes


@inline
def _slopes(kind: int, square: Lanes, query: Lanes, item: Lanes) -> Any:
    """A term's derivatives with respect to x², q and c."""
    if kind == _KL:
        precision = 1.0 / item
        return precision, precision - 1.0 / query, (1.0 - (query + square) * precision) * precision
    if kind == _REVERSE_KL:
        precision = 1.0 / query
        return precision, (1.0 - (item + square) * precision) * precision, precision - 1.0 / item
    if kind == _LIKELIHOOD:
        precision = 1.0 / (query + item)
        slope = (1.0 - square * precision) * precision
        return precision, slope, slope
    ratio = sqrt(item) / sqrt(query)
    return floats(1), 1.0 - ratio, 1.0 - 1.0 / ratio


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
            slopes = _slopes(kind, x * x, load(head[1], h) + load(tail[1], t), load(relation[1], r))
            by_x, by_query = (weight + weight) * x * slopes[0], weight * slopes[1]
            _add(totals[0], h, by_x, by_query)
            _add(totals[1], r, 0.0 - by_x, weight * slopes[2])
            _add(totals[2], t, 0.0 - by_x, by_query)


def _as_rows(values: Floats) -> Floats:
    """Contiguous rows of at least LANES numbers."""
    rows = values.reshape(-1, values.shape[-1])
    if rows.shape[1] >= LANES:
        return np.ascontiguousarray(rows)
    padded = np.ones((len(rows), LANES), np.float32)
    padded[:, : rows.shape[1]] = rows
    return padded


def _differentiate(scoring: Scoring, operands: Sequence[Gaussians], weights: Floats) -> list[Gaussians]:
    dimension = operands[0].mean.shape[-1]
    nothing = np.zeros((1, dimension), np.float32)
    triple = [*operands, Gaussians(nothing, nothing)][:3]  # a pair is a triple whose tail is a point at the origin
    inputs = tuple(tuple(map(_as_rows, each)) for each in triple)
    totals = tuple(tuple(np.zeros(part.shape, np.float32) for part in each) for each in inputs)
    rows = np.empty((3, *weights.shape), np.int64)
    for own, each in zip(rows, triple, strict=True):
        own[...] = np.arange(each.mean.size // dimension).reshape(each.mean.shape[:-1])
    scaled = weights.ravel() * np.float32(scoring.scale * scoring.formula.factor)
    _accumulate(KINDS.index(scoring.similarity), inputs, rows.reshape(3, -1), scaled, totals)
    return [
        Gaussians(*(part[:, :dimension].reshape(each.mean.shape) for part in total))
        for each, total in zip(operands, totals, strict=False)
    ]


def _cells_a_slice(dimension: int, rows_a_cell: float) -> int:
    """Rows cost more than terms. Few at a time also keeps their totals in cache until they are added up."""
    return int((1 << 21) / (max(dimension, LANES) * (1 + 16 * rows_a_cell)))


FUSED = Differentiator(_differentiate, _cells_a_slice)
