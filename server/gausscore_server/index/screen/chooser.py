"""Choosing between two ways to the same answer by timing them, so that no model or machine is stuck with the slower."""

import math

# The slower way is retried, in case it was unlucky or the queries have changed: so often that it costs
# this share of the time, but once in _SOONEST to _LATEST calls, and more often while there have been few.
_SHARE, _SOONEST, _LATEST = 0.02, 3, 256
_MEMORY = 6  # comparisons
_STALL = 8.0  # a larger ratio counts as this one, since it may be a stall of the machine


class PathChooser:
    """For one kind of call: `choose` way 0 or 1, take it, and `record` its time.

    Only consecutive calls are compared, as the machine's speed and the queries both drift.
    """

    def __init__(self) -> None:
        self._lead = 0.0  # the mean of ln(way 1's time / way 0's)
        self._calls = self._retried = self._comparisons = 0
        self._latest: tuple[int, float] | None = None

    def choose(self) -> int:
        self._calls += 1
        leader = int(self._lead < 0)
        if self._latest and not self._comparisons:
            return 1 - self._latest[0]
        wait = min(math.expm1(abs(self._lead)) / _SHARE, _LATEST, self._calls / 2)
        if self._calls - self._retried < max(wait, _SOONEST):
            return leader
        self._retried = self._calls
        return 1 - leader

    def record(self, way: int, seconds: float) -> None:
        """A call's time for each unit of work."""
        if self._latest and self._latest[0] != way:
            ratio = min(max(seconds / self._latest[1], 1 / _STALL), _STALL)
            self._comparisons += 1
            self._lead += (math.log(ratio if way else 1 / ratio) - self._lead) / min(self._comparisons, _MEMORY)
        self._latest = way, seconds
