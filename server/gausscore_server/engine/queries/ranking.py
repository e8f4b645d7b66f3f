"""The rank of each query's target among its candidates, with the other known answers filtered out.

A scan counts every candidate that beats or ties the target. The known answers are then scored on their
own and subtracted, which is exact because a pair's score has the same bits in every kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.index.table import SCREEN
from gausscore_server.kernels.interface import Floats, Ints, Lists
from gausscore_server.kernels.scan import Pace, Scan
from gausscore_server.models.answers import Answers
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import lists, scan
from gausscore_server.ops.ranks import RankCounts
from gausscore_server.ops.steps import Steps, parts, pause

_HUB = 512  # from this many known answers on, the queries that share them scan them together
_HUB_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Ranking:
    """One side of an evaluation: a vector of queries by id, each with its target. Answers are rows of the table."""

    batch: QueryBatch
    codes: Ints
    """Each query's code in `known`."""
    targets: Ints
    known: Answers | None
    """The answers to filter out, which include every target; None for a raw ranking."""
    groups: list[tuple[Ints, Ints | None]]
    """The positions of the queries that share a sorted set of candidates; None is all entities."""
    negatives: Ints | None = None
    """(n, K): each query's own candidates, in place of `groups`."""


async def rank(ticket: Ticket, ranking: Ranking, advance: Callable[[int, int], None]) -> RankCounts:
    """`advance` is called with the number of queries just ranked, and of the pairs scored for them."""
    if ranking.negatives is None and ranking.batch.side != "relation":
        queries = sum(len(members) for members, candidates in ranking.groups if candidates is None)
        ticket.indexes.expect(ranking.batch.model, SCREEN, queries, is_ranking=True)
    results = await ticket.run(_rank(ranking, advance, ticket.scheduler.pace))
    return await ticket.offload(lambda: RankCounts.of_targets(results[0], results[1], results[2] + 1), results.nbytes)


def _rank(ranking: Ranking, advance: Callable[[int, int], None], pace: Pace) -> Steps[Ints]:
    """(3, n): how many other candidates beat each target, how many tie with it, and how many there are."""
    table, negatives, results = ranking.batch.table, ranking.negatives, np.empty((3, len(ranking.targets)), np.int64)
    most = scan.queries_per_scan(table)
    if negatives is not None:
        most = min(scan.pairs_per_slice(table) // negatives.shape[1], scan.queries_per_slice(table))
    for members, candidates in ranking.groups:
        for part in pace.parts(len(members), most):
            yield
            at = members[part]
            opened = table.open(ranking.batch.take(at).prepare(), pace)
            thresholds = opened.score_pairs(np.arange(len(at)), ranking.targets[at])
            if negatives is None:
                counts = yield from _among_set(ranking, at, opened, thresholds, candidates)
            else:
                counts = yield from _among_negatives(ranking, at, opened, thresholds, negatives)
            results[:, at] = counts.T
            advance(len(at), int(counts[:, 2].sum()) + len(at))
    return results


def _among_set(ranking: Ranking, at: Ints, opened: Scan, thresholds: Floats, candidates: Ints | None) -> Steps[Ints]:
    """The counts of `_rank`, shape (Q, 3), for the queries `at` among shared candidates."""
    known, rows = ranking.known, ranking.batch.rows() if candidates is None else candidates
    size = present.size if candidates is None and (present := opened.table.present) else len(rows)
    counts = np.column_stack([(yield from scan.count(opened, rows, thresholds)), np.full(len(at), size)])
    yield
    if known is None:
        counts[:, 1:] -= 1 if candidates is None else lists.contains(candidates, ranking.targets[at])[:, None]
        return counts
    codes = ranking.codes[at]
    is_hub = known.lengths(codes) >= _HUB
    answers, lengths = _within(known.of(codes[~is_hub]), candidates), np.zeros(len(at), np.int64)
    lengths[~is_hub] = answers.lengths()
    counts[:, :2] -= yield from scan.count_lists(opened, lists.from_lengths(lengths, answers.ids), thresholds)
    counts[:, 2] -= lengths
    for code in lists.distinct(codes[is_hub]):
        sharing, hub = np.flatnonzero(codes == code), known.of(code[None]).ids
        of_hub = opened.table.open(opened.queries.take(sharing), opened.pace)
        for part in parts(len(hub), _HUB_AT_ONCE):
            yield
            some = hub[part] if candidates is None else hub[part][lists.contains(candidates, hub[part])]
            counts[sharing, :2] -= yield from scan.count(of_hub, some, thresholds[sharing])
            counts[sharing, 2] -= len(some)
    return counts


def _among_negatives(ranking: Ranking, at: Ints, opened: Scan, thresholds: Floats, negatives: Ints) -> Steps[Ints]:
    """The counts of `_rank`, shape (Q, 3), for the queries `at` among their own negatives."""
    counts = np.zeros((len(at), 3), np.int64)
    for columns in parts(negatives.shape[1], scan.pairs_per_slice(opened.table)):
        yield from pause(columns)
        kept = _true_negatives(ranking, at, negatives[at, columns])
        counts[:, :2] += yield from scan.count_lists(opened, kept, thresholds)
        counts[:, 2] += kept.lengths()
    return counts


def _within(answers: Lists, candidates: Ints | None) -> Lists:
    return answers if candidates is None else lists.keep(answers, lists.contains(candidates, answers.ids))


def _true_negatives(ranking: Ranking, at: Ints, negatives: Ints) -> Lists:
    """Each query's negatives, repeats included, without its target and, if filtered, its known answers."""
    if ranking.known is None:
        kept = negatives != ranking.targets[at, None]
    else:
        kept = ~ranking.known.contains(ranking.codes[at], negatives)
    return lists.from_lengths(kept.sum(1), negatives[kept])
