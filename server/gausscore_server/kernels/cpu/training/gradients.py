"""The kernel that takes a batch's losses and gradients, one task at a time.

A task is a chunk of queries with a block of shared negatives. Scores come from the kernels that serve models, whose
lanes are entities. Gradients are taken with dimensions as lanes, so a pair with a negligible weight costs nothing.
Tasks that run together write to different memory, so the result does not depend on which thread takes which.
"""

from typing import Any

import numpy as np
from numba import int64

from gausscore_server.kernels.arithmetic import KL, LIKELIHOOD
from gausscore_server.kernels.cpu.lanes import differs, lane_sum, load_first, select
from gausscore_server.kernels.cpu.memory import claim, element, location, prefetch, stack
from gausscore_server.kernels.cpu.scans import QUERIES
from gausscore_server.kernels.cpu.tiles import LINE, STARTS, score_lanes, score_tile
from gausscore_server.kernels.cpu.training.layout import (
    BLOCK,
    CHUNK,
    ENTITY_PADDING,
    KEPT,
    MATRIX,
    OBJECTIVE,
    POSITIVE,
    RELATION_PADDING,
    STATISTICS,
    TOP,
    WORK,
    Block,
    Work,
    bound,
)
from gausscore_server.kernels.cpu.training.weights import conclude, log, observe, weigh
from gausscore_server.kernels.cpu.vector import LANES, above, floats, fma, ints, load, lowest_bit, store
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, kernel, reads, subroutine, writes
from gausscore_server.kernels.trainable import NO_ID, Objective

OPEN, CLEAR, OBSERVE, PUSH, CLOSE = 1, 2, 4, 8, 16
"""What a task does, in this order: prepare its queries and score their listed entities; zero its block's gradients;
add the block to the queries' statistics; take the block's gradients; and take the losses and the listed gradients."""

derivatives = bound.derivatives
_AHEAD = 6  # rows between a prefetch and its use
_RECENT = 64  # relations that a task remembers
_TILE = CHUNK * LANES
_variable: Any = np.int64  # Numba would compile another copy of a function for each literal argument


@inline
def fetch(array: Floats, row: int) -> None:
    """Start reading a row."""
    first = location(array, row * array.shape[1])
    for offset in range(0, 4 * array.shape[1], LINE):
        prefetch(first + offset)


@inline
def _add(array: Floats, at: int, lanes: Any) -> None:
    store(array, at, load(array, at) + lanes)


@subroutine
def _gather(values: Floats, rows: Any, first: int, count: int, block: Block) -> None:
    """Copy the entities of `count` uses into the block, and fill its last tile with NO_ID."""
    d, padded = values.shape[1] // 2, block.mean.shape[1]
    for i in range(count):
        fetch(values, element(rows, min(first + i + _AHEAD, len(rows) - 1)))
        block.ids[i] = element(rows, first + i)
        source = max(0, block.ids[i]) * 2 * d
        for j in range(0, padded, LANES):
            store(block.mean, i * padded + j, load_first(values, source + j, d - j, 0.0))
            store(block.variance, i * padded + j, load_first(values, source + d + j, d - j, ENTITY_PADDING))
    for i in range(count, count + -count % LANES):
        block.ids[i] = NO_ID


@subroutine
def _prepare(values: Floats, queries: Queries, work: Work, objective: Objective, first: int, stop: int) -> None:
    """Gather queries as `Scoring.prepare_triple` prepares them, and zero their gradients."""
    d, (count, padded) = values.shape[1] // 2, queries.mean.shape
    for q in range(first, stop):
        fetch(values, work.rows[min(q + _AHEAD, stop - 1)])
        anchor, relation, own = work.rows[q] * 2 * d, work.rows[count + q] * 2 * d, floats(0)
        for j in range(0, padded, LANES):
            at, pair = q * padded + j, 2 * q * padded + j
            means = load_first(values, anchor + j, d - j, 0.0), load_first(values, relation + j, d - j, 0.0)
            entity = load_first(values, anchor + d + j, d - j, ENTITY_PADDING)
            item = load_first(values, relation + d + j, d - j, RELATION_PADDING)
            store(queries.mean, at, fma(means[1], work.signs[q], means[0]))
            store(work.variances, pair, entity)
            store(work.variances, pair + padded, item)
            if objective.kind == KL:
                precision = 1.0 / item
                store(queries.a, at, entity)
                store(queries.w, at, precision)
                own = own + fma(entity, precision, log(item))
            else:
                store(queries.a, at, entity + item)
                store(queries.w, at, floats(0))
            for place in (pair, pair + 2 * count * padded):
                store(work.gradients, place, floats(0))
                store(work.gradients, place + padded, floats(0))
        extra = padded - d if objective.kind == KL else 0
        queries.offset[q] = objective.factor * (lane_sum(own) + d * objective.constant - extra)
        queries.group[q] = objective.group


@subroutine
def _score_listed(values: Floats, queries: Queries, work: Work, block: Block, first: int, stop: int) -> None:
    """Fill the queries' rows of `listed` with their negatives' scores, and start their statistics."""
    starts, owners, uses = stack(np.int64, STARTS), stack(np.int64, LANES), len(work.gradients)
    for i in range(STARTS):
        starts[i] = min(i, LANES - 1) * block.mean.shape[1]
    for at in range(first * work.listed.shape[1], stop * work.listed.shape[1], LANES):
        store(work.listed, at, floats(-np.inf))
    q, column = first, 0
    for pair in range(first * work.width, stop * work.width, LANES):
        count = min(LANES, stop * work.width - pair)
        _gather(values, work.rows, uses + pair, count, block)
        for i in range(LANES):
            owners[i] = (pair + min(i, count - 1)) // work.width
        score_lanes(queries, owners, (block.mean, block.variance), starts, block.scores)
        for i in range(count):
            if column == 0:
                for field in range(STATISTICS):
                    work.statistics[q, field] = 0
                work.statistics[q, POSITIVE] = work.statistics[q, TOP] = block.scores[i]
            elif block.ids[i] != NO_ID and block.ids[i] != work.rows[uses + q * work.width]:
                work.listed[q, column] = block.scores[i]
            q, column = (q + 1, 0) if column + 1 == work.width else (q, column + 1)


@subroutine
def _score_block(queries: Queries, work: Work, block: Block, first: int, stop: int, tiles: int) -> None:
    """Fill the block's scores, with −∞ for NO_ID and for each query's own answer."""
    starts, which = stack(np.int64, STARTS), stack(np.int64, CHUNK)
    for q in range(first, stop):
        which[q - first] = q
    for tile in range(tiles):
        for i in range(STARTS):
            starts[i] = (tile * LANES + min(i, LANES - 1)) * block.mean.shape[1]
        scores, real = block.scores[tile * _TILE :], differs(block.ids, tile * LANES, ints(NO_ID))
        score_tile(queries, which[: stop - first], (block.mean, block.variance), starts, scores)
        for q in range(first, stop):
            answer, at = element(work.rows, len(work.gradients) + q * work.width), (q - first) * LANES
            negatives = real & differs(block.ids, tile * LANES, ints(answer))
            store(scores, at, select(negatives, load(scores, at), floats(-np.inf)))


@inline
def _push_as(
    kind: int, mean: Floats, work: Work, block: Block, q: int, row: int, weights: Any, at: int, use: int
) -> None:
    weight, (count, padded) = load(weights, at), mean.shape
    mask, gradients = above(weight, 0) | above(0, weight), work.gradients
    for j in range(0, padded if mask else 0, LANES):
        pair, remaining = 2 * q * padded + j, mask
        centre, entity, item = (
            load(mean, q * padded + j),
            load(work.variances, pair),
            load(work.variances, pair + padded),
        )
        by_mean, by_entity, by_item = floats(0), floats(0), floats(0)
        while remaining:
            i = lowest_bit(remaining)
            remaining &= remaining - 1
            source, factor = (row + i) * padded + j, element(weights, at + i)
            partials = derivatives(kind, centre - load(block.mean, source), entity + load(block.variance, source), item)
            by_mean, by_entity = fma(partials[0], factor, by_mean), fma(partials[1], factor, by_entity)
            by_item = fma(partials[2], factor, by_item)
            if use >= 0:
                target = 2 * (use + i) * padded + j
                store(gradients, target, fma(partials[0], np.float32(-2) * factor, load(gradients, target)))
                store(gradients, target + padded, fma(partials[1], factor, load(gradients, target + padded)))
        _add(gradients, pair, by_mean * 2.0)
        _add(gradients, pair + padded, by_entity)
        _add(gradients, pair + 2 * count * padded, by_mean * (2 * element(work.signs, q)))
        _add(gradients, pair + (2 * count + 1) * padded, by_item)


@inline
def _push(kind: int, mean: Floats, work: Work, block: Block, q: int, row: int, weights: Any, at: int, use: int) -> None:
    """Add the gradients of query q with the block's tile from `row` on, whose weights are at a flat index.

    They go to the query's anchor and relation and, unless `use` is negative, to the uses from that one on.
    """
    if kind == KL:
        _push_as(_variable(KL), mean, work, block, q, row, weights, at, use)
    else:
        _push_as(_variable(LIKELIHOOD), mean, work, block, q, row, weights, at, use)


@subroutine
def _close(values: Floats, mean: Floats, work: Work, block: Block, objective: Objective, first: int, stop: int) -> None:
    """Take each query's loss, and its gradients with its listed entities. The answer's weight comes from all others."""
    stride, zero = work.listed.shape[1], _variable(0)
    for q in range(first, stop):
        conclude(objective, work.statistics[q])
        weigh(objective, work.listed[q], zero, _variable(LANES), stride // LANES, work.statistics[q])
        work.listed[q, 0] = -work.statistics[q, KEPT] - objective.pull * objective.factor / objective.temperature
        for column in range(0, work.width, LANES):
            use = len(work.gradients) + q * work.width + column
            _gather(values, work.rows, use, min(LANES, work.width - column), block)
            _push(objective.kind, mean, work, block, q, zero, work.listed, q * stride + column, zero - 1)


@subroutine
def _merge_relations(work: Work, first: int, stop: int) -> None:
    """Fold later uses of a relation into an earlier one, so that no one thread has a whole batch's uses to add up."""
    recent, count, width = stack(np.int64, _RECENT), len(work.signs), work.gradients.shape[1]
    for slot in range(_RECENT):
        recent[slot] = count + first
    for use in range(count + first + 1, count + stop):
        slot = work.rows[use] % _RECENT
        if work.rows[recent[slot]] == work.rows[use]:
            for j in range(0, width, LANES):
                _add(work.gradients, recent[slot] * width + j, load(work.gradients, use * width + j))
            work.rows[use] = NO_ID
        else:
            recent[slot] = use


@kernel(MATRIX, QUERIES, WORK, OBJECTIVE, reads(int64, 2), writes(int64), BLOCK)
def run(
    values: Floats, queries: Queries, work: Work, objective: Objective, tasks: Ints, counter: Ints, block: Block
) -> None:
    """Claim tasks until none is left. Each is (first query, end of queries, first use, negatives, what to do)."""
    zero, lanes, tile_stride = _variable(0), _variable(LANES), _variable(_TILE)
    while True:
        task = claim(counter, 1)
        if task >= len(tasks):
            return
        first, stop, use, count, stages = tasks[task, 0], tasks[task, 1], tasks[task, 2], tasks[task, 3], tasks[task, 4]
        tiles = -(-count // LANES)
        if stages & OPEN:
            _prepare(values, queries, work, objective, first, stop)
            _score_listed(values, queries, work, block, first, stop)
            for q in range(first, stop):
                observe(objective, work.listed[q], zero, lanes, work.listed.shape[1] // LANES, work.statistics[q])
        if stages & CLEAR:
            for at in range(use * work.gradients.shape[1], (use + count) * work.gradients.shape[1], LANES):
                store(work.gradients, at, floats(0))
        if count:
            _gather(values, work.rows, use, count, block)
            _score_block(queries, work, block, first, stop, tiles)
            for q in range(first, stop):
                if stages & OBSERVE:
                    observe(objective, block.scores, (q - first) * LANES, tile_stride, tiles, work.statistics[q])
                if stages & PUSH:
                    weigh(objective, block.scores, (q - first) * LANES, tile_stride, tiles, work.statistics[q])
            for tile in range(tiles if stages & PUSH else 0):
                row = tile * LANES
                for q in range(first, stop):
                    at = tile * _TILE + (q - first) * LANES
                    _push(objective.kind, queries.mean, work, block, q, row, block.scores, at, use + row)
        if stages & CLOSE:
            _close(values, queries.mean, work, block, objective, first, stop)
            _merge_relations(work, first, stop)
