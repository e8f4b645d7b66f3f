"""The ranking metrics of a matrix of scores, by counting what stands above and level with each best positive."""

import dataclasses
from typing import Any

import numpy as np
from numba import float64, int64

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.cpu.memory import claim
from gausscore_server.kernels.cpu.scalars import add
from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import inline, writes
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.matrix import Matrix, row_kernel
from gausscore_server.ops.ranks import Doubles, RankCounts, row_values, summarise
from gausscore_server.ops.steps import Steps, pause

_FIRST = np.ones(1, np.uint8)  # the labels, as far as they need go, of a row whose positive is column 0
_FLAGGED = -1  # in place of a row's candidates


@inline
def _survey_positives(scores: Array, labels: Array) -> Any:
    """The best positive's score, how many share it, how many there are, their sum, and whether all are sound."""
    best, sharing, count, total, sound = scores.dtype.type(-np.inf), 0, 0, 0.0, True
    for j in range(len(labels)):
        if labels[j]:
            score = scores[j]
            sharing = 1 if score > best else sharing + (score == best)
            best, count, total = max(best, score), count + 1, total + score
            sound &= (labels[j] == 1) & (abs(score) < np.inf)
    return best, sharing, count, total, sound


@inline
def _counts(scores: Array, labels: Array | None, j: int) -> Any:
    """Whether a cell is a negative, and no padding."""
    real = scores[j] > scores.dtype.type(-np.inf)
    return real if labels is None else real & (labels[j] == 0)


@inline
def _survey_negatives(scores: Array, labels: Array | None, best: Any) -> Any:
    """How many stand above and level with `best`, how many are no padding, their sum, and whether all are sound."""
    infinity = scores.dtype.type(np.inf)
    above = level = count = valid = np.uint32(0)  # as wide as a float32, so that a vector holds as many
    for j in range(len(scores)):
        score = scores[j]
        counted = _counts(scores, labels, j)
        above, level = np.uint32(above + (score > best)), np.uint32(level + (counted & (score == best)))
        count, valid = np.uint32(count + counted), np.uint32(valid + (score < infinity))
    total = 0.0
    for j in range(len(scores)):
        total = add(total, scores[j] if _counts(scores, labels, j) else scores.dtype.type(0))
    return np.int64(above), np.int64(level), np.int64(count), total, valid == len(scores)


@row_kernel(lambda _: (writes(int64, 2), writes(float64, 2)))
def _count(scores: Array, labels: Array, counter: Ints, run: int, standings: Ints, sums: Doubles) -> None:
    """Fill the five fields of each row's `RankCounts`, and the sums of its positive and of its negative scores."""
    while True:
        first = claim(counter, run)
        if first >= len(scores):
            return
        for row in range(first, min(first + run, len(scores))):
            if len(labels):
                best, sharing, positives, sums[0, row], sound = _survey_positives(scores[row], labels[row])
                found = _survey_negatives(scores[row], labels[row], best)
            else:
                best, sharing, positives, sums[0, row], sound = _survey_positives(scores[row], _FIRST)
                found = _survey_negatives(scores[row, 1:], None, best)
            above, level, negatives, sums[1, row], valid = found
            candidates = positives + negatives if sound and valid else _FLAGGED
            for field, value in enumerate((above, level, sharing, positives, candidates)):
                standings[field, row] = value


def cost(matrix: Matrix, ties: str) -> int:
    """At worst, relative to counting without labels: a mean over tie orders takes a step for each tied score."""
    return 8 if ties == "expected" else 1 if matrix.labels is None else 2


def measure(matrix: Matrix, ks: list[int], ties: str, per_row: bool = False) -> Steps[Metrics]:
    """The metrics of all rows; with `per_row`, also their ranks (NaN without a positive) and candidate counts."""
    count = len(matrix.scores) if per_row else 0
    ranks, candidates, batches = np.empty(count), np.empty(count, np.int64), []
    for rows in matrix.parts(cost(matrix, ties)):
        yield from pause(rows)
        size = rows.stop - rows.start
        fields, sums = np.empty((len(RankCounts._fields), size), np.int64), np.empty((2, size))
        matrix.run(_count, rows, fields, sums)
        standings = RankCounts(*fields)
        if standings.candidates.min() == _FLAGGED:
            matrix.refuse_row(rows.start + int(standings.candidates.argmin()))
        ranked = np.flatnonzero(standings.positives)
        kept = standings if len(ranked) == size else standings.take(ranked)
        values = row_values(kept, ties, ks)
        if per_row:
            ranks[rows], candidates[rows] = np.nan, standings.candidates
            ranks[rows][ranked] = values[0]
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
