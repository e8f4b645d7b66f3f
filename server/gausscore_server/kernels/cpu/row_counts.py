"""How many scores of a row lie above and level with its best positive, and what ties mean for its metrics."""

from typing import Any

import numpy as np
from numba import float64, int64

from gausscore_server.kernels.cpu.memory import claim
from gausscore_server.kernels.cpu.rows import Array, row_kernel
from gausscore_server.kernels.cpu.scalars import add
from gausscore_server.kernels.jit import inline, kernel, reads, writes

_ONE_MARK = np.ones(1, np.uint8)
INVALID = -1  # in place of the number of candidates, for a row with a bad score


@inline
def _count_positives(scores: Array, marks: Array) -> Any:
    """The best positive's score, how many share it, how many there are, their sum, and whether all are valid."""
    best, sharing, count, total, is_valid = scores.dtype.type(-np.inf), 0, 0, 0.0, True
    for j in range(len(marks)):
        if marks[j]:
            score = scores[j]
            sharing = 1 if score > best else sharing + (score == best)
            best, count, total = max(best, score), count + 1, total + score
            is_valid &= abs(score) < np.inf
    return best, sharing, count, total, is_valid


@inline
def _is_negative(scores: Array, marks: Array | None, j: int) -> Any:
    """Whether a cell is a negative, and is not padding."""
    real = scores[j] > scores.dtype.type(-np.inf)
    return real if marks is None else real & (marks[j] == 0)


@inline
def _count_negatives(scores: Array, marks: Array | None, best: Any) -> Any:
    """How many lie above and level with `best`, how many are not padding, their sum, and whether all are valid."""
    infinity = scores.dtype.type(np.inf)
    above = level = count = valid = np.uint32(0)  # as wide as a float32, so that a vector holds as many
    for j in range(len(scores)):
        score = scores[j]
        counted = _is_negative(scores, marks, j)
        above, level = np.uint32(above + (score > best)), np.uint32(level + (counted & (score == best)))
        count, valid = np.uint32(count + counted), np.uint32(valid + (score < infinity))
    total = 0.0
    for j in range(len(scores)):
        total = add(total, scores[j] if _is_negative(scores, marks, j) else scores.dtype.type(0))
    return np.int64(above), np.int64(level), np.int64(count), total, valid == len(scores)


@row_kernel(lambda _: (writes(int64, 2), writes(float64, 2)))
def count_rows(
    counter: Array, run: int, scores: Array, marks: Array, columns: Array, counts: Array, sums: Array
) -> None:
    """Fill the five fields of each row's `RankCounts`, and the sums of its positive and of its negative scores."""
    while True:
        first = claim(counter, run)
        if first >= len(scores):
            return
        for row in range(first, min(first + run, len(scores))):
            if len(marks):
                best, sharing, positives, sums[0, row], is_valid = _count_positives(scores[row], marks[row])
                above, level, negatives, sums[1, row], valid = _count_negatives(scores[row], marks[row], best)
            else:
                column = columns[row] if len(columns) else 0
                best, sharing, positives, sums[0, row], is_valid = _count_positives(scores[row, column:], _ONE_MARK)
                left = _count_negatives(scores[row, :column], None, best)
                right = _count_negatives(scores[row, column + 1 :], None, best)
                above, level, negatives = left[0] + right[0], left[1] + right[1], left[2] + right[2]
                sums[1, row], valid = left[3] + right[3], left[4] and right[4]
            candidates = positives + negatives if is_valid and valid else INVALID
            for field, value in enumerate((above, level, sharing, positives, candidates)):
                counts[field, row] = value


@row_kernel(lambda real: (reads(int64), writes(real, 2)))
def mask_repeats(counter: Array, run: int, scores: Array, _: Array, columns: Array, ids: Array, out: Array) -> None:
    """Turn the negatives whose column has the same id as the positive's into padding. `out` is `scores`, writable."""
    padding = scores.dtype.type(-np.inf)
    while True:
        first = claim(counter, run)
        if first >= len(scores):
            return
        for row in range(first, min(first + run, len(scores))):
            target, own, positive = out[row], ids[columns[row]], scores[row, columns[row]]
            for j in range(len(target)):
                target[j] = padding if ids[j] == own else target[j]
            target[columns[row]] = positive


@kernel(*[reads(int64)] * 4, writes(float64), writes(float64, 2))
def average_over_orders(above: Array, level: Array, sharing: Array, ks: Array, reciprocals: Array, hits: Array) -> None:
    """For rows with ties, replace the reciprocal rank and the hits by their means over all orders of the tied."""
    for row in range(len(above)):
        if level[row]:
            reciprocals[row] = 0.0
            waiting, k = 1.0, 0  # the chance that no positive has come yet; the first cut-off not passed
            for place in range(level[row] + 1):
                rank = above[row] + place + 1
                while k < len(ks) and ks[k] < rank:
                    hits[k, row] = 1 - waiting
                    k += 1
                chance = waiting * sharing[row] / (level[row] + sharing[row] - place)
                reciprocals[row] += chance / rank
                waiting -= chance
            hits[k:, row] = 1.0
