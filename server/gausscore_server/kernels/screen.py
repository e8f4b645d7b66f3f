"""Screen, then rescore: the answers of a table's `count` and `best`, bit for bit, from less arithmetic.

A compact copy of the rows gives each score an interval (see `codes`). Only the rows whose interval holds
a query's threshold are scored. A query that leaves too many of those gives up, and scans directly.
"""

from collections.abc import Callable

import numpy as np

from gausscore_server.kernels import keys
from gausscore_server.kernels.codes import Codebook
from gausscore_server.kernels.interface import (
    SIEVE_ROWS,
    Floats,
    Ints,
    Lists,
    Probes,
    Queries,
    Sieve,
    Sifted,
    Table,
)

_SAMPLE_ROWS = 4096
_ENCODED_AT_ONCE = 1 << 15  # values; their features stay in the cache
_SEED_ROWS = 400  # for each of k answers: the rows scanned directly to find a first threshold


class Screen:
    """A table's compact copy, and scans through it."""

    def __init__(self, table: Table, codebook: Codebook, sieve: Sieve) -> None:
        self._table, self._codebook, self._sieve = table, codebook, sieve
        self._probed: list[tuple[Queries, Probes]] = []

    def count(self, queries: Queries, rows: range, thresholds: Floats) -> Ints:
        """As `Table.count`."""
        sifted = self._sieve.sift(self._probes(queries), rows, thresholds, thresholds)
        scores, bars = self._table.score_pairs(queries, sifted.owners, sifted.ids), thresholds[sifted.owners]
        counts = np.stack(
            [np.bincount(sifted.owners[hit], minlength=len(thresholds)) for hit in (scores > bars, scores == bars)], 1
        )
        counts[:, 0] += sifted.above
        if len(rest := sifted.gave_up):
            counts[rest] = self._table.count(queries.take(rest), rows, thresholds[rest])
        return counts

    def best(self, queries: Queries, rows: range, k: int, floors: Ints, excluded: Lists) -> Ints:
        """As `Table.best`."""
        found = []
        if floors.min() == keys.NONE:
            found.append(self._table.best(queries, rows[: _SEED_ROWS * k], k, floors, excluded))
            if not (rows := rows[_SEED_ROWS * k :]):
                return found[0]
            floors = np.maximum(floors, np.sort(found[0])[:, -k]) if found[0].shape[1] >= k else floors
        lows = keys.unpack(floors)[0]  # NaN for an empty place, which no interval settles
        sifted = self._sieve.sift(self._probes(queries), rows, lows, np.full(len(lows), np.inf, np.float32))
        found.append(self._rescore(queries, sifted, floors, excluded))
        if len(rest := sifted.gave_up):
            direct = self._table.best(queries.take(rest), rows, k, floors[rest], excluded.select(rest))
            found.append(np.full((len(floors), direct.shape[1]), keys.NONE))
            found[-1][rest] = direct
        return np.concatenate(found, axis=1)

    def _rescore(self, queries: Queries, sifted: Sifted, floors: Ints, excluded: Lists) -> Ints:
        scores = self._table.score_pairs(queries, sifted.owners, sifted.ids)
        packed = keys.pack(scores.view(np.int32).astype(np.int64), sifted.ids)
        kept = np.flatnonzero((packed > floors[sifted.owners]) & ~excluded.holds(sifted.owners, sifted.ids))
        owners = sifted.owners[kept]
        places = np.arange(len(kept)) - owners.searchsorted(owners)
        found = np.full((len(floors), places.max(initial=-1) + 1), keys.NONE)
        found[owners, places] = packed[kept]
        return found

    def _probes(self, queries: Queries) -> Probes:
        """The same queries come back for each slice of their scan, in turn with those of a few other scans."""
        probes = next((probes for known, probes in self._probed if known is queries), None)
        if probes is None:
            probes = self._codebook.probe(queries)
            self._probed = [(queries, probes), *self._probed[:3]]
        return probes


def build_screen(table: Table, typical: Queries, wanted: Callable[[], object] = lambda: True) -> Screen | None:
    """Encode every row, for queries like `typical`, for as long as the screen is `wanted`."""
    count, dimension = table.shape
    codebook = Codebook.fit(
        typical, *table.gather(np.random.default_rng(0).integers(count, size=min(2 * count, _SAMPLE_ROWS)))
    )
    sieve, run = table.sieve(len(codebook.step)), max(1, _ENCODED_AT_ONCE // (dimension * SIEVE_ROWS)) * SIEVE_ROWS
    for first in range(0, count, run):
        if not wanted():
            return None
        sieve.write(first, *codebook.encode(*table.gather(np.arange(first, min(first + run, count)))))
    return Screen(table, codebook, sieve)
