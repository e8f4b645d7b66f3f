"""The gradients of a tile's weighted pairs. The lanes are dimensions, so a pair with no weight costs nothing."""

from typing import Any

import numpy as np

from gausscore_server.kernels.arithmetic import KL, LIKELIHOOD
from gausscore_server.kernels.cpu.lanes import store_first
from gausscore_server.kernels.cpu.memory import element, stack
from gausscore_server.kernels.cpu.training.layout import Work, add_to, bound, load_query, load_row, transpose
from gausscore_server.kernels.cpu.vector import LANES, above, floats, fma, load, lowest_bit, store
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, subroutine

derivatives = bound.derivatives
_SQUARE = LANES * LANES


@inline
def _push_query(kind: Any, values: Floats, work: Work, q: int, use: int, weights: Floats, mask: int) -> None:
    """Add the gradients of query q with the uses from `use` on that are in `mask`."""
    gradients, padded = work.gradients, work.gradients.shape[1] // 2
    relation = 2 * element(work.relation_uses, q) * padded
    for j in range(0, padded, LANES):
        (centre, entity, item), remaining = load_query(work.queries, q, j), mask
        by_mean, by_entity, by_item = floats(0), floats(0), floats(0)
        while remaining:
            i = lowest_bit(remaining)
            remaining &= remaining - 1
            (mean, variance), weight = load_row(values, element(work.rows, use + i), j), element(weights, i)
            partials = derivatives(kind, centre - mean, entity + variance, item)
            by_mean, by_entity = fma(partials[0], weight, by_mean), fma(partials[1], weight, by_entity)
            by_item = fma(partials[2], weight, by_item)
            if use < len(gradients):
                at = 2 * (use + i) * padded + j
                store(gradients, at, fma(partials[0], np.float32(-2) * weight, load(gradients, at)))
                store(gradients, at + padded, fma(partials[1], weight, load(gradients, at + padded)))
        add_to(gradients, 2 * q * padded + j, by_mean * 2.0)
        add_to(gradients, (2 * q + 1) * padded + j, by_entity)
        add_to(gradients, relation + j, by_mean * (2 * element(work.signs, q)))
        add_to(gradients, relation + padded + j, by_item)


@subroutine
def push(kind: int, values: Floats, work: Work, first: int, stop: int, start: int, weights: Floats) -> None:
    """Add the gradients of a tile with the entities from use `start` on, which have a vector of `weights` each.

    Shared negatives get their gradients. Listed entities, for which `start` is the first query's, get their weights.
    """
    count, pitch = len(weights) // LANES, work.weights.shape[1] if start >= len(work.gradients) else 0
    starts, square = stack(np.int64, LANES), stack(np.float32, _SQUARE)
    for i in range(LANES):
        starts[i] = i * LANES
    for k in range(0, count, LANES):
        transpose(weights, starts, k * LANES, LANES, square)  # past the end, it reads spare scratch
        real = min(LANES, count - k)
        for q in range(first, stop):
            own, use = square[(q - first) * LANES :], start + (q - first) * pitch + k
            if pitch:
                store_first(work.weights, use - len(work.gradients), real, load(own, 0))
            mask = (above(load(own, 0), 0) | above(0, load(own, 0))) & ((1 << real) - 1)
            if mask and kind == KL:  # a constant kind in each branch gives each its own loop
                _push_query(np.int64(KL), values, work, q, use, own, mask)
            elif mask:
                _push_query(np.int64(LIKELIHOOD), values, work, q, use, own, mask)
