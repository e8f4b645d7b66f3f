"""The scores of a comparison: on the tuned kernels for float32, and by the plain formula for float64."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Backend, Ints, Queries, Table
from gausscore_server.kernels.ranges import Extent, empty_extent, widen
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops.broadcast import score_broadcast
from gausscore_server.ops.gaussians import Array, Gaussians, locate
from gausscore_server.ops.operands import Comparison, Operand, blocks, first_not_finite, tiles
from gausscore_server.ops.plain import Plain
from gausscore_server.ops.similarities import difference
from gausscore_server.ops.steps import Steps, pause

HEAD, RELATION, TAIL = 0, 1, 2
ITEM = 1
_COPIED_AT_ONCE = 1 << 19
_PREPARED_AT_ONCE = 1024  # about the most queries that a scan holds
# The most in one tile: numbers and rows of the scanned operand, numbers of the queries, and scores.
_TABLE_NUMBERS, _TABLE_ROWS, _QUERY_NUMBERS, _TILE_CELLS = 1 << 22, 1 << 18, 1 << 19, 1 << 23

Scorer: TypeAlias = Callable[[Comparison, int | None], Steps[Array]]
"""Scores a comparison that has passed `check_defined`. The second argument may say which operand to scan."""


def plain_scores(plain: Plain, comparison: Comparison) -> Steps[Array]:
    scores = np.empty(comparison.grid, comparison.dtype)
    for block in comparison.blocks(plain.slice_terms // comparison.dimension):
        yield from pause(*block)
        scores[block] = plain.score(comparison.scoring, [each.take(block).gaussians for each in comparison.operands])
    return (yield from _finite(comparison, scores))


def choose_table(comparison: Comparison) -> int:
    """Which operand the kernels scan: the first of tail, head and relation to have an axis of candidates to itself.

    The three choices round differently. The first axis is ignored, so a row scores the same in a batch of any size.
    """
    if len(comparison.operands) == 2:
        return ITEM
    varies = np.array([operand.rows[1:] for operand in comparison.operands]) > 1
    alone = (varies & (varies.sum(0) == 1)).any(1)
    return next((role for role in (TAIL, HEAD, RELATION) if alone[role]), TAIL)


def working_bytes(comparison: Comparison) -> int:
    """The most memory that `tuned_scores` holds between slices, besides its result."""
    if comparison.dtype != np.float32:
        return 0
    role = choose_table(comparison)
    tile = comparison.take(tuple(slice(0, size) for size in _tile_sizes(comparison, role)))
    others = list(tile.operands)
    scanned = others.pop(role)
    table = math.prod(scanned.rows) * (8 + (0 if _is_contiguous(scanned) else 8 * tile.dimension))
    queries = min(_PREPARED_AT_ONCE, math.prod(np.broadcast_shapes(*(operand.rows for operand in others))))
    return table + 12 * tile.dimension * queries + (0 if tile.shape == comparison.grid else 4 * tile.size)


def tuned_scores(backend: Backend, pace: Pace, comparison: Comparison, role: int | None = None) -> Steps[Array]:
    """Score in tiles, so that the staged tables, prepared queries and indexes stay small whatever the shapes are."""
    role = choose_table(comparison) if role is None else role
    sizes = _tile_sizes(comparison, role)
    if sizes == list(comparison.grid):
        return (yield from _finite(comparison, (yield from _scan(backend, pace, comparison, role))))
    scores = np.empty(comparison.grid, np.float32)
    for tile in tiles(comparison.grid, sizes):
        yield
        yield from copy_scores((yield from _scan(backend, pace, comparison.take(tile), role)), scores[tile])
    return (yield from _finite(comparison, scores))


def copy_scores(scores: Array, target: Array) -> Steps[None]:
    for block in blocks(target.shape, _COPIED_AT_ONCE):
        yield from pause(*block)
        target[block] = scores[block]


def _tile_sizes(comparison: Comparison, role: int) -> list[int]:
    """A tile's length on each axis. The leading axes shrink first, which keeps an operand's rows contiguous."""
    sizes, dimension, others = list(comparison.grid), comparison.dimension, list(comparison.operands)
    table = [axis for axis, length in enumerate(others.pop(role).rows) if length > 1]
    queries = [axis for axis in range(len(sizes)) if any(operand.rows[axis] > 1 for operand in others)]
    for shrinking, counted, most in (
        (table, table, min(_TABLE_ROWS, _TABLE_NUMBERS // dimension)),
        (queries, queries, min(_TABLE_ROWS, _QUERY_NUMBERS // dimension)),
        (queries, range(len(sizes)), _TILE_CELLS),
    ):
        for axis in shrinking:
            sizes[axis] = max(1, min(sizes[axis], most * sizes[axis] // math.prod(sizes[each] for each in counted)))
    return sizes


def _scan(backend: Backend, pace: Pace, comparison: Comparison, role: int) -> Steps[Array]:
    """Put one operand on the device as a table, and scan it with queries made of the others."""
    scoring, others, dimension = comparison.scoring, list(comparison.operands), comparison.dimension
    scanned = others.pop(role)
    table, extent = yield from _stage(backend, scanned)
    shape = np.broadcast_shapes(*(operand.rows for operand in others))
    stretched = [[np.broadcast_to(part, (*shape, dimension)) for part in operand.gaussians] for operand in others]

    def prepare(places: Ints) -> Queries:
        # `bounded` can be ignored: zero variances have been refused, and the scores are checked for overflow.
        index = np.unravel_index(places, shape)
        first, *rest = (Gaussians(mean[index], variance[index]) for mean, variance in stretched)
        if role == TAIL:
            return scoring.prepare_triple("tail", first, rest[0], extent).queries
        if role == HEAD:
            return scoring.prepare_triple("head", rest[0], first, extent).queries
        with np.errstate(over="ignore"):
            return scoring.prepare_pair(difference(first, *rest) if rest else first, extent).queries

    ids = np.arange(table.shape[0]).reshape(scanned.rows)
    return (yield from score_broadcast(table, prepare, shape, ids, pace))


def _stage(backend: Backend, operand: Operand) -> Steps[tuple[Table, Extent]]:
    """An operand as a table, with its extent. A CPU reads it in place if it is contiguous."""
    count, dimension = math.prod(operand.rows), operand.gaussians.mean.shape[-1]
    in_place = backend.is_host and _is_contiguous(operand)
    if in_place:
        table: Table = backend.wrap(*(part.reshape(count, dimension) for part in operand.gaussians))
    else:
        table = backend.allocate(count, dimension)
    extent, rows = empty_extent(dimension), range(0)
    for block in blocks(operand.rows, _COPIED_AT_ONCE // dimension):
        yield from pause(*block)
        rows = range(rows.stop, rows.stop + math.prod(part.stop - part.start for part in block))
        for part, values in enumerate(operand.gaussians):
            values = np.ascontiguousarray(values[block]).reshape(-1, dimension)
            widen(extent[part], values)
            if not in_place:
                table.write(part, rows, values)
    return table, extent


def _is_contiguous(operand: Operand) -> bool:
    return all(part.flags.c_contiguous for part in operand.gaussians)


def _finite(comparison: Comparison, scores: Array) -> Steps[Array]:
    if (index := (yield from first_not_finite(scores))) is not None:
        index = (index[0] + comparison.first_row, *index[1:])[: len(comparison.shape)]
        fields = ", ".join(operand.field for operand in comparison.operands)
        remedy = "rescale them" + (", or send float64" if scores.dtype == np.float32 else "")
        raise InvalidArgument(f"{locate('score', index)} of {fields} overflows {scores.dtype}; {remedy}", None, index)
    return scores.reshape(comparison.shape)
