"""A server's Prometheus metrics. To keep series few, labels name only methods, statuses and lasting models."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gausscore.errors import Error

SECONDS = [round(step * 10.0**power, 6) for power in range(-4, 3) for step in (1, 2.5, 5)]
CALLS = [2.0**power for power in range(9)]

Samples = Iterable[tuple[list[str], float]]
Tracer = Callable[[Mapping[str, Any], Mapping[str, Any]], str]
"""Records a finished call as a span, from its facts and its headers, and returns the id of its trace."""


class Histogram:
    """One series of a histogram, which only the event loop may add to.

    The library's own takes two locks and tries each bucket in turn, and every call adds to four of them.
    """

    __slots__ = ("_bounds", "counts", "sum")

    def __init__(self, bounds: list[float]) -> None:
        self._bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.sum += value


@dataclass(frozen=True)
class MethodMeters:
    """One method's series, looked up once."""

    name: str
    calls: Counter  # not yet labelled
    total: Histogram
    queue: Histogram
    compute: Histogram
    batch: Histogram
    pairs: Counter
    ok: Counter
    trace: Tracer | None


class Telemetry:
    def __init__(self, trace: Tracer | None = None) -> None:
        self._trace = trace
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "gausscore", "registry": self.registry}
        self._histograms = [
            _Histograms("call_duration_seconds", "Time from a call's arrival to its reply.", SECONDS),
            _Histograms("queue_duration_seconds", "Time that a call waited for the device.", SECONDS),
            _Histograms("compute_duration_seconds", "Time on the device of a call's batch.", SECONDS),
            _Histograms("batch_calls", "Calls that shared one batch.", CALLS),
        ]
        for each in self._histograms:
            self.registry.register(each)
        self._pairs = Counter("pairs_scored", "(Query, candidate) pairs scored.", ["method"], **ours)
        self.calls = Counter("calls", "Finished calls.", ["method", "status"], **ours)
        self.loads = Counter("model_loads", "Loads of files in the models folder.", ["outcome"], **ours)
        self.folds = Counter("journal_folds", "Folds of a journal into its model's file.", ["outcome"], **ours)
        self.fold_seconds = Counter("journal_fold_seconds", "The time that those folds took.", **ours)
        for outcome in ("ok", "failed"):
            self.loads.labels(outcome)
            self.folds.labels(outcome)

    def method(self, name: str) -> MethodMeters:
        # Every status starts at 0. Prometheus sees no increase in a series that first appears with the value 1.
        for failure in Error.__subclasses__():
            self.calls.labels(name, failure.status)
        series: list[Any] = [each.of(name) for each in self._histograms]
        series += [self._pairs.labels(name), self.calls.labels(name, "OK"), self._trace]
        return MethodMeters(name, self.calls, *series)

    def counter(self, name: str, meaning: str, labels: Iterable[str] = ()) -> Counter:
        return Counter(name, meaning, labels, namespace="gausscore", registry=self.registry)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Add a gauge that is read at each scrape."""
        self.gauges(name, meaning, [], lambda: [([], read())])

    def gauges(self, name: str, meaning: str, labels: list[str], read: Callable[[], Samples]) -> None:
        """Add a gauge with labels. Its series are those that `read` returns, so they vanish with what they describe."""
        self.registry.register(_Gauge(f"gausscore_{name}", meaning, labels, read))


class _Histograms(Collector):
    """A histogram with a series for each method."""

    def __init__(self, name: str, meaning: str, bounds: list[float]) -> None:
        self._name, self._meaning, self._bounds = f"gausscore_{name}", meaning, bounds
        self._series: dict[str, Histogram] = {}

    def of(self, method: str) -> Histogram:
        return self._series.setdefault(method, Histogram(self._bounds))

    def collect(self) -> Iterable[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["method"])
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for method, series in self._series.copy().items():
            buckets = zip(bounds, itertools.accumulate(series.counts.copy()), strict=True)
            family.add_metric([method], list(buckets), series.sum)
        yield family


@dataclass(frozen=True, eq=False)
class _Gauge(Collector):
    name: str
    meaning: str
    labels: list[str]
    read: Callable[[], Samples]

    def collect(self) -> Iterable[GaugeMetricFamily]:
        family = GaugeMetricFamily(self.name, self.meaning, labels=self.labels)
        for values, number in self.read():
            family.add_metric(values, number)
        yield family
