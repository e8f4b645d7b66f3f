"""Recall, precision, nDCG, reciprocal rank and average precision of ranked lists, under each tie policy.

docs/mathematics.md defines them. A list is walked from the top, one group of equal scores at a time, through the
ranks at which a positive stands or, under "expected", may stand.
"""

import math
from typing import Any

from numba import float64, int64

from gausscore_server.kernels.cpu.list_counts import sort_descending
from gausscore_server.kernels.cpu.rows import Array
from gausscore_server.kernels.jit import inline, kernel, reads, writes

POLICIES = ("optimistic", "realistic", "pessimistic", "expected")
OPTIMISTIC, REALISTIC, PESSIMISTIC, EXPECTED = range(len(POLICIES))
AT_K = ("recall_sums", "precision_sums", "ndcg_sums", "reciprocal_rank_sums")
"""The sums that the values for each k go to, in the order of the first axis of `at_k`."""


@inline
def _step(policy: int, i: int, size: int, grades: Array, mean_grade: float) -> Any:
    """The i-th place that matters in a group of `size` equal scores, whose positives have these descending grades.

    Returns the place within the group; the chance that a positive stands there; that positive's mean grade, and the
    mean number of the group's positives before it; and the chance of a positive there if none has come before.
    """
    count = len(grades)
    if policy == EXPECTED:
        return i + 1.0, count / size, mean_grade, i * (count - 1) / max(1, size - 1), count / (size - i)
    if policy == OPTIMISTIC:
        return i + 1.0, 1.0, grades[i], float(i), 1.0
    if policy == PESSIMISTIC:
        return size - count + i + 1.0, 1.0, grades[count - 1 - i], float(i), 1.0
    return (i + 1) * (size + 1) / (count + 1), 1.0, mean_grade, float(i), 1.0


@inline
def _walk(policy: int, above: Array, level: Array, grades: Array, ks: Array, at_k: Array) -> float:
    """Fill `at_k`, shape (4, len(ks)), with the plain DCG in place of the nDCG. Returns the average precision."""
    found = gain = reciprocal = precisions = 0.0
    waiting, k, start = 1.0, 0, 0  # the chance that no positive has come yet; the first cut-off not passed
    while start < len(above):
        stop, total = start, 0.0
        while stop < len(above) and above[stop] == above[start]:
            stop, total = stop + 1, total + grades[stop]
        for i in range(level[start] if policy == EXPECTED else stop - start):
            place, chance, grade, before, first = _step(
                policy, i, level[start], grades[start:stop], total / (stop - start)
            )
            rank = above[start] + place
            precisions += chance * (start + before + 1) / rank
            while k < len(ks) and ks[k] < rank:
                at_k[0, k], at_k[1, k], at_k[2, k], at_k[3, k] = found / len(above), found / ks[k], gain, reciprocal
                k += 1
            if k < len(ks):
                found, gain = found + chance, gain + chance * grade / math.log2(rank + 1)
                reciprocal, waiting = reciprocal + waiting * first / rank, waiting * max(0.0, 1 - first)
        start = stop
        found = float(stop)  # a sum of chances would be off in its last bits
    for rest in range(k, len(ks)):
        at_k[0, rest], at_k[1, rest], at_k[2, rest], at_k[3, rest] = 1.0, found / ks[rest], gain, reciprocal
    return precisions / len(above)


@kernel(int64, *[reads(int64)] * 3, writes(float64), reads(int64), writes(float64, 3), writes(float64))
def list_values(
    policy: int, offsets: Array, above: Array, level: Array, grades: Array, ks: Array, at_k: Array, average: Array
) -> None:
    """From the fields of `ListCounts`, fill `at_k`, shape (4, len(ks), n), and each list's average precision.

    Each list's `grades` end up sorted from the highest down, which is the ideal order.
    """
    for q in range(len(average)):
        start, stop = offsets[q], offsets[q + 1]
        own = grades[start:stop]
        average[q] = _walk(policy, above[start:stop], level[start:stop], own, ks, at_k[:, :, q])
        for i in range(1, len(own)):
            if own[i] > own[i - 1]:
                sort_descending(own, own)
                break
        ideal, summed = own[0], 1
        for k in range(len(ks)):
            while summed < min(ks[k], len(own)):
                ideal, summed = ideal + own[summed] / math.log2(summed + 2), summed + 1
            at_k[2, k, q] /= ideal
