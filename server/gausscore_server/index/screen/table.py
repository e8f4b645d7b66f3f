"""A table that can be given a screen, and whose scans then use it wherever that is faster."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Protocol

from gausscore_server.index.screen.chooser import PathChooser
from gausscore_server.index.screen.screen import Screen, build_screen
from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import DeviceTable, Floats, Ints, Lists, Queries, Rows, Table
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import FULL_PACE, Pace, Scan
from gausscore_server.ops.steps import Steps

_LEAST_ROWS, _LEAST_DIMENSION = 8192, 16  # below either, a screen saves less than it costs
_MOST_SPARSITY = 5  # if a mask allows fewer than one row in 2**5, reading those directly is always faster
NEEDED_BYTES = 6  # for each value of the table: twice its codes, so that a screen never takes the last free memory


class Screenable(Table, Protocol):
    """Any table whose `screen_needs` is above 0."""

    def build_screen(self, typical: Queries) -> Steps[None]:
        """Build a screen that is tuned for queries like these. Scans stay direct until it is complete."""


def screened(table: Table) -> Table:
    """The same rows, as a `Screenable` if a screen is possible and would be worth its cost."""
    count, dimension = table.shape
    if count < _LEAST_ROWS or dimension < _LEAST_DIMENSION:
        return table
    return ScreenedTable(table) if isinstance(table, DeviceTable) and table.screen_kernels else table


class ScreenedTable:
    """A `copy` is a plain table again, since its rows are about to change."""

    present = None

    def __init__(self, table: DeviceTable) -> None:
        self.direct, self.shape = table, table.shape
        self.write, self.copy, self.gather, self.locate = table.write, table.copy, table.gather, table.locate
        self.slice_terms, self.slice_queries = table.slice_terms, table.slice_queries
        self.screen_bytes, self.screen_needs = 0, NEEDED_BYTES * self.shape[0] * self.shape[1]
        self.screen: Screen | None = None
        self.choosers: dict[Hashable, PathChooser] = defaultdict(PathChooser)

    def build_screen(self, typical: Queries) -> Steps[None]:
        self.screen = screen = yield from build_screen(self.direct, typical)
        self.screen_bytes, self.screen_needs = screen.nbytes, 0
        self.slice_terms = self.direct.slice_terms * screen.codes.gain

    def open(self, queries: Queries, pace: Pace = FULL_PACE, excluded: Lists | None = None) -> Scan:
        return ScreenScan(self, self.direct.open(queries, pace, excluded))


class ScreenScan(Scan):
    """Sends each slice through the screen or directly, whichever has been faster for slices of its kind and size."""

    table: ScreenedTable

    def __init__(self, table: ScreenedTable, direct: Scan) -> None:
        super().__init__(table, direct.queries, direct.pace, direct.excluded)
        self._direct, self._opening_seconds, self.selected_pairs = direct, 0.0, direct.selected_pairs
        self._screened: Scan | None = None

    def score_pairs(self, owners: Ints, ids: Ints) -> Floats:
        return self._direct.score_pairs(owners, ids)

    def score_all(self, rows: Rows) -> Floats:
        return self._direct.score_all(rows)

    def count(self, rows: Rows, thresholds: Floats, allowed: Mask | None = None) -> Ints:
        return self._choose("count", rows, allowed, lambda path: path.count(rows, thresholds, allowed))

    def count_each(self, rows: Rows, offsets: Ints, thresholds: Floats) -> Ints:
        return self._direct.count_each(rows, offsets, thresholds)  # several thresholds leave too many rows in doubt

    def best(self, rows: Rows, k: int, floors: Ints, allowed: Mask | None = None) -> Ints:
        kind = ("best", k.bit_length(), floors.min(initial=0) == keys.NONE)
        return self._choose(kind, rows, allowed, lambda path: path.best(rows, k, floors, allowed))

    def _choose(self, kind: Hashable, rows: Rows, allowed: Mask | None, run: Callable[[Scan], Ints]) -> Ints:
        screen, pairs = self.table.screen, self.size * len(rows)
        if not (screen and pairs and isinstance(rows, range) and self.queries.form == screen.codebook.expansion.form):
            return run(self._direct)
        sparsity = (allowed.count // max(1, allowed.size)).bit_length() if allowed else 1
        if sparsity > _MOST_SPARSITY:
            return run(self._direct)
        size = self.size.bit_length(), pairs.bit_length() // 3
        chooser = self.table.choosers[kind, size, sparsity, self.pace.is_shared]
        is_direct = chooser.choose()
        if not (is_direct or self._screened):
            start = time.perf_counter()
            self._screened = screen.open(self._direct)
            self._opening_seconds = time.perf_counter() - start
        # Opening the screen serves all the slices of a scan, so each is charged its share of that time.
        start = time.perf_counter() - (0 if is_direct else self._opening_seconds * len(rows) / self.table.shape[0])
        answers = run(self._screened if self._screened and not is_direct else self._direct)
        chooser.record(is_direct, (time.perf_counter() - start) / pairs)
        return answers
