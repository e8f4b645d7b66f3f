"""Counting scores against a list of thresholds for each query, as `Scan.count_each` does on every back end.

Query q has `thresholds[offsets[q]:offsets[q + 1]]`, highest first. A short list is compared with every score. In a
long one, each score is counted only for the first threshold that is not above it, and `accumulate` adds those up.
"""

from typing import Any

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

FEW = 1024
"""The longest short list on a CPU. Up to here, vectorised comparisons beat a binary search for each score."""


@inline
def first_not_above(descending: Any, value: Any) -> int:
    """The place of the first number that is at most `value`, which the last one is. No branch depends on the data."""
    at, left = 0, len(descending)
    while left > 1:
        half = left // 2
        at, left = at + half * (descending[np.uint64(at + half - 1)] > value), left - half
    return at


@inline
def tally(score: Any, thresholds: Any, above: Ints, level: Ints) -> None:
    """Count a score for the first threshold that is not above it, if there is one."""
    if score >= thresholds[-1]:
        at = first_not_above(thresholds, score)
        above[at] += score > thresholds[at]
        level[at] += score == thresholds[at]


@inline
def accumulate_list(thresholds: Any, above: Ints, level: Ints) -> None:
    """Turn the results of `tally` into the numbers of scores above and at each threshold."""
    for i in range(1, len(thresholds)):
        if thresholds[i] == thresholds[i - 1]:
            above[i], level[i] = above[i - 1], level[i - 1]
        else:
            above[i] += above[i - 1] + level[i - 1]


@kernel(reads(int64), reads(float32), writes(int64, 2), int64)
def accumulate(offsets: Ints, thresholds: Floats, counts: Ints, few: int) -> None:
    """Finish the counts, shape (2, T), of the lists that are longer than `few`."""
    for q in range(len(offsets) - 1):
        own = slice(offsets[q], offsets[q + 1])
        if offsets[q + 1] - offsets[q] > few:
            accumulate_list(thresholds[own], counts[0][own], counts[1][own])


@kernel(reads(int64), reads(float32), reads(int64), reads(float32), writes(int64, 2))
def count_listed(offsets: Ints, thresholds: Floats, listed: Ints, scores: Floats, counts: Ints) -> None:
    """Fill `counts`, which are zeros of shape (2, T), from each query's own `scores[listed[q]:listed[q + 1]]`."""
    for q in range(len(offsets) - 1):
        own = slice(offsets[q], offsets[q + 1])
        for score in scores[listed[q] : listed[q + 1]]:
            tally(score, thresholds[own], counts[0][own], counts[1][own])
        accumulate_list(thresholds[own], counts[0][own], counts[1][own])
