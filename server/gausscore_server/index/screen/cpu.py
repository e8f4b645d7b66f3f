"""The screen on the CPU: codes in tiles, and the kernel of `kernels.cpu.screen` run on all cores."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gausscore_server.index.screen.codes import Probes
from gausscore_server.kernels.cpu import cores, screen
from gausscore_server.kernels.cpu.backend import CpuScan
from gausscore_server.kernels.cpu.products import CODE_BIAS, QUAD, STEP_CODES
from gausscore_server.kernels.cpu.reductions import SCORES, Reduction
from gausscore_server.kernels.cpu.tiles import LINE
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints, Rows
from gausscore_server.kernels.masks import Mask

# In bytes of codes times queries: the least work that is worth another thread, and what a thread claims at a time.
_THREAD_BYTES, _RUN_BYTES = 16_000_000, 2_000_000
_READING = 8  # reading a tile costs as much as multiplying it by this many queries
ALL_ROWS, NO_ORDER = np.empty(0, np.uint32), np.empty(0, np.int32)


class CpuCodeTable:
    """Tiles of LANES rows. Within one, each four codes of all its rows lie together, row by row."""

    gain = 6

    def __init__(self, count: int, length: int, extras: int) -> None:
        tiles = -(-count // LANES)
        self.codes = _aligned((tiles, -(-length // QUAD), STEP_CODES), np.uint8)
        self.extras = _aligned((tiles, extras, LANES), np.float32)

    def write(self, first: int, codes: NDArray[np.int8], extras: Floats) -> None:
        tiles, steps = -(-len(codes) // LANES), self.codes.shape[1]
        at = slice(first // LANES, first // LANES + tiles)
        quads = (_padded(codes, tiles * LANES, QUAD * steps).view(np.uint8) ^ CODE_BIAS).view(np.int32)
        self.codes[at].view(np.int32)[...] = quads.reshape(tiles, LANES, steps).swapaxes(1, 2)
        self.extras[at] = _padded(extras, tiles * LANES, extras.shape[1]).reshape(tiles, LANES, -1).swapaxes(1, 2)

    def operands(self, probes: Probes, order: NDArray[np.int32] = NO_ORDER) -> screen.Operands:
        """What the kernel takes. An `order` gives the row that each slot stands for."""
        weights = _padded(probes.weights, len(probes.weights), QUAD * (self.codes.shape[1] + 1)).view(np.int32)
        weights[:, -1] = -CODE_BIAS * probes.weights.sum(1, np.int32)
        return screen.Operands(self.codes, self.extras, order, weights, probes.extras)

    def open(self, direct: CpuScan, probes: Probes) -> "CpuScreenScan":
        return CpuScreenScan(direct, self.operands(probes))


class CpuScreenScan(CpuScan):
    def __init__(self, direct: CpuScan, operands: screen.Operands) -> None:
        super().__init__(direct.table, direct.queries, direct.pace, direct.excluded)
        self._leading = (direct.queries, np.arange(self.size), *direct.table.parts, operands)
        self._tile_bytes = operands.codes.strides[0] * (self.size + _READING)
        self._lists = np.zeros((cores.count(), self.size, screen.LISTED), np.int64)  # each call leaves them empty

    def _walk(self, rows: Rows, allowed: Mask | None, reduction: Reduction, start: Ints) -> Ints:
        if reduction.kind == SCORES or not isinstance(rows, range):
            return super()._walk(rows, allowed, reduction, start)
        threads = max(1, min(cores.count(), len(rows) // LANES * self._tile_bytes // _THREAD_BYTES))
        tallies, lists = start[None].repeat(threads, 0), self._lists
        counter, run = np.zeros(1, np.int64), max(1, _RUN_BYTES // self._tile_bytes) * LANES
        work = (*self._leading, allowed.words if allowed else ALL_ROWS, rows.start, rows.stop, reduction, counter, run)
        cores.share(lambda thread: screen.screen(*work, tallies[thread], lists[thread]), threads, self.pace)
        return tallies


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An unwritten array that begins at a cache line, so that no vector lies across two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype).reshape(shape)


def _padded(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    if values.shape == (height, width):
        return values
    padded = np.zeros((height, width), values.dtype)
    padded[: len(values), : values.shape[1]] = values
    return padded
