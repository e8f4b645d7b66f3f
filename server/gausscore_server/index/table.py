"""A table that can be given indexes: a screen for exact scans, and clusters for searches that may miss an answer."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Protocol

from gausscore_server.index.clusters.index import Clusters, build_clusters
from gausscore_server.index.screen.chooser import PathChooser
from gausscore_server.index.screen.screen import Screen, build_screen
from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import DeviceTable, Floats, Ints, Lists, Queries, Rows, Table
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import FULL_PACE, Nearby, Pace, Scan
from gausscore_server.ops.steps import Steps

SCREEN, CLUSTERS = "screen", "clusters"
_LEAST_ROWS, _LEAST_DIMENSION = 8192, 16  # below either, a screen saves less than it costs
_LEAST_CLUSTERED_ROWS = 1 << 15  # below this, most queries would read too much of the table
_LEAST_GPU_VALUES = 1 << 28  # a GPU scans fewer in the time that a search of clusters spends on its round trips
MOST_SPARSITY = 5
"""If a mask allows fewer than one row in 2**5, reading those directly is faster than any index."""


def sparsity(allowed: Mask | None) -> int:
    """0 without a mask, 1 if it allows over half of the rows, 2 for over a quarter, and so on."""
    return (allowed.count // max(1, allowed.size)).bit_length() if allowed else 0


class Indexable(Table, Protocol):
    """Any table that has `index_needs`."""

    def build_index(self, kind: str, typical: Queries) -> Steps[None]:
        """Build an index that is tuned for queries like these. Scans do without it until it is complete."""


def _needed_bytes(kind: str, table: DeviceTable) -> int:
    """About twice an index's size, so that it never takes the last free memory. On a GPU, clusters need no codes."""
    rows, dimension = table.shape
    return rows * (6 * dimension * (kind == SCREEN or table.screen_kernels == "cpu") + 64 * (kind == CLUSTERS))


def indexable(table: Table) -> Table:
    """The same rows, as an `Indexable` if any index is possible and would be worth its cost."""
    rows, dimension = table.shape
    if rows < _LEAST_ROWS or not isinstance(table, DeviceTable):
        return table
    kinds = [SCREEN] if table.screen_kernels and dimension >= _LEAST_DIMENSION else []
    if rows >= _LEAST_CLUSTERED_ROWS and (table.screen_kernels == "cpu" or rows * dimension >= _LEAST_GPU_VALUES):
        kinds.append(CLUSTERS)
    return IndexedTable(table, kinds) if kinds else table


class IndexedTable:
    """A `copy` is a plain table again, since its rows are about to change."""

    present = None

    def __init__(self, table: DeviceTable, kinds: list[str]) -> None:
        self.direct, self.shape = table, table.shape
        self.write, self.copy, self.gather, self.locate = table.write, table.copy, table.gather, table.locate
        self.slice_terms, self.slice_queries = table.slice_terms, table.slice_queries
        # Other threads read these two, so they are replaced and never changed.
        self.index_bytes: Mapping[str, int] = {}
        self.index_needs: Mapping[str, int] = {kind: _needed_bytes(kind, table) for kind in kinds}
        self.screen: Screen | None = None
        self.clusters: Clusters | None = None
        self.choosers: dict[Hashable, PathChooser] = defaultdict(PathChooser)

    def build_index(self, kind: str, typical: Queries) -> Steps[None]:
        if kind == SCREEN:
            self.screen = screen = yield from build_screen(self.direct, typical)
            self.slice_terms, size = self.direct.slice_terms * screen.codes.gain, screen.nbytes
        else:
            self.clusters = clusters = yield from build_clusters(self.direct, typical)
            size = clusters.nbytes
        self.index_bytes = {**self.index_bytes, kind: size}
        self.index_needs = {other: needs for other, needs in self.index_needs.items() if other != kind}

    def open(self, queries: Queries, pace: Pace = FULL_PACE, excluded: Lists | None = None) -> Scan:
        return IndexedScan(self, self.direct.open(queries, pace, excluded))


class IndexedScan(Scan):
    """Sends each slice through the screen or directly, whichever has been faster for slices of its kind and size."""

    table: IndexedTable

    def __init__(self, table: IndexedTable, direct: Scan) -> None:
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

    def nearby(self, k: int, depth: float, allowed: Mask | None = None) -> Steps[Nearby]:
        clusters = self.table.clusters
        return clusters.search(self._direct, k, depth, allowed) if clusters else super().nearby(k, depth, allowed)

    def _choose(self, kind: Hashable, rows: Rows, allowed: Mask | None, run: Callable[[Scan], Ints]) -> Ints:
        screen, pairs = self.table.screen, self.size * len(rows)
        if not (screen and pairs and isinstance(rows, range) and self.queries.form == screen.codebook.expansion.form):
            return run(self._direct)
        if sparsity(allowed) > MOST_SPARSITY:
            return run(self._direct)
        size = self.size.bit_length(), pairs.bit_length() // 3
        chooser = self.table.choosers[kind, size, sparsity(allowed), self.pace.is_shared]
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
