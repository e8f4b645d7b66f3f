"""From the answers that checked queries missed at each depth, to the depth that reaches a recall."""

import math

import numpy as np
from numpy.typing import NDArray

DEPTHS = [3 * 1.25**level for level in range(18)]
"""The depths that a search may use. A *level* is a place in this list, and the level after the last is exact."""
EXACT = len(DEPTHS)
WINDOW = 2048
"""How many of the latest checked queries count."""
_ERRORS = 2.0  # standard errors of margin
_SHIFT_ERRORS = 3.0  # standard errors by which the latest queries must be worse, for the older ones to be dropped
_LEAST_DEPTH = 2.4  # times ln(1 / the share that may be missed): what unfamiliar queries need before any check

Misses = NDArray[np.float64]
"""The share of each query's true answers that each level misses, shape (n, EXACT)."""


def _usual_miss(k: int) -> float:
    """About what share of its answers a query misses, if it misses any."""
    return max(1 / k, 0.3)


def can_be_shown(recall: float, k: int) -> bool:
    """Whether a full window without a single miss would be enough evidence for this recall."""
    return 3 * _usual_miss(k) / WINDOW <= 1 - recall


class Calibration:
    """What the checks say about one kind of search, for about k answers, on one table."""

    def __init__(self, k: int) -> None:
        self._usual_miss = _usual_miss(k)
        self._codes, self._misses = np.empty(0, np.int64), np.empty((0, EXACT))
        self._bounds = [math.inf] * EXACT

    def __len__(self) -> int:
        return len(self._codes)

    def level(self, recall: float) -> int:
        """The lowest level whose recall is above this by a margin for chance."""
        allowed = 1 - recall
        fits = (level for level, bound in enumerate(self._bounds) if bound <= allowed)
        return next((level for level in fits if DEPTHS[level] >= -_LEAST_DEPTH * math.log(allowed)), EXACT)

    def add(self, codes: NDArray[np.int64], misses: Misses, level: int) -> None:
        """Record checked queries that were answered at a level. A query's code is the same whenever it is asked.

        A level must be good enough for the traffic, in which a popular query weighs much, and for queries that have not
        been seen, about which its repeats say nothing.
        """
        self._codes, self._misses = np.append(self._codes, codes), np.vstack([self._misses, misses])
        count = min(WINDOW, self._since_shift(level) if level < EXACT else WINDOW)
        self._codes, self._misses = self._codes[-count:], self._misses[-count:]
        distinct = self._misses[np.unique(self._codes, return_index=True)[1]]
        self._bounds = np.maximum(self._bound(self._misses), self._bound(distinct)).tolist()

    def _bound(self, misses: Misses) -> Misses:
        """The most that each level misses on average. The last term is the "rule of three", for misses not yet seen."""
        bound: Misses = (
            misses.mean(0) + _ERRORS * misses.std(0) / math.sqrt(len(misses)) + 3 * self._usual_miss / len(misses)
        )
        return bound

    def _since_shift(self, level: int) -> int:
        """How many of the latest queries to keep: all, unless they miss clearly more than the earlier ones did."""
        missed = self._misses[:, level]
        for count in (8, 32, 128, 512):
            if 2 * count <= len(missed):
                latest, earlier = missed[-count:], missed[:-count]
                error = math.sqrt(max(earlier.var(), self._usual_miss**2 / count) * (count + count**2 / len(earlier)))
                if latest.sum() > count * earlier.mean() + _SHIFT_ERRORS * error + 2 * self._usual_miss:
                    return count
        return len(missed)
