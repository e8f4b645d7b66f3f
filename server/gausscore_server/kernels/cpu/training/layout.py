"""The arrays that the training kernels share, and their Numba types.

One table holds the entities and then the relations, each row as its mean beside its variance. A step copies the rows
that it needs into arrays whose width D is d rounded up to whole vectors. The extra dimensions have zero means, and
variances that add the same to every score.
"""

from typing import NamedTuple

import numpy as np
from numba import boolean, float32, float64, int32, int64, types
from numpy.typing import NDArray

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.adam import adam
from gausscore_server.kernels.cpu import vector
from gausscore_server.kernels.cpu.lanes import fast_reciprocal
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, writes
from gausscore_server.kernels.trainable import Ids, Objective, Optimiser, Rates

ENTITY_PADDING, RELATION_PADDING = 0.25, 0.5
"""With these variances, an extra dimension adds 1 to the KL divergence's sum and 0 to the expected likelihood's."""

CHUNK = 128
"""The most queries in a task."""

POSITIVE, TOP, MASS, COUNT, ABOVE, LEVEL, SCORE_SUM, LOSS, KEPT = range(9)
"""A query's statistics: its answer's score, the highest score, the sum of its negatives' weights before normalisation,
their number, how many are above and level with the answer, the sum of their scores, its loss, and the sum of the
weights whose gradients were taken."""
STATISTICS = KEPT + 1


class Work(NamedTuple):
    """One step's arrays. A *use* is one place where the batch names a row, and is an index into `rows`.

    The uses are the Q anchors, the Q relations, the shared negatives, a spare one for partial sums, and then the listed
    entities. All but the last kind have a row of `gradients`. The gradient of a listed entity is computed from its
    weight when its row is updated.
    """

    rows: Ids  # (uses,)
    signs: Floats  # (Q,)
    variances: Floats  # (Q, 2·D); the anchor's and the relation's
    listed: Floats  # (Q, 1 + J, rounded up to whole vectors); scores, and later the loss's derivatives by their sums
    gradients: Floats  # (uses but the listed, 2·D); by the mean and by the variance
    statistics: NDArray[np.float64]  # (Q, STATISTICS)
    width: int  # 1 + J


class Block(NamedTuple):
    """One thread's copy of a block of entities, and the scores of a chunk of queries with them."""

    ids: Ids  # (block,)
    mean: Floats  # (block, D)
    variance: Floats  # (block, D)
    scores: Floats  # (block / LANES, CHUNK, LANES), flat


MATRIX = writes(float32, 2)
WORK = types.NamedTuple((writes(int32), writes(float32), MATRIX, MATRIX, MATRIX, writes(float64, 2), int64), Work)
BLOCK = types.NamedTuple((writes(int32), MATRIX, MATRIX, writes(float32)), Block)
OBJECTIVE = types.NamedTuple((int64, float64, float64, int64, boolean, float64, float64, float64), Objective)
OPTIMISER = types.NamedTuple((*[types.NamedUniTuple(float64, 3, Rates)] * 2, *[float64] * 5), Optimiser)

_primitives = {name: getattr(vector, name) for name in arithmetic.PRIMITIVES}
bound = arithmetic.bind(inline, _primitives | {"reciprocal": fast_reciprocal}, [adam])
