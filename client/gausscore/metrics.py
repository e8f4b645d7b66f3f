"""Ranking metrics, kept as sums so that batches and workers merge with `+`."""

from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument

_SHOWN = ("mrr", "map", "mean_rank", "adjusted_mean_rank_index", "mean_positive_score", "mean_negative_score", "rows")
_AT_K = ("hits", "recall", "precision", "ndcg", "mrr_at")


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
    _: KW_ONLY
    per_row: dict[str, NDArray[np.float64]] | None = field(default=None, compare=False)
    """Each row's value of every metric, by a name such as "map" or "ndcg@10"; NaN for a skipped row."""
    # The sums of the list metrics are None in the results of calls that have one right answer by definition.
    recall_sums: dict[int, float] | None = None
    precision_sums: dict[int, float] | None = None
    ndcg_sums: dict[int, float] | None = None
    reciprocal_rank_sums: dict[int, float] | None = None
    average_precision_sum: float | None = None
    skipped_positives: int = 0
    """Relevant items that were left out because they were not among the candidates."""
    version: str | None = field(default=None, compare=False)
    """For `evaluate_items`, the version of the model that answered; None if merged results differ in it."""

    @property
    def mrr(self) -> float:
        return self.reciprocal_rank_sum / self.rows

    @property
    def mean_rank(self) -> float:
        return self.rank_sum / self.rows

    @property
    def hits(self) -> dict[int, float]:
        """For each k, the share of rows with a rank of at most k."""
        return self._means(self.hit_sums)

    @property
    def recall(self) -> dict[int, float]:
        """For each k, the mean share of a row's positives that are among its first k."""
        return self._means(self.recall_sums)

    @property
    def precision(self) -> dict[int, float]:
        """For each k, the mean number of positives among a row's first k, divided by k."""
        return self._means(self.precision_sums)

    @property
    def ndcg(self) -> dict[int, float]:
        """For each k, the mean normalised discounted cumulative gain, in which a positive's gain is its grade."""
        return self._means(self.ndcg_sums)

    @property
    def mrr_at(self) -> dict[int, float]:
        """For each k, the MRR if a rank above k counts as 0."""
        return self._means(self.reciprocal_rank_sums)

    @property
    def map(self) -> float | None:
        """The mean average precision, over whole rows."""
        return None if self.average_precision_sum is None else self.average_precision_sum / self.rows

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
        """The metrics that have a value, and the numbers of skipped rows and positives if any, ready for JSON."""
        values = {name: value for name in _SHOWN if (value := getattr(self, name)) is not None}
        skipped = {name: count for name in ("skipped_rows", "skipped_positives") if (count := getattr(self, name))}
        at_k = {name: {str(k): value for k, value in means.items()} for name, means in self._at_k().items()}
        return {**values, **skipped, **at_k}

    def _means(self, sums: dict[int, float] | None) -> dict[int, float]:
        return {k: total / self.rows for k, total in sums.items()} if sums else {}

    def _at_k(self) -> dict[str, dict[int, float]]:
        return {name: means for name in _AT_K if (means := getattr(self, name))}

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
        shown = {**self.as_dict(), **self._at_k(), "ties": self.ties}  # each k is text only in JSON
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def _merge(ours: Any, theirs: Any) -> Any:
    if ours is None or theirs is None:
        return None
    if isinstance(ours, np.ndarray):
        return np.concatenate([ours, theirs])
    if isinstance(ours, dict):
        return {key: _merge(ours[key], theirs[key]) for key in ours}
    if isinstance(ours, str):
        return ours if ours == theirs else None
    return ours + theirs
