"""Gathering a tile's queries and scoring them. A negative that is NO_ID or the query's own answer scores −∞.

The lanes are queries, so that a softmax needs no sum across lanes, and shared negatives are read in place.
The arithmetic is that of the kernels that serve models, so an entity that equals the answer ties with it.
"""

from typing import Any

import numpy as np

from gausscore_server.kernels.arithmetic import FRACTION, KL, SPAN, WEIGHTED, Lanes
from gausscore_server.kernels.cpu.lanes import differs, select
from gausscore_server.kernels.cpu.memory import element, stack
from gausscore_server.kernels.cpu.tiles import IN_PAIRS, score, summing
from gausscore_server.kernels.cpu.training.layout import Scratch, Work, fetch, load_row, log, transpose
from gausscore_server.kernels.cpu.vector import LANES, floats, fma, ints, load, store
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, subroutine
from gausscore_server.kernels.trainable import NO_ID, Objective

_AHEAD = 6  # rows between a prefetch and its use
_RECENT = 64  # relations that a chunk remembers
_TOGETHER = 2 if IN_PAIRS else 1  # shared negatives


@subroutine
def gather(values: Floats, work: Work, first: int, stop: int) -> None:
    """Fill a chunk's rows of `Work.queries`, and zero their gradients.

    Queries with the same relation mostly share one use of it, so that no thread has a whole batch's uses to add up.
    """
    count, padded, recent = len(work.signs), work.gradients.shape[1] // 2, stack(np.int64, _RECENT)
    recent[:] = count + first
    for q in range(first, stop):
        fetch(values, work.rows[min(q + _AHEAD, stop - 1)])
        fetch(values, work.rows[len(work.gradients) + q * work.weights.shape[1]])
        anchor, relation = work.rows[q], work.rows[count + q]
        if work.rows[recent[relation % _RECENT]] != relation:
            recent[relation % _RECENT] = count + q
        use = work.relation_uses[q] = recent[relation % _RECENT]
        if use != count + q:
            work.rows[count + q] = NO_ID
        for j in range(0, padded, LANES):
            (mean, entity), (shift, item) = load_row(values, anchor, j), load_row(values, relation, j)
            for part, lanes in enumerate((fma(shift, work.signs[q], mean), entity, item)):
                store(work.queries, (3 * q + part) * padded + j, lanes)
            for row in (2 * q, 2 * q + 1, 2 * use, 2 * use + 1):
                store(work.gradients, row * padded + j, floats(0))


@subroutine
def _stage_queries(work: Work, objective: Objective, first: int, stop: int, staged: Floats) -> Lanes:
    """Give a tile's queries the operands that `Scoring.prepare_triple` would, and return their offsets."""
    starts, d, own = stack(np.int64, LANES), len(staged) // (3 * LANES), floats(0)
    for i in range(LANES):
        starts[i] = min(first + i, stop - 1) * work.queries.shape[1]  # lanes past the last query repeat it
    for part in range(3):
        transpose(work.queries, starts, part * work.queries.shape[1] // 3, d, staged[part * d * LANES :])
    for at in range(d * LANES, 2 * d * LANES, LANES):
        entity, item = load(staged, at), load(staged, at + d * LANES)
        if objective.kind == KL:
            store(staged, at + d * LANES, 1.0 / item)
            own = own + fma(entity, 1.0 / item, log(item))
        else:
            store(staged, at, entity + item)
            store(staged, at + d * LANES, floats(0))
    return (own + d * objective.constant) * objective.factor


@inline
def _with_queries(queries: Floats, d: int, j: int, mean: Lanes, variance: Lanes) -> Any:
    return load(queries, j * LANES) - mean, load(queries, (d + j) * LANES), variance, load(queries, (2 * d + j) * LANES)


@inline
def _listed_operands(source: Any, _: int, j: int) -> Any:
    queries, entities, d, first = source
    mean, variance = load(entities, (first + j) * LANES), load(entities, (first + d + j) * LANES)
    return _with_queries(queries, d, first + j, mean, variance)


@inline
def _shared_operands(source: Any, start: int, j: int) -> Any:
    queries, values, d, first = source
    at = start + first + j
    return _with_queries(queries, d, first + j, floats(element(values, at)), floats(element(values, at + d)))


def _scoring(operands: Any) -> Any:
    """A function that scores a tile with the entities at two `starts`, which `operands` reads."""
    sum_span = summing(operands)

    @inline
    def scores(objective: Objective, queries: Floats, entities: Floats, starts: Any, offset: Lanes) -> Any:
        d, form = len(queries) // (3 * LANES), WEIGHTED if objective.kind == KL else FRACTION
        one = other = floats(0)
        for first in range(0, d, SPAN):
            sums = sum_span(form, (queries, entities, d, first), starts, min(SPAN, d - first), objective.group, 0)
            one, other = one + sums[0], other + sums[1]
        return score(one, objective.factor, offset), score(other, objective.factor, offset)

    return scores


_listed_scores, _shared_scores = _scoring(_listed_operands), _scoring(_shared_operands)


@subroutine
def score_task(
    values: Floats, work: Work, objective: Objective, first: int, stop: int, columns: Any, scratch: Scratch
) -> None:
    """Fill `scratch.scores` for a tile. `columns` has the task's fields for listed entities and shared negatives."""
    (column, listed, use, shared), offset = columns, _stage_queries(work, objective, first, stop, scratch.queries)
    lists, starts, answers = stack(np.int64, LANES), stack(np.int64, LANES), stack(np.int32, LANES)
    for i in range(LANES):
        lists[i] = len(work.gradients) + min(first + i, stop - 1) * work.weights.shape[1]
        answers[i] = work.rows[lists[i]]
    for k in range(column, column + listed):
        present: Any = 0  # a bit mask of lanes
        for i in range(LANES):
            row = element(work.rows, lists[i] + k)
            present |= np.int64((k == 0) | ((row != NO_ID) & (row != answers[i]))) << i
            starts[i] = max(0, row) * values.shape[1]
            if k + 1 < column + listed:
                fetch(values, element(work.rows, lists[i] + k + 1))
        transpose(values, starts, 0, values.shape[1], scratch.entities)
        found = _listed_scores(objective, scratch.queries, scratch.entities, (0, 0), offset)[0]
        store(scratch.scores, (k - column) * LANES, select(present, found, floats(-np.inf)))
    for k in range(0, shared, _TOGETHER):
        rows = element(work.rows, use + k), element(work.rows, use + min(k + 1, shared - 1))
        for later in range(k + _AHEAD, k + _AHEAD + _TOGETHER):
            fetch(values, element(work.rows, use + min(later, shared - 1)))
        both = max(0, rows[0]) * values.shape[1], max(0, rows[1]) * values.shape[1]
        pair = _shared_scores(objective, scratch.queries, values, both, offset)
        for i in range(_TOGETHER):
            present = 0 if rows[i] == NO_ID else differs(answers, 0, ints(rows[i]))
            store(scratch.scores, (listed + k + i) * LANES, select(present, pair[i], floats(-np.inf)))
