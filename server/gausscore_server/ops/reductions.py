"""Sums and maxima that Numba may vectorise, for kernels that reduce a row.

Only these operations may be reordered, so comparisons keep their meaning for NaN and the infinities.
The order depends on a row's length alone, never on the other rows.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _add(_: Any, total: Any, value: Any) -> Any:
    """total + value, in float64."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.fadd(values[0], context.cast(builder, values[1], value, types.float64), flags=["reassoc"])

    return types.float64(types.float64, value), generate


def _larger(_: Any, best: Any, value: Any) -> Any:
    """The larger of two floats of one type, neither of which is NaN."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        kind = values[0].type
        function = builder.module.declare_intrinsic("llvm.maxnum", [kind], ir.FunctionType(kind, [kind, kind]))
        return builder.call(function, values, fastmath=["nnan", "nsz"])

    return value(value, value), generate


add, larger = intrinsic(_add), intrinsic(_larger)
