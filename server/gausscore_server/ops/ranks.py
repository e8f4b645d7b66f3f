"""From counts of better and tied candidates to ranks and metrics, under each tie policy."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.cpu.row_counts import average_over_orders
from gausscore_server.kernels.interface import Ints

Doubles = NDArray[np.float64]
MAX_KS = 100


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


def check_ks(ks: Collection[int]) -> list[int]:
    """The cut-offs of Hits@k, sorted, without repeats; 1, 3 and 10 if there are none."""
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

    def take(self, rows: Ints | slice) -> "RowValues":
        return self._replace(by_name={name: values[..., rows] for name, values in self.by_name.items()})

    def summarise(self) -> Metrics:
        sums: dict[str, Any] = {
            name: dict(zip(self.ks, values.sum(1).tolist(), strict=True)) if values.ndim > 1 else float(values.sum())
            for name, values in self.by_name.items()
        }
        return Metrics(self.ties, len(self.by_name["rank_sum"]), **sums)
