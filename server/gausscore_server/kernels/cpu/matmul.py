"""A float32 matrix product on the kernels' own threads.

BLAS would do, but its threads go on spinning after a call, on cores that the event loop and the other kernels need.
Here every cell is also summed in the same order, so equal rows or columns give results with the same bits.
"""

import numpy as np
from numba import boolean, float32, int64, types

from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.cpu.lanes import load_first, store_first
from gausscore_server.kernels.cpu.memory import claim, element, location, stack
from gausscore_server.kernels.cpu.tiles import stage
from gausscore_server.kernels.cpu.vector import HAS_AVX512, LANES, floats, fma, load, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, writes
from gausscore_server.kernels.scan import FULL_PACE, Pace

_GROUP = 6 if HAS_AVX512 else 3  # rows whose sums fit the registers
_HEIGHT, _DEPTH = 132, 132  # a thread takes this many rows by LANES columns, and this many terms at a time
_SUMS, _PANEL = _HEIGHT * LANES, _DEPTH * LANES
_RUN, _RUN_CELLS = 4, 1 << 17  # in a result with more cells, a thread claims several panels, to share fewer cache lines
_THREAD_TERMS = 1 << 23  # the least work that repays waking a thread


@inline
def _add_group(left: Floats, row: int, first: int, depth: int, panel: Floats, sums: Floats, at: int) -> None:
    """Add the products of a group of rows with a panel to `sums`. Rows past the last repeat it."""
    last, step, across = len(left) - 1, left.strides[0] // 4, left.strides[1] // 4
    r0, r1, r2 = row * step, min(row + 1, last) * step, min(row + 2, last) * step
    r3, r4, r5 = min(row + 3, last) * step, min(row + 4, last) * step, min(row + 5, last) * step
    a = b = c = d = e = f = floats(0)
    for j in range(depth):
        lanes, k = load(panel, j * LANES), (first + j) * across
        a = fma(lanes, element(left, r0 + k), a)
        b = fma(lanes, element(left, r1 + k), b)
        c = fma(lanes, element(left, r2 + k), c)
        if _GROUP == 6:
            d = fma(lanes, element(left, r3 + k), d)
            e = fma(lanes, element(left, r4 + k), e)
            f = fma(lanes, element(left, r5 + k), f)
    for i, total in enumerate((a, b, c, d, e, f)):
        if i < _GROUP:
            store(sums, at + i * LANES, load(sums, at + i * LANES) + total)


@inline
def _pack(right: Floats, first: int, depth: int, column: int, starts: Ints, panel: Floats) -> None:
    """Copy `depth` rows of up to LANES columns. The lanes past the last column do not matter."""
    down, across, count = right.strides[0] // 4, right.strides[1] // 4, right.shape[1] - column
    if across == 1:
        for j in range(depth):
            store(panel, j * LANES, load_first(right, (first + j) * down + column, count, 0.0))
    else:
        for i in range(LANES):
            starts[i] = (column + min(i, count - 1)) * across
        stage(right, starts, first, depth, panel, location(panel, 0))


@kernel(*[types.Array(float32, 2, "A", readonly=True)] * 2, types.Array(float32, 2, "A"), boolean, writes(int64), int64)
def _multiply(left: Floats, right: Floats, out: Floats, adds: bool, counter: Ints, run: int) -> None:
    sums, panel, starts = stack(np.float32, _SUMS), stack(np.float32, _PANEL), stack(np.int64, LANES)
    panels = (right.shape[1] + LANES - 1) // LANES
    task = -1
    while True:
        task = task + 1 if (task + 1) % run else claim(counter, run)
        top, column = task // panels * _HEIGHT, task % panels * LANES
        if top >= len(left):
            return
        height, count, step = min(_HEIGHT, len(left) - top), right.shape[1] - column, out.strides[0] // 4
        sums[:] = 0
        for first in range(0, len(right), _DEPTH):
            depth = min(_DEPTH, len(right) - first)
            _pack(right, first, depth, column, starts, panel)
            for i in range(0, height, _GROUP):
                _add_group(left, top + i, first, depth, panel, sums, i * LANES)
        for i in range(height):
            at, total = (top + i) * step + column, load(sums, i * LANES)
            store_first(out, at, count, total + load_first(out, at, count, 0.0) if adds else total)


def multiply(left: Floats, right: Floats, out: Floats, pace: Pace = FULL_PACE, adds: bool = False) -> None:
    """Write or add `left @ right` to `out`, whose rows are contiguous. It is fastest if `left` is small."""
    right = right if 4 in right.strides else np.ascontiguousarray(right)
    counter, run = np.zeros(1, np.int64), _RUN if out.size > _RUN_CELLS else 1
    cores.share(lambda _: _multiply(left, right, out, adds, counter, run), out.size * len(right) // _THREAD_TERMS, pace)
