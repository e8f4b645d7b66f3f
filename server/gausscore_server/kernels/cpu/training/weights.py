"""From a query's scores to its loss, its rank, and the weight of each negative in its gradient.

Scores come as `tiles` vectors, `stride` floats apart, with −∞ in the lanes that hold no negative. A query's negatives
may come in any number of such blocks: `observe` sees them all first, and `weigh` then turns each into weights.
"""

import math

import numpy as np
from numba import float64
from numpy.typing import NDArray

from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu.lanes import exp, lane_max, lane_sum, maximum, minimum, select
from gausscore_server.kernels.cpu.training.layout import (
    ABOVE,
    COUNT,
    KEPT,
    LEVEL,
    LOSS,
    MASS,
    POSITIVE,
    SCORE_SUM,
    TOP,
    bound,
)
from gausscore_server.kernels.cpu.vector import LANES, above, at_least, count_bits, floats, load, store
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, kernel, reads, subroutine, writes
from gausscore_server.kernels.trainable import HITS, Objective

Doubles = NDArray[np.float64]
split, logarithm = bound.split, bound.logarithm


@inline
def log(value: Lanes) -> Lanes:
    exponent, unit = split(value)
    return logarithm(value * unit, exponent)


@inline
def _logistic(margin: Lanes) -> tuple[Lanes, Lanes]:
    """σ(margin), and 1 + exp(−|margin|)."""
    small = exp(minimum(margin, 0.0 - margin))
    return select(above(margin, 0), floats(1), small) / (small + 1.0), small + 1.0


@subroutine
def observe(objective: Objective, scores: Floats, start: int, stride: int, tiles: int, statistics: Doubles) -> None:
    """Add a block of negatives to a query's statistics. A score that is NaN makes its loss NaN."""
    positive, top, total = np.float32(statistics[POSITIVE]), floats(statistics[TOP]), floats(0)
    count = higher = reaching = 0
    for tile in range(tiles):
        score = load(scores, start + tile * stride)
        absent = at_least(-np.inf, score)
        top, total = maximum(top, score), total + select(absent, floats(0), score)
        count += LANES - count_bits(absent)
        higher += count_bits(above(score, positive))
        reaching += count_bits(at_least(score, positive))
    statistics[COUNT] += count
    statistics[ABOVE] += higher
    statistics[LEVEL] += reaching - higher
    statistics[SCORE_SUM] += lane_sum(total)
    mass = floats(0)
    if objective.bpr:
        loss = floats(0)
        for tile in range(tiles):
            margin = load(scores, start + tile * stride) - positive
            weight, divisor = _logistic(margin)
            mass, loss = mass + weight, loss + maximum(0, margin) + log(divisor)
        statistics[LOSS] += lane_sum(loss)
    else:
        best, sharpness = lane_max(top), 1 / objective.temperature
        for tile in range(tiles):
            mass = mass + exp((load(scores, start + tile * stride) - best) * sharpness)
        if best > statistics[TOP] and statistics[MASS]:
            statistics[MASS] *= math.exp((statistics[TOP] - best) * sharpness)
        statistics[TOP] = best
    statistics[MASS] += lane_sum(mass)


@inline
def conclude(objective: Objective, statistics: Doubles) -> None:
    """Take a query's loss, once all its negatives are observed."""
    if objective.bpr:
        statistics[LOSS] /= max(1.0, statistics[COUNT])
    else:
        behind = (statistics[TOP] - statistics[POSITIVE]) / objective.temperature
        mass = statistics[MASS]
        statistics[LOSS] = behind + math.log(mass + math.exp(-behind)) if behind else math.log1p(mass)


@subroutine
def weigh(objective: Objective, scores: Floats, start: int, stride: int, tiles: int, statistics: Doubles) -> None:
    """Replace a block's scores by the derivatives of the loss by their divergences, or by 0 where that is negligible.

    Each dropped weight is under `negligible` times the mean weight, so together they are under that share of the sum.
    """
    count, sharpness, kept = max(1.0, statistics[COUNT]), 1 / objective.temperature, floats(0)
    least = objective.negligible * statistics[MASS] / count
    total = (
        count if objective.bpr else statistics[MASS] + math.exp((statistics[POSITIVE] - statistics[TOP]) * sharpness)
    )
    scale = objective.factor * sharpness / total
    for tile in range(tiles):
        score = load(scores, start + tile * stride)
        if objective.bpr:
            weight = _logistic(score - statistics[POSITIVE])[0]
        else:
            weight = exp((score - statistics[TOP]) * sharpness)
        weight = select(above(weight, least), weight * scale, floats(0))
        store(scores, start + tile * stride, weight)
        kept = kept + weight
    statistics[KEPT] += lane_sum(kept)


@kernel(reads(float64, 2), writes(float64))
def add_up(statistics: Doubles, totals: Doubles) -> None:
    """Add the queries' statistics, in order, to the fields of `Totals`."""
    for each in statistics:
        rank = 1 + each[ABOVE] + each[LEVEL] / 2
        for field, value in enumerate((each[LOSS], rank, 1 / rank)):
            totals[field] += value
        for field, k in enumerate(HITS):
            totals[3 + field] += rank <= k
        for field, value in enumerate((each[POSITIVE], each[COUNT], each[SCORE_SUM])):
            totals[6 + field] += value
