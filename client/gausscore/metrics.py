"""Ranking metrics, kept as sums so that batches and workers merge with `+`."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument


@dataclass(frozen=True, repr=False)
class Metrics:
    """The metrics of some ranked rows. `a + b` and `sum(batches)` give those of all their rows together."""

    ties: str
    rows: int
    rank_sum: float
    reciprocal_rank_sum: float
    chance_rank_sum: float
    hit_sums: dict[int, float]
    skipped_rows: int = 0
    positives: int = 0
    positive_score_sum: float = 0.0
    negatives: int = 0
    negative_score_sum: float = 0.0
    ranks: NDArray[np.float64] | None = field(default=None, compare=False)
    """Each row's rank, or None if the call did not return them."""
    candidates: NDArray[np.int64] | None = field(default=None, compare=False)
    """Each row's number of candidates, likewise."""

    @property
    def mrr(self) -> float:
        return self.reciprocal_rank_sum / self.rows

    @property
    def mean_rank(self) -> float:
        return self.rank_sum / self.rows

    @property
    def hits(self) -> dict[int, float]:
        """For each k, the share of rows with a rank of at most k."""
        return {k: total / self.rows for k, total in self.hit_sums.items()}

    @property
    def adjusted_mean_rank_index(self) -> float | None:
        """1 for a perfect ranking and 0 for a random one. It is None if every ranking would be perfect."""
        excess = self.chance_rank_sum - self.rows
        return 1 - (self.rank_sum - self.rows) / excess if excess > 0 else None

    @property
    def mean_positive_score(self) -> float | None:
        return self.positive_score_sum / self.positives if self.positives else None

    @property
    def mean_negative_score(self) -> float | None:
        return self.negative_score_sum / self.negatives if self.negatives else None

    def as_dict(self) -> dict[str, Any]:
        """The metrics that have a value, and `skipped_rows` if there are any, ready for JSON."""
        names = ["mrr", "mean_rank", "adjusted_mean_rank_index", "mean_positive_score", "mean_negative_score", "rows"]
        values = {name: value for name in names if (value := getattr(self, name)) is not None}
        skipped = {"skipped_rows": self.skipped_rows} if self.skipped_rows else {}
        return {**values, **skipped, "hits": {str(k): share for k, share in self.hits.items()}}

    def __add__(self, other: "Metrics") -> "Metrics":
        if not isinstance(other, Metrics):
            return NotImplemented
        if self.ties != other.ties or self.hit_sums.keys() != other.hit_sums.keys():
            raise InvalidArgument(
                f"metrics merge only under the same ties and ks; these have {self.ties} {list(self.hit_sums)}"
                f" and {other.ties} {list(other.hit_sums)}"
            )
        return Metrics(**{f.name: _merge(getattr(self, f.name), getattr(other, f.name)) for f in fields(Metrics)})

    def __radd__(self, other: int) -> "Metrics":
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        shown = {**self.as_dict(), "hits": self.hits, "ties": self.ties}  # the keys of `hits` are text only in JSON
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def _merge(ours: Any, theirs: Any) -> Any:
    if ours is None or theirs is None:
        return None
    if isinstance(ours, np.ndarray):
        return np.concatenate([ours, theirs])
    if isinstance(ours, dict):
        return {k: ours[k] + theirs[k] for k in ours}
    return ours if isinstance(ours, str) else ours + theirs
