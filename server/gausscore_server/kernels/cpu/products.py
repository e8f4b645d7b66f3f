"""The screen's integer products on the CPU: a tile's int8 codes times queries' int16 weights, exactly."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gausscore_server.kernels.cpu.memory import element, location, prefetch
from gausscore_server.kernels.cpu.vector import HAS_AVX512, INTS, LANES, address, ints, shuffle
from gausscore_server.kernels.jit import inline

LINE_CODES = 2 * LANES  # two features of a tile's rows
BLOCK = 4 if HAS_AVX512 else 2
"""Queries multiplied at once: as many as hide an instruction's latency, and fit in the registers."""
_AHEAD = 32 * LINE_CODES


def _line(array: Any) -> Any:
    return ir.VectorType(ir.IntType(array.dtype.bitwidth), LINE_CODES)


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

    LLVM knows this pattern: it becomes `vpmaddwd` or `vpdpwssd` on x86, and widening multiplications on Arm.
    """

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        wide, halves = ir.VectorType(ir.IntType(32), LINE_CODES), ir.VectorType(ir.IntType(16), 2)
        pointer = builder.bitcast(address(context, builder, array, *values[1:3]), _line(array).as_pointer())
        both = builder.bitcast(values[3], halves)
        features = builder.sext(builder.load(pointer, align=1), wide)
        weights = builder.sext(shuffle(builder, both, both, [0, 1] * LANES), wide)
        products = builder.mul(features, weights)
        even, odd = (shuffle(builder, products, products, list(range(first, LINE_CODES, 2))) for first in (0, 1))
        return builder.add(values[0], builder.add(even, odd))

    return INTS(INTS, array, types.int64, types.int32), generate


@inline
def widen(codes: Any, start: int, length: int, wide: Any) -> None:
    """Copy a tile's codes to int16, for many queries to read, and start fetching the next tile's."""
    for at in range(0, length, LINE_CODES):
        prefetch(location(codes, start + length + at))
        _widen(codes, start + at, wide, at)


@inline
def one_product(codes: Any, start: int, weights: Any, q: int) -> Any:
    """A query's product with the tile whose codes begin at `start`, straight from memory."""
    pairs, even, odd = weights.shape[1], ints(0), ints(0)
    for pair in range(0, pairs - 1, 2):
        at = start + pair * LINE_CODES
        prefetch(location(codes, at + _AHEAD))
        prefetch(location(codes, at + _AHEAD + LINE_CODES))
        even = _multiply_add(even, codes, at, element(weights, q * pairs + pair))
        odd = _multiply_add(odd, codes, at + LINE_CODES, element(weights, q * pairs + pair + 1))
    if pairs % 2:
        even = _multiply_add(even, codes, start + (pairs - 1) * LINE_CODES, element(weights, (q + 1) * pairs - 1))
    return even + odd


@inline
def block_products(wide: Any, weights: Any, block: Any) -> Any:
    """Four products, of which the first BLOCK are those of a widened tile with the queries `block`."""
    pairs, a, b, c, d = weights.shape[1], ints(0), ints(0), ints(0), ints(0)
    for pair in range(pairs):
        a = _multiply_add(a, wide, pair * LINE_CODES, element(weights, block[0] * pairs + pair))
        b = _multiply_add(b, wide, pair * LINE_CODES, element(weights, block[1] * pairs + pair))
        if BLOCK == 4:
            c = _multiply_add(c, wide, pair * LINE_CODES, element(weights, block[2] * pairs + pair))
            d = _multiply_add(d, wide, pair * LINE_CODES, element(weights, block[3] * pairs + pair))
    return a, b, c, d
