"""Screen, then rescore: the answers of a table's `count` and `best`, bit for bit, from less arithmetic.

A compact copy of the rows gives each score an interval (see `codes`). Only the rows whose interval holds
a query's threshold are scored. A query that leaves too many of those scans directly.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gausscore_server.kernels.codes import ROW_TERMS, Codebook
from gausscore_server.kernels.interface import SIEVE_ROWS, DeviceTable, Floats, Ints, Lists, Queries, Sieve, Sifter
from gausscore_server.kernels.recent import Recent

_SAMPLE_ROWS = 4096
_MOVED_AT_ONCE = 1 << 18  # values; on a GPU, each move waits for the scans ahead of it
_ENCODED_AT_ONCE = 1 << 15  # values; their features stay in the cache


class _Loaded(NamedTuple):
    sifter: Sifter
    seconds: float


class Screen:
    """A table's compact copy, and scans through it."""

    def __init__(self, codebook: Codebook, sieve: Sieve, rows: int) -> None:
        self._codebook, self._sieve, self.gain = codebook, sieve, sieve.gain
        self._recent = Recent[_Loaded]()
        self.nbytes = rows * (codebook.length + 4 * ROW_TERMS)

    def count(self, queries: Queries, rows: range, thresholds: Floats) -> Ints:
        """As `Table.count`."""
        return self._recent.get(queries, self._load).sifter.count(rows, thresholds)

    def best(self, queries: Queries, rows: range, k: int, floors: Ints, excluded: Lists) -> Ints:
        """As `Table.best`."""
        return self._recent.get(queries, self._load).sifter.best(rows, k, floors, excluded)

    def load(self, queries: Queries) -> float:
        """Make queries ready for all the slices of their scan. Returns the seconds that this took, now or before."""
        return self._recent.get(queries, self._load).seconds

    def _load(self, queries: Queries) -> _Loaded:
        start = time.perf_counter()
        sifter = self._sieve.load(queries, self._codebook.probe(queries))
        return _Loaded(sifter, time.perf_counter() - start)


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
    return Screen(codebook, sieve, count)
