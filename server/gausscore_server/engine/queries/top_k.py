"""The best answers to a model's queries: small calls share one pass over the table, and large ones run in parts.

A large call sorts its lists and its answers on a worker thread, so that the compute thread only scans.
"""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from gausscore_server.engine.queries.scoring import score_lists
from gausscore_server.engine.queries.search import Found, Search, scan_for_best, search_in_steps, unpack
from gausscore_server.engine.scheduling import cost
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.index.clusters.layout import cluster_count
from gausscore_server.index.table import SCREEN
from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Floats, Ints, Lists, Rows
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import lists, scan
from gausscore_server.ops.steps import Steps, parts

_ANSWER_BYTES = 20  # an id and a score, and the packed key that they come from
_QUERY_BYTES = 64  # the lengths of a query's lists and of its answers
_SORTED_BYTES = 64  # the temporary arrays for each id that is sorted or selected
_CLUSTER_BYTES = 12  # for each query of a scan and each cluster: its place in the ranking, and a visit
_PART_IDS = 1 << 18  # in the lists of one part of a long search, and in its answers


async def top_k(ticket: Ticket, search: Search, label_bytes: int) -> Found:
    batch, candidates, count = search.batch, search.candidates, len(search.batch)
    if isinstance(candidates, Lists):
        rows, pairs = 0, len(candidates.ids)
    else:
        rows = batch.answers.count if candidates is None else len(candidates)
        pairs = count * rows
    if search.k > batch.answers.count:
        search = replace(search, k=batch.answers.count)
    answers = min(count * search.k, pairs)
    ticket.reserve_result(answers * (_ANSWER_BYTES + label_bytes))
    if candidates is None and batch.side != "relation":
        ticket.indexes.expect(batch.model, SCREEN, count)
    rows = min(rows, cost.masked_rows(search.allowed)) if search.allowed else rows
    listed = _size(candidates, count) + _size(search.exclude, count)
    estimate = cost.of_search(batch.table, count, rows, listed, answers)
    has_known = search.exclude_known and batch.model.catalogue.known
    if estimate.is_online and has_known and (known := int(batch.known_lengths().sum())):
        estimate = cost.of_search(batch.table, count, rows, listed + known, answers)
    if estimate.is_online:
        # A call of several slices gets a batch key of its own, so that single queries never wait for all its slices.
        size = (search.k // 64).bit_length(), count > 1 and estimate.slices > 1
        options = candidates is None, search.exclude_known, search.allowed, search.depth
        key = _search_together, batch.kind, options, size
        found = await ticket.batch(_search_together, search, key, estimate.slices, estimate.is_brief)
    else:
        found = await _search_long(ticket, search, answers)
    ticket.meters.pairs.inc(pairs)
    return found


def _each(given: Lists | Ints | None, count: int) -> Lists:
    if given is None:
        return Lists.empty(count)
    return given if isinstance(given, Lists) else lists.repeated(given, count)


def _size(given: Lists | Ints | None, count: int) -> int:
    """How many ids `_each` would give."""
    if given is None:
        return 0
    return len(given.ids) if isinstance(given, Lists) else count * len(given)


def _search_together(calls: list[Search]) -> Steps[list[Found]]:
    """One search for the largest k, cut back to each caller's."""
    counts = [len(each.batch) for each in calls]

    def join(given: list[Lists | Ints | None]) -> Lists | None:
        return None if all(each is None for each in given) else lists.concatenate(list(map(_each, given, counts)))

    batch, k = QueryBatch.join([each.batch for each in calls]), max(each.k for each in calls)
    candidates, exclude = join([each.candidates for each in calls]), join([each.exclude for each in calls])
    search = Search(batch, k, candidates, exclude, calls[0].exclude_known, calls[0].allowed, calls[0].depth)
    best = yield from search_in_steps(search, _PART_IDS)
    if len(calls) == 1:
        return [unpack(best, batch.stride)]
    best = lists.first(best, np.repeat([each.k for each in calls], counts))
    (scores, ids, lengths), offsets = unpack(best, batch.stride), best.offsets.tolist()
    return [
        (scores[offsets[first] : offsets[stop]], ids[offsets[first] : offsets[stop]], lengths[first:stop])
        for first, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))
    ]


async def _search_long(ticket: Ticket, search: Search, answers: int) -> Found:
    count, narrowing = len(search.batch), search.narrowing_bytes()
    ticket.reserve_long_job()
    ticket.reserve_working(size := _QUERY_BYTES * count + narrowing)
    search = await ticket.offload(search.narrowed, narrowing)
    runs, most = await ticket.offload(partial(search.parts, _PART_IDS), size)
    if search.k > cost.ONLINE_IDS and not isinstance(search.candidates, Lists):
        most += min(2 * max(search.k, _PART_IDS), search.batch.answers.count)  # for `_best_of_many`
    ticket.reserve_working(_SORTED_BYTES * most)
    if search.depth:
        table = search.batch.table
        ticket.reserve_working(_CLUSTER_BYTES * cluster_count(table.shape[0]) * min(count, table.slice_queries))
    found, filled = (np.empty(answers, np.float32), np.empty(answers, np.int64), np.empty(count, np.int64)), 0
    for run in runs:
        best = await _search_part(ticket, await ticket.offload(partial(search.resolved, run), 8 * most), 8 * most)
        at = slice(filled, filled := filled + len(best.ids))
        targets = found[0][at], found[1][at], found[2][run]
        await ticket.offload(partial(_unpack_into, targets, best, search.batch.stride), best.ids.nbytes)
    return found[0][:filled], found[1][:filled], found[2]


def _unpack_into(targets: Found, best: Lists, stride: int) -> None:
    targets[0][:], targets[1][:], targets[2][:] = unpack(best, stride)


async def _search_part(ticket: Ticket, search: Search, size: int) -> Lists:
    """The packed keys of the best rows of a resolved search, whose lists take about `size` bytes."""
    pace, candidates = ticket.scheduler.pace, search.candidates
    if isinstance(candidates, Lists):
        scores = await ticket.run(score_lists(search.batch, candidates, pace))
        return await ticket.offload(partial(search.select, scores), size)
    if search.k <= cost.ONLINE_IDS:
        return await ticket.run(scan_for_best(search, pace))
    return await _best_of_many(ticket, search, search.batch.rows(candidates))


async def _best_of_many(ticket: Ticket, search: Search, rows: Rows) -> Lists:
    """For one query whose k is too large to select within a slice: score blocks of rows, and select on a worker."""
    batch, top = search.batch, np.empty(0, np.int64)

    def score(block: Rows) -> Steps[Floats]:
        return (yield from scan.score_all(batch.table.open(batch.prepare(), ticket.scheduler.pace), block))

    def merge(block: Rows, scores: Floats) -> Ints:
        ids = np.arange(block.start, block.stop) if isinstance(block, range) else block
        allowed = ~lists.contains(_each(search.exclude, 1).ids, ids)
        for mask in filter(None, (search.allowed, batch.table.present)):
            allowed &= mask.holds(ids)
        merged = np.concatenate([top, keys.of(scores[0], ids)[allowed]])
        return np.partition(merged, -search.k)[-search.k :] if len(merged) > search.k else merged

    for part in list(parts(len(rows), max(search.k, _PART_IDS))) or [slice(0, 0)]:
        scores = await ticket.run(score(rows[part]))
        top = await ticket.offload(partial(merge, rows[part], scores), top.nbytes + 8 * scores.size)
    await ticket.offload(top.sort, top.nbytes)
    return Lists(np.array([0, len(top)]), top[::-1])
