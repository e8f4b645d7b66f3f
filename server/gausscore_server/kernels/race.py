"""Choosing between two ways to the same answer by timing them, so that no model or machine is stuck with the slower."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
_RETRY = 48  # the slower way gets one call in this many, in case the queries have changed or it was unlucky


@dataclass
class _Standing:
    rates: list[float] = field(default_factory=lambda: [0.0, 0.0])  # seconds a unit of work; 0 until tried
    calls: int = 0


class Race:
    def __init__(self) -> None:
        self._standings: dict[Hashable, _Standing] = {}
        self.leader = 0
        """The faster way for the latest kind of call."""

    def run(self, kind: Hashable, work: int, ways: tuple[Callable[[], T], Callable[[], T]]) -> T:
        """Take the way that has been faster for calls of this kind, of which there must be few."""
        standing = self._standings.setdefault(kind, _Standing())
        rates = standing.rates
        standing.calls += 1
        way = (rates[1] < rates[0]) != (standing.calls % _RETRY == 0)
        start = time.perf_counter()
        result = ways[way]()
        rate = (time.perf_counter() - start) / work
        # Noise only ever adds time, so a quicker call is believed at once and a slower one by degrees.
        rates[way] = min(rate, 0.8 * rates[way] + 0.2 * min(rate, 2 * rates[way])) if rates[way] else rate
        self.leader = int(0 < rates[1] < rates[0])
        return result
