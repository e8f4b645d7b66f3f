"""Confidence intervals for an evaluation's metrics, by resampling its triples."""

from dataclasses import dataclass

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.results import Intervals
from gausscore_server.ops.ranks import RowValues
from gausscore_server.ops.steps import Steps, parts

MAX_SAMPLES = 100_000
_DRAWS_AT_ONCE = 1 << 17
_SUMS = ("reciprocal_rank_sum", "rank_sum", "hit_sums")


@dataclass(frozen=True)
class Bootstrap:
    samples: int
    confidence: float
    seed: int

    def __post_init__(self) -> None:
        if not (1 <= self.samples <= MAX_SAMPLES and 0 < self.confidence < 1):
            raise InvalidArgument(
                f"the bootstrap has {self.samples} samples and confidence {self.confidence};"
                f" it needs 1 to {MAX_SAMPLES:,} samples, and a confidence between 0 and 1",
                "bootstrap",
            )

    def nbytes(self, triples: int, sides: int, ks: int) -> int:
        """The memory that `intervals` takes."""
        return 8 * (2 + ks) * sides * (triples + self.samples) + 32 * triples

    def intervals(self, values: dict[str, RowValues]) -> Steps[dict[str, Intervals]]:
        """Percentile intervals for each side and "both". A triple's two ranks are not independent, so stay together."""
        first, random = next(iter(values.values())), np.random.default_rng(self.seed)
        stacked = np.vstack([each.by_name[name] for each in values.values() for name in _SUMS])
        count, means = stacked.shape[1], np.empty((len(stacked), self.samples))
        for part in parts(self.samples, _DRAWS_AT_ONCE // count):
            size = part.stop - part.start
            drawn = random.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
            weights = np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count) / count
            for some in parts(len(stacked), 8):
                yield
                means[some, part] = np.einsum("mn,bn->mb", stacked[some], weights)
        tail, ends = (1 - self.confidence) / 2, {side: list[tuple[float, float]]() for side in (*values, "both")}
        for metric in means.reshape(len(values), -1, self.samples).swapaxes(0, 1):
            yield
            for side, samples in zip(ends, (*metric, metric.mean(0)), strict=True):
                low, high = np.quantile(samples, [tail, 1 - tail]).tolist()
                ends[side].append((low, high))
        return {
            side: Intervals(mrr, mean_rank, dict(zip(first.ks, hits, strict=True)))
            for side, (mrr, mean_rank, *hits) in ends.items()
        }
