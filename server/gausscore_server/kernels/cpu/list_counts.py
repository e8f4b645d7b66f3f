"""For rows with several positives: how many candidates score above, and level with, each of them."""

from typing import Any

import numpy as np
from numba import boolean, float64, int64

from gausscore_server.kernels.cpu.memory import claim
from gausscore_server.kernels.cpu.rows import Array, row_kernel
from gausscore_server.kernels.jit import inline, kernel, reads, subroutine, writes
from gausscore_server.kernels.thresholds import FEW, accumulate_list, tally


@inline
def _precedes(first: Any, second: Any, other_first: Any, other_second: Any) -> Any:
    return (first > other_first) | ((first == other_first) & (second > other_second))


@subroutine
def sort_descending(first: Array, second: Array) -> None:
    """Sort pairs in place by `first` and then `second`. It is a heap sort, as Numba's own sort needs its allocator."""
    start, stop = len(first) // 2, len(first)
    while stop > 1:
        if start:
            start -= 1
            a, b = first[start], second[start]
        else:
            stop -= 1
            a, b = first[stop], second[stop]
            first[stop], second[stop] = first[0], second[0]
        at, child = start, 2 * start + 1
        while child < stop:
            right = min(child + 1, stop - 1)
            child += _precedes(first[child], second[child], first[right], second[right])
            if not _precedes(a, b, first[child], second[child]):
                break
            first[at], second[at] = first[child], second[child]
            at, child = child, 2 * child + 1
        first[at], second[at] = a, b


@kernel(reads(int64), writes(float64), writes(float64))
def sort_lists(offsets: Array, scores: Array, grades: Array) -> None:
    """Sort each list from its highest score down, and equal scores from the highest grade down."""
    for q in range(len(offsets) - 1):
        sort_descending(scores[offsets[q] : offsets[q + 1]], grades[offsets[q] : offsets[q + 1]])


@inline
def _compare_with_each(scores: Array, found: Array, above: Array, level: Array) -> None:
    for i in range(len(found)):
        threshold, higher, equal = scores.dtype.type(found[i]), np.uint32(0), np.uint32(0)
        for j in range(len(scores)):
            higher, equal = np.uint32(higher + (scores[j] > threshold)), np.uint32(equal + (scores[j] == threshold))
        above[i], level[i] = higher, equal


@inline
def _search_for_each(scores: Array, found: Array, above: Array, level: Array) -> None:
    above[:], level[:] = 0, 0
    for score in scores:
        tally(score, found, above, level)
    accumulate_list(found, above, level)


@row_kernel(lambda _: (reads(int64), boolean, writes(float64), writes(float64), writes(int64), writes(int64)))
def count_positives(
    counter: Array,
    run: int,
    scores: Array,
    marks: Array,
    _: Array,
    offsets: Array,
    has_grades: bool,
    grades: Array,
    found: Array,
    above: Array,
    level: Array,
) -> None:
    """Fill the fields of `ListCounts`, and the positives' scores in `found`.

    With `has_grades`, `grades` starts with the positives' grades in column order. Otherwise the marks are the grades.
    """
    while True:
        first = claim(counter, run)
        if first >= len(scores):
            return
        for row in range(first, min(first + run, len(scores))):
            start, stop, cells, labels = offsets[row], offsets[row + 1], scores[row], marks[row]
            at = start
            for j in range(len(labels)):
                if labels[j]:
                    found[at], grades[at] = cells[j], grades[at] if has_grades else labels[j]
                    at += 1
            sort_descending(found[start:stop], grades[start:stop])
            if stop - start <= FEW:
                _compare_with_each(cells, found[start:stop], above[start:stop], level[start:stop])
            else:
                _search_for_each(cells, found[start:stop], above[start:stop], level[start:stop])
