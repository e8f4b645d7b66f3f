"""A Numba type for LANES numbers in vector registers, with the operations that the kernels need.

LLVM splits a vector over whatever the machine has: four AVX2 registers, two of AVX-512, eight of NEON.
No operation carries a fast-math flag, so the arithmetic runs exactly as written.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

LANES = 32
HAS_AVX512 = "+avx512bw" in (config.CPU_FEATURES or get_host_cpu_features())
"""It changes how work is blocked, and never a result."""


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


FLOATS, INTS = Vector(types.float32), Vector(types.int32)
IR_FLOATS, IR_INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's own functions."""
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order))


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to the element of a contiguous array at a flat index."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _lanes(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    """`value` as a vector: a scalar is repeated in every lane."""
    if isinstance(given, Vector):
        return value
    blank = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, wanted.element), ir.IntType(32)(0))
    return shuffle(builder, first, blank, [0] * LANES)


def lanewise(operands: Vector, result: Any, emit: Callable[..., Any], *given: Any) -> Any:
    """An intrinsic's signature and code, for `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_lanes(context, builder, *each, operands) for each in zip(values, given, strict=True)))

    return result(*given), generate


def _define(symbol: Any, instructions: dict[Vector, str]) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right
        return lanewise(vector, vector, getattr(ir.IRBuilder, instructions[vector]), left, right)

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(symbol, jit_options={"forceinline": True})
    def choose(left: Any, right: Any) -> Any:
        return implementation if left in instructions or right in instructions else None


_define(operator.add, {FLOATS: "fadd", INTS: "add"})
_define(operator.sub, {FLOATS: "fsub", INTS: "sub"})
_define(operator.mul, {FLOATS: "fmul"})
_define(operator.truediv, {FLOATS: "fdiv"})
_define(operator.lshift, {INTS: "shl"})
_define(operator.rshift, {INTS: "ashr"})


@intrinsic
def floats(_: Any, value: Any) -> Any:
    return lanewise(FLOATS, FLOATS, lambda _, lanes: lanes, value)


@intrinsic
def ints(_: Any, value: Any) -> Any:
    return lanewise(INTS, INTS, lambda _, lanes: lanes, value)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return lanewise(FLOATS, FLOATS, lambda ir, *abc: call(ir, f"llvm.fmuladd.v{LANES}f32", IR_FLOATS, *abc), a, b, c)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    return lanewise(FLOATS, FLOATS, lambda ir, lanes: call(ir, f"llvm.sqrt.v{LANES}f32", IR_FLOATS, lanes), value)


@intrinsic
def as_bits(_: Any, value: Any) -> Any:
    return lanewise(FLOATS, INTS, lambda ir, lanes: ir.bitcast(lanes, IR_INTS), value)


@intrinsic
def from_bits(_: Any, value: Any) -> Any:
    return lanewise(INTS, FLOATS, lambda ir, lanes: ir.bitcast(lanes, IR_FLOATS), value)


@intrinsic
def to_float(_: Any, value: Any) -> Any:
    return lanewise(INTS, FLOATS, lambda ir, lanes: ir.sitofp(lanes, IR_FLOATS), value)


def _comparison(symbol: str) -> Any:
    """A comparison whose result is an integer with one bit a lane, the first lane lowest."""

    def emit(builder: Any, left: Any, right: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered(symbol, left, right), ir.IntType(LANES))
        return builder.zext(mask, ir.IntType(64))

    return intrinsic(lambda _, left, right: lanewise(FLOATS, types.int64, emit, left, right))


above, at_least = _comparison(">"), _comparison(">=")


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    """The place of the lowest bit of a mask that has one."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The LANES floats that start at a flat index."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(address(context, builder, array, *values), IR_FLOATS.as_pointer()), align=4)

    return FLOATS(array, types.int64), generate


@intrinsic
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        target = builder.bitcast(address(context, builder, array, *values[:2]), IR_FLOATS.as_pointer())
        builder.store(values[2], target, align=4)

    return types.void(array, types.int64, FLOATS), generate
