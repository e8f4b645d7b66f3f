"""Numba intrinsics that move data: transposition, prefetching, stack space and a shared counter."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gausscore_server.kernels.cpu.vector import LANES, address, call, shuffle

SQUARE = 8
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_ROW = ir.VectorType(ir.FloatType(), SQUARE)
_HALF = ir.VectorType(ir.FloatType(), SQUARE // 2)


def _transpose_halves(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose the 4 × 4 squares in the low and in the high halves of four vectors, with in-lane shuffles."""

    def both(pairs: list[tuple[Any, Any]], orders: list[list[int]]) -> list[Any]:
        return [shuffle(builder, *pair, order + [i + 4 for i in order]) for pair in pairs for order in orders]

    mixed = both([(rows[0], rows[1]), (rows[2], rows[3])], [[0, 8, 1, 9], [2, 10, 3, 11]])
    return both([(mixed[0], mixed[2]), (mixed[1], mixed[3])], [[0, 1, 8, 9], [2, 3, 10, 11]])


@intrinsic
def transpose(_: Any, source: Any, starts: Any, lane: Any, column: Any, target: Any, at: Any) -> Any:
    """target[at + j·LANES + i] = source[starts[lane + i] + column + j] for i, j < SQUARE, in flat indices."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        source_value, starts_value, lane, column, target_value, at = values

        def half_row(i: int, j: int) -> Any:
            start = builder.load(address(context, builder, starts, starts_value, builder.add(lane, _I64(i))))
            pointer = address(context, builder, source, source_value, builder.add(start, builder.add(column, _I64(j))))
            return builder.load(builder.bitcast(pointer, _HALF.as_pointer()), align=4)

        for j in (0, 4):
            rows = [shuffle(builder, half_row(i, j), half_row(i + 4, j), list(range(SQUARE))) for i in range(4)]
            for k, lanes in enumerate(_transpose_halves(builder, rows)):
                pointer = address(context, builder, target, target_value, builder.add(at, _I64((j + k) * LANES)))
                builder.store(lanes, builder.bitcast(pointer, _ROW.as_pointer()), align=4)

    return types.void(source, starts, types.int64, types.int64, target, types.int64), generate


@intrinsic
def element(_: Any, array: Any, index: Any) -> Any:
    """The element at a flat index, without the test for a negative one."""
    return array.dtype(array, types.int64), lambda context, ir, _, values: ir.load(address(context, ir, array, *values))


@intrinsic
def location(_: Any, array: Any, index: Any) -> Any:
    """The address of the element at a flat index, as an integer."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.ptrtoint(address(context, builder, array, *values), _I64)

    return types.int64(array, types.int64), generate


@intrinsic
def prefetch(_: Any, place: Any) -> Any:
    """Start reading the cache line at a `location`, which need not be a valid one."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        pointer = builder.inttoptr(values[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    return types.void(types.int64), generate


@intrinsic(prefer_literal=True)
def stack(_: Any, dtype: Any, count: Any) -> Any:
    """An array of a constant length on the calling function's stack, aligned to a cache line."""
    array_type = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, _: Any, __: Any) -> Any:
        element = context.get_data_type(dtype.dtype)
        data = cgutils.alloca_once(builder, element, size=count.literal_value)
        data.align, size = 64, _I64(context.get_abi_sizeof(element))
        array = context.make_array(array_type)(context, builder)
        shape = [_I64(count.literal_value)]
        context.populate_array(array, data=data, shape=shape, strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return array_type(dtype, count), generate


@intrinsic
def claim(_: Any, counter: Any, amount: Any) -> Any:
    """Add to `counter[0]` atomically and return what it was: how threads share out work."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", address(context, builder, counter, values[0], _I64(0)), values[1], "monotonic")

    return types.int64(counter, types.int64), generate
