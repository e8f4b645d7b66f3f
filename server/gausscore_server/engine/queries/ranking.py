"""The rank of each query's target among its candidates, with the other known answers filtered out.

A scan counts every candidate that beats or ties the target. The known answers are then scored on their
own and subtracted, which is exact because a pair's score has the same bits in every kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries
from gausscore_server.models.known import Answers
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import lists, scan
from gausscore_server.ops.ranks import RankCounts
from gausscore_server.ops.steps import Steps, paced

_HUB = 512  # from this many known answers on, the queries that share them scan them together


@dataclass(frozen=True)
class Ranking:
    """One side of an evaluation: a vector of queries by id, each with its target."""

    question: QueryBatch
    keys: Ints
    targets: Ints
    known: Answers | None
    """The answers to filter out, which include every target; None for a raw ranking."""
    groups: list[tuple[Ints, Ints | None]]
    """The positions of the queries that share a sorted set of candidates; None is all entities."""
    negatives: Ints | None = None
    """(n, K): each query's own candidates, in place of `groups`."""


def rank(ranking: Ranking, advance: Callable[[int, int], None]) -> Steps[RankCounts]:
    """`advance` hears of the queries ranked, and of the pairs scored for them."""
    table, results = ranking.question.table, np.empty((3, len(ranking.targets)), np.int64)
    width = 0 if ranking.negatives is None else ranking.negatives.shape[1]
    most = min(scan.pairs_a_slice(table) // width, scan.queries_a_slice(table)) if width else table.slice_queries
    for members, candidates in ranking.groups:
        for part in paced(len(members), most):
            yield
            at = members[part]
            queries, targets = ranking.question.take(at).prepare(), ranking.targets[at]
            thresholds = table.score_pairs(queries, np.arange(len(at)), targets)
            if ranking.negatives is None:
                counts = yield from _among_set(ranking, at, queries, thresholds, candidates)
            else:
                rivals = _rivals(ranking, at, ranking.negatives[at])
                ahead = yield from scan.count_lists(table, queries, rivals, thresholds)
                counts = np.column_stack([ahead, rivals.lengths()])
            results[:, at] = counts.T
            advance(len(at), int(counts[:, 2].sum()) + len(at))
    return RankCounts.of_targets(results[0], results[1], results[2] + 1)


def _among_set(
    ranking: Ranking, at: Ints, queries: Queries, thresholds: Floats, candidates: Ints | None
) -> Steps[Ints]:
    """(Q, 3): how many rivals beat each target, how many tie with it, and how many there are."""
    table, known, rows = ranking.question.table, ranking.known, ranking.question.rows(candidates)
    counts = np.column_stack([(yield from scan.count(table, queries, rows, thresholds)), np.full(len(at), len(rows))])
    yield
    if known is None:
        counts[:, 1:] -= 1 if candidates is None else lists.contains(candidates, ranking.targets[at])[:, None]
        return counts
    keys = ranking.keys[at]
    is_hub = known.lengths(keys) >= _HUB
    ordinary = np.flatnonzero(~is_hub)
    answers = _within(known.of(keys[ordinary]), candidates)
    counts[ordinary, :2] -= yield from scan.count_lists(table, queries.take(ordinary), answers, thresholds[ordinary])
    counts[ordinary, 2] -= answers.lengths()
    for key in lists.distinct(keys[is_hub]):
        yield
        sharing, hub = np.flatnonzero(keys == key), _within(known.of(key[None]), candidates).ids
        counts[sharing, :2] -= yield from scan.count(table, queries.take(sharing), hub, thresholds[sharing])
        counts[sharing, 2] -= len(hub)
    return counts


def _within(answers: Lists, candidates: Ints | None) -> Lists:
    if candidates is None:
        return answers
    kept = lists.contains(candidates, answers.ids)
    return Lists(np.concatenate([[0], kept.cumsum()])[answers.offsets], answers.ids[kept])


def _rivals(ranking: Ranking, at: Ints, negatives: Ints) -> Lists:
    """Each query's negatives, repeats included, but for its target and, if filtered, its known answers."""
    if ranking.known is None:
        kept = negatives != ranking.targets[at, None]
    else:
        kept = ~ranking.known.contains(ranking.keys[at], negatives)
    return lists.from_lengths(kept.sum(1), negatives[kept])
