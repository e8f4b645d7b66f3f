"""What a top-k call asks for, and the stages of answering it: cut it into parts, resolve their lists, and scan."""

from dataclasses import dataclass, replace

import numpy as np

from gausscore_server.engine.queries.scoring import score_lists
from gausscore_server.engine.scheduling.cost import ONLINE_IDS
from gausscore_server.kernels.cpu.packing import unpack_answers
from gausscore_server.kernels.interface import Floats, Ints, Lists
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import lists, scan
from gausscore_server.ops.steps import Steps, parts, pause

_FEW_EXCLUDED = 256  # a shared list up to this long is simply copied for each query
_SELECTED_AT_ONCE = 1 << 17  # answers, in one scan
_PART_QUERIES = 1 << 14

Found = tuple[Floats, Ints, Ints]
"""The answers' scores and ids, best first, one query's after another; and how many each query has."""


@dataclass(frozen=True, slots=True)
class Search:
    """A vector of queries. `candidates` and `exclude` are a list for each query, or one array for all."""

    batch: QueryBatch
    k: int
    candidates: Lists | Ints | None
    exclude: Lists | Ints | None
    exclude_known: bool
    allowed: Mask | None = None
    """If there is a filter, the rows that pass it."""
    depth: float | None = None
    """If the search may miss answers, how much it reads: see `Scan.nearby`."""

    def narrowed(self) -> "Search":
        """The same search, with its shared candidates sorted and distinct, and a long shared `exclude` taken out."""
        candidates, exclude = self.candidates, self.exclude
        if isinstance(candidates, np.ndarray):
            candidates = lists.distinct(candidates)
        if not (isinstance(exclude, np.ndarray) and self._takes_out_exclude()):
            return replace(self, candidates=candidates)
        if isinstance(candidates, np.ndarray):
            left = candidates[~lists.contains(lists.distinct(exclude), candidates)]
        else:
            left = np.delete(np.arange(self.batch.answers.count), exclude)
        return replace(self, candidates=left, exclude=None)

    def narrowing_bytes(self) -> int:
        """The most memory that `narrowed` takes."""
        ids = len(self.candidates) if isinstance(self.candidates, np.ndarray) else 0
        if isinstance(self.exclude, np.ndarray) and self._takes_out_exclude():
            ids += len(self.exclude) + self.batch.answers.count * (self.candidates is None)
        return 25 * ids

    def _takes_out_exclude(self) -> bool:
        """Whether listing the remaining candidates once costs less than copying the shared `exclude` for each query."""
        length = len(self.exclude) if isinstance(self.exclude, np.ndarray) else 0
        if length <= _FEW_EXCLUDED or isinstance(self.candidates, Lists):
            return False
        return self.candidates is not None or self.batch.answers.count <= length * len(self.batch)

    def parts(self, most_ids: int) -> tuple[list[slice], int]:
        """Runs of queries with at most `most_ids` listed ids and answers, or else one query; and the most in a run."""
        own = self.candidates if isinstance(self.candidates, Lists) else None
        sizes = self.batch.known_lengths() if self.exclude_known else np.zeros(len(self.batch), np.int64)
        for given in (self.exclude, own):
            if given is not None:
                sizes += given.lengths() if isinstance(given, Lists) else len(given)
        if own is None:  # else the answers are no more than the candidates, which have been counted
            sizes += self.k
        runs = lists.batches(sizes, most_ids, 1 if own is None and self.k > ONLINE_IDS else _PART_QUERIES)
        return runs, max((int(sizes[run].sum()) for run in runs), default=0)

    def resolved(self, run: slice) -> "Search":
        """A run of the queries, with either its own `candidates` or an `exclude` of table rows, sorted and distinct.

        The known answers and all else that must be left out have been taken out of the first, or added to the second.
        """
        batch = self.batch if run.stop - run.start == len(self.batch) else self.batch.take(run)
        excluded = batch.known() if self.exclude_known else Lists.empty(len(batch))
        if (exclude := self.exclude) is not None:
            own = exclude.take(run) if isinstance(exclude, Lists) else lists.repeated(exclude, len(batch))
            excluded = lists.union(excluded, own)
        if isinstance(self.candidates, Lists):
            own = lists.without(self.candidates.take(run), excluded)
            passing = lists.keep(own, self.allowed.holds(own.ids)) if self.allowed else own
            return Search(batch, self.k, passing, None, False)
        rows = excluded if batch.stride == 1 else Lists(excluded.offsets, excluded.ids * batch.stride)
        return Search(batch, self.k, self.candidates, rows, False, self.allowed, self.depth)

    def select(self, scores: Floats) -> Lists:
        """The packed keys of the best rows, from the scores of a resolved search's own candidates."""
        assert isinstance(self.candidates, Lists)
        rows = Lists(self.candidates.offsets, self.candidates.ids * self.batch.stride)
        return scan.best_of_lists(scores, rows, self.k)


def scan_for_best(search: Search, pace: Pace) -> Steps[Lists]:
    """The packed keys of the best rows of a resolved search whose queries share their candidates."""
    assert isinstance(search.exclude, Lists)
    assert not isinstance(search.candidates, Lists)
    batch, table, rows, found = search.batch, search.batch.table, search.batch.rows(search.candidates), []
    for part in parts(len(batch), min(scan.queries_per_scan(table), _SELECTED_AT_ONCE // search.k)):
        yield from pause(part)
        is_all = part.stop - part.start == len(batch)
        some, excluded = (batch, search.exclude) if is_all else (batch.take(part), search.exclude.take(part))
        opened = table.open(some.prepare(), pace, excluded)
        if search.depth and search.candidates is None:
            found.append((yield from scan.best_nearby(opened, search.k, search.depth, search.allowed)))
        else:
            found.append((yield from scan.best(opened, rows, search.k, search.allowed)))
    return lists.concatenate(found)


def search_in_steps(search: Search, most_ids: int) -> Steps[Lists]:
    """Every stage on the compute thread, for online calls, which have no shared lists and no long ones."""
    found = []
    for run in [slice(0, 1)] if len(search.batch) == 1 else search.parts(most_ids)[0]:
        yield from pause(run)
        part = search.resolved(run)
        if isinstance(part.candidates, Lists):
            found.append(part.select((yield from score_lists(part.batch, part.candidates, FULL_PACE))))
        else:
            found.append((yield from scan_for_best(part, FULL_PACE)))
    return lists.concatenate(found) if found else Lists.empty(0)


def unpack(best: Lists, stride: int) -> Found:
    scores, ids = np.empty(len(best.ids), np.float32), np.empty(len(best.ids), np.int64)
    unpack_answers(np.ascontiguousarray(best.ids), stride, scores.view(np.int32), ids)
    return scores, ids, best.lengths()
