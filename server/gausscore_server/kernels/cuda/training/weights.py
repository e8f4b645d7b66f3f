"""The kernel that turns a query's scores into its loss, its rank, and the weight of each entity in its gradient.

A weight is the derivative of the loss by a divergence. A query's negatives may come in any number of blocks, and its
statistics wait in memory from one to the next. No weight is dropped as negligible: a tile would cost the same.
"""

import triton.language as tl

from gausscore_server.kernels import trainable
from gausscore_server.kernels.cuda.jit import FloatPointer, Kernel, inline
from gausscore_server.kernels.cuda.training.layout import ABSENT, DoublePointer

OPEN, OBSERVE, CLOSE, WEIGH = map(tl.constexpr, (1, 2, 4, 8))
"""What a launch does, in this order: start the statistics from the listed scores; add a block of shared scores to them;
write the totals and replace the listed scores by weights; and replace the block's scores by weights."""

STATISTICS = tl.constexpr(7)
"""A query has its answer's score, the highest score, the sum of its negatives' weights before normalisation, their
number, how many places they move the answer down, the sum of their scores, and BPR's sum of losses."""
TOTALS = tl.constexpr(len(trainable.Totals._fields))
_FIRST_K, _SECOND_K, _THIRD_K = map(tl.constexpr, trainable.HITS)


@inline
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True).to(tl.float64)


@inline
def _unscaled(score: tl.tensor, positive: tl.tensor, top: tl.tensor, bpr: tl.tensor, sharpness: tl.tensor) -> tl.tuple:
    """A negative's weight before normalisation, which is 0 if it is absent, and for BPR its loss."""
    margin = score - positive
    small = tl.exp(tl.where(bpr, -tl.abs(margin), (score - top) * sharpness))
    weight = tl.where(bpr, tl.where(margin > 0, 1.0, small) / (1.0 + small), small)
    return weight, tl.maximum(margin, 0.0) + tl.log(1.0 + small)


@inline
def _observe(state: tl.tuple, block: tl.tuple, bpr: tl.tensor, sharpness: tl.tensor, lanes: tl.tensor) -> tl.tuple:
    """The statistics with a block of negatives added."""
    positive, top, mass, number, places, score_sum, loss = state
    scores, columns, real = block
    highest = top + tl.full(lanes.shape, 0, tl.float32)
    start = 0
    while start < columns:
        highest = tl.maximum(highest, tl.load(scores + start + lanes, real & (start + lanes < columns), ABSENT))
        start += lanes.shape[1]
    best = tl.max(highest, 1, keep_dims=True)
    zero = tl.full(highest.shape, 0, tl.float32)
    masses, numbers, moves, sums, losses = zero, zero, zero, zero, zero
    start = 0
    while start < columns:
        score = tl.load(scores + start + lanes, real & (start + lanes < columns), ABSENT)
        weight, each = _unscaled(score, positive, best, bpr, sharpness)
        masses, losses = masses + weight, losses + each
        numbers += tl.where(score == ABSENT, 0.0, 1.0)
        moves += tl.where(score > positive, 1.0, tl.where(score == positive, 0.5, 0.0))
        sums += tl.where(score == ABSENT, 0.0, score)
        start += lanes.shape[1]
    mass = mass * tl.where(bpr, 1.0, tl.exp((top - best) * sharpness)) + _total(masses)
    return (
        positive,
        best,
        mass,
        number + _total(numbers),
        places + _total(moves),
        score_sum + _total(sums),
        loss + _total(losses),
    )


@inline
def _weigh(
    state: tl.tuple, block: tl.tuple, bpr: tl.tensor, sharpness: tl.tensor, scale: tl.tensor, lanes: tl.tensor
) -> None:
    scores, columns, real = block
    start = 0
    while start < columns:
        at, inside = scores + start + lanes, real & (start + lanes < columns)
        weight, _ = _unscaled(tl.load(at, inside, ABSENT), state[0], state[1], bpr, sharpness)
        tl.store(at, weight * scale, inside)
        start += lanes.shape[1]


@Kernel
def weigh(
    first: tl.int32,
    count: tl.int32,
    stages: tl.int32,
    listed: FloatPointer,
    width: tl.int32,
    scores: FloatPointer,
    columns: tl.int32,
    is_bpr: tl.int32,
    sharpness: tl.float32,
    factor: tl.float32,
    pull: tl.float32,
    statistics: DoublePointer,
    totals: DoublePointer,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """`listed` is (Q, width), `scores` (Q, columns) and `totals` (TOTALS, Q). `sharpness` is 1 / temperature."""
    asked = (first + tl.program_id(0)).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None]
    q, real, lanes = tl.minimum(asked, count - 1), asked < count, tl.arange(0, LANES)[None, :]
    answer, saved, bpr = listed + q * width, statistics + q * STATISTICS, is_bpr != 0
    own, shared = (answer + 1, width - 1, real), (scores + q * columns, columns, real)
    if (stages & OPEN) != 0:
        score, zero = tl.load(answer), tl.full(q.shape, 0, tl.float64)
        state = _observe((score, score, zero, zero, zero, zero, zero), own, bpr, sharpness, lanes)
    else:
        state = (
            tl.load(saved).to(tl.float32),
            tl.load(saved + 1).to(tl.float32),
            tl.load(saved + 2),
            tl.load(saved + 3),
            tl.load(saved + 4),
            tl.load(saved + 5),
            tl.load(saved + 6),
        )
    if (stages & OBSERVE) != 0:
        state = _observe(state, shared, bpr, sharpness, lanes)
    tl.debug_barrier()  # every thread has read what the rest overwrites
    if (stages & OBSERVE) != 0:
        for field in tl.static_range(STATISTICS):
            tl.store(saved + field, state[field].to(tl.float64), real)
    positive, top, mass, number, places, score_sum, loss = state
    behind = (top - positive) * sharpness
    denominator = tl.where(bpr, tl.maximum(number, 1.0), mass + tl.exp(-behind))
    scale = factor * sharpness / denominator.to(tl.float32)
    if (stages & CLOSE) != 0:
        rank = 1.0 + places
        loss = tl.where(bpr, loss / denominator, behind + tl.log(denominator))
        sums = (
            loss,
            rank,
            1.0 / rank,
            rank <= _FIRST_K,
            rank <= _SECOND_K,
            rank <= _THIRD_K,
            positive,
            number,
            score_sum,
        )
        for field in tl.static_range(TOTALS):
            tl.store(totals + field * count + q, sums[field].to(tl.float64), real)
        tl.store(answer, -mass.to(tl.float32) * scale - pull * factor * sharpness, real)
        _weigh(state, own, bpr, sharpness, scale, lanes)
    if (stages & WEIGH) != 0:
        _weigh(state, shared, bpr, sharpness, scale, lanes)
