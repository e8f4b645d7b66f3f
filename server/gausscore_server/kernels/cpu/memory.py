"""Numba intrinsics that move data: transposition, prefetching, stack space and a shared counter."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gausscore_server.kernels.cpu.vector import HAS_AVX512, LANES, address, call, shuffle

COLUMNS = 8 if HAS_AVX512 else 4  # half a register
ROWS = 2 * COLUMNS
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_HALF, _WHOLE = (ir.VectorType(ir.FloatType(), length) for length in (COLUMNS, ROWS))


def _transpose_halves(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose the square in the low halves of COLUMNS vectors, and that in the high, by perfect shuffles."""
    middle = COLUMNS // 2
    orders = [
        [source + half + start + i for half in (0, COLUMNS) for i in range(middle) for source in (0, ROWS)]
        for start in (0, middle)
    ]
    for _ in range(middle.bit_length()):
        pairs = zip(vectors[:middle], vectors[middle:], strict=True)
        vectors = [shuffle(builder, *pair, order) for pair in pairs for order in orders]
    return vectors


@intrinsic
def transpose(_: Any, source: Any, starts: Any, lane: Any, column: Any, target: Any, at: Any) -> Any:
    """target[at + j·LANES + i] = source[starts[lane + i] + column + j] for i < ROWS and j < COLUMNS; flat indices."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        source_value, starts_value, lane, column, target_value, at = values
        first = address(context, builder, source, source_value, column)

        def row(i: int) -> Any:
            start = builder.load(address(context, builder, starts, starts_value, builder.add(lane, _I64(i))))
            return builder.load(builder.bitcast(builder.gep(first, [start]), _HALF.as_pointer()), align=4)

        rows = [shuffle(builder, row(i), row(i + COLUMNS), list(range(ROWS))) for i in range(COLUMNS)]
        for j, lanes in enumerate(_transpose_halves(builder, rows)):
            pointer = address(context, builder, target, target_value, builder.add(at, _I64(j * LANES)))
            builder.store(lanes, builder.bitcast(pointer, _WHOLE.as_pointer()), align=4)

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
