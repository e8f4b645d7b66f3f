"""The ranking metrics of a matrix of scores, by counting the scores above and level with each best positive."""

import dataclasses

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.cpu.row_counts import INVALID, count_rows
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.ops.matrix import Cost, Matrix
from gausscore_server.ops.ranks import RankCounts, RowValues
from gausscore_server.ops.steps import Steps, pause


def cost(matrix: Matrix, ks: list[int], ties: str) -> Cost:
    """At worst: a mean over the orders of the tied takes a step for each tied score."""
    return Cost(8 if ties == "expected" else 1 if matrix.marks is None else 2, row_values=10 + len(ks))


def measure(matrix: Matrix, ks: list[int], ties: str, per_row: bool = False, pace: Pace = FULL_PACE) -> Steps[Metrics]:
    """The metrics of all rows; with `per_row`, also their ranks (NaN without a positive) and candidate counts."""
    count = len(matrix.scores) if per_row else 0
    ranks, candidates, metrics = np.empty(count), np.empty(count, np.int64), None
    for rows in matrix.parts(cost(matrix, ks, ties)):
        yield from pause(rows)
        size = rows.stop - rows.start
        fields, sums = np.empty((len(RankCounts._fields), size), np.int64), np.empty((2, size))
        count_rows(*matrix.read(rows), fields, sums, pace=pace)
        counts, (positive_sums, negative_sums) = RankCounts(*fields), sums
        if counts.candidates.min() == INVALID:
            matrix.refuse_row(rows.start + int(counts.candidates.argmin()))
        ranked = np.flatnonzero(counts.positives)
        values = RowValues.of(counts if len(ranked) == size else counts.take(ranked), ties, ks)
        if per_row:
            ranks[rows], candidates[rows] = np.nan, counts.candidates
            ranks[rows][ranked] = values.by_name["rank_sum"]
        positives = int(counts.positives.sum())
        found = dataclasses.replace(
            values.summarise(),
            skipped_rows=size - len(ranked),
            positives=positives,
            positive_score_sum=float(positive_sums.sum()),
            negatives=int(counts.candidates.sum()) - positives,
            negative_score_sum=float(negative_sums.sum()),
        )
        metrics = found if metrics is None else metrics + found
    if metrics is None or not metrics.rows:
        raise InvalidArgument("labels has no 1, so no row has a rank; mark at least one positive", "labels")
    return dataclasses.replace(metrics, ranks=ranks, candidates=candidates) if per_row else metrics
