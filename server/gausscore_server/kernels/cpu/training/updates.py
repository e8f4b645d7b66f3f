"""The kernels that apply a batch's gradients: find each row's uses, add them up in a fixed order, and step the row."""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32, int64, types

from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu.lanes import exp, load_first, maximum, minimum, store_first
from gausscore_server.kernels.cpu.memory import claim, element, location, prefetch
from gausscore_server.kernels.cpu.training.gradients import fetch
from gausscore_server.kernels.cpu.training.layout import ENTITY_PADDING, MATRIX, OPTIMISER, WORK, Work, bound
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
    entities: int


STATE = types.NamedTuple((MATRIX, MATRIX, MATRIX, int64), State)


@kernel(reads(int32), int64, int64, writes(int32), writes(int32), writes(int32), writes(int32), int64)
def link(rows: Ids, first: int, stop: int, places: Ids, previous: Ids, heads: Ids, lengths: Ids, found: int) -> int:
    """Chain these uses to the earlier ones of their rows, and return how many chains there are now.

    `heads` has the last use of each chain, `lengths` its number of uses, and `places` the place of each row's chain in
    them. An entry of `places` counts only if that chain is the row's, so it never needs clearing.
    """
    for use in range(first, stop):
        row = rows[use]
        if row != NO_ID:
            place = places[row]
            if place < found and rows[heads[place]] == row:
                previous[use], heads[place] = heads[place], use
                lengths[place] += 1
            else:
                previous[use], heads[found], lengths[found], places[row] = NO_ID, use, 1, found
                found += 1
    return found


@kernel(reads(int32), int64, int64)
def take_chains(lengths: Ids, most: int, longest: int) -> tuple[int, int]:
    """How many of the first chains it takes to reach `most` uses, and their uses. One over `longest` ends them."""
    count = uses = 0
    while count < len(lengths) and uses < most and lengths[count] <= longest:
        uses += lengths[count]
        count += 1
    return count, uses


@inline
def _fetch_uses(means: Floats, work: Work, previous: Ids, use: int) -> None:
    """Start reading what `_gradient` needs for the first few uses of a chain."""
    for _ in range(_FETCHED_USES):
        if use == NO_ID:
            return
        if use < len(work.gradients):
            fetch(work.gradients, use)
        else:
            q = (use - len(work.gradients)) // work.width
            fetch(means, q)
            fetch(work.variances, q)
        use = element(previous, use)


@inline
def _gradient(
    kind: int, means: Floats, work: Work, previous: Ids, use: int, j: int, mean: Lanes, variance: Lanes
) -> Any:
    """A row's gradient by its mean and its variance, from dimension j on, summed over the chain of uses from `use`."""
    by_mean, by_variance, padded = floats(_TINY), floats(_TINY), means.shape[1]
    while use != NO_ID:
        if use < len(work.gradients):
            by_mean = by_mean + load(work.gradients, 2 * use * padded + j)
            by_variance = by_variance + load(work.gradients, (2 * use + 1) * padded + j)
        else:
            q, column = divmod(use - len(work.gradients), work.width)
            weight = element(work.listed, q * work.listed.shape[1] + column)
            if weight:
                entity, item = load(work.variances, 2 * q * padded + j), load(work.variances, (2 * q + 1) * padded + j)
                partials = derivatives(kind, load(means, q * padded + j) - mean, entity + variance, item)
                by_mean, by_variance = fma(partials[0], -2 * weight, by_mean), fma(partials[1], weight, by_variance)
        use = element(previous, use)
    return by_mean, by_variance


@kernel(reads(float32, 2), int64, reads(float32, 2), WORK, writes(int32), int64, int64)
def shorten(values: Floats, kind: int, means: Floats, work: Work, previous: Ids, head: int, count: int) -> int:
    """Sum the first `count` uses of a chain into the spare use, which takes their place. Returns that new head."""
    spare, row, last = len(work.gradients) - 1, work.rows[head], head
    d, padded = values.shape[1] // 2, means.shape[1]
    for _ in range(count - 1):
        last = previous[last]
    rest, previous[last] = previous[last], NO_ID
    for j in range(0, d, LANES):
        at = 2 * d * row + j
        mean, variance = load_first(values, at, d - j, 0.0), load_first(values, at + d, d - j, ENTITY_PADDING)
        by_mean, by_variance = _gradient(kind, means, work, previous, head, j, mean, variance)
        store(work.gradients, 2 * spare * padded + j, by_mean)
        store(work.gradients, (2 * spare + 1) * padded + j, by_variance)
    work.rows[spare], previous[spare] = row, rest
    return spare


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


@kernel(STATE, int64, reads(float32, 2), WORK, reads(int32), OPTIMISER, reads(int32), writes(int64))
def step(
    state: State, kind: int, means: Floats, work: Work, previous: Ids, optimiser: Optimiser, heads: Ids, counters: Ints
) -> None:
    """Step the rows of chains, claimed through `counters[0]`. `counters[1]` is set if a mean is too large or NaN."""
    values, d = state.values, state.values.shape[1] // 2
    blend = np.float32(1 - optimiser.beta1), np.float32(1 - optimiser.beta2)
    while True:
        first = claim(counters, _RUN)
        if first >= len(heads):
            return
        for place in range(first, min(first + _RUN, len(heads))):
            later = heads[min(place + _AHEAD, len(heads) - 1)]
            row, ahead = work.rows[heads[place]], work.rows[later]
            fetch(values, ahead)
            fetch(state.moments, ahead)
            prefetch(location(state.bias, 2 * ahead))
            _fetch_uses(means, work, previous, later)
            rates = optimiser.entities if row < state.entities else optimiser.relations
            for i in range(2):
                state.bias[row, i] += blend[i] * (np.float32(1) - state.bias[row, i])
            correction = np.float32(1) / state.bias[row, 0], np.float32(1) / state.bias[row, 1]
            for j in range(0, d, LANES):
                at, moment, count = 2 * d * row + j, 4 * d * row + j, d - j
                mean, variance = load_first(values, at, count, 0.0), load_first(values, at + d, count, ENTITY_PADDING)
                by_mean, by_variance = _gradient(kind, means, work, previous, int(heads[place]), j, mean, variance)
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
