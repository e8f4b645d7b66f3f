"""The CPU's kernel for clusters: the screen, over each cluster's slots, for the queries that read that cluster."""

from numba import int64

from gausscore_server.kernels.cpu.memory import claim
from gausscore_server.kernels.cpu.reductions import REDUCTION, Reduction
from gausscore_server.kernels.cpu.scans import IDS, MATRIX, WORDS
from gausscore_server.kernels.cpu.screen import OPERANDS, Operands, empty_lists, screen_slots
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import QUERIES, Floats, Ints, Queries
from gausscore_server.kernels.jit import kernel, writes
from gausscore_server.kernels.masks import Words

_RUN = 32  # clusters that a thread claims at a time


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
    """Reduce the tiles from `starts[c]` to `starts[c + 1]` for the queries `readers[offsets[c]:offsets[c + 1]]`."""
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
