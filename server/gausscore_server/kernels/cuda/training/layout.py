"""The arrays that the training kernels share, and the arithmetic that they are bound to.

A *use* is one place where a batch names a row. The uses are the Q anchors, the Q relations, the shared negatives, and
then the listed entities. With D for d rounded up to whole quads:

    cells      (D/4, rows, 2, 4)   the entities and then the relations, as `tiles` reads a table
    rows       (uses,)             the row of each use, or NO_ID
    operands   (D/4, Q, 3, 4)      the queries, as `tiles` reads them
    gathered   (D/4, Q, 3, 4)      the queries for `derivatives`: the mean, the anchor's variance and the relation's
    gradients  (stored, 2, D)      by the mean and by the variance, for each use but the listed

Each kernel's first argument is the number of its first program, so that long work can be launched in parts.
No two programs of a kernel write to the same place, and every sum has a fixed order.
"""

from typing import Any

import triton.language as tl

from gausscore_server.kernels import adam as optimiser
from gausscore_server.kernels import arithmetic, trainable
from gausscore_server.kernels.cuda import tiles
from gausscore_server.kernels.cuda.jit import INTERPRETED, inline
from gausscore_server.kernels.cuda.tiles import divide

DoublePointer: Any = tl.pointer_type(tl.float64)
QUAD, KL, NO_ID = tl.constexpr(tiles.QUAD), tl.constexpr(arithmetic.KL), tl.constexpr(trainable.NO_ID)
ABSENT = tl.constexpr(float("-inf"))
"""The score of a negative that is NO_ID or the query's own answer."""


@inline
def reciprocal(value: tl.tensor) -> tl.tensor:
    return divide(1.0, value)


_bound = arithmetic.bind(
    inline,
    {name: getattr(tiles, name) for name in arithmetic.PRIMITIVES}
    | {name: tl.constexpr(getattr(arithmetic, name)) for name in ("KL", "REVERSE_KL", "LIKELIHOOD", "WASSERSTEIN")}
    | {"reciprocal": reciprocal, "Lanes": tl.tensor, "Any": tl.tensor},
    [optimiser.adam],
)
derivatives, adam = _bound.derivatives, _bound.adam


@inline
def cell(array: tl.tensor, height: tl.tensor, row: tl.tensor, j: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """The address of a row's dimension j in an array of shape (D/4, height, PARTS, 4). Its parts lie a quad apart."""
    return array + ((j // QUAD).to(tl.int64) * height + row) * (PARTS * QUAD) + j % QUAD


@inline
def load_word(at: tl.tensor) -> tl.tensor:
    """`tl.load` of a four-byte type, which leaves a tile's assignment to threads as it is."""
    if INTERPRETED:
        return tl.load(at)
    else:
        word = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [at.to(tl.int64)], tl.int32, True, 1)
        return word.to(at.dtype.element_ty, bitcast=True)


@inline
def query_tile(
    MIXED: tl.constexpr, SIZE: tl.constexpr, tile: tl.tensor, inner: tl.tensor, count: tl.tensor, sharing: tl.tensor
) -> tl.tuple:
    """A tile's queries: their groups of `sharing`, the queries, and which of them are real.

    A tile that is not MIXED lies in one group, and so reads each entity once for all its queries. The kernels mix
    groups in their careful tiles. Places past the end repeat the last query, so that loads need no masks.
    """
    if MIXED:
        queries, last = tile * SIZE + inner, count - 1
        group = tl.minimum(queries, last) // sharing
    else:
        group_tiles = (sharing + SIZE - 1) // SIZE
        group = tile // group_tiles
        queries = group * sharing + tile % group_tiles * SIZE + inner
        last = tl.minimum((group + 1) * sharing, count) - 1
    return group, tl.minimum(queries, last).to(tl.int64), queries <= last
