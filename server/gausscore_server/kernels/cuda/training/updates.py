"""The kernel that applies a batch's gradients: add up each row's uses in a fixed order, and step the row.

The uses come sorted by row, and the program at a row's first use does all its work. A tile has the shape
(QUERIES, LAYERS, LANES): places in that order, the uses of one turn of the loop, and dimensions.
"""

import triton.language as tl

from gausscore_server.kernels import trainable
from gausscore_server.kernels.cuda.jit import FloatPointer, IntPointer, Kernel, WordPointer, inline
from gausscore_server.kernels.cuda.tiles import fma
from gausscore_server.kernels.cuda.training.layout import NO_ID, QUAD, adam, cell, derivatives

_LARGEST_MEAN = tl.constexpr(trainable.LARGEST_MEAN)


@inline
def _gradient(
    KIND: tl.constexpr, LAYERS: tl.constexpr, order: tl.tuple, work: tl.tuple, row: tl.tuple, j: tl.tensor
) -> tl.tuple:
    """A row's gradient by its mean and by its variance. That of a listed entity is computed here, from its weight."""
    sorted_rows, sorted_uses, total = order
    gradients, padded, first_listed, weights, width, gathered, count = work
    ids, place, active, inside, mean, variance = row
    by_mean = tl.full((mean.shape[0], LAYERS, mean.shape[2]), 0, tl.float32)
    by_variance = by_mean
    while tl.max(active.to(tl.int32)) > 0:
        at = place + tl.arange(0, LAYERS)[None, :, None]
        wanted = active & (at < total)
        same, use = wanted & (tl.load(sorted_rows + at, wanted) == ids), tl.load(sorted_uses + at, wanted, 0)
        stored, listed = same & (use < first_listed), same & (use >= first_listed)
        pair = tl.maximum(use - first_listed, 0).to(tl.int32)
        weight, query = tl.load(weights + pair, listed, 0.0), cell(gathered, count, pair // width, j, 3)
        x = tl.load(query, listed & inside, 0.0) - mean
        entity, item = tl.load(query + QUAD, listed & inside, 1.0), tl.load(query + 2 * QUAD, listed & inside, 1.0)
        by_x, by_query, _ = derivatives(KIND, x, entity + variance, item)
        by_mean += fma(by_x, -2.0 * weight, tl.load(gradients + 2 * use * padded + j, stored & inside, 0.0))
        by_variance += fma(by_query, weight, tl.load(gradients + (2 * use + 1) * padded + j, stored & inside, 0.0))
        place += LAYERS
        active = active & (tl.load(sorted_rows + place, active & (place < total), NO_ID) == ids)
    return tl.sum(by_mean, 1, keep_dims=True), tl.sum(by_variance, 1, keep_dims=True)


@inline
def _direction(at: tl.tensor, dimension: tl.tensor, mask: tl.tensor, gradient: tl.tensor, rule: tl.tuple) -> tl.tensor:
    """Update the first moments at these addresses, and the second ones, which follow them."""
    first, second = tl.load(at, mask, 0.0), tl.load(at + dimension, mask, 0.0)
    first, second, direction = adam(gradient, first, second, *rule)
    tl.debug_barrier()  # every thread has read what the rest overwrites, the row and its bias included
    tl.store(at, first, mask)
    tl.store(at + dimension, second, mask)
    return direction


@Kernel
def step(
    first: tl.int32,
    cells: FloatPointer,
    height: tl.int32,
    dimension: tl.int32,
    moments: FloatPointer,
    bias: FloatPointer,
    entities: tl.int32,
    diverged: WordPointer,
    sorted_rows: WordPointer,
    sorted_uses: IntPointer,
    total: tl.int32,
    gradients: FloatPointer,
    first_listed: tl.int32,
    weights: FloatPointer,
    width: tl.int32,
    gathered: FloatPointer,
    count: tl.int32,
    entity_rate: tl.float32,
    entity_variance_rate: tl.float32,
    entity_shrink: tl.float32,
    relation_rate: tl.float32,
    relation_variance_rate: tl.float32,
    relation_shrink: tl.float32,
    blend1: tl.float32,
    blend2: tl.float32,
    epsilon: tl.float32,
    lowest: tl.float32,
    highest: tl.float32,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Step each row once, and set `diverged` if a mean becomes too large or NaN. FORM is the similarity.

    `moments` is (rows, 2, 2, d): both moments of the mean, and both of the log-variance. `bias` is (rows, 2), and has
    1 − βᵗ for each moment after the row's t steps. A blend is 1 − β.
    """
    place = (first + tl.program_id(0)) * QUERIES + tl.arange(0, QUERIES)[:, None, None]
    ids = tl.load(sorted_rows + place, place < total, NO_ID)
    leads = (ids != NO_ID) & (ids != tl.load(sorted_rows + place - 1, (place > 0) & (place < total), NO_ID))
    if tl.max(leads.to(tl.int32)) > 0:
        row, is_entity = tl.maximum(ids, 0).to(tl.int64), ids < entities
        rate = tl.where(is_entity, entity_rate, relation_rate)
        shrink = tl.where(is_entity, entity_shrink, relation_shrink)
        variance_rate = tl.where(is_entity, entity_variance_rate, relation_variance_rate)
        bias1, bias2 = tl.load(bias + 2 * row, leads, 0.0), tl.load(bias + 2 * row + 1, leads, 0.0)
        bias1, bias2 = bias1 + blend1 * (1.0 - bias1), bias2 + blend2 * (1.0 - bias2)
        rule = (blend1, blend2), (1.0 / bias1, 1.0 / bias2), epsilon
        order = sorted_rows, sorted_uses, total
        work = gradients, (dimension + QUAD - 1) // QUAD * QUAD, first_listed, weights, width, gathered, count
        start = 0
        while start < dimension:
            j = start + tl.arange(0, LANES)[None, None, :]
            inside, at, moment = leads & (j < dimension), cell(cells, height, row, j, 2), moments + 4 * row * dimension
            mean, variance = tl.load(at, inside, 0.0), tl.load(at + QUAD, inside, 1.0)
            by_mean, by_variance = _gradient(FORM, LAYERS, order, work, (ids, place, leads, inside, mean, variance), j)
            mean = mean * (1.0 - shrink) - rate * _direction(moment + j, dimension, inside, by_mean, rule)
            tl.store(at, mean, inside)
            tl.store(diverged + 0 * (row + j), 1, inside & ~(tl.abs(mean) <= _LARGEST_MEAN))
            learned = inside & (variance_rate != 0)
            direction = _direction(moment + 2 * dimension + j, dimension, learned, by_variance * variance, rule)
            variance *= tl.exp(tl.minimum(-variance_rate * direction, 40.0))
            tl.store(at + QUAD, tl.minimum(tl.maximum(variance, lowest), highest), learned)
            start += LANES
        tl.store(bias + 2 * row, bias1, leads)
        tl.store(bias + 2 * row + 1, bias2, leads)
