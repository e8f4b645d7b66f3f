"""A top-k search that ignores unknown and removed keys, for callers that lag behind a catalogue."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gausscore_server.engine.queries.search import Found, Search
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.ops import lists

TopK = Callable[[Ticket, Search, int], Awaitable[Found]]
_ID_BYTES, _QUERY_BYTES = 48, 64  # of the copies that leave some out


async def top_k_of_known(top_k: TopK, ticket: Ticket, search: Search, label_bytes: int) -> Found:
    """`top_k` of a search whose ids are unchecked. A query that names an unknown one has no answers."""
    given = [each.ids if isinstance(each, Lists) else each for each in (search.candidates, search.exclude)]
    count, listed = len(search.batch), sum(len(ids) for ids in given if ids is not None)
    gaussian_bytes = 8 * search.batch.model.dimension * sum(isinstance(each, tuple) for each in search.batch.given)
    ticket.reserve_working(_ID_BYTES * listed + (_QUERY_BYTES + gaussian_bytes) * count)
    known, places = await ticket.offload(partial(_without_unknown, search), 8 * (listed + count))
    scores, ids, lengths = await top_k(ticket, known, label_bytes)

    def with_empty_answers() -> Ints:
        all_lengths = np.zeros(count, np.int64)
        all_lengths[places] = lengths
        return all_lengths

    return scores, ids, await ticket.offload(with_empty_answers, 8 * count)


def _without_unknown(search: Search) -> tuple[Search, Ints]:
    """The search of the known queries with their known candidates and exclusions, and those queries' places."""
    batch, places = search.batch, np.flatnonzero(~search.batch.lacking())
    is_whole = len(places) == len(batch)

    def known(given: Lists | Ints | None) -> Lists | Ints | None:
        if not isinstance(given, Lists):
            return None if given is None else given[~batch.answers.lacks(given)]
        own = given if is_whole else given.select(places)
        return lists.keep(own, ~batch.answers.lacks(own.ids))

    candidates, exclude = known(search.candidates), known(search.exclude)
    return replace(
        search, batch=batch if is_whole else batch.take(places), candidates=candidates, exclude=exclude
    ), places
