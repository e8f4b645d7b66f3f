"""The scores of one tile of (query, row) pairs, each pair summed by one thread.

Operands lie in quads of four dimensions, which a thread reads with one 16-byte load:

    table    (quads, rows, 2, 4)      MEAN, VARIANCE
    queries  (quads, queries, 3, 4)   mean, a, w

Neighbouring rows are neighbours in memory, so a run of rows is read in whole lines. A row's quad fills
one 32-byte sector, so scattered rows fill whole sectors too.
"""

import triton.language as tl

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.cuda.jit import INTERPRETED, inline

QUAD = 4
_QUAD, _SPAN = tl.constexpr(QUAD), tl.constexpr(arithmetic.SPAN // QUAD)
_ROW, _QUERY = tl.constexpr(2 * QUAD), tl.constexpr(3 * QUAD)
_WEIGHTED, _FRACTION, _DISTANCE = map(tl.constexpr, (arithmetic.WEIGHTED, arithmetic.FRACTION, arithmetic.DISTANCE))


@inline
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c)


@inline
def sqrt(value: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(value)


@inline
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@inline
def from_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.float32, bitcast=True)


@inline
def to_float(value: tl.tensor) -> tl.tensor:
    return value.to(tl.float32)


@inline
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Two instructions. Triton's `/` spends several more on divisors near the ends of float32's range."""
    if INTERPRETED:
        return dividend / divisor
    else:
        return dividend * tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1
        )


# Triton looks up every global that a function names, even in annotations, and takes only its own kinds of object.
NAMES = (
    {name: globals()[name] for name in (*arithmetic.PRIMITIVES, "divide")}
    | {name: tl.constexpr(getattr(arithmetic, name)) for name in ("WEIGHTED", "FRACTION", "DISTANCE")}
    | {"Lanes": tl.tensor, "Any": tl.tensor}
)
_bound = arithmetic.bind(inline, NAMES)
spread, step, careful_step = _bound.spread, _bound.step, _bound.careful_step
normalise, finish, score = _bound.normalise, _bound.finish, _bound.score


@inline
def load_quad(at: tl.tensor) -> tl.tuple:
    """The four floats at each 16-byte-aligned address.

    With `tl.load`, Triton would share the loads among threads and pass the values round through shared memory.
    """
    if INTERPRETED:
        return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    else:
        return tl.inline_asm_elementwise(
            "ld.global.nc.v4.f32 {$0, $1, $2, $3}, [$4];",
            "=f,=f,=f,=f,l",
            [at.to(tl.int64)],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )


@inline
def _add_quad(FORM: tl.constexpr, CAREFUL: tl.constexpr, state: tl.tuple, row: tl.tensor, query: tl.tensor) -> tl.tuple:
    total, product, exponent = state
    row_mean, variance = load_quad(row), load_quad(row + _QUAD)
    mean, a, w = load_quad(query), load_quad(query + _QUAD), load_quad(query + 2 * _QUAD)
    for j in tl.static_range(_QUAD):
        x, b = mean[j] - row_mean[j], spread(FORM, variance[j])
        if CAREFUL:
            total, product, exponent = careful_step(FORM, total, product, exponent, x, a[j], b, w[j])
        else:
            total, product = step(FORM, total, product, x, a[j], b, w[j], 1.0)
    return total, product, exponent


@inline
def score_tile(
    FORM: tl.constexpr, CAREFUL: tl.constexpr, table: tl.tuple, queries: tl.tuple, rows: tl.tensor, owners: tl.tensor
) -> tl.tensor:
    """The scores of queries `owners` with `rows`, which broadcast together. The queries share a group size."""
    tl.static_assert(FORM == _WEIGHTED or FORM == _FRACTION or FORM == _DISTANCE, "unknown form")  # noqa: SIM109
    cells, height, quads = table
    operands, offsets, factor, group, width = queries
    row, query = cells + rows.to(tl.int64) * _ROW, operands + owners * _QUERY
    row_stride, query_stride = height.to(tl.int64) * _ROW, width.to(tl.int64) * _QUERY
    zero = tl.full((rows + owners).shape, 0, tl.float32)
    divergence = zero
    quad = 0
    while quad < quads:  # Triton 3.6 cannot interpret a `range` whose bound is known only at run time
        span_end = tl.minimum(quad + _SPAN, quads)
        state = zero, zero + 1.0, zero.to(tl.int32)
        if CAREFUL and group == 1:
            while quad < span_end:
                state = _add_quad(FORM, True, state, row + quad * row_stride, query + quad * query_stride)
                quad += 1
        else:
            while quad < span_end:
                group_end = tl.minimum(quad + group // _QUAD, span_end)
                while quad < group_end:
                    state = _add_quad(FORM, False, state, row + quad * row_stride, query + quad * query_stride)
                    quad += 1
                state = normalise(FORM, *state)
        divergence += finish(FORM, *state)
    return score(divergence, factor, tl.load(offsets + owners))
