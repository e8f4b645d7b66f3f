"""The CPU's kernels for clusters, which score the codes of the centres, and screen the slots of chosen clusters."""

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.cpu.memory import claim, stack
from gausscore_server.kernels.cpu.products import BLOCK, block_at, multiply
from gausscore_server.kernels.cpu.reductions import REDUCTION, Reduction
from gausscore_server.kernels.cpu.scans import IDS, MATRIX, WORDS
from gausscore_server.kernels.cpu.screen import OPERANDS, Operands, empty_lists, score_bound, screen_slots
from gausscore_server.kernels.cpu.vector import LANES, load, store
from gausscore_server.kernels.interface import QUERIES, Floats, Ints, Queries
from gausscore_server.kernels.jit import kernel, writes
from gausscore_server.kernels.masks import Words
from gausscore_server.kernels.screen import LOWER, UPPER

_RUN = 32  # clusters that a thread claims at a time
_DOTS = BLOCK * LANES


@kernel(OPERANDS, IDS, writes(float32, 2))
def estimate_scores(operands: Operands, which: Ints, scores: Floats) -> None:
    """The middle of the bounds on the scores of the queries `which` with every slot, whose head is all its codes."""
    codes, dots = operands.head, stack(np.float32, _DOTS)
    for block in range(0, len(which), BLOCK):
        for tile in range(len(codes)):
            multiply(codes, tile, operands.head_weights, block_at(which, block), BLOCK, dots, np.bool_(False))
            for i, q in enumerate(which[block : block + BLOCK]):
                lower = score_bound(operands, tile, q, load(dots, i * LANES), LOWER)
                upper = score_bound(operands, tile, q, load(dots, i * LANES), UPPER)
                store(scores, (block + i) * scores.shape[1] + tile * LANES, (lower + upper) * 0.5)


@kernel(QUERIES, MATRIX, MATRIX, OPERANDS, WORDS, IDS, IDS, IDS, REDUCTION, writes(int64), *[writes(int64, 2)] * 2)
def read_clusters(
    queries: Queries,
    mean: Floats,
    variance: Floats,
    operands: Operands,
    allowed: Words,
    starts: Ints,
    offsets: Ints,
    readers: Ints,
    reduction: Reduction,
    counter: Ints,
    tally: Ints,
    lists: Ints,
) -> int:
    """Reduce the tiles from `starts[c]` to `starts[c + 1]` for the queries `readers[offsets[c]:offsets[c + 1]]`.

    Returns how many pairs it scored.
    """
    table, count, scored = (mean, variance), len(starts) - 1, 0
    while True:
        begin = claim(counter, _RUN)
        if begin >= count:
            break
        for c in range(begin, min(begin + _RUN, count)):
            if offsets[c] < offsets[c + 1]:
                which, first, stop = readers[offsets[c] : offsets[c + 1]], starts[c] * LANES, starts[c + 1] * LANES
                scored += screen_slots(queries, which, table, operands, allowed, first, stop, reduction, tally, lists)
    return scored + empty_lists(queries, table, reduction, tally, lists)
