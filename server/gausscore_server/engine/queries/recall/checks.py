"""Checking a few real queries: the exact search, and then ever deeper approximate ones until they agree with it."""

from dataclasses import replace

import numpy as np
import xxhash

from gausscore_server.engine.queries.recall.calibration import DEPTHS, EXACT, Misses
from gausscore_server.engine.queries.search import Search, scan_for_best
from gausscore_server.engine.scheduling.cost import ONLINE_IDS
from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.steps import Steps


def sample(search: Search, places: Ints) -> Search | None:
    """A copy of the queries at these places, or of as many as have short enough lists and answers for one scan."""
    batch, exclude = search.batch.take(places), search.exclude
    sizes = search.k + (batch.known_lengths() if search.exclude_known else np.zeros(len(places), np.int64))
    if exclude is not None:
        sizes += exclude.offsets[places + 1] - exclude.offsets[places] if isinstance(exclude, Lists) else len(exclude)
    if not (count := int(sizes.cumsum().searchsorted(ONLINE_IDS, "right"))):
        return None
    if exclude is not None:  # a view would keep the whole request in memory
        own = exclude.select(places[:count]) if isinstance(exclude, Lists) else lists.repeated(exclude, count)
        exclude = Lists(own.offsets, own.ids.copy())
    return replace(search, batch=replace(batch.take(slice(count)), source=None), exclude=exclude, depth=None)


def check(search: Search, pace: Pace) -> Steps[tuple[Ints, Misses]]:
    """A code for each query of a `sample` that is the same whenever it is asked, and what each level misses."""
    count, codes = len(search.batch), _codes(search)
    search = search.resolved(slice(0, count))
    assert isinstance(search.exclude, Lists)
    exact = yield from scan_for_best(search, pace)
    misses, waiting = np.zeros((count, EXACT)), np.flatnonzero(exact.lengths())
    for level, depth in enumerate(DEPTHS):
        if not len(waiting):
            break
        yield
        some = replace(search, batch=search.batch.take(waiting), exclude=search.exclude.select(waiting), depth=depth)
        found, true = (yield from scan_for_best(some, pace)), exact.select(waiting)
        is_missed = ~np.isin(_answers(true), _answers(found))
        misses[waiting, level] = np.bincount(true.owners(), is_missed) / true.lengths()
        waiting = waiting[misses[waiting, level] > 0]  # a deeper search reads all that a shallower one does
    return codes, misses


def _answers(best: Lists) -> Ints:
    """Each (query, row) of some lists of packed keys, as one integer."""
    return lists.pairs(Lists(best.offsets, keys.unpack(best.ids)[1]))


def _codes(search: Search) -> Ints:
    given = [part for each in search.batch.given for part in (each if isinstance(each, Gaussians) else [each])]
    texts = (b"".join(part[q].tobytes() for part in given) for q in range(len(search.batch)))
    return np.array([xxhash.xxh3_64_intdigest(text) >> 1 for text in texts], np.int64)
