"""From counts of better and tied candidates to ranks and metrics, under each tie policy."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.cpu.list_values import AT_K, POLICIES, list_values
from gausscore_server.kernels.cpu.row_counts import average_over_orders
from gausscore_server.kernels.interface import Ints

Doubles = NDArray[np.float64]
MAX_KS = 100
MAX_GRADE = 1e30
GRADE_RULE = f"a grade must be from 0 to {MAX_GRADE:g}"
_PER_ROW = {
    "reciprocal_rank_sum": "mrr",
    "average_precision_sum": "map",
    "hit_sums": "hits",
    "recall_sums": "recall",
    "precision_sums": "precision",
    "ndcg_sums": "ndcg",
    "reciprocal_rank_sums": "mrr",
}


class RankCounts(NamedTuple):
    """The counts that decide the rank of each row's best positive. Every field has shape (n,)."""

    above: Ints  # negatives with a higher score, g
    level: Ints  # negatives with the same score, e
    sharing: Ints  # positives with that score, p
    positives: Ints
    candidates: Ints  # positives and negatives

    @staticmethod
    def of_targets(above: Ints, level: Ints, candidates: Ints) -> "RankCounts":
        """Rows with one positive each."""
        return RankCounts(above, level, np.ones_like(above), np.ones_like(above), candidates)

    def take(self, which: Ints) -> "RankCounts":
        return RankCounts(*(field[which] for field in self))


class ListCounts(NamedTuple):
    """The counts that decide the rank of every positive, for rows that have at least one.

    Row i has the positives from `offsets[i]` to `offsets[i + 1]`, sorted by score and then by grade, highest first.
    """

    offsets: Ints
    above: Ints  # candidates with a higher score, other positives included
    level: Ints  # candidates with the same score, this positive included
    grades: Doubles

    @staticmethod
    def of_single(counts: RankCounts) -> "ListCounts":
        """Rows with one positive each, whose grade then makes no difference."""
        return ListCounts(np.arange(len(counts.above) + 1), counts.above, counts.level + 1, np.ones(len(counts.above)))

    def best(self, candidates: Ints) -> RankCounts:
        """The counts of each row's best positive."""
        first, positives = self.offsets[:-1], np.diff(self.offsets)
        sharing = np.add.reduceat(self.above == self.above[first].repeat(positives), first, dtype=np.int64)
        return RankCounts(self.above[first], self.level[first] - sharing, sharing, positives, candidates)


def check_ks(ks: Collection[int]) -> list[int]:
    """The cut-offs of the metrics at k, sorted, without repeats; 1, 3 and 10 if there are none."""
    if len(ks) > MAX_KS**2 or len(set(ks)) > MAX_KS:  # making a set of a huge list would hold the GIL
        raise InvalidArgument(f"ks has {len(ks)} values; the limit is {MAX_KS}", "ks")
    if min(ks, default=1) < 1:
        raise InvalidArgument(f"ks has {min(ks)}; each k must be 1 or more", "ks")
    return sorted(set(ks)) or [1, 3, 10]


def ranks(counts: RankCounts, ties: str) -> Doubles:
    """Each row's rank. Under "expected" it is the mean over tie orders, which is the realistic rank."""
    divisor = {"optimistic": np.inf, "pessimistic": 1.0}.get(ties, counts.sharing + 1.0)
    return np.asarray(1 + counts.above + counts.level / divisor, np.float64)


class RowValues(NamedTuple):
    """What each row adds to the sums of a `Metrics`, by the name of that sum: (n,), or (len(ks), n) for one a k."""

    ties: str
    ks: list[int]
    by_name: dict[str, Doubles]

    @staticmethod
    def of(counts: RankCounts, ties: str, ks: list[int]) -> "RowValues":
        rank, cutoffs = ranks(counts, ties), np.array(ks, np.int64)
        reciprocal, hits = 1 / rank, (rank <= cutoffs[:, None]).astype(np.float64)
        if ties == "expected":
            above, level, sharing = map(np.ascontiguousarray, (counts.above, counts.level, counts.sharing))
            average_over_orders(above, level, sharing, cutoffs, reciprocal, hits)
        chance = (counts.candidates + 1) / (counts.positives + 1)
        named = {"rank_sum": rank, "reciprocal_rank_sum": reciprocal, "chance_rank_sum": chance, "hit_sums": hits}
        return RowValues(ties, ks, named)

    def with_lists(self, counts: ListCounts) -> "RowValues":
        """The same rows, with the metrics that look at all their positives. It reorders `counts.grades`."""
        rows = len(counts.offsets) - 1
        at_k, average = np.empty((len(AT_K), len(self.ks), rows)), np.empty(rows)
        list_values(POLICIES.index(self.ties), *counts, np.array(self.ks, np.int64), at_k, average)
        named = {**self.by_name, **dict(zip(AT_K, at_k, strict=True)), "average_precision_sum": average}
        return RowValues(self.ties, self.ks, named)

    def take(self, rows: Ints | slice) -> "RowValues":
        return self._replace(by_name={name: values[..., rows] for name, values in self.by_name.items()})

    def summarise(self) -> Metrics:
        sums: dict[str, Any] = {
            name: dict(zip(self.ks, values.sum(1).tolist(), strict=True)) if values.ndim > 1 else float(values.sum())
            for name, values in self.by_name.items()
        }
        return Metrics(self.ties, len(self.by_name["rank_sum"]), **sums)


class RowResults:
    """What `per_row` gives a caller, filled in as rows are ranked. A row without a positive has NaN for each value."""

    def __init__(self, count: int, ks: list[int], with_metrics: bool) -> None:
        self.ranks, self.candidates = np.empty(count), np.empty(count, np.int64)
        self._places = self._places_of(ks) if with_metrics else {}
        self._metrics = np.empty((len(self._places), count))

    @staticmethod
    def row_bytes(ks: list[int], with_metrics: bool) -> int:
        return 16 + 8 * len(RowResults._places_of(ks)) * with_metrics

    @staticmethod
    def _places_of(ks: list[int]) -> dict[str, tuple[str, int | slice]]:
        """Each metric's name in `Metrics.per_row`, with the sum and the index of its values in `RowValues`."""
        whole = {shown: (name, slice(None)) for name, shown in _PER_ROW.items() if name.endswith("_sum")}
        at_k = [(name, shown) for name, shown in _PER_ROW.items() if name.endswith("_sums")]
        return {**whole, **{f"{shown}@{k}": (name, i) for name, shown in at_k for i, k in enumerate(ks)}}

    def record(self, rows: slice, ranked: Ints, values: RowValues, candidates: Ints) -> None:
        """`ranked` are the places among `rows` of those that `values` describe."""
        self.ranks[rows], self._metrics[:, rows], self.candidates[rows] = np.nan, np.nan, candidates
        self.ranks[rows][ranked] = values.by_name["rank_sum"]
        for target, (name, index) in zip(self._metrics, self._places.values(), strict=True):
            target[rows][ranked] = values.by_name[name][index]

    def added_to(self, metrics: Metrics) -> Metrics:
        per_row = dict(zip(self._places, self._metrics, strict=True)) or None
        return replace(metrics, ranks=self.ranks, candidates=self.candidates, per_row=per_row)
