"""The CPU's `Sieve`: codes in tiles, and the kernel of `sifts` spread over the cores."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.codes import ROW_TERMS
from gausscore_server.kernels.cpu import cores, reductions, sifts
from gausscore_server.kernels.cpu.products import LINE_CODES
from gausscore_server.kernels.cpu.reductions import Reduction
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints, Lists, Probes, Queries

_THREAD_BYTES, _RUN_BYTES = 8_000_000, 2_000_000  # times queries: the least that repays a thread, and what one claims


class CpuSieve:
    """Tiles of LANES rows. Within one, each pair of features is a cache line, a row after a row."""

    gain = 2

    def __init__(self, mean: Floats, variance: Floats, features: int) -> None:
        self.table, tiles = (mean, variance), -(-len(mean) // LANES)
        self.codes = np.zeros((tiles, -(-features // 2), LINE_CODES), np.int8)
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
        weights = _padded(probes.weights, len(probes.weights), 2 * sieve.codes.shape[1]).view(np.int32)
        self._operands = (queries, weights, probes.terms, *sieve.table, sieve.codes, sieve.terms)
        self._tile_bytes = sieve.codes.strides[0] * (len(weights) + 3)

    def count(self, rows: range, thresholds: Floats) -> Ints:
        return reductions.count(partial(self._walk, rows), thresholds)

    def best(self, rows: range, k: int, floors: Ints, excluded: Lists) -> Ints:
        return reductions.best(partial(self._walk, rows), min(k, len(rows)), floors, excluded)

    def _walk(self, rows: range, reduction: Reduction, start: Ints) -> Ints:
        threads = max(1, min(cores.count(), len(rows) // LANES * self._tile_bytes // _THREAD_BYTES))
        tallies, states = start[None].repeat(threads, 0), np.empty((threads, sifts.STATES, len(start)), np.int64)
        lists = np.empty((threads, len(start), sifts.LISTED), np.int64)
        counter, run = np.zeros(1, np.int64), max(1, _RUN_BYTES // self._tile_bytes)
        work = (*self._operands, rows.start, rows.stop, reduction, counter, run)
        cores.share(lambda thread: sifts.sift(*work, tallies[thread], states[thread], lists[thread]), threads)
        return tallies


def _padded(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    if values.shape == (height, width):
        return values
    padded = np.zeros((height, width), values.dtype)
    padded[: len(values), : values.shape[1]] = values
    return padded
