"""The CPU's `Sieve`: the kernel of `sifts` spread over the cores, and the table's own for the pairs that it leaves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels import keys
from gausscore_server.kernels.codes import ROW_TERMS
from gausscore_server.kernels.cpu import cores, sifts
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints, Lists, Probes, Queries, Sifted, Table

_THREAD_BYTES, _RUN_BYTES = 8_000_000, 2_000_000  # times queries: the least that repays a thread, and what one claims


class CpuSieve:
    """Tiles of LANES rows. Within one, each pair of features is a cache line, a row after a row."""

    def __init__(self, table: Table, features: int) -> None:
        self.table, tiles = table, -(-table.shape[0] // LANES)
        self.codes = np.zeros((tiles, -(-features // 2), sifts.LINE), np.int8)
        self.terms = np.zeros((tiles, ROW_TERMS, LANES), np.float32)

    def write(self, first: int, codes: NDArray[np.int8], terms: Floats) -> None:
        tiles = -(-len(codes) // LANES)
        at, pairs = slice(first // LANES, first // LANES + tiles), self.codes.shape[1]
        paired = _padded(codes, tiles * LANES, 2 * pairs).view(np.int16)
        self.codes[at].view(np.int16)[...] = paired.reshape(tiles, LANES, pairs).swapaxes(1, 2)
        self.terms[at] = _padded(terms, len(terms), tiles * LANES).reshape(len(terms), tiles, LANES).swapaxes(0, 1)

    def load(self, queries: Queries, probes: Probes) -> "CpuSifter":
        return CpuSifter(self, queries, probes)


class CpuSifter:
    def __init__(self, sieve: CpuSieve, queries: Queries, probes: Probes) -> None:
        self._sieve, self._queries, self._terms = sieve, queries, probes.terms
        self._weights = _padded(probes.weights, len(probes.weights), 2 * sieve.codes.shape[1]).view(np.int32)

    def count(self, rows: range, thresholds: Floats) -> Sifted:
        above, owners, ids, gave_up = self._sift(rows, thresholds, thresholds)
        scores, bars = self._sieve.table.score_pairs(self._queries, owners, ids), thresholds[owners]
        more, tied = (np.bincount(owners[hit], minlength=len(thresholds)) for hit in (scores > bars, scores == bars))
        return Sifted(np.stack([above + more, tied], axis=1), gave_up)

    def best(self, rows: range, k: int, floors: Ints, excluded: Lists) -> Sifted:
        _, owners, ids, gave_up = self._sift(rows, keys.unpack(floors)[0], np.full(len(floors), np.inf, np.float32))
        scores = self._sieve.table.score_pairs(self._queries, owners, ids)
        packed = keys.of(scores, ids)
        kept = np.flatnonzero((packed > floors[owners]) & ~excluded.holds(owners, ids))
        owners = owners[kept]
        places = np.arange(len(kept)) - owners.searchsorted(owners)
        found = np.full((len(floors), places.max(initial=-1) + 1), keys.NONE)
        found[owners, places] = packed[kept]
        return Sifted(found, gave_up)

    def _sift(self, rows: range, lows: Floats, highs: Floats) -> tuple[Ints, Ints, Ints, Ints]:
        """Each query's count surely above; the owners and ids of the pairs in doubt, sorted; and who gave up."""
        sieve, count = self._sieve, len(lows)
        tile_bytes = sieve.codes[0].nbytes * (count + 3)
        threads = max(1, min(cores.count(), len(rows) // LANES * tile_bytes // _THREAD_BYTES))
        tallies, counter, sizes = np.zeros((threads, 3, count), np.int64), np.zeros(1, np.int64), [0] * threads
        left = np.empty((threads, count * (sifts.GRACE + (len(rows) + 2 * LANES) // sifts.SHARE)), np.int64)
        arguments = (sieve.codes, sieve.terms, self._weights, self._terms, lows, highs, rows.start, rows.stop, counter)

        def work(thread: int) -> None:
            sizes[thread] = sifts.sift(*arguments, max(1, _RUN_BYTES // tile_bytes), tallies[thread], left[thread])

        cores.share(work, threads)
        gave_up = tallies[:, 1].min(0) < 0
        pairs = np.concatenate([some[:size] for some, size in zip(left, sizes, strict=True)])
        pairs = np.sort(pairs[~gave_up[pairs >> 32]])
        return tallies[:, 0].sum(0), pairs >> 32, pairs & 0xFFFFFFFF, np.flatnonzero(gave_up)


def _padded(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    if values.shape == (height, width):
        return values
    padded = np.zeros((height, width), values.dtype)
    padded[: len(values), : values.shape[1]] = values
    return padded
