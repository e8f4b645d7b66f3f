"""Choosing the faster of two paths to the same answer by timing both, since that depends on the model and machine."""

import math

# The slower path is retried, in case it was unlucky or the queries have changed. Retries take about this share of
# the time. They come once in _SOONEST to _LATEST calls, and more often while there have been few calls.
_SHARE, _SOONEST, _LATEST = 0.02, 3, 512
_AVERAGED = 6  # how many of the latest comparisons count
_STALL = 8.0  # a larger ratio counts as this one, since it may be a stall of the machine


class PathChooser:
    """For one kind of call: `choose` path 0 or 1, take it, and `record` its time.

    Only consecutive calls are compared, as the machine's speed and the queries both drift.
    """

    def __init__(self) -> None:
        self._log_ratio = 0.0  # the mean of ln(path 1's time / path 0's)
        self._calls = self._retried = self._comparisons = 0
        self._latest: tuple[int, float] | None = None

    def choose(self) -> int:
        self._calls += 1
        faster = int(self._log_ratio < 0)
        if self._latest and not self._comparisons:
            return 1 - self._latest[0]
        wait = min(math.expm1(abs(self._log_ratio)) / _SHARE, _LATEST, 3 * self._retried)
        if self._calls - self._retried < max(wait, _SOONEST):
            return faster
        self._retried = self._calls
        return 1 - faster

    def record(self, path: int, seconds: float) -> None:
        """A call's time for each unit of work."""
        if self._latest and self._latest[0] != path:
            ratio = min(max(seconds / self._latest[1], 1 / _STALL), _STALL)
            self._comparisons += 1
            latest = math.log(ratio if path else 1 / ratio)
            self._log_ratio += (latest - self._log_ratio) / min(self._comparisons, _AVERAGED)
        self._latest = path, seconds
