"""The scores of a comparison: on the tuned kernels for float32, and by the plain formula for float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Backend, Ints, Queries, Table
from gausscore_server.kernels.ranges import Extent, empty_extent, widen
from gausscore_server.ops.gaussians import Array, Gaussians, locate
from gausscore_server.ops.operands import Comparison, Operand, between, blocks, first_not_finite
from gausscore_server.ops.scan import score_broadcast
from gausscore_server.ops.similarities import Scoring, difference
from gausscore_server.ops.steps import Steps

HEAD, RELATION, TAIL = 0, 1, 2
ITEM = 1
_STAGED_AT_ONCE = 1 << 19

Scorer: TypeAlias = Callable[[Comparison, int | None], Steps[Array]]
"""From a comparison, and the operand to scan if not the usual one, to its scores."""


class Plain(NamedTuple):
    """A way to score one block by the plain formula, and the terms that it gets through in a slice."""

    score: Callable[[Scoring, Sequence[Gaussians]], Array]
    slice_terms: int


def formula(xp: Any, scoring: Scoring, operands: Sequence[Gaussians]) -> Any:
    """The plain scores of a pair or a triple, on arrays of NumPy or torch."""
    query = difference(operands[HEAD], operands[TAIL]) if len(operands) == 3 else operands[0]
    return scoring.plain(xp, query, operands[ITEM])


NUMPY = Plain(np.errstate(all="ignore")(lambda scoring, operands: formula(np, scoring, operands)), 1 << 17)


def plain_scores(plain: Plain, comparison: Comparison) -> Steps[Array]:
    yield from comparison.check_defined()
    scores = np.empty(comparison.grid, comparison.dtype)
    for block, operands in comparison.blocks(plain.slice_terms // comparison.dimension):
        yield from between(block)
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


def tuned_scores(backend: Backend, comparison: Comparison, role: int | None = None) -> Steps[Array]:
    """Put one operand on the device as a table, and scan it with queries made of the others."""
    yield from comparison.check_defined()
    role = choose_table(comparison) if role is None else role
    scoring, others, dimension = comparison.scoring, list(comparison.operands), comparison.dimension
    scanned = others.pop(role)
    table, extent = yield from _stage(backend, scanned)
    shape = np.broadcast_shapes(*(operand.rows for operand in others))
    stretched = [[np.broadcast_to(part, (*shape, dimension)) for part in operand.gaussians] for operand in others]

    def prepare(places: Ints) -> Queries:
        # A query without a bound is fine: zero variances are refused first, and overflow afterwards.
        index = np.unravel_index(places, shape)
        first, *rest = (Gaussians(mean[index], variance[index]) for mean, variance in stretched)
        if role == TAIL:
            return scoring.prepare_triple("tail", first, rest[0], extent).queries
        if role == HEAD:
            return scoring.prepare_triple("head", rest[0], first, extent).queries
        with np.errstate(over="ignore"):
            return scoring.prepare_pair(difference(first, *rest) if rest else first, extent).queries

    ids = np.arange(table.shape[0]).reshape(scanned.rows)
    return (yield from _finite(comparison, (yield from score_broadcast(table, prepare, shape, ids))))


def _stage(backend: Backend, operand: Operand) -> Steps[tuple[Table, Extent]]:
    """An operand as a table, with its extent. A CPU reads it in place, unless its spread must be written out."""
    count, dimension = math.prod(operand.rows), operand.gaussians.mean.shape[-1]
    in_place = backend.name == "cpu" and all(part.flags.c_contiguous for part in operand.gaussians)
    if in_place:
        table: Table = backend.wrap(*(part.reshape(count, dimension) for part in operand.gaussians))
    else:
        table = backend.allocate(count, dimension)
    extent, rows = empty_extent(dimension), range(0)
    for block in blocks(operand.rows, _STAGED_AT_ONCE // dimension):
        yield from between(block)
        rows = range(rows.stop, rows.stop + math.prod(part.stop - part.start for part in block))
        for part, values in enumerate(operand.gaussians):
            values = np.ascontiguousarray(values[block]).reshape(-1, dimension)
            widen(extent[part], values)
            if not in_place:
                table.write(part, rows, values)
    return table, extent


def _finite(comparison: Comparison, scores: Array) -> Steps[Array]:
    if (index := (yield from first_not_finite(scores))) is not None:
        index = index[: len(comparison.shape)]
        fields = ", ".join(operand.field for operand in comparison.operands)
        remedy = "rescale them" + (", or send float64" if scores.dtype == np.float32 else "")
        raise InvalidArgument(f"{locate('score', index)} of {fields} overflows {scores.dtype}; {remedy}", None, index)
    return scores.reshape(comparison.shape)
