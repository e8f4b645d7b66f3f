"""Scans in slices, and how the slices' results merge: scores are joined, counts added, and top-k lists selected."""

from collections.abc import Iterator

import numpy as np

from gausscore_server.kernels import keys
from gausscore_server.kernels.cpu.packing import list_best_first
from gausscore_server.kernels.interface import Floats, Ints, Lists, Rows, Table
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import PAIR_TERMS, PREPARE_TERMS, Scan, row_width
from gausscore_server.ops import lists
from gausscore_server.ops.steps import Steps, parts, pause

_SCORES_AT_ONCE = 1 << 21
_PREPARED_AT_ONCE = 1 << 19  # values


def pairs_per_slice(table: Table) -> int:
    return max(1, min(table.slice_terms // (PAIR_TERMS * row_width(table)), 1 << 17))


def queries_per_slice(table: Table) -> int:
    """How many queries to prepare at a time, when each is scored with few rows."""
    return max(1, min(table.slice_terms // (PREPARE_TERMS * row_width(table)), 1 << 12))


def queries_per_scan(table: Table) -> int:
    """How many queries to prepare at a time, when they share many rows."""
    return max(1, min(table.slice_queries, _PREPARED_AT_ONCE // table.shape[1]))


def column_slices(scan: Scan, count: int) -> Iterator[slice]:
    """Cover `count` rows in slices that are small enough for `score_all`."""
    return scan.pace.parts(count, min(scan.slice_rows, _SCORES_AT_ONCE // scan.size))


def score_all(scan: Scan, rows: Rows) -> Steps[Floats]:
    scores = np.empty((scan.size, len(rows)), np.float32)
    for part in column_slices(scan, len(rows)):
        yield from pause(part)
        scores[:, part] = scan.score_all(rows[part])
    return scores


def score_lists(scan: Scan, candidates: Lists, scores: Floats, stride: int = 1) -> Steps[None]:
    """Fill `scores` with each query's scores for its own list, in which an id names the row `id * stride`."""
    for part in parts(len(scores), pairs_per_slice(scan.table)):
        yield from pause(part)
        offsets = candidates.offsets
        if part.stop - part.start < len(scores):
            offsets = offsets.clip(part.start, part.stop)
        some = Lists(offsets, candidates.ids[part])
        scores[part] = scan.score_pairs(some.owners(), some.ids * stride)


def count(scan: Scan, rows: Rows, thresholds: Floats) -> Steps[Ints]:
    """How many of `rows` score above, and how many at, each query's threshold: (Q, 2)."""
    counts = np.zeros((len(thresholds), 2), np.int64)
    for number, some in enumerate(scan.slices(rows)):
        if number:
            yield
        counts += scan.count(some, thresholds)
    return counts


def count_lists(scan: Scan, candidates: Lists, thresholds: Floats) -> Steps[Ints]:
    """`count`, with each query's own rows."""
    owners, scores = candidates.owners(), np.empty(len(candidates.ids), np.float32)
    yield from score_lists(scan, candidates, scores)
    outcomes = scores > thresholds[owners], scores == thresholds[owners]
    return np.stack([np.bincount(owners[outcome], minlength=len(thresholds)) for outcome in outcomes], axis=1)


def best(scan: Scan, rows: Rows, k: int, allowed: Mask | None = None) -> Steps[Lists]:
    """The packed keys of each query's k best among the distinct `rows`, allowed and not excluded, best first."""
    return _in_order((yield from _best(scan, rows, k, allowed, np.full(scan.size, keys.NONE))))


def best_nearby(scan: Scan, k: int, depth: float, allowed: Mask | None) -> Steps[Lists]:
    """`best` of all rows, as far as `Scan.nearby` finds them. The queries that give up there are scanned exactly."""
    (found, gave_up), rows = (yield from scan.nearby(k, depth, allowed)), range(scan.table.shape[0])
    if gave_up.all():
        return (yield from best(scan, rows, k, allowed))
    found = np.sort(found)[:, -k:]
    if len(which := gave_up.nonzero()[0]):
        yield
        rest = scan.table.open(scan.queries.take(which), scan.pace, scan.excluded.select(which))
        floors = np.maximum(found[which, 0], keys.NONE + 1) - 1  # just below the k-th best so far, if there is one
        exact = yield from _best(rest, rows, k, allowed, floors)
        found[which] = np.pad(exact, ((0, 0), (0, k - exact.shape[1])), constant_values=keys.NONE)
    return _in_order(found)


def _best(scan: Scan, rows: Rows, k: int, allowed: Mask | None, floors: Ints) -> Steps[Ints]:
    top = np.empty((scan.size, 0), np.int64)
    for number, some in enumerate(scan.slices(rows, k)):
        if number:
            yield
        top = np.concatenate([top, scan.best(some, k, floors, allowed)], axis=1)
        if top.shape[1] >= k:
            top, lowest = highest(top, k)
            floors = np.maximum(floors, lowest)
    return top


def highest(found: Ints, k: int) -> tuple[Ints, Ints]:
    """Each query's k highest of at least k packed keys, and the lowest of those. It reorders `found`."""
    found.partition(-k)
    return found[:, -k:].copy(), found[:, -k].copy()


def _in_order(top: Ints) -> Lists:
    top.sort()
    offsets, listed = np.empty(len(top) + 1, np.int64), np.empty(top.size, np.int64)
    return Lists(offsets, listed[: list_best_first(np.ascontiguousarray(top), offsets, listed)])


def best_of_lists(scores: Floats, candidates: Lists, k: int) -> Lists:
    """`best`, from the scores of each query's own distinct candidates."""
    packed = keys.of(scores, candidates.ids)
    if len(candidates.offsets) == 2:  # a single list may be huge, and needs no owners
        return lists.repeated(np.sort(packed)[::-1][:k], 1)
    owners, order = candidates.owners(), (~packed).argsort()
    order = order[owners.astype(np.min_scalar_type(len(candidates.offsets)))[order].argsort(kind="stable")]  # by radix
    return lists.first(Lists(candidates.offsets, packed[order]), k)
