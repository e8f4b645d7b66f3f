"""Putting load on any async callable, and timing its calls."""

import asyncio
import math
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Caller = Callable[[int], Awaitable[object]]
"""Makes one call, given its serial number, and raises if it fails."""

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
MAX_IN_FLIGHT = 10_000
_BURST = 16  # overdue calls to start at once; more would keep replies, and the clock, waiting


@dataclass
class Load:
    """A run's results. A status is "OK", a failure's gRPC status or class name, "NOT_SENT" or "UNFINISHED".

    "NOT_SENT" calls were due while too many others waited, or too late; "UNFINISHED" ones outlasted the run.
    """

    seconds: float = 0.0
    statuses: Counter[str] = field(default_factory=Counter)
    latencies: "array[float]" = field(default_factory=lambda: array("d"))
    """The seconds that each successful call took."""
    errors: dict[str, str] = field(default_factory=dict)
    """The first message of each status."""
    lag: float = 0.0
    """At a fixed rate, the most seconds by which the generator itself fell behind."""

    @property
    def calls_per_second(self) -> float:
        """Successful calls only."""
        return len(self.latencies) / self.seconds

    def percentile(self, percent: float) -> float:
        """The seconds within which this share of the successful calls ended; NaN if there were none."""
        return float(np.percentile(self.latencies, percent, method="inverted_cdf")) if self.latencies else math.nan

    def as_dict(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "calls_per_second": self.calls_per_second,
            "latency_ms": {name: self.percentile(p) * 1e3 for name, p in PERCENTILES.items() if self.latencies},
            "generator_lag_ms": self.lag * 1e3,
            "statuses": dict(self.statuses),
            "errors": self.errors,
        }

    async def _time(self, call: Caller, number: int, since: float) -> None:
        try:
            await call(number)
        except Exception as error:
            status = str(getattr(error, "status", type(error).__name__))
            self.errors.setdefault(status, str(error))
        else:
            status = "OK"
            self.latencies.append(time.perf_counter() - since)
        self.statuses[status] += 1

    async def _finish(self, tasks: Iterable["asyncio.Task[None]"], start: float, limit: float) -> "Load":
        if tasks := list(tasks):
            _, late = await asyncio.wait(tasks, timeout=max(0, start + limit - time.perf_counter()))
            self.statuses += Counter(UNFINISHED=sum(task.cancel() for task in late))
            await asyncio.gather(*late, return_exceptions=True)
        self.seconds = time.perf_counter() - start
        return self


async def closed_loop(call: Caller, callers: int, seconds: float, grace: float = 5.0) -> Load:
    """Each of `callers` makes its next call as soon as its last ends. The last calls get `grace` seconds more."""
    load, start, made = Load(), time.perf_counter(), 0

    async def caller() -> None:
        nonlocal made
        while (now := time.perf_counter()) < start + seconds:
            made += 1
            await load._time(call, made - 1, now)

    return await load._finish([asyncio.create_task(caller()) for _ in range(callers)], start, seconds + grace)


async def fixed_rate(
    call: Caller, rate: float, seconds: float, grace: float = 5.0, max_in_flight: int = MAX_IN_FLIGHT
) -> Load:
    """`rate` calls a second, whatever becomes of the earlier ones.

    A call's latency counts from the moment it was due. So a stall, on either side, shows in every
    call that it delays, where a closed loop would pause with it and record one slow call.
    """
    load, start, total = Load(), time.perf_counter(), math.ceil(rate * seconds)
    running: set[asyncio.Task[None]] = set()
    number = sent = 0
    while number < total and (now := time.perf_counter() - start) < seconds + grace:
        if now < number / rate:
            # The event loop's timers are whole milliseconds, which would add to every latency.
            await asyncio.to_thread(time.sleep, min(number / rate - now, 0.1))
            continue
        due, free = min(total, max(number, int(now * rate)) + 1), max_in_flight - len(running)
        burst = range(number, min(due, number + min(free, _BURST)))
        for each in burst:
            task = asyncio.create_task(load._time(call, each, start + each / rate))
            running.add(task)
            task.add_done_callback(running.discard)
        load.lag = max(load.lag, now - number / rate)
        number, sent = burst.stop if free else due, sent + len(burst)
        await asyncio.sleep(0)
    load.statuses += Counter(NOT_SENT=total - sent)
    await load._finish(running, start, seconds + grace)
    load.seconds = max(load.seconds, seconds)
    return load
