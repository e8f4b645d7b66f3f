"""The ranks of each query's relevant items in a table, from one scan that counts against all their scores.

The scan counts every candidate. The items that a query excludes are scored on their own and subtracted, which is
exact because a pair's score has the same bits in every kernel.
"""

from typing import NamedTuple

import numpy as np

from gausscore_server.kernels.cpu.list_counts import sort_lists
from gausscore_server.kernels.interface import Floats, Ints, Rows, Table
from gausscore_server.kernels.scan import READ_TERMS, Scan, row_width
from gausscore_server.kernels.thresholds import FEW, count_listed
from gausscore_server.ops.ranks import Doubles, ListCounts
from gausscore_server.ops.scan import queries_per_scan as usual_queries
from gausscore_server.ops.steps import Steps, pause

_SEARCH_TERMS = 160  # the cost of one step of a binary search; comparing a score with one threshold costs 1
_PREPARED_AT_ONCE = 1 << 17  # values
_LONGER = 6  # times an ordinary slice, since each one also starts a rescoring and returns two counts a threshold


class Thresholds(NamedTuple):
    """The scores and grades of each query's relevant items, in the order of `ListCounts`."""

    offsets: Ints
    scores: Floats
    grades: Doubles

    @staticmethod
    def sorted(offsets: Ints, scores: Floats, grades: Doubles) -> "Thresholds":
        """It sorts `grades` in place."""
        wide = scores.astype(np.float64)
        sort_lists(offsets, wide, grades)
        return Thresholds(offsets, wide.astype(np.float32), grades)

    def without(self, counts: Ints, offsets: Ints, excluded: Floats) -> ListCounts:
        """A scan's (2, T) counts, less each query's own list of `excluded` scores."""
        theirs = np.zeros_like(counts)
        count_listed(self.offsets, self.scores, offsets, excluded, theirs)
        above, level = counts - theirs
        return ListCounts(self.offsets, above, level, self.grades)


def queries_per_scan(table: Table) -> int:
    """More than for other scans if they are short, since a matrix product expands each row once for all of them."""
    usual = usual_queries(table)
    return max(usual, min(3 * usual, _PREPARED_AT_ONCE // table.shape[1]))


def count_each(scan: Scan, rows: Rows, offsets: Ints, thresholds: Floats) -> Steps[Ints]:
    """`Scan.count_each` in slices, which are shorter the more thresholds there are."""
    lengths, counts = np.diff(offsets), np.zeros((2, len(thresholds)), np.int64)
    counting = int(np.where(lengths <= FEW, lengths, _SEARCH_TERMS * np.log2(lengths)).sum())
    most = _LONGER * scan.table.slice_terms // ((scan.size + READ_TERMS) * row_width(scan.table) + counting)
    for part in scan.pace.parts(len(rows), most):
        yield from pause(part)
        counts += scan.count_each(rows[part], offsets, thresholds)
    return counts
