"""The best answers to a model's queries: small calls share one pass over the table, large ones run in slices."""

import asyncio
import itertools
from dataclasses import dataclass, replace

import numpy as np

from gausscore_server.engine.queries.scoring import score_lists
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Floats, Ints, Lists
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import lists, scan
from gausscore_server.ops.steps import Steps, pause

_ONLINE_QUERIES = 64
_ONLINE_SLICES = 64  # more would use up the online queue, and hold up the lone queries behind it
_SMALL = 1 << 16  # ids in the lists of an online call, or in the results of a slice
_FEW = 256
_EXCLUDED_AT_ONCE = 1 << 19
_ANSWER_BYTES = 20  # a key, an id and a score
_ANSWER_PAIRS = 4  # selecting an answer costs as much as scoring this many pairs

Found = tuple[Floats, Ints, Ints]
"""The answers' scores and ids, best first, one query's after another; and how many each query has."""


@dataclass(frozen=True, slots=True)
class Search:
    """A vector of queries. `candidates` and `exclude` are a list for each query, or one array for all."""

    question: QueryBatch
    k: int
    candidates: Lists | Ints | None
    exclude: Lists | Ints | None
    exclude_known: bool


async def top_k(ticket: Ticket, search: Search, label_bytes: int) -> Found:
    question, candidates, count = search.question, search.candidates, len(search.question)
    if isinstance(candidates, Lists):
        rows, pairs, slices = 0, len(candidates.ids), scan.pair_slices(question.table, count, len(candidates.ids))
    else:
        rows = question.answers.count if candidates is None else len(candidates)
        pairs, slices = count * rows, scan.scan_slices(question.table, count, rows)
    if search.k > question.answers.count:
        search = replace(search, k=question.answers.count)
    answers = min(count * search.k, pairs)
    ticket.reserve_result(answers * (_ANSWER_BYTES + label_bytes))
    listed = _size(candidates, count) + _size(search.exclude, count)
    is_online = count == 1 or (count <= _ONLINE_QUERIES and slices <= _ONLINE_SLICES)
    if is_online and max(listed, answers) <= _SMALL:
        key = (_search_batch, question.kind, candidates is None, search.exclude_known, (search.k // 64).bit_length())
        sorted_known = int(question.known_lengths().sum()) if listed and search.exclude_known else 0
        is_brief = scan.is_brief(question.table, count, rows, listed + sorted_known + _ANSWER_PAIRS * answers)
        found = await ticket.batch(_search_batch, search, key, slices, is_brief)
    else:
        found = await asyncio.to_thread(_unpack, await ticket.run(_search(search)), question.stride)
    ticket.meters.pairs.inc(pairs)
    return found


def _unpack(best: Lists, stride: int) -> Found:
    scores, rows = keys.unpack(best.ids)
    return scores, rows // stride, best.lengths()


def _each(given: Lists | Ints | None, count: int) -> Lists:
    if given is None:
        return Lists.empty(count)
    return given if isinstance(given, Lists) else lists.repeated(given, count)


def _size(given: Lists | Ints | None, count: int) -> int:
    """How many ids `_each` would give."""
    if given is None:
        return 0
    return len(given.ids) if isinstance(given, Lists) else count * len(given)


def _search_batch(batch: list[Search]) -> Steps[list[Found]]:
    """One search for the largest k, cut back to each caller's."""
    counts = [len(each.question) for each in batch]

    def join(given: list[Lists | Ints | None]) -> Lists | None:
        return None if all(each is None for each in given) else lists.concatenate(list(map(_each, given, counts)))

    question, k = QueryBatch.join([each.question for each in batch]), max(each.k for each in batch)
    candidates, exclude = join([each.candidates for each in batch]), join([each.exclude for each in batch])
    best = yield from _search(Search(question, k, candidates, exclude, batch[0].exclude_known))
    if len(batch) == 1:
        return [_unpack(best, question.stride)]
    best = lists.first(best, np.repeat([each.k for each in batch], counts))
    (scores, ids, lengths), offsets = _unpack(best, question.stride), best.offsets.tolist()
    return [
        (scores[offsets[first] : offsets[stop]], ids[offsets[first] : offsets[stop]], lengths[first:stop])
        for first, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))
    ]


def _search(search: Search) -> Steps[Lists]:
    """The keys of the best rows."""
    question, candidates, table = search.question, search.candidates, search.question.table
    shared, exclude = _narrow(search)
    found = []
    for part in _parts(search, exclude):
        yield from pause(part)
        some = question if part.stop - part.start == len(question) else question.take(part)
        excluded = some.known() if search.exclude_known else Lists.empty(len(some))
        if exclude is not None:
            own = exclude.take(part) if isinstance(exclude, Lists) else lists.repeated(exclude, len(some))
            excluded = lists.union(excluded, own)
        if isinstance(candidates, Lists):
            left = lists.without(candidates.take(part), excluded)
            scores = yield from score_lists(some, left)
            found.append(scan.best_of_lists(scores, Lists(left.offsets, left.ids * some.stride), search.k))
        else:
            excluded = Lists(excluded.offsets, excluded.ids * some.stride)
            found.append((yield from scan.best(table, some.prepare(), some.rows(shared), search.k, excluded)))
    return lists.concatenate(found) if found else Lists.empty(0)


def _narrow(search: Search) -> tuple[Ints | None, Lists | Ints | None]:
    """The sorted candidates that all queries share, if they do, and what is still to be excluded.

    One long list for all queries is taken out of the candidates, unless those are more than its copies would be.
    """
    candidates, exclude, count = search.candidates, search.exclude, search.question.answers.count
    shared = lists.distinct(candidates) if isinstance(candidates, np.ndarray) else None
    if isinstance(exclude, np.ndarray) and len(exclude) > _FEW:
        if shared is not None:
            return shared[~lists.contains(lists.distinct(exclude), shared)], None
        if candidates is None and count <= len(exclude) * len(search.question):
            return np.delete(np.arange(count), exclude), None
    return shared, exclude


def _parts(search: Search, exclude: Lists | Ints | None) -> list[slice]:
    """Runs of queries whose lists and results are small enough to handle at once."""
    question = search.question
    if len(question) == 1:
        return [slice(0, 1)]
    sizes = question.known_lengths() if search.exclude_known else np.zeros(len(question), np.int64)
    for given in (exclude, search.candidates if isinstance(search.candidates, Lists) else None):
        if given is not None:  # these are sorted, and so cost more than known answers
            sizes = sizes + 8 * (given.lengths() if isinstance(given, Lists) else len(given))
    return lists.batches(sizes, _EXCLUDED_AT_ONCE, max(1, min(question.table.slice_queries, 2 * _SMALL // search.k)))
