"""The arrays that the training kernels share, their Numba types, and how their rows are read.

One table holds the entities and then the relations, each row as its mean beside its variance. A step's own arrays
have the width D, which is d rounded up to whole vectors. A *tile* is up to LANES queries, one in each lane.
"""

from typing import NamedTuple

import numpy as np
from numba import boolean, float32, float64, int32, int64, types
from numpy.typing import NDArray

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.adam import adam
from gausscore_server.kernels.arithmetic import Lanes
from gausscore_server.kernels.cpu import vector
from gausscore_server.kernels.cpu.lanes import fast_reciprocal, load_first
from gausscore_server.kernels.cpu.memory import location, prefetch
from gausscore_server.kernels.cpu.tiles import LINE, stage
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, writes
from gausscore_server.kernels.trainable import Ids, Objective, Optimiser, Rates

CHUNK = 128
"""The most queries in a task."""

POSITIVE, TOP, MASS, COUNT, PLACES, SCORE_SUM, LOSS, KEPT, STATISTICS = range(0, 9 * vector.LANES, vector.LANES)
"""Where a tile's statistics lie, and their length. A query has its answer's score, the highest score, the sum of its
negatives' weights before normalisation, their number, how many places they move the answer down, the sum of their
scores, BPR's sum of losses, and the sum of the weights whose gradients were taken."""


class Work(NamedTuple):
    """One step's arrays. A *use* is one place where the batch names a row, and is an index into `rows`.

    The uses are the Q anchors, the Q relations, the shared negatives, a spare one for partial sums, and then the listed
    entities. All but the last kind have a row of `gradients`. The gradient of a listed entity is computed from its
    weight when its row is updated.
    """

    rows: Ids  # (uses,)
    signs: Floats  # (Q,)
    queries: Floats  # (Q, 3·D); the mean, the anchor's variance and the relation's
    relation_uses: Ids  # (Q,); the use that takes the gradient of each query's relation
    weights: Floats  # (Q, 1 + J); the loss's derivatives by the divergences of the listed entities
    gradients: Floats  # (uses but the listed, 2·D); by the mean and by the variance
    statistics: Floats  # (chunks, CHUNK / LANES, STATISTICS)
    totals: NDArray[np.float64]  # (chunks, the fields of `Totals`)


class Scratch(NamedTuple):
    """One thread's arrays for a tile. Each has a vector for each of the things listed."""

    queries: Floats  # the d means, the d values of a, and the d of w
    entities: Floats  # the d means and the d variances of a listed entity
    scores: Floats  # the task's listed entities, and then its shared negatives


MATRIX = writes(float32, 2)
WORK = types.NamedTuple(
    (writes(int32), writes(float32), MATRIX, writes(int32), MATRIX, MATRIX, writes(float32, 3), writes(float64, 2)),
    Work,
)
SCRATCH = types.NamedUniTuple(writes(float32), 3, Scratch)
OBJECTIVE = types.NamedTuple((int64, float64, float64, int64, boolean, float64, float64, float64), Objective)
OPTIMISER = types.NamedTuple((*[types.NamedUniTuple(float64, 3, Rates)] * 2, *[float64] * 5), Optimiser)

_primitives = {name: getattr(vector, name) for name in arithmetic.PRIMITIVES}
bound = arithmetic.bind(inline, _primitives | {"reciprocal": fast_reciprocal}, [adam])
_split, _logarithm = bound.split, bound.logarithm


@inline
def log(value: Lanes) -> Lanes:
    exponent, unit = _split(value)
    return _logarithm(value * unit, exponent)


@inline
def fetch(array: Floats, row: int) -> None:
    """Start reading a row."""
    first = location(array, row * array.shape[1])
    for offset in range(0, 4 * array.shape[1], LINE):
        prefetch(first + offset)


@inline
def load_row(values: Floats, row: int, j: int) -> tuple[Lanes, Lanes]:
    """A row's means and variances from dimension j on. Past the last dimension, they are 0 and 1."""
    d = values.shape[1] // 2
    return load_first(values, 2 * d * row + j, d - j, 0.0), load_first(values, 2 * d * row + d + j, d - j, 1.0)


@inline
def load_query(queries: Floats, q: int, j: int) -> tuple[Lanes, Lanes, Lanes]:
    """The three parts of a row of `Work.queries`, from dimension j on."""
    at, padded = q * queries.shape[1] + j, queries.shape[1] // 3
    return vector.load(queries, at), vector.load(queries, at + padded), vector.load(queries, at + 2 * padded)


@inline
def add_to(array: Floats, at: int, lanes: Lanes) -> None:
    vector.store(array, at, vector.load(array, at) + lanes)


@inline
def transpose(source: Floats, starts: Ints, first: int, width: int, target: Floats) -> None:
    """target[j·LANES + i] = source[starts[i] + first + j], for j below `width`."""
    stage(source, starts, np.int64(first), np.int64(width), target, location(target, 0))  # type: ignore[arg-type]
