"""Prepared queries against a table, in slices whose results merge: scores join, counts add, top-k lists compete."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries, Rows, Table
from gausscore_server.ops import lists
from gausscore_server.ops.steps import Steps, paced, parts, pause

# Costs for each dimension, in terms of a scan.
_READ = 4  # of reading a row
_PAIR = 16  # of scoring a scattered pair
_PREPARE = 400  # of preparing a query

_BRIEF_TERMS = 16_000_000  # a millisecond or two on a CPU, however few cores share the work
_LEAST_DIMENSION = 16  # a shorter row costs about as much


def scan_slices(table: Table, queries: int, rows: int) -> float:
    """About how many slices these queries add to a scan of rows."""
    return queries * (rows + _PREPARE) * table.shape[1] / table.slice_terms


def pair_slices(table: Table, queries: int, pairs: int) -> float:
    """About how many slices it takes to score pairs."""
    return (pairs * _PAIR + queries * _PREPARE) * table.shape[1] / table.slice_terms


def is_brief(table: Table, queries: int, rows: int = 0, pairs: int = 0) -> bool:
    """Whether it takes only a moment to prepare queries, scan rows with them, and score pairs."""
    cost = (queries + _READ) * rows + pairs * _PAIR + queries * _PREPARE
    return cost * max(table.shape[1], _LEAST_DIMENSION) <= _BRIEF_TERMS


def pairs_a_slice(table: Table) -> int:
    return max(1, min(table.slice_terms // (_PAIR * table.shape[1]), 1 << 17))


def queries_a_slice(table: Table) -> int:
    """How many queries to prepare at a time, when few rows wait for each."""
    return max(1, min(table.slice_terms // (_PREPARE * table.shape[1]), 1 << 12))


def _runs(table: Table, queries: Queries, rows: Rows) -> Iterator[slice]:
    return paced(len(rows), table.slice_terms // ((len(queries.offset) + _READ) * table.shape[1]))


def score_pairs(table: Table, queries: Queries, owners: Ints, ids: Ints) -> Steps[Floats]:
    scores = np.empty(len(ids), np.float32)
    for part in parts(len(ids), pairs_a_slice(table)):
        yield from pause(part)
        scores[part] = table.score_pairs(queries, owners[part], ids[part])
    return scores


def count(table: Table, queries: Queries, rows: Rows, thresholds: Floats) -> Steps[Ints]:
    """How many of `rows` score above, and how many at, each query's threshold: (Q, 2)."""
    counts = np.zeros((len(thresholds), 2), np.int64)
    for run in _runs(table, queries, rows):
        yield from pause(run)
        counts += table.count(queries, rows[run], thresholds)
    return counts


def count_lists(table: Table, queries: Queries, candidates: Lists, thresholds: Floats) -> Steps[Ints]:
    """`count`, with each query's own rows."""
    owners = candidates.owners()
    scores = yield from score_pairs(table, queries, owners, candidates.ids)
    outcomes = scores > thresholds[owners], scores == thresholds[owners]
    return np.stack([np.bincount(owners[outcome], minlength=len(thresholds)) for outcome in outcomes], axis=1)


def best(table: Table, queries: Queries, rows: Rows, k: int, excluded: Lists) -> Steps[Lists]:
    """The keys of each query's k best among distinct `rows`, but for its sorted `excluded` list; best first."""
    top = np.empty((len(queries.offset), 0), np.int64)
    floors = np.full(len(top), keys.NONE)
    for run in _runs(table, queries, rows):
        yield from pause(run)
        top = np.concatenate([top, table.best(queries, rows[run], k, floors, excluded)], axis=1)
        if top.shape[1] >= k:
            top.partition(-k)
            top, floors = top[:, -k:], top[:, -k].copy()
    top.sort()
    real = top[:, ::-1] != keys.NONE
    return lists.from_lengths(real.sum(1), top[:, ::-1][real])


def best_of_lists(scores: Floats, candidates: Lists, k: int) -> Lists:
    """`best`, from the scores of each query's own distinct candidates."""
    packed, owners = keys.of(scores, candidates.ids), candidates.owners()
    order = (~packed).argsort()
    order = order[owners.astype(np.min_scalar_type(len(candidates.offsets)))[order].argsort(kind="stable")]  # by radix
    return lists.first(Lists(candidates.offsets, packed[order]), k)


def score_broadcast(
    table: Table, prepare: Callable[[Ints], Queries], shape: tuple[int, ...], ids: Ints
) -> Steps[Floats]:
    """The scores of an array of queries with an array of rows, broadcast together.

    `prepare` gives the queries at flat positions in `shape`. The axes are sorted into a batch that both
    vary along, and those of the queries or of the rows alone; so any broadcast is B products of Q × T.
    """
    full = np.broadcast_shapes(shape, ids.shape)
    shape, ids = (1,) * (len(full) - len(shape)) + shape, ids.reshape((1,) * (len(full) - ids.ndim) + ids.shape)
    roles = [0 if ours == theirs else 1 if theirs == 1 else 2 for ours, theirs in zip(shape, ids.shape, strict=True)]
    order = sorted(range(len(full)), key=roles.__getitem__)
    batch, height, width = (math.prod(n for n, role in zip(full, roles, strict=True) if role == r) for r in range(3))
    owners = np.arange(math.prod(shape)).reshape(shape).transpose(order).reshape(batch * height)
    rows = np.ascontiguousarray(ids.transpose(order)).reshape(batch, width)
    scores = np.empty((batch * height, width), np.float32)
    if height > 1 and width >= 16 and pair_slices(table, 0, height * width) > 0.05:
        for b in range(batch):
            for tile in parts(height, table.slice_queries):
                at = slice(b * height + tile.start, b * height + tile.stop)
                yield from pause(at)
                queries = prepare(owners[at])
                for run in _runs(table, queries, rows[b]):
                    yield from pause(run)
                    scores[at, run] = table.score_all(queries, rows[b, run])
    elif width:
        for at in parts(len(scores), min(pairs_a_slice(table) // width, queries_a_slice(table))):
            yield from pause(at)
            count, chosen = at.stop - at.start, rows[np.arange(at.start, at.stop) // height].ravel()
            flat = yield from score_pairs(table, prepare(owners[at]), np.arange(count).repeat(width), chosen)
            scores[at] = flat.reshape(count, width)
    return scores.reshape([full[axis] for axis in order]).transpose([order.index(axis) for axis in range(len(full))])
