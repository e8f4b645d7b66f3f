"""The ranking metrics of a matrix of scores, by counting the scores above and level with the positives."""

import dataclasses
from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.cpu.list_counts import count_positives
from gausscore_server.kernels.cpu.row_counts import INVALID, count_rows
from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.kernels.thresholds import FEW
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.matrix import Cost, Matrix
from gausscore_server.ops.ranks import ListCounts, RankCounts, RowResults, RowValues
from gausscore_server.ops.steps import Steps, pause

POSITIVE_BYTES = 40
"""The temporary arrays for each positive of a slice, where rows have several."""
SLICE_POSITIVES = 1 << 15
"""A slice has at most this many positives, or else a single row."""
_POSITIVE_CELLS = 2048  # sorting a positive costs as much as comparing it with this many cells
_SLICE_WORK = SLICE_POSITIVES * _POSITIVE_CELLS


def cost(matrix: Matrix, ks: list[int], ties: str) -> Cost:
    """At worst: a mean over the orders of the tied takes a step for each tied score."""
    return Cost(12 if ties == "expected" else 1 if matrix.marks is None else 2, row_values=12 + 3 * len(ks))


def is_long_row(positives: int, columns: int) -> bool:
    """Whether ranking so many positives of one row takes longer than a call may hold the compute thread."""
    return bool(_work(positives, columns) > 2 * _SLICE_WORK)


def _work(positives: Any, columns: int) -> Any:
    """The cost of the second pass over a row, in comparisons."""
    return positives * _POSITIVE_CELLS + np.minimum(positives + 8, 2 * FEW) * columns


def measure(
    matrix: Matrix,
    ks: list[int],
    ties: str,
    results: RowResults | None = None,
    pace: Pace = FULL_PACE,
    *,
    with_lists: bool = False,
) -> Steps[Metrics]:
    """The metrics of all rows, and each row's own in `results`. `with_lists` adds those that look at every positive."""
    metrics = None
    for rows in matrix.parts(cost(matrix, ks, ties)):
        yield from pause(rows)
        size, (scores, marks, columns) = rows.stop - rows.start, matrix.read(rows)
        fields, sums = np.empty((len(RankCounts._fields), size), np.int64), np.empty((2, size))
        count_rows(scores, marks, columns, fields, sums, pace=pace)
        counts, (positive_sums, negative_sums) = RankCounts(*fields), sums
        if counts.candidates.min() == INVALID:
            matrix.refuse_row(rows.start + int(counts.candidates.argmin()))
        ranked, positives = np.flatnonzero(counts.positives), int(counts.positives.sum())
        best = counts if len(ranked) == size else counts.take(ranked)
        values = RowValues.of(best, ties, ks)
        if with_lists and positives == len(ranked):
            values = values.with_lists(ListCounts.of_single(best))
        elif with_lists:
            assert matrix.marks is not None
            values = yield from _with_lists(values, scores, marks, matrix.marks[rows], counts.positives, pace)
        if results:
            results.record(rows, ranked, values, counts.candidates)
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
    return results.added_to(metrics) if results else metrics


def _with_lists(
    values: RowValues, scores: Array, marks: Array, labels: Array, positives: Ints, pace: Pace
) -> Steps[RowValues]:
    """A second pass, for rows with several positives, in slices that are sized by how many they have."""
    has_grades, found, first = labels.dtype != np.uint8, [], 0
    for rows in lists.batches(_work(positives, scores.shape[1]), _SLICE_WORK, len(scores)):
        yield from pause(rows)
        offsets = lists.from_lengths(positives[rows], positives).offsets
        grades = labels[rows][marks[rows].view(bool)].astype(np.float64) if has_grades else np.empty(offsets[-1])
        above, level = np.empty((2, len(grades)), np.int64)
        outputs = grades, np.empty(len(grades)), above, level
        count_positives(scores[rows], marks[rows], positives[:0], offsets, has_grades, *outputs, pace=pace)
        offsets = lists.distinct(offsets)  # without the rows that have no positive
        some = values.take(slice(first, first := first + len(offsets) - 1))
        found.append(some.with_lists(ListCounts(offsets, above, level, grades)).by_name)
    return values._replace(by_name={name: np.concatenate([each[name] for each in found], -1) for name in found[0]})
