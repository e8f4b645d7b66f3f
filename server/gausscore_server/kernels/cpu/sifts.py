"""The screen's CPU kernel: int8 codes times int16 probes, sixteen products an AVX2 instruction."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int8, int32, int64, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from gausscore_server.kernels import codes
from gausscore_server.kernels.cpu.memory import claim, element, location, prefetch, stack
from gausscore_server.kernels.cpu.vector import (
    INTS,
    LANES,
    above,
    address,
    count_bits,
    fma,
    ints,
    load,
    shuffle,
    to_float,
)
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

LINE = 2 * LANES  # bytes: two features of a tile's rows
_AHEAD = 32 * LINE
_WIDE = 16384  # codes of a tile that many queries read from the first-level cache, widened once
# A query gives up once it has left more than GRACE rows and one in SHARE, about where rescoring costs what it saves.
GRACE, SHARE = 24, 12
_interval = inline(codes.interval)


def _line(array: Any) -> Any:
    return ir.VectorType(ir.IntType(array.dtype.bitwidth), LINE)


@intrinsic
def _widen(_: Any, source: Any, index: Any, target: Any, at: Any) -> Any:
    """Copy a line of int8 codes to int16."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        read, written = (
            builder.bitcast(address(context, builder, array, *where), _line(array).as_pointer())
            for array, where in ((source, values[:2]), (target, values[2:]))
        )
        builder.store(builder.sext(builder.load(read, align=1), _line(target)), written, align=2)

    return types.void(source, types.int64, target, types.int64), generate


@intrinsic
def _multiply_add(_: Any, total: Any, array: Any, index: Any, pair: Any) -> Any:
    """total[i] + array[index + 2i]·low + array[index + 2i + 1]·high, for the two int16 halves of `pair`.

    LLVM knows this pattern: it becomes `vpmaddwd` on x86, and widening multiplications on Arm.
    """

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        wide, halves = ir.VectorType(ir.IntType(32), LINE), ir.VectorType(ir.IntType(16), 2)
        pointer = builder.bitcast(address(context, builder, array, *values[1:3]), _line(array).as_pointer())
        both = builder.bitcast(values[3], halves)
        features = builder.sext(builder.load(pointer, align=1), wide)
        weights = builder.sext(shuffle(builder, both, both, [0, 1] * LANES), wide)
        products = builder.mul(features, weights)
        even, odd = (shuffle(builder, products, products, list(range(first, LINE, 2))) for first in (0, 1))
        return builder.add(values[0], builder.add(even, odd))

    return INTS(INTS, array, types.int64, types.int32), generate


@inline
def _dots(lines: Any, start: Any, weights: NDArray[np.int32], one: int, two: int, ahead: Any) -> Any:
    """Two queries' products with the tile whose lines begin at `start`."""
    dot_one, dot_two, pairs = ints(0), ints(0), weights.shape[1]
    for pair in range(pairs):
        at = start + pair * LINE
        if ahead:
            prefetch(location(lines, at + ahead))
        dot_one = _multiply_add(dot_one, lines, at, element(weights, one * pairs + pair))
        dot_two = _multiply_add(dot_two, lines, at, element(weights, two * pairs + pair))
    return dot_one, dot_two


@inline
def _settle(dot: Any, terms: Floats, at: int, t: Floats, low: float, high: float) -> tuple[int, int]:
    """As bit masks: a tile's rows that are surely above `high`, and those that are surely below `low`."""
    row = (
        load(terms, at),
        load(terms, at + LANES),
        load(terms, at + 2 * LANES),
        load(terms, at + 3 * LANES),
        load(terms, at + 4 * LANES),
    )
    lower, upper = _interval(fma, to_float(dot), row, (t[0], t[1], t[2], t[3], t[4]), (t[5], t[6], t[7], t[8], t[9]))
    return above(lower, high), above(low, upper)


@kernel(
    *(reads(int8, 3), reads(float32, 3), reads(int32, 2), reads(float32, 2), reads(float32), reads(float32)),
    *(int64, int64, writes(int64), int64, writes(int64, 2), writes(int64)),
)
def sift(
    tiles: NDArray[np.int8],
    terms: Floats,
    weights: NDArray[np.int32],
    probes: Floats,
    lows: Floats,
    highs: Floats,
    first: int,
    stop: int,
    counter: Ints,
    run: int,
    tally: Ints,
    left: Ints,
) -> int:
    """Sift rows `first` to `stop` for one thread; return how many (query << 32 | row) it has put in `left`.

    `tally` has three rows of zeros: for each query's count above, for its count left (−1 once it has
    given up), and room for the list of the queries still going.
    """
    sure, unsure, going = tally[0], tally[1], tally[2]
    for q in range(len(going)):
        going[q] = q
    active, length, size, seen = len(going), tiles.shape[1] * LINE, 0, 0
    wide = stack(np.int16, _WIDE)
    while active:
        begin = first // LANES + claim(counter, run)
        if begin * LANES >= stop:
            break
        for tile in range(begin, min(begin + run, (stop + LANES - 1) // LANES)):
            real = (1 << min(LANES, stop - tile * LANES)) - (1 << max(0, first - tile * LANES))
            seen, kept, widened = seen + LANES, 0, active > 4 and length <= _WIDE
            for at in range(0, length if widened else 0, LINE):
                prefetch(location(tiles, (tile + 1) * length + at))
                _widen(tiles, tile * length + at, wide, at)
            for place in range(0, active, 2):
                one, two = going[place], going[min(place + 1, active - 1)]
                if widened:
                    dot_one, dot_two = _dots(wide, np.int64(0), weights, one, two, np.int64(0))
                else:
                    dot_one, dot_two = _dots(tiles, tile * length, weights, one, two, np.int64(_AHEAD))
                for second in range(1 + (one != two)):
                    q, dot = (two, dot_two) if second else (one, dot_one)
                    over, under = _settle(dot, terms, tile * codes.ROW_TERMS * LANES, probes[q], lows[q], highs[q])
                    sure[q] += count_bits(over & real)
                    doubtful = real & ~(over | under)
                    unsure[q] += count_bits(doubtful)
                    if unsure[q] > GRACE + seen // SHARE:
                        unsure[q] = -1
                        continue
                    going[kept], kept = q, kept + 1
                    while doubtful:
                        left[size], size = q << 32 | (tile * LANES + count_bits((doubtful & -doubtful) - 1)), size + 1
                        doubtful &= doubtful - 1
            active = kept
    return size
