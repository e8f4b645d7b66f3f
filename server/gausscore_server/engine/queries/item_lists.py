"""What an evaluation of items asks for, and how its lists are checked and reduced to the items that count."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.interface import Ints, Lists, Rows
from gausscore_server.kernels.masks import Mask
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.ranks import GRADE_RULE, MAX_GRADE, Doubles

MAX_RELEVANT = 1 << 19
"""For one query. Every slice of its scan returns two counts for each."""
_RUN_IDS = 1 << 17  # in the lists of a run of several queries


class Candidates(NamedTuple):
    """The items that every query ranks, apart from those that it excludes on its own."""

    rows: Rows
    mask: Mask | None
    """The same items; None if they are all of the table's rows."""
    excluded: Mask | None
    """The items that all queries exclude."""


class Run(NamedTuple):
    """Some consecutive queries. `batch` and the lists have only those that are ranked."""

    queries: slice
    ranked: Ints
    """The places, within `queries`, of those that have a relevant item among their candidates."""
    candidates: Ints
    """How many candidates each of `queries` has."""
    batch: QueryBatch
    relevant: Lists
    grades: Doubles
    excluded: Lists
    """The distinct candidates that each query leaves out."""
    skipped_positives: int


@dataclass(frozen=True)
class ItemEvaluation:
    """A vector of queries. `exclude` is a list for each, or one array for all. Unknown ids are skipped."""

    batch: QueryBatch
    relevant: Lists
    grades: Array | None
    """One for each relevant id."""
    exclude: Lists | Ints | None
    ks: list[int]
    ties: str
    per_row: bool
    allowed: Mask | None = None

    def candidate_bytes(self) -> int:
        """The most memory that `candidates` takes."""
        count, shared = self.batch.answers.count, self.exclude if isinstance(self.exclude, np.ndarray) else None
        if shared is None and self.allowed is None and self.batch.table.present is None:
            return 0
        return 8 * (self.allowed.size if self.allowed else count) + count + (0 if shared is None else 18 * len(shared))

    def candidates(self) -> Candidates:
        mask, present, count, excluded = self.allowed, self.batch.table.present, self.batch.answers.count, None
        if present:
            mask = mask & present if mask else present
        if isinstance(self.exclude, np.ndarray):
            ids = self.exclude[~self.batch.answers.lacks(self.exclude)]
            excluded = Mask.filled(count, False).assign(ids, True)
            mask = (mask or Mask.filled(count, True)).assign(ids, False)
        return Candidates(mask.among(range(count)) if mask else range(count), mask, excluded)

    def runs(self, most_queries: int) -> tuple[list[slice], int, int]:
        """Runs of queries whose lists are short together; and the most relevant, and excluded, ids in a run."""
        lengths = self.relevant.lengths()
        if lengths.max(initial=0) > MAX_RELEVANT:
            query = int(lengths.argmax())
            problem = f"relevant[{query}] has {lengths[query]:,} items; the limit is {MAX_RELEVANT:,} for a query"
            raise InvalidArgument(problem, "relevant", (query,))
        excluded = self.exclude.lengths() if isinstance(self.exclude, Lists) else np.zeros_like(lengths)
        runs = lists.batches(lengths + excluded, _RUN_IDS, most_queries)
        starts = np.array([run.start for run in runs], np.int64)
        most = [int(np.add.reduceat(each, starts).max(initial=0)) for each in (lengths, excluded)]
        return runs, most[0], most[1]

    def resolve(self, queries: slice, candidates: Candidates) -> Run:
        """Check a run's lists, and drop from them what is no candidate."""
        items, listed, count = self.batch.answers, self.relevant.take(queries), queries.stop - queries.start
        owners, grades, is_known = listed.owners(), self._grades(queries), ~items.lacks(listed.ids)
        self._refuse_repeats(queries, np.flatnonzero(is_known), lists.pairs(listed)[is_known])
        excluded = self._own_exclusions(queries)
        kept = np.flatnonzero(is_known & (grades > 0))
        ids = listed.ids[kept]
        clashes = candidates.excluded.holds(ids) if candidates.excluded else excluded.holds(owners[kept], ids)
        if clashes.any():
            advice = "which is in exclude too, so it could never be found; take it out of one of the two"
            raise self._error(queries, int(kept[clashes.argmax()]), advice)
        if candidates.mask:
            kept, excluded = kept[candidates.mask.holds(ids)], lists.keep(excluded, candidates.mask.holds(excluded.ids))
        if isinstance(keys := self.batch.given[0], np.ndarray):
            kept = kept[~items.lacks(keys[queries])[owners[kept]]]
        lengths = np.bincount(owners[kept], minlength=count)
        ranked = np.flatnonzero(lengths)
        return Run(
            queries=queries,
            ranked=ranked,
            candidates=len(candidates.rows) - excluded.lengths(),
            batch=self.batch.take(ranked + queries.start),
            relevant=lists.from_lengths(lengths[ranked], listed.ids[kept]),
            grades=grades[kept],
            excluded=excluded.select(ranked),
            skipped_positives=int(np.count_nonzero(grades)) - len(kept),
        )

    def _grades(self, queries: slice) -> Doubles:
        start, stop = self.relevant.offsets[[queries.start, queries.stop]]
        if self.grades is None:
            return np.ones(stop - start)
        grades = self.grades[start:stop].astype(np.float64)
        if (is_bad := ~((grades >= 0) & (grades <= MAX_GRADE))).any():
            raise self._error(queries, int(is_bad.argmax()), f"whose grade is {grades[is_bad][0]:g}; {GRADE_RULE}")
        return grades

    def _refuse_repeats(self, queries: slice, places: Ints, pairs: Ints) -> None:
        ordered = np.sort(pairs)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            second = int(places[pairs == repeated[0]][1])
            raise self._error(queries, second, "which that list already has; name each relevant item once")

    def _own_exclusions(self, queries: slice) -> Lists:
        """Each query's own list, sorted, without repeats and without the ids that the model lacks."""
        if not isinstance(self.exclude, Lists):
            return Lists.empty(queries.stop - queries.start)
        own = self.exclude.take(queries)
        return lists.union(lists.keep(own, ~self.batch.answers.lacks(own.ids)))

    def _error(self, queries: slice, place: int, problem: str) -> InvalidArgument:
        """An error about the relevant item at a place among those of a run."""
        offsets, items = self.relevant.offsets, self.batch.answers
        place += int(offsets[queries.start])
        query, ids = int(offsets.searchsorted(place, "right")) - 1, self.relevant.ids[place : place + 1]
        shown = "an unknown item" if items.lacks(ids)[0] else quote(items.names(ids)[0]) if items.labels else ids[0]
        index = query, place - int(offsets[query])
        return InvalidArgument(f"relevant[{query}, {index[1]}] is {shown}, {problem}", "relevant", index)
