"""The kernels that add up the weighted derivatives of (query, entity) pairs: for each query, and for each negative.

Two kernels go over the same pairs, so that each sum belongs to one program and needs no atomic addition. A tile has the
shape (QUERIES, LAYERS, LANES). Its first axis has the queries or negatives whose sums it takes, its second the
partners of one turn of the loop, and its last quads of dimensions. For shared negatives there is a thread for each
layer and lane, which keeps its quad of the whole first axis in registers. Threads exchange nothing until the loop ends.

FORM is the similarity, `arithmetic.KL` or `arithmetic.LIKELIHOOD`.
"""

import triton.language as tl

from gausscore_server.kernels.cuda.jit import FloatPointer, Kernel, WordPointer, inline
from gausscore_server.kernels.cuda.tiles import fma, load_quad
from gausscore_server.kernels.cuda.training.layout import QUAD, derivatives, load_word, query_tile


@inline
def _query(gathered: tl.tensor, count: tl.tensor, q: tl.tensor, quad: tl.tensor) -> tl.tuple:
    at = gathered + (quad * count + q) * (3 * QUAD)
    return load_quad(at), load_quad(at + QUAD), load_quad(at + 2 * QUAD)


@inline
def _entity(cells: tl.tensor, height: tl.tensor, use: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """NO_ID reads row 0, and has a weight of zero."""
    at = cells + (quad * height + tl.maximum(load_word(use), 0)) * (2 * QUAD)
    return load_quad(at), load_quad(at + QUAD)


@inline
def _add_term(
    KIND: tl.constexpr, J: tl.constexpr, sums: tl.tuple, weight: tl.tensor, query: tl.tuple, entity: tl.tuple
) -> tl.tuple:
    by_x, by_query, by_item = derivatives(KIND, query[0][J] - entity[0][J], query[1][J] + entity[1][J], query[2][J])
    return fma(by_x, weight, sums[J][0]), fma(by_query, weight, sums[J][1]), fma(by_item, weight, sums[J][2])


@inline
def _add_quad(KIND: tl.constexpr, sums: tl.tuple, weight: tl.tensor, query: tl.tuple, entity: tl.tuple) -> tl.tuple:
    """`sums` has the three derivatives of each of a quad's dimensions."""
    return (
        _add_term(KIND, 0, sums, weight, query, entity),
        _add_term(KIND, 1, sums, weight, query, entity),
        _add_term(KIND, 2, sums, weight, query, entity),
        _add_term(KIND, 3, sums, weight, query, entity),
    )


@inline
def _zeros(QUERIES: tl.constexpr, LAYERS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    zero = tl.full((QUERIES, LAYERS, LANES), 0, tl.float32)
    three = zero, zero, zero
    return three, three, three, three


@inline
def _total(sums: tl.tuple, PART: tl.constexpr) -> tl.tensor:
    """One derivative, summed over the layers, with the shape (QUERIES, dimensions)."""
    even, odd = tl.join(sums[0][PART], sums[2][PART]), tl.join(sums[1][PART], sums[3][PART])
    total = tl.sum(tl.join(even, odd), 1)
    return tl.reshape(total, (total.shape[0], total.shape[1] * QUAD))


@inline
def _quad_tile(program: tl.tensor, quads: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """A program's tile of the first axis, the nearest real quad to each of its lanes, and its dimensions."""
    quad_tiles = (quads + LANES - 1) // LANES
    start = program % quad_tiles * LANES
    quad = tl.minimum(start + tl.arange(0, LANES)[None, None, :], quads - 1).to(tl.int64)
    return program // quad_tiles, quad, start * QUAD + tl.arange(0, LANES * QUAD)[None, :]


@Kernel
def by_queries(
    first: tl.int32,
    cells: FloatPointer,
    height: tl.int32,
    quads: tl.int32,
    rows: WordPointer,
    count: tl.int32,
    sharing: tl.int32,
    first_use: tl.int32,
    pitch: tl.int32,
    columns: tl.int32,
    weights: FloatPointer,
    gathered: FloatPointer,
    gradients: FloatPointer,
    signs: WordPointer,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Add to the gradients of the anchors and relations those of the pairs that `scores.score` describes."""
    tile, quad, j = _quad_tile(first + tl.program_id(0), quads, LANES)
    group, q, _ = query_tile(CAREFUL, QUERIES, tile, tl.arange(0, QUERIES)[:, None, None], count, sharing)
    query, sums = _query(gathered, count, q, quad), _zeros(QUERIES, LAYERS, LANES)
    start = 0
    while start < columns:
        k = start + tl.arange(0, LAYERS)[None, :, None]
        nearest = tl.minimum(k, columns - 1)
        weight = tl.where(k < columns, load_word(weights + q * columns + nearest), 0.0)
        entity = _entity(cells, height, rows + first_use + group * pitch + nearest, quad)
        sums = _add_quad(FORM, sums, weight, query, entity)
        start += LAYERS

    _group, owner, real = query_tile(CAREFUL, QUERIES, tile, tl.arange(0, QUERIES)[:, None], count, sharing)
    padded = quads * QUAD
    inside = real & (j < padded)
    anchor, relation = gradients + 2 * owner * padded + j, gradients + 2 * (count + owner) * padded + j
    by_mean = tl.load(anchor, inside) + 2.0 * _total(sums, 0)
    by_anchor = tl.load(anchor + padded, inside) + _total(sums, 1)
    by_relation = tl.load(relation + padded, inside) + _total(sums, 2)
    tl.debug_barrier()  # every thread has read what the rest overwrites
    tl.store(anchor, by_mean, inside)
    tl.store(anchor + padded, by_anchor, inside)
    tl.store(relation, by_mean * tl.load(signs + owner).to(tl.float32), inside)
    tl.store(relation + padded, by_relation, inside)


@Kernel
def by_negatives(
    first: tl.int32,
    cells: FloatPointer,
    height: tl.int32,
    quads: tl.int32,
    rows: WordPointer,
    count: tl.int32,
    sharing: tl.int32,
    first_use: tl.int32,
    pitch: tl.int32,
    columns: tl.int32,
    weights: FloatPointer,
    gathered: FloatPointer,
    gradients: FloatPointer,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Write the gradients of a block of shared negatives, each summed over the queries that share it."""
    tile, quad, j = _quad_tile(first + tl.program_id(0), quads, LANES)
    column_tiles = (columns + QUERIES - 1) // QUERIES
    group, column = tile // column_tiles, tile % column_tiles * QUERIES
    k = tl.minimum(column + tl.arange(0, QUERIES)[:, None, None], columns - 1)
    entity, sums = _entity(cells, height, rows + first_use + group * pitch + k, quad), _zeros(QUERIES, LAYERS, LANES)
    start, stop = group * sharing, tl.minimum((group + 1) * sharing, count)
    while start < stop:
        q = start + tl.arange(0, LAYERS)[None, :, None]
        nearest = tl.minimum(q, stop - 1).to(tl.int64)
        weight = tl.where(q < stop, load_word(weights + nearest * columns + k), 0.0)
        sums = _add_quad(FORM, sums, weight, _query(gathered, count, nearest, quad), entity)
        start += LAYERS

    owner, padded = column + tl.arange(0, QUERIES)[:, None], quads * QUAD
    at = gradients + (first_use + group * pitch + owner).to(tl.int64) * (2 * padded) + j
    inside = (owner < columns) & (j < padded)
    tl.store(at, -2.0 * _total(sums, 0), inside)
    tl.store(at + padded, _total(sums, 1), inside)
