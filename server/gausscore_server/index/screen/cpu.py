"""The screen on the CPU: codes in tiles, and the kernel of `kernels.cpu.screen` run on all cores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.screen.codes import Probes
from gausscore_server.kernels.cpu import cores, screen
from gausscore_server.kernels.cpu.backend import CpuScan, CpuTable
from gausscore_server.kernels.cpu.products import LINE_CODES
from gausscore_server.kernels.cpu.reductions import SCORES, Reduction
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints, Rows
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.screen import ROW_EXTRAS

# In bytes of codes times queries: the least work that is worth another thread, and what a thread claims at a time.
_THREAD_BYTES, _RUN_BYTES = 8_000_000, 2_000_000
_ALL_ROWS = np.empty(0, np.uint32)


class CpuCodeTable:
    """Tiles of LANES rows. Within one, each pair of features fills a cache line, row by row."""

    gain = 2

    def __init__(self, table: CpuTable, features: int) -> None:
        tiles = -(-table.shape[0] // LANES)
        self.codes = np.zeros((tiles, -(-features // 2), LINE_CODES), np.int8)
        self.extras = np.zeros((tiles, ROW_EXTRAS, LANES), np.float32)

    def write(self, first: int, codes: NDArray[np.int8], extras: Floats) -> None:
        tiles = -(-len(codes) // LANES)
        at, pairs = slice(first // LANES, first // LANES + tiles), self.codes.shape[1]
        paired = _padded(codes, tiles * LANES, 2 * pairs).view(np.int16)
        self.codes[at].view(np.int16)[...] = paired.reshape(tiles, LANES, pairs).swapaxes(1, 2)
        self.extras[at] = _padded(extras, len(extras), tiles * LANES).reshape(len(extras), tiles, LANES).swapaxes(0, 1)

    def open(self, direct: CpuScan, probes: Probes) -> "CpuScreenScan":
        return CpuScreenScan(self, direct, probes)


class CpuScreenScan(CpuScan):
    def __init__(self, table: CpuCodeTable, direct: CpuScan, probes: Probes) -> None:
        super().__init__(direct.table, direct.queries, direct.pace, direct.excluded)
        weights = _padded(probes.weights, len(probes.weights), 2 * table.codes.shape[1]).view(np.int32)
        self._operands = (direct.queries, weights, probes.extras, *direct.table.parts, table.codes, table.extras)
        self._tile_bytes = table.codes.strides[0] * (len(weights) + 3)

    def _walk(self, rows: Rows, allowed: Mask | None, reduction: Reduction, start: Ints) -> Ints:
        if reduction.kind == SCORES or not isinstance(rows, range):
            return super()._walk(rows, allowed, reduction, start)
        threads = max(1, min(cores.count(), len(rows) // LANES * self._tile_bytes // _THREAD_BYTES))
        tallies, states = start[None].repeat(threads, 0), np.empty((threads, screen.STATES, len(start)), np.int64)
        lists = np.empty((threads, len(start), screen.LISTED), np.int64)
        counter, run = np.zeros(1, np.int64), max(1, _RUN_BYTES // self._tile_bytes)
        work = (
            *self._operands,
            allowed.words if allowed else _ALL_ROWS,
            rows.start,
            rows.stop,
            reduction,
            counter,
            run,
        )
        cores.share(lambda i: screen.screen(*work, tallies[i], states[i], lists[i]), threads, self.pace)
        return tallies


def _padded(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    if values.shape == (height, width):
        return values
    padded = np.zeros((height, width), values.dtype)
    padded[: len(values), : values.shape[1]] = values
    return padded
