"""The screen on the CPU: codes in tiles, and the kernel of `kernels.cpu.screen` run on all cores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.screen.codes import Codebook, Probes
from gausscore_server.kernels.cpu import cores, screen
from gausscore_server.kernels.cpu.arrays import aligned
from gausscore_server.kernels.cpu.backend import CpuScan
from gausscore_server.kernels.cpu.products import CODE_BIAS, QUAD, STEP_CODES
from gausscore_server.kernels.cpu.reductions import NO_IDS, SCORES, Reduction
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints, Rows
from gausscore_server.kernels.masks import Mask

# In bytes of codes times queries: the least work that is worth another thread, and what a thread claims at a time.
_THREAD_BYTES, _RUN_BYTES = 16_000_000, 2_000_000
_READING = 8  # reading a tile costs as much as multiplying it by this many queries
ALL_ROWS, NO_ORDER = np.empty(0, np.uint32), np.empty(0, np.int32)


class CpuCodeTable:
    """Tiles of LANES rows, with the heads apart from the other codes. In a tile, each four codes of all rows adjoin."""

    gain = 6

    def __init__(self, count: int, codebook: Codebook) -> None:
        tiles, self._head = -(-count // LANES), codebook.head
        lengths = codebook.head, codebook.length - codebook.head
        self.codes = [aligned((tiles, -(-length // QUAD), STEP_CODES), np.uint8) for length in lengths]
        self.extras = aligned((tiles, codebook.extras, LANES), np.float32)
        self.nbytes = sum(array.nbytes for array in (*self.codes, self.extras))

    def write(self, first: int, codes: NDArray[np.int8], extras: Floats) -> None:
        tiles = -(-len(codes) // LANES)
        at = slice(first // LANES, first // LANES + tiles)
        for target, some in zip(self.codes, np.hsplit(codes.view(np.uint8) ^ CODE_BIAS, [self._head]), strict=True):
            quads = _padded(some, tiles * LANES, QUAD * target.shape[1]).view(np.int32)
            target[at].view(np.int32)[...] = quads.reshape(tiles, LANES, target.shape[1]).swapaxes(1, 2)
        self.extras[at] = _padded(extras, tiles * LANES, extras.shape[1]).reshape(tiles, LANES, -1).swapaxes(1, 2)

    def operands(self, probes: Probes, order: NDArray[np.int32] = NO_ORDER) -> screen.Operands:
        """What the kernel takes. An `order` gives the row that each slot stands for."""
        head, rest = _packed(probes.weights[:, : self._head]), _packed(probes.weights[:, self._head :])
        return screen.Operands(self.codes[0], self.codes[1], self.extras, order, head, rest, probes.extras)

    def open(self, direct: CpuScan, probes: Probes) -> "CpuScreenScan":
        return CpuScreenScan(direct, self.operands(probes))


class CpuScreenScan(CpuScan):
    def __init__(self, direct: CpuScan, operands: screen.Operands) -> None:
        super().__init__(direct.table, direct.queries, direct.pace, direct.excluded)
        self._leading = (direct.queries, *direct.table.parts, operands)
        self._tile_bytes = (operands.head.shape[1] + operands.rest.shape[1]) * STEP_CODES * (self.size + _READING)
        self._lists = np.zeros((cores.count(), self.size, screen.LISTED), np.int64)  # each call leaves them empty

    def _walk(self, rows: Rows, allowed: Mask | None, reduction: Reduction, start: Ints) -> Ints:
        if reduction.kind == SCORES or not (isinstance(rows, range) and rows):
            return super()._walk(rows, allowed, reduction, start)
        threads = max(1, min(cores.count(), len(rows) // LANES * self._tile_bytes // _THREAD_BYTES))
        tallies, lists = start[None].repeat(threads, 0), self._lists
        counter, run = np.zeros(1, np.int64), max(1, _RUN_BYTES // self._tile_bytes) * LANES
        bounds = np.arange(rows.start // LANES * LANES, rows.stop + run, run)
        bounds[0], bounds[-1] = rows.start, rows.stop
        words = allowed.words if allowed else ALL_ROWS
        work = (*self._leading, words, bounds, NO_IDS, np.arange(self.size), 1, reduction, counter)
        cores.share(lambda thread: screen.screen(*work, tallies[thread], lists[thread]), threads, self.pace)
        return tallies


def _packed(weights: NDArray[np.int8]) -> NDArray[np.int32]:
    """Queries' weights as `products` takes them."""
    packed = _padded(weights, len(weights), QUAD * (-(-weights.shape[1] // QUAD) + 1)).view(np.int32)
    packed[:, -1] = -CODE_BIAS * weights.sum(1, np.int32)
    return packed


def _padded(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    padded = np.zeros((height, width), values.dtype)
    padded[: len(values), : values.shape[1]] = values
    return padded
