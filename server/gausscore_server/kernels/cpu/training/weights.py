"""From a tile's scores to each query's loss and rank, and to the weight of each entity in its gradient.

`scores` has a vector for each negative, with −∞ for the queries that it is no negative of. A query's negatives may come
in any number of such blocks: `observe` sees them all first, and `weigh` then turns each into weights.
"""

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu.lanes import exp, maximum, minimum, select
from gausscore_server.kernels.cpu.memory import stack
from gausscore_server.kernels.cpu.scalars import add
from gausscore_server.kernels.cpu.training.layout import (
    COUNT,
    KEPT,
    LOSS,
    MASS,
    PLACES,
    POSITIVE,
    SCORE_SUM,
    STATISTICS,
    TOP,
    add_to,
    log,
)
from gausscore_server.kernels.cpu.vector import LANES, above, at_least, floats, load, store
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, subroutine
from gausscore_server.kernels.trainable import HITS, Objective

_FIRST_K, _SECOND_K, _THIRD_K = HITS


@inline
def _flag(mask: int) -> Lanes:
    return select(mask, floats(1), floats(0))


@inline
def begin(positive: Lanes, statistics: Floats) -> None:
    """Start the statistics from the answers' scores."""
    for at in range(0, STATISTICS, LANES):
        store(statistics, at, positive if at in (POSITIVE, TOP) else floats(0))


@subroutine
def exponentiate(objective: Objective, scores: Floats, statistics: Floats) -> tuple[Lanes, Lanes]:
    """Replace scores by their weights before normalisation. Returns the sums of those, and of BPR's losses."""
    positive, top, mass, loss = load(statistics, POSITIVE), load(statistics, TOP), floats(0), floats(0)
    for at in range(0, len(scores), LANES):
        if objective.bpr:
            margin = load(scores, at) - positive
            small = exp(minimum(margin, 0.0 - margin))
            weight = select(above(margin, 0), floats(1), small) / (small + 1.0)
            loss = loss + (maximum(0, margin) + log(small + 1.0))
        else:
            weight = exp((load(scores, at) - top) * (1 / objective.temperature))
        store(scores, at, weight)
        mass = mass + weight
    return mass, loss


@subroutine
def observe(objective: Objective, scores: Floats, statistics: Floats) -> None:
    """Add a block of negatives to the statistics, and `exponentiate` it. A score that is NaN makes the loss NaN."""
    positive, before = load(statistics, POSITIVE), load(statistics, TOP)
    top, count, places, total = before, floats(0), floats(0), floats(0)
    for at in range(0, len(scores), LANES):
        score = load(scores, at)
        present = ~at_least(-np.inf, score)
        top, count, total = maximum(top, score), count + _flag(present), total + select(present, score, floats(0))
        places = places + (_flag(above(score, positive)) + _flag(at_least(score, positive)))
    store(statistics, TOP, top)
    if not objective.bpr:
        store(statistics, MASS, load(statistics, MASS) * exp((before - top) * (1 / objective.temperature)))
    mass, loss = exponentiate(objective, scores, statistics)
    for at, lanes in ((MASS, mass), (COUNT, count), (PLACES, places * 0.5), (SCORE_SUM, total), (LOSS, loss)):
        add_to(statistics, at, lanes)


@inline
def _behind(objective: Objective, statistics: Floats) -> Lanes:
    """How far the answer is behind the highest score, in units of the temperature."""
    return (load(statistics, TOP) - load(statistics, POSITIVE)) * (1 / objective.temperature)


@subroutine
def weigh(objective: Objective, scores: Floats, statistics: Floats) -> None:
    """Turn exponentiated scores into the derivatives of the loss by their divergences, or 0 where that is negligible.

    Each dropped weight is under `negligible` times the mean weight, so together they are under that share of the sum.
    """
    count, mass, kept = maximum(load(statistics, COUNT), 1), load(statistics, MASS), floats(0)
    least = mass * objective.negligible / count
    total = count if objective.bpr else mass + exp(0.0 - _behind(objective, statistics))
    scale = (objective.factor / objective.temperature) / total
    for at in range(0, len(scores), LANES):
        weight = select(above(load(scores, at), least), load(scores, at) * scale, floats(0))
        store(scores, at, weight)
        kept = kept + weight
    add_to(statistics, KEPT, kept)


@subroutine
def conclude(objective: Objective, statistics: Floats, queries: int, totals: NDArray[np.float64]) -> Lanes:
    """Add the first `queries` lanes to the fields of `Totals`, once all is weighed. Returns the answers' weights."""
    count, mass, rank = load(statistics, COUNT), load(statistics, MASS), load(statistics, PLACES) + 1.0
    if objective.bpr:
        loss = load(statistics, LOSS) / maximum(count, 1)
    else:
        behind = _behind(objective, statistics)
        own = exp(0.0 - behind)
        total = own + mass
        loss = behind + log(total) + (mass - (total - own)) / total  # the last term restores what the sum rounded away
    hits = _flag(at_least(_FIRST_K, rank)), _flag(at_least(_SECOND_K, rank)), _flag(at_least(_THIRD_K, rank))
    fields = loss, rank, 1.0 / rank, *hits, load(statistics, POSITIVE), count, load(statistics, SCORE_SUM)
    each = stack(np.float32, LANES)
    for field, lanes in enumerate(fields):
        store(each, 0, lanes)
        whole = totals[field]
        for i in range(queries):
            whole = add(whole, each[i])
        totals[field] = whole
    return -objective.pull * objective.factor / objective.temperature - load(statistics, KEPT)
