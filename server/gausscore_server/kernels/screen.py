"""Screen, then rescore: the answers of a table's `count` and `best`, bit for bit, from less arithmetic.

A compact copy of the rows gives each score an interval (see `codes`). Only the rows whose interval holds
a query's threshold are scored. A query that leaves too many of those gives up, and scans directly.
"""

from collections.abc import Callable

import numpy as np

from gausscore_server.kernels import keys
from gausscore_server.kernels.codes import ROW_TERMS, Codebook
from gausscore_server.kernels.interface import (
    SIEVE_ROWS,
    DeviceTable,
    Floats,
    Ints,
    Lists,
    Queries,
    Sieve,
    Sifter,
    Table,
)

_SAMPLE_ROWS = 4096
_MOVED_AT_ONCE = 1 << 18  # values; on a GPU, each move waits for the scans ahead of it
_ENCODED_AT_ONCE = 1 << 15  # values; their features stay in the cache
_SEED_ROWS = 400  # for each of k answers: the rows scanned directly to find a first threshold


class Screen:
    """A table's compact copy, and scans through it."""

    def __init__(self, table: Table, codebook: Codebook, sieve: Sieve) -> None:
        self._table, self._codebook, self._sieve = table, codebook, sieve
        self._loaded: list[tuple[Queries, Sifter]] = []
        self.nbytes = table.shape[0] * (codebook.length + 4 * ROW_TERMS)

    def count(self, queries: Queries, rows: range, thresholds: Floats) -> Ints:
        """As `Table.count`."""
        counts, rest = self._sifter(queries).count(rows, thresholds)
        if len(rest):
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
        sifted, rest = self._sifter(queries).best(rows, k, floors, excluded)
        found.append(sifted)
        if len(rest):
            direct = self._table.best(queries.take(rest), rows, k, floors[rest], excluded.select(rest))
            found.append(np.full((len(floors), direct.shape[1]), keys.NONE))
            found[-1][rest] = direct
        return np.concatenate(found, axis=1)

    def _sifter(self, queries: Queries) -> Sifter:
        """The same queries come back for each slice of their scan, in turn with those of a few other scans."""
        sifter = next((sifter for known, sifter in self._loaded if known is queries), None)
        if sifter is None:
            sifter = self._sieve.load(queries, self._codebook.probe(queries))
            self._loaded = [(queries, sifter), *self._loaded[:3]]
        return sifter


def build_screen(table: DeviceTable, typical: Queries, wanted: Callable[[], object] = lambda: True) -> Screen | None:
    """Encode every row, for queries like `typical`, for as long as the screen is `wanted`."""
    count, dimension = table.shape
    sample = np.random.default_rng(0).choice(count, min(count, _SAMPLE_ROWS), replace=False)
    codebook = Codebook.fit(typical, *table.gather(sample))
    sieve, run = table.sieve(codebook.length), max(1, _MOVED_AT_ONCE // (dimension * SIEVE_ROWS)) * SIEVE_ROWS
    for first in range(0, count, run):
        if not wanted():
            return None
        mean, variance = table.gather(np.arange(first, min(first + run, count)))
        pieces = -(-mean.size // _ENCODED_AT_ONCE)
        encoded = map(codebook.encode, np.array_split(mean, pieces), np.array_split(variance, pieces))
        codes, terms = zip(*encoded, strict=True)
        sieve.write(first, np.vstack(codes), np.hstack(terms))
    return Screen(table, codebook, sieve)
