"""More operations on `vector`'s lanes: partial loads and stores, selection, reductions, and the exponential.

A mask is an integer with one bit a lane, as `vector`'s comparisons give it.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu.vector import (
    FLOATS,
    INTS,
    IR_FLOATS,
    IR_INTS,
    LANES,
    above,
    address,
    as_bits,
    call,
    floats,
    fma,
    from_bits,
    lanewise,
    load,
    shuffle,
    store,
)
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline

_MASK = ir.VectorType(ir.IntType(1), LANES)
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which the sum's low bits then hold
_LOG2_E, _LN_2 = 1 / math.log(2), math.log(2)


def _as_mask(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), _MASK)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """The larger in each lane; `right` where either is NaN."""
    return lanewise(FLOATS, FLOATS, _larger, left, right)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """The smaller in each lane; `right` where either is NaN."""
    return lanewise(FLOATS, FLOATS, _smaller, left, right)


@intrinsic
def select(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes of the mask, and `other` in the rest."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.select(_as_mask(builder, values[0]), *values[1:])

    return FLOATS(types.int64, FLOATS, FLOATS), generate


@intrinsic
def differs(_: Any, array: Any, index: Any, value: Any) -> Any:
    """The mask of the LANES int32 values at a flat index that are not those of the vector `value`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = builder.bitcast(address(context, builder, array, *values[:2]), IR_INTS.as_pointer())
        unequal = builder.icmp_signed("!=", builder.load(pointer, align=4), values[2])
        return builder.zext(builder.bitcast(unequal, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(array, types.int64, INTS), generate


def _reduction(combine: Any) -> Any:
    """All lanes combined into one number, by halving, so that the order is the same on every machine."""

    def emit(builder: Any, lanes: Any) -> Any:
        while (half := lanes.type.count // 2) > 0:
            halves = (shuffle(builder, lanes, lanes, list(range(start, start + half))) for start in (0, half))
            lanes = combine(builder, *halves)
        return builder.extract_element(lanes, ir.IntType(32)(0))

    return intrinsic(lambda _, lanes: lanewise(FLOATS, types.float32, emit, lanes))


lane_sum, lane_max = _reduction(ir.IRBuilder.fadd), _reduction(_larger)


@intrinsic
def fast_reciprocal(_: Any, value: Any) -> Any:
    """1 / value to about 22 bits, for a value far from the ends of float32's range: an estimate and a Newton step."""

    def emit(builder: Any, lanes: Any) -> Any:
        return builder.fdiv(ir.Constant(IR_FLOATS, [1.0] * LANES), lanes, flags=["fast"])

    return lanewise(FLOATS, FLOATS, emit, value)


@intrinsic
def _load_masked(_: Any, array: Any, index: Any, mask: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = builder.bitcast(address(context, builder, array, *values[:2]), IR_FLOATS.as_pointer())
        arguments = pointer, ir.IntType(32)(4), _as_mask(builder, values[2]), values[3]
        return call(builder, f"llvm.masked.load.v{LANES}f32.p0", IR_FLOATS, *arguments)

    return FLOATS(array, types.int64, types.int64, FLOATS), generate


@intrinsic
def _store_masked(_: Any, array: Any, index: Any, mask: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = builder.bitcast(address(context, builder, array, *values[:2]), IR_FLOATS.as_pointer())
        arguments = values[3], pointer, ir.IntType(32)(4), _as_mask(builder, values[2])
        call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)

    return types.void(array, types.int64, types.int64, FLOATS), generate


@inline
def load_first(array: Floats, index: int, count: int, other: float) -> Lanes:
    """The first `count` floats at a flat index, and `other` in any lanes that remain."""
    return load(array, index) if count >= LANES else _load_masked(array, index, (1 << count) - 1, floats(other))


@inline
def store_first(array: Floats, index: int, count: int, lanes: Lanes) -> None:
    """Store the first `count` lanes at a flat index."""
    if count >= LANES:
        store(array, index, lanes)
    else:
        _store_masked(array, index, (1 << count) - 1, lanes)


@inline
def exp(x: Lanes) -> Lanes:
    """eˣ for x up to 87, as 2ⁿ times a series, good to 1e-6 near 0.

    It is 0 below −40, so that products of its results do not become subnormal, which some CPUs handle slowly.
    """
    shifted = fma(x, _LOG2_E, _ROUNDER)
    rest = fma(shifted - _ROUNDER, -_LN_2, x)
    series = fma(
        fma(fma(fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6), rest, 0.5), rest, 1), rest, 1
    )
    return select(above(np.float32(-40), x), floats(0), series * from_bits((as_bits(shifted) + 127) << 23))
