"""`Scan.count_each` on a GPU: `scans.scan` scores a block of rows, and a second kernel counts it on the device."""

import triton.language as tl

from gausscore_server.kernels.arithmetic import WEIGHTED
from gausscore_server.kernels.cuda.jit import FloatPointer, IntPointer, Kernel, Tile

BLOCK_SCORES = 1 << 24
"""The most scores that lie on the device at a time."""
ANY_FORM, ROW = WEIGHTED, Tile(layers=1, queries=1, lanes=2048)
FEW = tl.constexpr(64)
"""The longest list that is compared with every score. Each of its thresholds takes a sum across the program."""


@Kernel
def count_each(
    scores: FloatPointer,
    count: tl.int32,
    spans: IntPointer,
    limits: FloatPointer,
    higher: IntPointer,
    equal: IntPointer,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Add (Q, count) scores to the counts that `thresholds.accumulate` finishes. A program takes part of one row.

    `spans` is (Q, 2): where each query's thresholds start and stop in `limits`.
    """
    parts = (count + LANES - 1) // LANES
    query, places = tl.program_id(0) // parts, tl.program_id(0) % parts * LANES + tl.arange(0, LANES)
    found = tl.load(scores + query.to(tl.int64) * count + places, mask=places < count, other=float("-inf"))
    start, stop = tl.load(spans + 2 * query), tl.load(spans + 2 * query + 1)
    if stop - start <= FEW:
        while start < stop:
            limit = tl.load(limits + start)
            votes = tl.sum((found > limit).to(tl.int32) + ((found == limit).to(tl.int32) << 16))
            tl.atomic_add(higher + start, votes & 0xFFFF, sem="relaxed")
            tl.atomic_add(equal + start, votes >> 16, mask=votes > 0xFFFF, sem="relaxed")
            start += 1
    else:
        at, left = tl.full(found.shape, 0, tl.int64) + start, stop - start
        while left > 1:
            at = tl.where(tl.load(limits + at + left // 2 - 1) > found, at + left // 2, at)
            left -= left // 2
        nearest = tl.load(limits + at)
        tl.atomic_add(higher + at, 1, mask=found > nearest, sem="relaxed")
        tl.atomic_add(equal + at, 1, mask=found == nearest, sem="relaxed")


VARIANTS = [(count_each, ANY_FORM, ROW)]
