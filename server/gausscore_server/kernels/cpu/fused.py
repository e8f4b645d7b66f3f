"""The CPU's kernel that gathers, prepares and scores in one pass, so that prepared queries never leave the cache."""

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.cpu.memory import claim, stack
from gausscore_server.kernels.cpu.preparing import EXTENT, RECIPE, SOURCE, Source, prepare_query
from gausscore_server.kernels.cpu.scans import IDS, MATRIX, score_run
from gausscore_server.kernels.cpu.tiles import fetch_row
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import QUERIES, Floats, Ints, Queries, Recipe
from gausscore_server.kernels.jit import kernel, writes

_BLOCK, _QUERIES_AHEAD = 512, 8


@kernel(RECIPE, EXTENT, SOURCE, SOURCE, MATRIX, MATRIX, IDS, IDS, writes(float32), writes(int64), int64, QUERIES)
def prepare_and_score(
    recipe: Recipe,
    extent: Floats,
    first: Source,
    second: Source,
    mean: Floats,
    variance: Floats,
    owners: Ints,
    ids: Ints,
    scores: Floats,
    counter: Ints,
    run: int,
    held: Queries,
) -> None:
    """As `scans.score_pairs`, for queries that it prepares as it meets them. Each thread has LANES `held` at a time."""
    slots, d = stack(np.int64, _BLOCK), mean.shape[1]
    while True:
        place = claim(counter, run)
        if place >= len(ids):
            return
        stop = min(place + run, len(ids))
        while place < stop:
            end, count = place, 0
            while end < min(place + _BLOCK, stop):
                if end == place or owners[end] != owners[end - 1]:
                    if count == LANES:
                        break
                    later = min(owners[end] + _QUERIES_AHEAD, len(first[2]) - 1)
                    fetch_row(first, first[2][later] * d, d)
                    fetch_row(second, second[2][later] * d, d)
                    prepare_query(recipe, extent, first, second, owners[end], held, count)
                    count += 1
                slots[end - place] = count - 1
                end += 1
            score_run(held, (mean, variance), slots[: end - place], ids[place:], scores[place:])
            place = end
