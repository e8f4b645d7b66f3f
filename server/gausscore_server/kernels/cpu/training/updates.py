"""The kernels that apply a batch's gradients: find each row's uses, add them up in a fixed order, and step the row."""

from typing import Any, NamedTuple

import numpy as np
from numba import int32, int64, types

from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu.lanes import exp, load_first, maximum, minimum, store_first
from gausscore_server.kernels.cpu.memory import claim, element, location, prefetch
from gausscore_server.kernels.cpu.training.layout import (
    MATRIX,
    OPTIMISER,
    WORK,
    Work,
    bound,
    fetch,
    load_query,
    load_row,
)
from gausscore_server.kernels.cpu.vector import LANES, at_least, count_bits, floats, fma, load, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes
from gausscore_server.kernels.trainable import LARGEST_MEAN, NO_ID, Ids, Optimiser

derivatives, adam = bound.derivatives, bound.adam
_RUN = 64  # rows that a thread claims at a time
_AHEAD = 3  # rows between a prefetch and its use
_FETCHED_USES = 3
_TINY = 1e-15  # added to each gradient, so that the moments of an idle row never decay into slow, subnormal numbers


class State(NamedTuple):
    """The rows, entities first, and what the optimiser keeps for each."""

    values: Floats  # (n, 2·d)
    moments: Floats  # (n, 4·d); the first moments of the mean and the log-variance, and then the second
    bias: Floats  # (n, 2); 1 − βᵗ for both moments, after the row's t steps
    latest: Ids  # (n,); see `link`
    entities: int


STATE = types.NamedTuple((MATRIX, MATRIX, MATRIX, writes(int32), int64), State)


@kernel(reads(int32), int64, int64, *[writes(int32)] * 4, int64)
def link(rows: Ids, first: int, stop: int, latest: Ids, previous: Ids, lengths: Ids, named: Ids, found: int) -> int:
    """Chain these uses to the earlier ones of their rows, and return how many distinct rows are now in `named`.

    `latest` has the last use of each row, which is its chain's head, and `lengths` the length of the chain from each
    use. An entry of `latest` counts only if it is an earlier use of that row, so it never needs clearing.
    """
    for use in range(first, stop):
        row = element(rows, use)
        if row != NO_ID:  # whether a row is new cannot be predicted, so nothing branches on that
            last = min(element(latest, row), use)
            is_old: Any = np.int64((last < use) & (element(rows, last) == row))
            previous[np.uint64(use)] = (last + 1) * is_old - 1  # NO_ID for a new row
            lengths[np.uint64(use)] = element(lengths, last) * is_old + 1
            latest[np.uint64(row)], named[np.uint64(found)], found = use, row, found + 1 - is_old
    return found


@kernel(*[reads(int32)] * 3, int64, int64)
def take_chains(named: Ids, latest: Ids, lengths: Ids, most: int, longest: int) -> tuple[int, int]:
    """How many of the first rows it takes to reach `most` uses, and their uses. A chain over `longest` ends them."""
    count = uses = 0
    while count < len(named) and uses < most and lengths[latest[named[count]]] <= longest:
        count, uses = count + 1, uses + lengths[latest[named[count]]]
    return count, uses


@inline
def _fetch_uses(work: Work, previous: Ids, use: int) -> None:
    """Start reading what `_gradient` needs for the first few uses of a chain."""
    for _ in range(_FETCHED_USES):
        if use == NO_ID:
            return
        if use < len(work.gradients):
            fetch(work.gradients, use)
        else:
            fetch(work.queries, (use - len(work.gradients)) // work.weights.shape[1])
        use = element(previous, use)


@inline
def _gradient(kind: int, work: Work, previous: Ids, use: int, j: int, mean: Lanes, variance: Lanes) -> Any:
    """A row's gradient by its mean and its variance, from dimension j on, summed over the chain of uses from `use`."""
    by_mean, by_variance, (stored, width) = floats(_TINY), floats(_TINY), work.gradients.shape
    while use != NO_ID:
        if use < stored:
            by_mean = by_mean + load(work.gradients, use * width + j)
            by_variance = by_variance + load(work.gradients, use * width + width // 2 + j)
        elif element(work.weights, use - stored):
            weight = element(work.weights, use - stored)
            centre, entity, item = load_query(work.queries, (use - stored) // work.weights.shape[1], j)
            partials = derivatives(kind, centre - mean, entity + variance, item)
            by_mean, by_variance = fma(partials[0], -2 * weight, by_mean), fma(partials[1], weight, by_variance)
        use = element(previous, use)
    return by_mean, by_variance


@kernel(STATE, int64, WORK, writes(int32), writes(int32), int64, int64)
def shorten(state: State, kind: int, work: Work, previous: Ids, lengths: Ids, row: int, count: int) -> None:
    """Sum the first `count` uses of a row's chain into the spare use, which takes their place."""
    spare, padded = len(work.gradients) - 1, work.gradients.shape[1] // 2
    head = last = state.latest[row]
    for _ in range(count - 1):
        last = previous[last]
    rest, previous[last] = previous[last], NO_ID
    for j in range(0, padded, LANES):
        by_mean, by_variance = _gradient(kind, work, previous, head, j, *load_row(state.values, row, j))
        store(work.gradients, 2 * spare * padded + j, by_mean)
        store(work.gradients, (2 * spare + 1) * padded + j, by_variance)
    state.latest[row], previous[spare], lengths[spare] = spare, rest, lengths[head] - count + 1


@inline
def _direction(
    moments: Floats, at: int, count: int, gradient: Lanes, blend: Any, correction: Any, epsilon: float
) -> Lanes:
    """Update the moments of `count` numbers, whose first moments are at a flat index."""
    later = at + moments.shape[1] // 2
    first, second = load_first(moments, at, count, 0.0), load_first(moments, later, count, 0.0)
    first, second, direction = adam(gradient, first, second, blend, correction, epsilon)
    store_first(moments, at, count, first)
    store_first(moments, later, count, second)
    return direction


@kernel(STATE, int64, WORK, reads(int32), OPTIMISER, reads(int32), writes(int64))
def step(state: State, kind: int, work: Work, previous: Ids, optimiser: Optimiser, rows: Ids, counters: Ints) -> None:
    """Step linked rows, claimed through `counters[0]`. `counters[1]` is set if a mean is too large or NaN."""
    values, d = state.values, state.values.shape[1] // 2
    blend = np.float32(1 - optimiser.beta1), np.float32(1 - optimiser.beta2)
    while True:
        first = claim(counters, _RUN)
        if first >= len(rows):
            return
        for place in range(first, min(first + _RUN, len(rows))):
            row, ahead = rows[place], rows[min(place + _AHEAD, len(rows) - 1)]
            head = state.latest[row]
            fetch(values, ahead)
            fetch(state.moments, ahead)
            prefetch(location(state.bias, 2 * ahead))
            _fetch_uses(work, previous, state.latest[ahead])
            rates = optimiser.entities if row < state.entities else optimiser.relations
            for i in range(2):
                state.bias[row, i] += blend[i] * (np.float32(1) - state.bias[row, i])
            correction = np.float32(1) / state.bias[row, 0], np.float32(1) / state.bias[row, 1]
            for j in range(0, d, LANES):
                at, moment, count = 2 * d * row + j, 4 * d * row + j, d - j
                mean, variance = load_row(values, row, j)
                by_mean, by_variance = _gradient(kind, work, previous, head, j, mean, variance)
                direction = _direction(state.moments, moment, count, by_mean, blend, correction, optimiser.epsilon)
                mean = fma(direction, -rates.mean, mean * (1 - rates.shrink))
                store_first(values, at, count, mean)
                if count_bits(at_least(LARGEST_MEAN**2, mean * mean)) < LANES:
                    counters[1] = 1
                if rates.variance:
                    by_log = by_variance * variance
                    direction = _direction(
                        state.moments, moment + d, count, by_log, blend, correction, optimiser.epsilon
                    )
                    variance = variance * exp(minimum(direction * -rates.variance, 40))
                    store_first(values, at + d, count, minimum(maximum(variance, optimiser.lowest), optimiser.highest))
