"""The CPU's `Sieve`: int8 codes times int16 probes, sixteen products an AVX2 instruction, two queries at a time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int8, int32, int64, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from gausscore_server.kernels import codes
from gausscore_server.kernels.cpu import cores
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
from gausscore_server.kernels.interface import Floats, Ints, Probes, Sifted
from gausscore_server.kernels.jit import inline, kernel, reads, writes

_LINE = 2 * LANES  # bytes: two features of a tile's rows
_AHEAD = 32 * _LINE
_WIDE = 16384  # codes of a tile that many queries read from the first-level cache, widened once
_THREAD_BYTES, _RUN_BYTES = 8_000_000, 2_000_000  # times queries: the least that repays a thread, and what one claims
# A query gives up once it has left more than _GRACE rows and one in _SHARE, about where rescoring costs what it saves.
_GRACE, _SHARE = 24, 12
_interval = inline(codes.interval)


def _line(array: Any) -> Any:
    return ir.VectorType(ir.IntType(array.dtype.bitwidth), _LINE)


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
        wide, halves = ir.VectorType(ir.IntType(32), _LINE), ir.VectorType(ir.IntType(16), 2)
        pointer = builder.bitcast(address(context, builder, array, *values[1:3]), _line(array).as_pointer())
        both = builder.bitcast(values[3], halves)
        products = builder.mul(
            builder.sext(builder.load(pointer, align=1), wide),
            builder.sext(shuffle(builder, both, both, [0, 1] * LANES), wide),
        )
        even, odd = (shuffle(builder, products, products, list(range(first, _LINE, 2))) for first in (0, 1))
        return builder.add(values[0], builder.add(even, odd))

    return INTS(INTS, array, types.int64, types.int32), generate


@inline
def _dots(lines: Any, start: Any, weights: NDArray[np.int32], one: int, two: int, ahead: Any) -> Any:
    """Two queries' products with the tile whose lines begin at `start`."""
    dot_one, dot_two, pairs = ints(0), ints(0), weights.shape[1]
    for pair in range(pairs):
        at = start + pair * _LINE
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
    lower, upper = _interval(fma, to_float(dot), row, (t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9]))
    return above(lower, high), above(low, upper)


@kernel(
    *(reads(int8, 3), reads(float32, 3), reads(int32, 2), reads(float32, 2), reads(float32), reads(float32)),
    *(int64, int64, writes(int64), int64, writes(int64, 2), writes(int64)),
)
def _sift(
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
    active, length, size, seen = len(going), tiles.shape[1] * _LINE, 0, 0
    wide = stack(np.int16, _WIDE)
    while active:
        begin = first // LANES + claim(counter, run)
        if begin * LANES >= stop:
            break
        for tile in range(begin, min(begin + run, (stop + LANES - 1) // LANES)):
            real = (1 << min(LANES, stop - tile * LANES)) - (1 << max(0, first - tile * LANES))
            seen, kept, widened = seen + LANES, 0, active > 4 and length <= _WIDE
            for at in range(0, length if widened else 0, _LINE):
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
                    if unsure[q] > _GRACE + seen // _SHARE:
                        unsure[q] = -1
                        continue
                    going[kept], kept = q, kept + 1
                    while doubtful:
                        left[size], size = q << 32 | (tile * LANES + count_bits((doubtful & -doubtful) - 1)), size + 1
                        doubtful &= doubtful - 1
            active = kept
    return size


class CpuSieve:
    """Tiles of LANES rows. Within one, each pair of features is a cache line, a row after a row."""

    def __init__(self, count: int, features: int) -> None:
        tiles = -(-count // LANES)
        self._tiles = np.zeros((tiles, -(-features // 2), _LINE), np.int8)
        self._terms = np.zeros((tiles, codes.ROW_TERMS, LANES), np.float32)

    def write(self, first: int, row_codes: NDArray[np.int8], terms: Floats) -> None:
        tiles = -(-len(row_codes) // LANES)
        at, pairs = slice(first // LANES, first // LANES + tiles), self._tiles.shape[1]
        self._tiles[at].view(np.int16)[...] = (
            _padded(row_codes, tiles * LANES, 2 * pairs).view(np.int16).reshape(tiles, LANES, pairs).swapaxes(1, 2)
        )
        self._terms[at] = _padded(terms, len(terms), tiles * LANES).reshape(len(terms), tiles, LANES).swapaxes(0, 1)

    def sift(self, probes: Probes, rows: range, lows: Floats, highs: Floats) -> Sifted:
        count, tile_bytes = len(lows), self._tiles[0].nbytes * (len(lows) + 3)
        threads = max(1, min(cores.count(), len(rows) // LANES * tile_bytes // _THREAD_BYTES))
        weights = _padded(probes.weights, count, 2 * self._tiles.shape[1]).view(np.int32)
        tallies, counter, sizes = np.zeros((threads, 3, count), np.int64), np.zeros(1, np.int64), [0] * threads
        left = np.empty((threads, count * (_GRACE + (len(rows) + 2 * LANES) // _SHARE)), np.int64)
        arguments = (self._tiles, self._terms, weights, probes.terms, lows, highs, rows.start, rows.stop, counter)

        def work(thread: int) -> None:
            sizes[thread] = _sift(*arguments, max(1, _RUN_BYTES // tile_bytes), tallies[thread], left[thread])

        cores.share(work, threads)
        pairs, gave_up = (
            np.concatenate([some[:size] for some, size in zip(left, sizes, strict=True)]),
            tallies[:, 1].min(0) < 0,
        )
        return Sifted.of(tallies[:, 0].sum(0), pairs, gave_up)


def _padded(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    return (
        values
        if values.shape == (height, width)
        else np.pad(values, [(0, height - len(values)), (0, width - values.shape[1])])
    )
