"""The screen's integer products on the CPU: a tile's codes times queries' weights, a byte each, exactly.

x86 multiplies an unsigned byte by a signed one, so a tile holds each code plus CODE_BIAS. A query's weights are packed
four to an int32, and followed by the sum that takes the bias out again.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from gausscore_server.kernels.cpu.memory import element, location, prefetch
from gausscore_server.kernels.cpu.vector import (
    HAS_AVX512,
    INTS,
    LANES,
    address,
    call,
    ints,
    load,
    shuffle,
    store,
    to_float,
)
from gausscore_server.kernels.jit import inline

CODE_BIAS, QUAD = 128, 4
STEP_CODES = QUAD * LANES
"""What one step multiplies: four codes of each of a tile's rows."""
BLOCK = 4 if HAS_AVX512 else 2
"""Queries multiplied at once: as many as hide an instruction's latency, and fit in the registers."""

_FEATURES = (config.CPU_FEATURES or get_host_cpu_features()).split(",")
_AHEAD = 4096  # bytes
_REGISTER = 16 if HAS_AVX512 else 8  # int32 lanes
_HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES


def _vector(bits: int) -> Any:
    return ir.VectorType(ir.IntType(bits), _REGISTER * 32 // bits)


def _add_neighbours(builder: Any, values: Any) -> Any:
    return builder.add(*(shuffle(builder, values, values, list(range(i, values.type.count, 2))) for i in (0, 1)))


def _add_products(builder: Any, total: Any, codes: Any, weights: Any) -> Any:
    """One register's part of `_step`. Two neighbouring products fit in an int16, as `fill_probes` sees to."""
    if _HAS_VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _REGISTER}", total.type, total, codes, weights)
    codes, weights = (builder.bitcast(each, _vector(8)) for each in (codes, weights))
    if "+avx2" in _FEATURES:
        bytes_name, words_name = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if HAS_AVX512 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        pairs = call(builder, f"llvm.x86.{bytes_name}", _vector(16), codes, weights)
        ones = ir.Constant(_vector(16), [1] * _vector(16).count)
        return builder.add(total, call(builder, f"llvm.x86.{words_name}", total.type, pairs, ones))
    wide = ir.VectorType(ir.IntType(16), codes.type.count)
    pairs = _add_neighbours(builder, builder.mul(builder.zext(codes, wide), builder.sext(weights, wide)))
    return builder.add(
        total, _add_neighbours(builder, builder.sext(pairs, ir.VectorType(ir.IntType(32), pairs.type.count)))
    )


@intrinsic
def _step(_: Any, total: Any, codes: Any, index: Any, quad: Any) -> Any:
    """total[i] + Σ codes[index + 4i + j] · (byte j of `quad`), over j < 4."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = builder.bitcast(address(context, builder, codes, *values[1:3]), _vector(32).as_pointer())
        first = builder.insert_element(ir.Constant(_vector(32), ir.Undefined), values[3], ir.IntType(32)(0))
        weights, parts = shuffle(builder, first, first, [0] * _REGISTER), []
        for number, lane in enumerate(range(0, LANES, _REGISTER)):
            before = shuffle(builder, values[0], values[0], list(range(lane, lane + _REGISTER)))
            some = builder.load(builder.gep(pointer, [ir.IntType(32)(number)]), align=1)
            parts.append(_add_products(builder, before, some, weights))
        while len(parts) > 1:
            order = list(range(2 * parts[0].type.count))
            parts = [shuffle(builder, *pair, order) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    return INTS(INTS, codes, types.int64, types.int32), generate


@inline
def block_at(which: Any, first: int) -> tuple[int, int, int, int]:
    """Four queries from `which[first]` on. The last stands in for any that are missing."""
    last = len(which) - 1
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    return element(which, first), element(which, second), element(which, third), element(which, fourth)


@inline
def _keep(dots: Any, place: Any, product: Any, adds: Any) -> None:
    store(dots, place * LANES, to_float(product) + load(dots, place * LANES) if adds else to_float(product))


@inline
def multiply(codes: Any, tile: int, weights: Any, block: Any, count: Any, dots: Any, adds: Any) -> None:
    """Fill `dots` with a tile's products with the first `count` of the four queries in `block`, or add them to it.

    `count` is a constant, 1 or BLOCK, so that the products of the other queries are compiled away.
    """
    steps = codes.shape[1]
    start, width = tile * steps * STEP_CODES, steps + 1
    p, q, r, s = block[0] * width, block[1] * width, block[2] * width, block[3] * width
    a, b = ints(element(weights, p + steps)), ints(element(weights, q + steps))
    c, d = ints(element(weights, r + steps)), ints(element(weights, s + steps))
    for step in range(steps):
        at = start + step * STEP_CODES
        prefetch(location(codes, at + _AHEAD))
        prefetch(location(codes, at + _AHEAD + STEP_CODES // 2))
        a, b = _step(a, codes, at, element(weights, p + step)), _step(b, codes, at, element(weights, q + step))
        c, d = _step(c, codes, at, element(weights, r + step)), _step(d, codes, at, element(weights, s + step))
    _keep(dots, np.int64(0), a, adds)
    if count > 1:
        _keep(dots, np.int64(1), b, adds)
    if count > 2:
        _keep(dots, np.int64(2), c, adds)
        _keep(dots, np.int64(3), d, adds)
