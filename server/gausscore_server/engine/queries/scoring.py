"""Scores of given answers to a model's queries: small calls batch across callers, large ones run in slices."""

import math
from collections.abc import Awaitable
from typing import NamedTuple

import numpy as np

from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Floats, Ints, Lists
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import lists, scan
from gausscore_server.ops.gaussians import broadcast
from gausscore_server.ops.steps import Steps, pause


class _Pairs(NamedTuple):
    question: QueryBatch
    owners: Ints
    ids: Ints


async def score(ticket: Ticket, question: QueryBatch, ids: Ints, shape: tuple[int, ...] | None = None) -> Floats:
    """Queries, seen in `shape` if one is given, with the answers `ids`, broadcast together."""
    shape = question.shape if shape is None else shape
    full = broadcast(queries=shape, answers=ids.shape) if shape else ids.shape
    size = math.prod(full)
    if not size:
        return np.empty(full, np.float32)
    ticket.reserve_result(4 * size)
    slices = scan.pair_slices(question.table, len(question), size)
    if slices > 1 or size > scan.pairs_a_slice(question.table):
        rows = np.asarray(question.rows(ids))
        steps = scan.score_broadcast(question.table, lambda at: question.take(at).prepare(), shape, rows)
        scores = await ticket.run(steps)
    else:
        owners, answers = np.empty((2, *full), np.int64)[:, None]
        owners[...], answers[...] = np.arange(len(question)).reshape(shape), ids
        pairs = _Pairs(question, owners.ravel(), answers.ravel())
        scores = (await _score_online(ticket, pairs, slices)).reshape(full)
    ticket.meters.pairs.inc(size)
    return scores


async def score_candidates(ticket: Ticket, question: QueryBatch, candidates: Lists | Ints) -> tuple[Floats, Ints]:
    """The scores of each query's own list, or of one list for all, joined; and the lists' lengths."""
    if not isinstance(candidates, Lists):
        scores = await score(ticket, question, candidates[None], (len(question), 1))
        return scores.reshape(-1), np.full(len(question), len(candidates))
    ticket.reserve_result(4 * len(candidates.ids))
    if (slices := scan.pair_slices(question.table, len(question), len(candidates.ids))) > 1:
        scores = await ticket.run(score_lists(question, candidates))
    else:
        pairs = _Pairs(question, candidates.owners(), candidates.ids)
        scores = await _score_online(ticket, pairs, slices)
    ticket.meters.pairs.inc(len(scores))
    return scores, candidates.lengths()


def _score_online(ticket: Ticket, pairs: _Pairs, slices: float) -> Awaitable[Floats]:
    question = pairs.question
    is_brief = scan.is_brief(question.table, len(question), pairs=len(pairs.ids))
    return ticket.batch(_score_batch, pairs, (_score_batch, question.kind), slices, is_brief)


def score_lists(question: QueryBatch, candidates: Lists) -> Steps[Floats]:
    scores, table = np.empty(len(candidates.ids), np.float32), question.table
    for part in lists.batches(candidates.lengths(), scan.pairs_a_slice(table), scan.queries_a_slice(table)):
        yield from pause(part)
        chosen, at = candidates.take(part), slice(candidates.offsets[part.start], candidates.offsets[part.stop])
        scores[at] = yield from _score_pairs(_Pairs(question.take(part), chosen.owners(), chosen.ids))
    return scores


def _score_pairs(pairs: _Pairs) -> Steps[Floats]:
    question = pairs.question
    return scan.score_pairs(question.table, question.prepare(), pairs.owners, pairs.ids * question.stride)


def _score_batch(batch: list[_Pairs]) -> Steps[list[Floats]]:
    questions, owners, ids = zip(*batch, strict=True)
    if len(batch) == 1:
        return [(yield from _score_pairs(_Pairs(QueryBatch.join(questions), owners[0], ids[0])))]
    sizes, counts = np.array([len(each) for each in ids]), np.array([len(each) for each in questions])
    joined = np.concatenate(owners) + (counts.cumsum() - counts).repeat(sizes)
    scores = yield from _score_pairs(_Pairs(QueryBatch.join(questions), joined, np.concatenate(ids)))
    return [scores[stop - size : stop] for size, stop in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)]
