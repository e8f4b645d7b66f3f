"""A table that gets a screen once it is scanned enough to repay one, and uses it wherever that is faster."""

import logging
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from gausscore_server.index.screen.chooser import PathChooser
from gausscore_server.kernels import keys
from gausscore_server.kernels.codes import ROW_TERMS
from gausscore_server.kernels.interface import DeviceTable, Floats, Ints, Lists, Queries, Rows, Table
from gausscore_server.kernels.pace import pace
from gausscore_server.kernels.screen import Screen, build_screen

log = logging.getLogger(__name__)

_LEAST_ROWS, _LEAST_DIMENSION = 8192, 16  # below either, a screen saves less than it costs
# The screen is built once this many queries have scanned the table. A large one waits longer
# unless it is for top-k, so that a short evaluation needs no memory to speak of.
_QUERIES_FIRST, _LARGE_BYTES, _LARGE_RANKINGS_FIRST = 8, 400 << 20, 2048


def screened(table: Table, typical: Queries) -> Table:
    """A finished table, with a screen to come if it is large enough, tuned for queries like these."""
    count, dimension = table.shape
    if not isinstance(table, DeviceTable) or count < _LEAST_ROWS or dimension < _LEAST_DIMENSION:
        return table
    return ScreenedTable(table, typical)


class ScreenedTable:
    """Scans go directly while a background thread builds the screen. A `copy` is a plain table again."""

    def __init__(self, table: DeviceTable, typical: Queries) -> None:
        self.direct, self._typical = table, typical
        self.shape, self.slice_queries = table.shape, table.slice_queries
        self.write, self.copy, self.gather = table.write, table.copy, table.gather
        self.score_pairs, self.score_all = table.score_pairs, table.score_all
        self.screen: Screen | None = None
        self._demand, self._latest = 0.0, typical
        self._races: dict[Hashable, PathChooser] = defaultdict(PathChooser)

    @property
    def slice_terms(self) -> int:
        return self.direct.slice_terms * (self.screen.gain if self.screen else 1)

    @property
    def screen_bytes(self) -> int:
        return self.screen.nbytes if self.screen else 0

    def count(self, queries: Queries, rows: Rows, thresholds: Floats) -> Ints:
        return self._scan("count", queries, rows, lambda way: way.count(queries, rows, thresholds))

    def best(self, queries: Queries, rows: Rows, k: int, floors: Ints, excluded: Lists) -> Ints:
        use = ("best", k.bit_length(), floors.min(initial=0) == keys.NONE)
        return self._scan(use, queries, rows, lambda way: way.best(queries, rows, k, floors, excluded))

    def _scan(self, use: object, queries: Queries, rows: Rows, through: Callable[[Any], Ints]) -> Ints:
        count, screen = len(queries.offset), self.screen
        pairs = count * len(rows)
        if not (pairs and isinstance(rows, range) and queries.form == self._typical.form):
            return through(self.direct)
        if screen is None:
            large = self.shape[0] * (3 * self.shape[1] + 4 * ROW_TERMS) > _LARGE_BYTES
            self._want(pairs / self.shape[0] / (_LARGE_RANKINGS_FIRST if large and use == "count" else _QUERIES_FIRST))
            return through(self.direct)
        race = self._races[use, count.bit_length(), pairs.bit_length() // 3, pace.giving_way]
        is_direct = race.choose()
        # Where one loading of the queries serves many slices, each bears its share. Else it is timed with the slice.
        is_reused, self._latest = not rows.start or queries is self._latest, queries
        loading = screen.load(queries) * len(rows) / self.shape[0] if is_reused and not is_direct else 0.0
        start = time.perf_counter()
        answers = through(self.direct if is_direct else screen)
        race.record(is_direct, (time.perf_counter() - start + loading) / pairs)
        return answers

    def _want(self, demand: float) -> None:
        if self._demand < 1 <= self._demand + demand:
            arguments = (weakref.ref(self), self.direct, self._typical)
            threading.Thread(target=_build, args=arguments, name="gausscore-screen", daemon=True).start()
        self._demand += demand


def _build(reference: "weakref.ref[ScreenedTable]", table: DeviceTable, typical: Queries) -> None:
    """Holding its owner weakly, so that it stops if the model is replaced meanwhile."""
    try:
        screen = build_screen(table, typical, wanted=reference)
    except MemoryError:
        log.warning("there is no room for a model's screen, so its scans stay direct")
        return
    if owner := reference():
        owner.screen = screen
