"""Scores of given answers to a model's queries: small calls are batched across callers, large ones run in slices."""

import math
from collections.abc import Awaitable
from typing import NamedTuple

import numpy as np

from gausscore_server.engine.scheduling import cost
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Floats, Ints, Lists
from gausscore_server.kernels.scan import Pace
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import scan
from gausscore_server.ops.broadcast import score_broadcast
from gausscore_server.ops.gaussians import broadcast
from gausscore_server.ops.steps import Steps, pause

_PAIRS_A_QUERY = 3  # gathering and preparing a query on the device, with one pair, costs as much as this many pairs
_PREPARED_VALUES = 1 << 21  # in one slice


class _Pairs(NamedTuple):
    batch: QueryBatch
    owners: Ints
    ids: Ints


async def score(ticket: Ticket, batch: QueryBatch, ids: Ints, shape: tuple[int, ...] | None = None) -> Floats:
    """Score queries, seen in `shape` if one is given, with the answers `ids`, broadcast together."""
    shape = batch.shape if shape is None else shape
    full = broadcast(queries=shape, answers=ids.shape) if shape else ids.shape
    size = math.prod(full)
    if not size:
        return np.empty(full, np.float32)
    ticket.reserve_result(4 * size)
    if (estimate := cost.of_pairs(batch.table, len(batch), size)).is_online:
        owners, answers = np.zeros(size, np.int64), ids
        if len(batch) > 1:
            owners, answers = np.empty((2, *full), np.int64)
            owners[...], answers[...] = np.arange(len(batch)).reshape(shape), ids
        scores = (await _score_online(ticket, _Pairs(batch, owners.ravel(), answers.ravel()), estimate)).reshape(full)
    elif _has_own_answers(shape, ids, full):
        copied = 8 * len(batch) + (0 if ids.flags.c_contiguous else ids.nbytes)
        ticket.reserve_working(copied)
        lists = await ticket.offload(lambda: Lists(np.arange(0, size + 1, size // len(batch)), ids.ravel()), copied)
        scores = (await ticket.run(score_lists(batch, lists, ticket.scheduler.pace))).reshape(full)
    else:
        copied = 0 if batch.stride == 1 and ids.flags.c_contiguous else ids.nbytes
        ticket.reserve_working(copied)
        rows = await ticket.offload(lambda: np.asarray(batch.rows(ids), order="C"), copied)
        steps = score_broadcast(batch.table, lambda at: batch.take(at).prepare(), shape, rows, ticket.scheduler.pace)
        scores = await ticket.run(steps)
    ticket.meters.pairs.inc(size)
    return scores


async def score_candidates(ticket: Ticket, batch: QueryBatch, candidates: Lists | Ints) -> tuple[Floats, Ints]:
    """The scores of each query's own list, or of one list for all, joined; and the lists' lengths."""
    count = len(batch)
    ticket.reserve_working(8 * count)
    if not isinstance(candidates, Lists):
        scores = await score(ticket, batch, candidates[None], (count, 1))
        return scores.reshape(-1), await ticket.offload(lambda: np.full(count, len(candidates)), count)
    ticket.reserve_result(4 * len(candidates.ids))
    lengths = await ticket.offload(candidates.lengths, count)
    if (estimate := cost.of_pairs(batch.table, count, len(candidates.ids))).is_online:
        scores = await _score_online(ticket, _Pairs(batch, np.arange(count).repeat(lengths), candidates.ids), estimate)
    else:
        scores = await ticket.run(score_lists(batch, candidates, ticket.scheduler.pace))
    ticket.meters.pairs.inc(len(scores))
    return scores, lengths


def score_lists(batch: QueryBatch, candidates: Lists, pace: Pace) -> Steps[Floats]:
    """The scores of each query's own list, joined."""
    scores, table = np.empty(len(candidates.ids), np.float32), batch.table
    most_pairs, most_queries = scan.pairs_per_slice(table), scan.queries_per_slice(table)
    if len(batch) > most_queries and batch.is_resident:
        most_queries = min(most_pairs // _PAIRS_A_QUERY, _PREPARED_VALUES // table.shape[1])
    for run in pace.parts(len(scores), most_pairs):
        first, last = (candidates.offsets.searchsorted((run.start, run.stop - 1), "right") - 1).tolist()
        for part in pace.parts(last + 1 - first, most_queries):
            yield from pause(run, part)
            queries = slice(first + part.start, first + part.stop)
            offsets = candidates.offsets[queries.start : queries.stop + 1].clip(run.start, run.stop)
            own = slice(offsets[0], offsets[-1])
            lists = Lists(offsets, candidates.ids[own])
            scores[own] = batch.take(queries).score_pairs(lists.owners(), lists.ids, pace)
    return scores


def _has_own_answers(shape: tuple[int, ...], ids: Ints, full: tuple[int, ...]) -> bool:
    """Whether broadcasting to `full` gives each query its own run of the ids, as for (n, 1) with (n, k)."""
    axes = max((axis for axis, length in enumerate(shape, len(full) - len(shape) + 1) if length > 1), default=0)
    return ids.size == math.prod(full) and math.prod(shape) == math.prod(full[:axes])


def _score_online(ticket: Ticket, pairs: _Pairs, estimate: cost.Cost) -> Awaitable[Floats]:
    return ticket.batch(_score_together, pairs, (_score_together, pairs.batch.kind), estimate.slices, estimate.is_brief)


def _score_together(calls: list[_Pairs]) -> Steps[list[Floats]]:
    """Score several calls' pairs at once. If together they take more than a slice, halve them until they do not."""
    batches, owners, ids = zip(*calls, strict=True)
    if len(calls) == 1:
        return [QueryBatch.join(batches).score_pairs(owners[0], ids[0])]
    sizes, counts = np.array([len(each) for each in ids]), np.array([len(each) for each in batches])
    if not cost.of_pairs(batches[0].table, int(counts.sum()), int(sizes.sum())).is_online:
        first = yield from _score_together(calls[: len(calls) // 2])
        yield
        return first + (yield from _score_together(calls[len(first) :]))
    joined = np.concatenate(owners) + (counts.cumsum() - counts).repeat(sizes)
    scores = QueryBatch.join(batches).score_pairs(joined, np.concatenate(ids))
    return [scores[stop - size : stop] for size, stop in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)]
