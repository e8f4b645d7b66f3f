"""A float32 matrix product on the kernels' own threads.

BLAS would do, but its threads go on spinning after a call, on cores that the event loop and the other kernels need.
Here every cell is also summed in the same order, so equal rows or columns give results with the same bits.
"""

import numpy as np
from numba import float32, int64, types

from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.cpu.memory import claim, element, stack
from gausscore_server.kernels.cpu.vector import HAS_AVX512, LANES, floats, fma, load, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, writes
from gausscore_server.kernels.scan import FULL_PACE, Pace

_GROUP = 6 if HAS_AVX512 else 3  # rows whose sums fit the registers
_HEIGHT, _DEPTH = 132, 132  # a thread takes this many rows by LANES columns, and this many terms at a time
_SUMS, _PANEL = _HEIGHT * LANES, _DEPTH * LANES
_RUN = 4  # neighbouring panels that a thread claims together, so that threads seldom write to one cache line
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


@kernel(*[types.Array(float32, 2, "A", readonly=True)] * 2, types.Array(float32, 2, "A"), writes(int64))
def _multiply(left: Floats, right: Floats, out: Floats, counter: Ints) -> None:
    """The rows of `right` are contiguous, and at least LANES long."""
    sums, panel = stack(np.float32, _SUMS), stack(np.float32, _PANEL)
    panels = (right.shape[1] + LANES - 1) // LANES
    task = -1
    while True:
        task = task + 1 if (task + 1) % _RUN else claim(counter, _RUN)
        top = task // panels * _HEIGHT
        if top >= len(left):
            return
        column = min(task % panels * LANES, right.shape[1] - LANES)  # the last panel overlaps the one before it
        height = min(_HEIGHT, len(left) - top)
        sums[:] = 0
        for first in range(0, len(right), _DEPTH):
            depth = min(_DEPTH, len(right) - first)
            for j in range(depth):
                store(panel, j * LANES, load(right, (first + j) * (right.strides[0] // 4) + column))
            for i in range(0, height, _GROUP):
                _add_group(left, top + i, first, depth, panel, sums, i * LANES)
        if out.strides[1] == 4:
            for i in range(height):
                store(out, (top + i) * (out.strides[0] // 4) + column, load(sums, i * LANES))
        else:
            for lane in range(LANES):
                for i in range(height):
                    out[top + i, column + lane] = element(sums, i * LANES + lane)


def multiply(left: Floats, right: Floats, out: Floats | None = None, pace: Pace = FULL_PACE) -> Floats:
    """`left @ right`, into `out` if that is given."""
    out = np.empty((len(left), right.shape[1]), np.float32) if out is None else out
    if left.strides[1] != 4 and left.size > right.size:  # a large matrix is read along its rows
        multiply(right.T, left.T, out.T, pace)
    elif right.shape[1] < LANES:
        padded = np.pad(right, ((0, 0), (0, LANES - right.shape[1])))
        out[...] = multiply(np.ascontiguousarray(left), padded, None, pace)[:, : right.shape[1]]
    else:
        rows = right if right.strides[1] == 4 else np.ascontiguousarray(right)
        counter, threads = np.zeros(1, np.int64), max(1, out.size * len(right) // _THREAD_TERMS)
        cores.share(lambda _: _multiply(left, rows, out, counter), threads, pace)
    return out
