"""The kernels that gather a batch's queries and score them. The scores come from the tile that serves models."""

import triton.language as tl

from gausscore_server.kernels.cuda.jit import FloatPointer, Kernel, WordPointer
from gausscore_server.kernels.cuda.tiles import fma, score_tile
from gausscore_server.kernels.cuda.training.layout import ABSENT, KL, NO_ID, QUAD, cell, load_word, query_tile


@Kernel
def prepare(
    first: tl.int32,
    cells: FloatPointer,
    height: tl.int32,
    dimension: tl.int32,
    rows: WordPointer,
    signs: WordPointer,
    count: tl.int32,
    kind: tl.int32,
    factor: tl.float32,
    constant: tl.float32,
    operands: FloatPointer,
    offsets: FloatPointer,
    gathered: FloatPointer,
    gradients: FloatPointer,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Gather queries as `Scoring.prepare_triple` prepares them, and zero their gradients. Lanes are dimensions."""
    q = (first + tl.program_id(0)).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None]
    real, padded = q < count, (dimension + QUAD - 1) // QUAD * QUAD
    anchors, relations = tl.load(rows + q, real, 0), tl.load(rows + count + q, real, 0)
    sign = tl.load(signs + q, real, 0).to(tl.float32)
    own = tl.full((QUERIES, LANES), 0, tl.float32)
    start = 0
    while start < padded:
        j = start + tl.arange(0, LANES)[None, :]
        inside, stored = j < dimension, real & (j < padded)
        anchor, relation = cell(cells, height, anchors, j, 2), cell(cells, height, relations, j, 2)
        mean = fma(tl.load(relation, inside, 0.0), sign, tl.load(anchor, inside, 0.0))
        entity, item = tl.load(anchor + QUAD, inside, 1.0), tl.load(relation + QUAD, inside, 1.0)
        weighted = inside & (kind == KL)
        w = tl.where(weighted, 1.0 / item, 0.0)
        own += tl.where(weighted, fma(entity, w, tl.log(item)), 0.0)
        a = tl.where(inside & (kind != KL), entity + item, entity)  # the padding's a of 1 and w of 0 change no sum
        for_scores, for_gradients = (mean, a, w), (mean, entity, item)
        for part in tl.static_range(3):
            tl.store(cell(operands, count, q, j, 3) + part * QUAD, for_scores[part], stored)
            tl.store(cell(gathered, count, q, j, 3) + part * QUAD, for_gradients[part], stored)
        for part in tl.static_range(2):
            tl.store(gradients + (2 * q + part) * padded + j, 0.0, stored)
            tl.store(gradients + (2 * (count + q) + part) * padded + j, 0.0, stored)
        start += LANES
    tl.store(offsets + q, factor * (tl.sum(own, 1, keep_dims=True) + dimension * constant), real)


@Kernel
def score(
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
    scores: FloatPointer,
    operands: FloatPointer,
    offsets: FloatPointer,
    factor: tl.float32,
    group_size: tl.int32,
    first_listed: tl.int32,
    width: tl.int32,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """scores[q, k] = the score of query q with use `first_use + q // sharing · pitch + k`, for k below `columns`.

    The listed entities are scored with a `sharing` of 1. The answer of query q is use `first_listed + q · width`.
    """
    program, column_tiles = first + tl.program_id(0), (columns + LAYERS * LANES - 1) // (LAYERS * LANES)
    places = tl.arange(0, QUERIES)[None, :, None]
    group, q, real = query_tile(CAREFUL, QUERIES, program // column_tiles, places, count, sharing)
    inner = tl.arange(0, LAYERS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]
    k = program % column_tiles * (LAYERS * LANES) + inner
    uses = first_use + group * pitch + tl.minimum(k, columns - 1)
    ids = load_word(rows + uses)
    queries = operands, offsets, factor, group_size, count
    tile = score_tile(FORM, CAREFUL, (cells, height, quads), queries, tl.maximum(ids, 0), q)
    answers = first_listed + q * width
    absent = (ids == NO_ID) | ((ids == load_word(rows + answers)) & (uses != answers))
    tl.store(scores + q * columns + k, tl.where(absent, ABSENT, tile), real & (k < columns))
