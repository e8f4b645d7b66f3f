"""Scalar operations for loops that Numba is to vectorise: sums, maxima and fused multiply-adds.

Only these sums and maxima may be reordered, so comparisons keep their meaning for NaN and the infinities.
The order depends on a row's length alone, never on the other rows.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _call(builder: Any, name: str, values: Any, *flags: str) -> Any:
    kind = values[0].type
    function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind] * len(values)))
    return builder.call(function, values, fastmath=flags)


def _add(_: Any, total: Any, value: Any) -> Any:
    """total + value, in float64."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.fadd(values[0], context.cast(builder, values[1], value, types.float64), flags=["reassoc"])

    return types.float64(types.float64, value), generate


def _larger(_: Any, best: Any, value: Any) -> Any:
    """The larger of two floats of one type, neither of which is NaN."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _call(builder, "llvm.maxnum", values, "nnan", "nsz")

    return value(value, value), generate


def _fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c for floats of one type, fused where the machine can."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _call(builder, "llvm.fmuladd", values)

    return a(a, a, a), generate


add, larger, fma = map(intrinsic, (_add, _larger, _fma))
