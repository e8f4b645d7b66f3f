"""The CPU's kernel that gathers, prepares and scores in one pass, so that prepared queries never leave the cache."""

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.cpu.memory import claim, stack
from gausscore_server.kernels.cpu.preparing import (
    EXTENT,
    RECIPE,
    SOURCE,
    Source,
    across_lanes,
    group_size,
    no_totals,
    prepare_query,
)
from gausscore_server.kernels.cpu.scans import IDS, MATRIX, score_run
from gausscore_server.kernels.cpu.tiles import fetch_row
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import QUERIES, Floats, Ints, Queries, Recipe
from gausscore_server.kernels.jit import kernel, writes

_BLOCK = 512  # the most pairs that are scored at a time
_QUERIES_AHEAD = 8  # how many queries early a query's rows are prefetched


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
    """As `scans.score_pairs`, a block of pairs at a time. Each thread has `held`, for the LANES queries of a block.

    A block's queries share the smallest of their group sizes. While they are prepared, its rows are prefetched.
    """
    slots, d = stack(np.int64, _BLOCK), mean.shape[1]
    while True:
        place = claim(counter, run)
        if place >= len(ids):
            return
        stop = min(place + run, len(ids))
        while place < stop:
            end, count, totals = place, 0, no_totals()
            while end < min(place + _BLOCK, stop):
                if end == place or owners[end] != owners[end - 1]:
                    if count == LANES:
                        break
                    later = min(owners[end] + _QUERIES_AHEAD, len(first[2]) - 1)
                    fetch_row(first, first[2][later] * d, d)
                    fetch_row(second, second[2][later] * d, d)
                    fetch_row((mean, variance), ids[end] * d, d)
                    totals = prepare_query(recipe, extent, (first, second), owners[end], held, count, totals)
                    count += 1
                slots[end - place] = count - 1
                end += 1
            _, terms, lowest, highest = across_lanes(totals)
            for slot in range(count):
                held.group[slot] = group_size(recipe.form, terms, lowest, highest)
            ahead = end if end - place == count else len(ids)  # only the rows of lists are left to prefetch
            score_run(held, (mean, variance), slots[: end - place], ids[place:ahead], scores[place:])
            place = end
