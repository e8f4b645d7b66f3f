"""The scores of a comparison: on the tuned kernels for float32, and by the plain formula for float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Backend, Ints, Queries
from gausscore_server.kernels.ranges import empty_extent, widen
from gausscore_server.ops.gaussians import Array, Gaussians, locate
from gausscore_server.ops.operands import Comparison, first_not_finite
from gausscore_server.ops.scan import score_broadcast
from gausscore_server.ops.similarities import Scoring, difference
from gausscore_server.ops.steps import Steps

HEAD, RELATION, TAIL = 0, 1, 2
ITEM = 1


class Plain(NamedTuple):
    """A way to score one block by the plain formula, and the terms that it gets through in a slice."""

    score: Callable[[Scoring, Sequence[Gaussians]], Array]
    slice_terms: int


def formula(xp: Any, scoring: Scoring, operands: Sequence[Gaussians]) -> Any:
    """The plain scores of a pair or a triple, on arrays of NumPy or torch."""
    query = difference(operands[HEAD], operands[TAIL]) if len(operands) == 3 else operands[0]
    return scoring.plain(xp, query, operands[ITEM])


NUMPY = Plain(np.errstate(all="ignore")(lambda scoring, operands: formula(np, scoring, operands)), 1 << 17)


def plain_scores(comparison: Comparison, plain: Plain) -> Steps[Array]:
    yield from comparison.check_defined()
    scores = np.empty(comparison.grid, comparison.dtype)
    for number, (block, operands) in enumerate(comparison.blocks(plain.slice_terms // comparison.dimension)):
        if number:
            yield
        scores[block] = plain.score(comparison.scoring, operands)
    return (yield from _finite(comparison, scores))


def choose_table(comparison: Comparison) -> int:
    """Which operand the kernels scan: the first of tail, head and relation to have an axis of candidates to itself.

    The three round differently. The first axis has no say, so a row scores the same in a batch of any size.
    """
    if len(comparison.operands) == 2:
        return ITEM
    varies = np.array([operand.rows[1:] for operand in comparison.operands]) > 1
    alone = (varies & (varies.sum(0) == 1)).any(1)
    return next((role for role in (TAIL, HEAD, RELATION) if alone[role]), TAIL)


def tuned_scores(comparison: Comparison, backend: Backend, role: int | None = None) -> Steps[Array]:
    """Put one operand on the device as a table, at once, and return the work of scanning it with the others."""
    role = choose_table(comparison) if role is None else role
    scoring, others, dimension = comparison.scoring, list(comparison.operands), comparison.dimension
    scanned = others.pop(role)
    rows = [np.ascontiguousarray(part).reshape(-1, dimension) for part in scanned.gaussians]
    table, extent = backend.wrap(*rows), empty_extent(dimension)
    for bounds, values in zip(extent, rows, strict=True):
        widen(bounds, values)
    shape = np.broadcast_shapes(*(operand.rows for operand in others))
    stretched = [[np.broadcast_to(part, (*shape, dimension)) for part in operand.gaussians] for operand in others]

    def prepare(places: Ints) -> Queries:
        # A query without a bound is fine: zero variances are refused first, and overflow afterwards.
        index = np.unravel_index(places, shape)
        first, *rest = (Gaussians(mean[index], variance[index]) for mean, variance in stretched)
        if role == TAIL:
            return scoring.prepare_triple("tail", first, rest[0], extent)[0]
        if role == HEAD:
            return scoring.prepare_triple("head", rest[0], first, extent)[0]
        with np.errstate(over="ignore"):
            return scoring.prepare_pair(difference(first, *rest) if rest else first, extent)[0]

    def scan() -> Steps[Array]:
        yield from comparison.check_defined()
        ids = np.arange(math.prod(scanned.rows)).reshape(scanned.rows)
        return (yield from _finite(comparison, (yield from score_broadcast(table, prepare, shape, ids))))

    return scan()


def _finite(comparison: Comparison, scores: Array) -> Steps[Array]:
    if (index := (yield from first_not_finite(scores))) is not None:
        index = index[: len(comparison.shape)]
        fields = ", ".join(operand.field for operand in comparison.operands)
        remedy = "rescale them" + (", or send float64" if scores.dtype == np.float32 else "")
        raise InvalidArgument(f"{locate('score', index)} of {fields} overflows {scores.dtype}; {remedy}", None, index)
    return scores.reshape(comparison.shape)
