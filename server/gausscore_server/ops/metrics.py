"""The ranking metrics of a matrix of scores, by counting what stands above and level with each best positive."""

import dataclasses
from typing import Any

import numpy as np
from numba import float64, int64

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.cpu.memory import claim
from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import inline, writes
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.matrix import Matrix, row_kernel
from gausscore_server.ops.ranks import Doubles, Standings, row_values, summarise
from gausscore_server.ops.reductions import add, larger
from gausscore_server.ops.steps import Steps, pause

_FLAGGED = -1  # in place of a row's candidates


@inline
def _count_unlabelled(scores: Array) -> Any:
    best, others, infinity = scores[0], scores[1:], scores.dtype.type(np.inf)
    above, level, real, valid, total = 0, 0, 0, 0, 0.0
    for j in range(len(others)):
        score = others[j]
        above += score > best
        level += score == best
        real += score > -infinity
        valid += score < infinity
        total = add(total, score if score > -infinity else scores.dtype.type(0))
    sound = valid == len(others) and abs(best) < infinity
    return (above, level, 1, 1, real + 1 if sound else _FLAGGED), (np.float64(best), total)


@inline
def _count_labelled(scores: Array, labels: Array) -> Any:
    zero, infinity = scores.dtype.type(0), scores.dtype.type(np.inf)
    best, positives, faults, positive_total = -infinity, 0, 0, 0.0
    for j in range(len(scores)):
        score, label = scores[j], labels[j]
        counted = (label == 1) & (abs(score) < infinity)
        best = larger(best, score if counted else -infinity)
        positives += counted
        faults += not (counted | ((label == 0) & (score < infinity)))
        positive_total = add(positive_total, score if counted else zero)
    above, equal, level, real, total = 0, 0, 0, 0, 0.0
    for j in range(len(scores)):
        score = scores[j]
        negative = (labels[j] == 0) & (score > -infinity)
        above += score > best
        equal += score == best
        level += negative & (score == best)
        real += negative
        total = add(total, score if negative else zero)
    return (above, level, equal - level, positives, _FLAGGED if faults else real + positives), (positive_total, total)


@row_kernel(lambda _: (writes(int64, 2), writes(float64, 2)))
def _count(scores: Array, labels: Array, counter: Ints, run: int, standings: Ints, sums: Doubles) -> None:
    """Fill the five fields of each row's `Standings`, and the sums of its positive and of its negative scores."""
    while True:
        first = claim(counter, run)
        if first >= len(scores):
            return
        for row in range(first, min(first + run, len(scores))):
            counts, totals = (
                _count_labelled(scores[row], labels[row]) if len(labels) else _count_unlabelled(scores[row])
            )
            for field in range(len(counts)):
                standings[field, row] = counts[field]
            sums[0, row], sums[1, row] = totals


def cost(ties: str) -> int:
    """At worst, relative to counting: a mean over tie orders takes a step for each tied score."""
    return 8 if ties == "expected" else 1


def measure(matrix: Matrix, ks: list[int], ties: str, per_row: bool = False) -> Steps[Metrics]:
    """The metrics of all rows; with `per_row`, also their ranks (NaN without a positive) and candidate counts."""
    count = len(matrix.scores) if per_row else 0
    ranks, candidates, batches = np.full(count, np.nan), np.empty(count, np.int64), []
    for rows in matrix.parts(cost(ties)):
        yield from pause(rows)
        size = rows.stop - rows.start
        fields, sums = np.empty((len(Standings._fields), size), np.int64), np.empty((2, size))
        matrix.run(_count, rows, fields, sums)
        standings = Standings(*fields)
        if standings.candidates.min() == _FLAGGED:
            matrix.refuse_row(rows.start + int(standings.candidates.argmin()))
        ranked = np.flatnonzero(standings.positives)
        kept = standings if len(ranked) == size else standings.take(ranked)
        values = row_values(kept, ties, ks)
        if per_row:
            ranks[rows][ranked], candidates[rows] = values[0], standings.candidates
        positives = int(standings.positives.sum())
        batch = dataclasses.replace(
            summarise(kept, values, ties, ks),
            skipped_rows=size - len(ranked),
            positives=positives,
            positive_score_sum=float(sums[0].sum()),
            negatives=int(standings.candidates.sum()) - positives,
            negative_score_sum=float(sums[1].sum()),
        )
        batches.append(batch)
    metrics = sum(batches[1:], batches[0])
    if not metrics.rows:
        raise InvalidArgument("labels has no 1, so no row has a rank; mark at least one positive", "labels")
    return dataclasses.replace(metrics, ranks=ranks, candidates=candidates) if per_row else metrics
