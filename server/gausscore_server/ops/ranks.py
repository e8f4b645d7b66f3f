"""From counts of better and tied candidates to ranks and metrics, under each tie policy."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba import float64, int64
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import kernel, reads, writes

Doubles = NDArray[np.float64]
MAX_KS = 100


class RankCounts(NamedTuple):
    """Where each row's best positive stands; every field is (n,)."""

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


def check_ks(ks: Iterable[int]) -> list[int]:
    """The cut-offs of Hits@k, sorted, without repeats; 1, 3 and 10 if there are none."""
    ks = sorted(set(ks)) or [1, 3, 10]
    if ks[0] < 1:
        raise InvalidArgument(f"ks has {ks[0]}; each k must be 1 or more", "ks")
    if len(ks) > MAX_KS:
        raise InvalidArgument(f"ks has {len(ks)} values; the limit is {MAX_KS}", "ks")
    return ks


def ranks(standings: RankCounts, ties: str) -> Doubles:
    """Each row's rank. Under "expected" it is the mean over tie orders, which is the realistic rank."""
    divisor = {"optimistic": np.inf, "pessimistic": 1.0}.get(ties, standings.sharing + 1.0)
    return np.asarray(1 + standings.above + standings.level / divisor, np.float64)


@kernel(reads(int64), reads(int64), reads(int64), reads(int64), writes(float64, 2))
def _average_over_orders(above: Ints, level: Ints, sharing: Ints, ks: Ints, values: Doubles) -> None:
    """Redo the reciprocal rank and the hits of the rows with ties, as means over all orders of the tied."""
    for row in range(len(above)):
        if level[row]:
            values[1:, row] = 0.0
            waiting, k = 1.0, 0  # the chance that no positive has come yet; the first cut-off not passed
            for place in range(level[row] + 1):
                rank = above[row] + place + 1
                while k < len(ks) and ks[k] < rank:
                    values[2 + k, row] = 1 - waiting
                    k += 1
                chance = waiting * sharing[row] / (level[row] + sharing[row] - place)
                values[1, row] += chance / rank
                waiting -= chance
            values[2 + k :, row] = 1.0


def row_values(standings: RankCounts, ties: str, ks: list[int]) -> Doubles:
    """(2 + len(ks), n): each row's rank, its reciprocal rank, and its hit at each k. Metrics are their means."""
    rank, cutoffs = ranks(standings, ties), np.array(ks, np.int64)
    values = np.vstack([rank, 1 / rank, rank <= cutoffs[:, None]])
    if ties == "expected":
        above, level, sharing = map(np.ascontiguousarray, standings[:3])
        _average_over_orders(above, level, sharing, cutoffs, values)
    return values


def summarise(standings: RankCounts, values: Doubles, ties: str, ks: list[int]) -> Metrics:
    """The metrics of rows with these `row_values`."""
    rank_sum, reciprocal_sum, *hit_sums = values.sum(1).tolist()
    chance = float(((standings.candidates + 1) / (standings.positives + 1)).sum())
    return Metrics(ties, values.shape[1], rank_sum, reciprocal_sum, chance, dict(zip(ks, hit_sums, strict=True)))
