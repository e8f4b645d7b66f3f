"""Choosing between two ways to the same answer by timing them, so that no model or machine is stuck with the slower."""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
# The slower way is retried, in case it was unlucky or the queries have changed: so often that it costs
# this share of the time, but once in _SOONEST to _LATEST calls, and more often while there have been few.
_SHARE, _SOONEST, _LATEST = 0.02, 3, 64


@dataclass
class _Standing:
    rates: list[float] = field(default_factory=lambda: [0.0, 0.0])  # seconds a unit of work; 0 until tried
    calls: int = 0
    retried: int = 0  # the call at which the slower way last ran

    def choose(self) -> int:
        self.calls += 1
        faster, slower = sorted(self.rates)
        wait = min((slower / faster - 1) / _SHARE, _LATEST, self.calls / 2) if faster else math.inf
        leader = int(self.rates[1] < self.rates[0])  # a way not yet tried counts as the faster
        if self.calls - self.retried < max(wait, _SOONEST):
            return leader
        self.retried = self.calls
        return 1 - leader


class Race:
    def __init__(self) -> None:
        self._standings: dict[Hashable, _Standing] = {}
        self.leader = 0
        """The faster way for the latest kind of call."""

    def run(self, kind: Hashable, work: int, ways: tuple[Callable[[], T], Callable[[], T]]) -> T:
        """Take the way that has been faster for calls of this kind, of which there must be few."""
        standing = self._standings.setdefault(kind, _Standing())
        rates, way = standing.rates, standing.choose()
        start = time.perf_counter()
        result = ways[way]()
        rate = (time.perf_counter() - start) / work
        # Noise only ever adds time, so a quicker call is believed at once and a slower one by degrees.
        rates[way] = min(rate, 0.8 * rates[way] + 0.2 * min(rate, 2 * rates[way])) if rates[way] else rate
        self.leader = int(0 < rates[1] < rates[0])
        return result
