"""`preparation` on a GPU: it gathers each query's rows from the tables, with the dimensions in the lanes."""

import triton.language as tl

from gausscore_server.kernels import arithmetic, preparation
from gausscore_server.kernels.cuda import tiles
from gausscore_server.kernels.cuda.counting import ANY_FORM
from gausscore_server.kernels.cuda.jit import FloatPointer, IntPointer, Kernel, Tile, inline

TILE = Tile(layers=1, queries=4, lanes=preparation.WIDTH)  # a warp for each query
_QUAD, _WIDTH = tl.constexpr(tiles.QUAD), tl.constexpr(preparation.WIDTH)
_HALVINGS, _DISTANCE = tl.constexpr(preparation.WIDTH.bit_length() - 1), tl.constexpr(arithmetic.DISTANCE)


@inline
def zeros_like(value: tl.tensor) -> tl.tensor:
    return tl.full(value.shape, 0, tl.float32)


@inline
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.div_rn(dividend, divisor)


@inline
def select(mask: tl.tensor, chosen: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where(mask, chosen, other)


@inline
def minimum(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.minimum(left, right)


@inline
def maximum(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


_bound = preparation.bind(
    inline,
    tiles.NAMES
    | {name: globals()[name] for name in ("zeros_like", "divide", "select", "minimum", "maximum")}
    | {name: tl.constexpr(getattr(preparation, name)) for name in ("KL", "REVERSE_KL", "TRIPLE_KL", "LIKELIHOOD")},
)
coefficients, accumulate, group_size = _bound.coefficients, _bound.accumulate, _bound.group_size


@inline
def _sum_by_halving(values: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """The sum of each query's lanes. `tl.sum` promises no order, but two numbers have the same sum in either."""
    for i in tl.static_range(_HALVINGS):
        values = tl.sum(tl.reshape(values, (QUERIES, 2, _WIDTH >> (i + 1))), 1)
    return values


@inline
def _read(cells: tl.tensor, height: tl.tensor, rows: tl.tensor, j: tl.tensor) -> tl.tuple:
    """The means and the variances of some rows in the dimensions j."""
    at = cells + ((j // _QUAD).to(tl.int64) * height + rows) * (2 * _QUAD) + j % _QUAD
    return tl.load(at), tl.load(at + _QUAD)


@Kernel
def prepare(
    first: FloatPointer,
    first_height: tl.int32,
    first_rows: IntPointer,
    second: FloatPointer,
    second_height: tl.int32,
    second_rows: IntPointer,
    count: tl.int32,
    dimension: tl.int32,
    extent: FloatPointer,
    rule: tl.int32,
    form: tl.int32,
    sign: tl.float32,
    factor: tl.float32,
    constant: tl.float32,
    operands: FloatPointer,
    offsets: FloatPointer,
    copy: FloatPointer,
    copied: tl.int32,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Fill the `operands` and `offsets` of `tiles`.

    The first `copied` queries also go into `copy`, for the host: offsets, group sizes, and (count, d) mean, a and w.
    """
    q = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None]
    real, nearest = q < count, tl.minimum(q, count - 1)
    rows, other_rows = tl.load(first_rows + nearest), tl.load(second_rows + nearest)
    zero = tl.full((QUERIES, _WIDTH), 0, tl.float32)
    totals = zero, zero, zero + 1.0, zero + 1.0
    start = 0
    while start < dimension:
        j = start + tl.arange(0, _WIDTH)[None, :]
        inside, read = j < dimension, tl.minimum(j, dimension - 1)
        query = coefficients(
            rule, sign, _read(first, first_height, rows, read), _read(second, second_height, other_rows, read)
        )
        means = tl.load(extent + read), tl.load(extent + dimension + read)
        variances = tl.load(extent + 2 * dimension + read), tl.load(extent + 3 * dimension + read)
        totals = accumulate(form, totals, inside, query, means, variances)
        cell = operands + ((j // _QUAD).to(tl.int64) * count + q) * (3 * _QUAD) + j % _QUAD
        filling = 0.0, tl.where(form == _DISTANCE, 0.0, 1.0), 0.0  # as `launches.as_quads` fills the last quad
        for part in tl.static_range(3):
            tl.store(
                cell + part * _QUAD, tl.where(inside, query[part], filling[part]), real & (j - j % _QUAD < dimension)
            )
            tl.store(copy + 2 * count + (part * count + q) * dimension + j, query[part], inside & (q < copied))
        start += _WIDTH
    offset, terms = (_sum_by_halving(totals[0], QUERIES) + constant) * factor, _sum_by_halving(totals[1], QUERIES)
    group = group_size(form, terms, tl.min(totals[2], 1, keep_dims=True), tl.max(totals[3], 1, keep_dims=True))
    tl.store(offsets + q, offset, real)
    tl.store(copy + q, offset, q < copied)
    tl.store(copy + count + q, group.to(tl.float32), q < copied)


VARIANTS = [(prepare, ANY_FORM, TILE)]
