"""Float32 gradients on a CPU, in one fused loop: the tuned counterpart of `autograd`, and tested against it.

A term of the divergence depends on x², the query's variance q and the item's c. With its three partial
derivatives, every input's gradient follows from x = μh − μt − μr, q = vh + vt and c = vr.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32, int64, types

from gausscore_server.kernels.cpu.memory import stack
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.gradients import Differentiator
from gausscore_server.ops.similarities import Scoring

KINDS = ("kl", "reverse_kl", "expected_likelihood", "wasserstein")
_KL, _REVERSE_KL, _LIKELIHOOD, _WASSERSTEIN = range(len(KINDS))
_SPAN = 256
_ONE = np.float32(1)


@inline
def _slopes(kind: Any, square: Any, query: Any, item: Any) -> Any:
    """A term's derivatives with respect to x², q and c."""
    if kind == _KL:
        precision = _ONE / item
        return precision, precision - _ONE / query, (_ONE - (query + square) * precision) * precision
    if kind == _REVERSE_KL:
        precision = _ONE / query
        return precision, (_ONE - (item + square) * precision) * precision, precision - _ONE / item
    if kind == _LIKELIHOOD:
        precision = _ONE / (query + item)
        slope = (_ONE - square * precision) * precision
        return precision, slope, slope
    ratio = np.sqrt(item) / np.sqrt(query)
    return _ONE, _ONE - ratio, _ONE - _ONE / ratio


@inline
def _fill(kind: Any, head: Any, relation: Any, tail: Any, weight: Any, out: Any) -> None:
    for j in range(len(head[0])):
        x = head[0][j] - tail[0][j] - relation[0][j]
        by_square, by_query, by_item = _slopes(kind, x * x, head[1][j] + tail[1][j], relation[1][j])
        out[0][j], out[1][j], out[2][j] = (weight + weight) * x * by_square, weight * by_query, weight * by_item


@inline
def _span(parts: Any, row: int, first: int) -> Any:
    return parts[0][row, first : first + _SPAN], parts[1][row, first : first + _SPAN]


@inline
def _add(totals: Any, sign: float, mean: Floats, variance: Floats) -> None:
    for j in range(len(totals[0])):
        totals[0][j] += np.float32(sign) * mean[j]
        totals[1][j] += variance[j]


def _three(array: Any) -> Any:
    return types.UniTuple(types.UniTuple(array, 2), 3)


@kernel(int64, _three(reads(float32, 2)), reads(int64, 2), reads(float32), _three(writes(float32, 2)))
def _accumulate(kind: int, inputs: Any, rows: Ints, weights: Floats, totals: Any) -> None:
    """For each score, add its gradient times its weight to the `rows` of the head, relation and tail that it has."""
    out = stack(np.float32, _SPAN), stack(np.float32, _SPAN), stack(np.float32, _SPAN)
    for cell in range(len(weights)):
        h, r, t, weight = rows[0, cell], rows[1, cell], rows[2, cell], weights[cell]
        for first in range(0, inputs[0][0].shape[1], _SPAN):
            head, relation, tail = _span(inputs[0], h, first), _span(inputs[1], r, first), _span(inputs[2], t, first)
            if kind == _KL:  # a constant in each branch gives each its own vector loop
                _fill(np.int64(_KL), head, relation, tail, weight, out)
            elif kind == _REVERSE_KL:
                _fill(np.int64(_REVERSE_KL), head, relation, tail, weight, out)
            elif kind == _LIKELIHOOD:
                _fill(np.int64(_LIKELIHOOD), head, relation, tail, weight, out)
            else:
                _fill(np.int64(_WASSERSTEIN), head, relation, tail, weight, out)
            _add(_span(totals[0], h, first), 1, out[0], out[1])
            _add(_span(totals[1], r, first), -1, out[0], out[2])
            _add(_span(totals[2], t, first), -1, out[0], out[1])


def _differentiate(scoring: Scoring, operands: Sequence[Gaussians], weights: Floats) -> list[Gaussians]:
    dimension = operands[0].mean.shape[-1]
    nothing = np.zeros((1, dimension), np.float32)
    triple = [*operands, Gaussians(nothing, nothing)][:3]  # a pair is a triple whose tail is a point at the origin
    inputs = tuple(tuple(np.ascontiguousarray(part).reshape(-1, dimension) for part in each) for each in triple)
    totals = tuple(tuple(np.zeros(part.shape, np.float32) for part in each) for each in inputs)
    rows = np.empty((3, *weights.shape), np.int64)
    for own, each in zip(rows, triple, strict=True):
        own[...] = np.arange(each.mean.size // dimension).reshape(each.mean.shape[:-1])
    scaled = weights.ravel() * np.float32(scoring.scale * scoring.formula.factor)
    _accumulate(KINDS.index(scoring.similarity), inputs, rows.reshape(3, -1), scaled, totals)
    return [
        Gaussians(*(part.reshape(each.mean.shape) for part in total))
        for each, total in zip(operands, totals, strict=False)
    ]


FUSED = Differentiator(_differentiate, 1 << 20)
