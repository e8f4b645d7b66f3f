"""Whether one model is really better than another: paired differences of metrics. docs/statistics.md has the method."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore._options import as_real
from gausscore._student import critical_value, two_sided_tail
from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore.results import Report, SideMetrics

_Doubles = NDArray[np.float64]
_Values = dict[str, _Doubles]  # each pair's value of every metric
_SIDES = ("head", "tail", "relation")


@dataclass(frozen=True)
class Difference:
    """One metric of two results. `difference` is a − b, and `p_value` is two-sided."""

    a: float
    b: float
    difference: float
    interval: tuple[float, float]
    p_value: float


@dataclass(frozen=True)
class Comparison:
    """What `compare` gives. Metrics are named "mrr", "hits@10", "mean_rank", "ndcg@10" and so on."""

    metrics: dict[str, Difference]
    pairs: int
    """How many triples or queries were compared."""
    confidence: float
    by_side: dict[str, dict[str, Difference]] = field(default_factory=dict)
    """For reports that ranked both, the "head" and the "tail" by themselves."""
    skipped: int = 0
    """How many queries had no relevant item, in either result."""

    def as_dict(self) -> dict[str, Any]:
        """All of it, ready for JSON."""
        return asdict(self)


def compare(a: Report | Metrics, b: Report | Metrics, *, confidence: float = 0.95) -> Comparison:
    """Each metric's difference a − b, with its confidence interval and the p-value of a paired t-test.

    Two reports are matched by their triples, in any order, and a triple's two ranks count as one observation. Two
    `Metrics` that were made with `per_row=True` are matched by position. Results that differ in their triples, their
    settings or any query's number of candidates are refused.
    """
    if not 0 < (confidence := as_real(confidence, "confidence")) < 1:
        raise InvalidArgument(f"confidence is {confidence}; it must be between 0 and 1", "confidence")
    if isinstance(a, Report) and isinstance(b, Report):
        return _compare_reports(a, b, confidence)
    if isinstance(a, Metrics) and isinstance(b, Metrics) and a.per_row and b.per_row:
        return _compare_rows(a, b, confidence)
    raise InvalidArgument("compare takes two whole reports from `evaluate`, or two Metrics made with per_row=True")


def _compare_reports(a: Report, b: Report, confidence: float) -> Comparison:
    sides = [[side for side in _SIDES if getattr(report, side)] for report in (a, b)]
    _require_equal("sides", *sides)
    _require_equal("filtered", *(bool(report.known["evaluated"]) for report in (a, b)))
    _require_same_settings(a.both, b.both)
    order, values = _matching_order(a.triples, b.triples), {}
    for side in sides[0]:
        ours, theirs = getattr(a, side), getattr(b, side)
        if (at := _first(ours.candidates != theirs.candidates[order])) is not None:
            raise InvalidArgument(
                f"the {side} of {_show(a.triples[at].tolist())} was ranked among {ours.candidates[at]:,} candidates"
                f" and among {theirs.candidates[order[at]]:,}; both models need the same entities, the same candidates"
                " and the same known triples"
            )
        values[side] = _rank_values(ours), {name: row[order] for name, row in _rank_values(theirs).items()}
    pooled = (
        {name: np.mean([each[name] for each in model], axis=0) for name in model[0]}
        for model in zip(*values.values(), strict=True)
    )
    by_side = {side: _differences(*pair, confidence) for side, pair in values.items()} if len(values) > 1 else {}
    return Comparison(_differences(next(pooled), next(pooled), confidence), len(order), confidence, by_side)


def _compare_rows(a: Metrics, b: Metrics, confidence: float) -> Comparison:
    _require_same_settings(a, b)
    ours, theirs = (_row_values(each) for each in (a, b))
    _require_equal("metrics", sorted(ours), sorted(theirs))
    _require_equal("numbers of rows", len(ours["mrr"]), len(theirs["mrr"]))
    is_ranked = ~np.isnan(ours["mrr"])
    if (at := _first(is_ranked == np.isnan(theirs["mrr"]))) is not None:
        raise InvalidArgument(f"row {at} has a relevant item in only one of the two results")
    _require_equal("numbers of relevant items", a.positives, b.positives)
    assert a.candidates is not None and b.candidates is not None
    if (at := _first(is_ranked & (a.candidates != b.candidates))) is not None:
        raise InvalidArgument(
            f"row {at} was ranked among {a.candidates[at]:,} candidates and among {b.candidates[at]:,}; both results"
            " need the same queries in the same order, the same items and the same exclusions"
        )
    ours, theirs = ({name: row[is_ranked] for name, row in values.items()} for values in (ours, theirs))
    pairs = int(is_ranked.sum())
    return Comparison(_differences(ours, theirs, confidence), pairs, confidence, skipped=len(is_ranked) - pairs)


def _require_same_settings(a: Metrics, b: Metrics) -> None:
    _require_equal("ties", a.ties, b.ties)
    _require_equal("ks", sorted(a.hit_sums), sorted(b.hit_sums))


def _require_equal(what: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise InvalidArgument(f"the two results differ in {what}, {ours} and {theirs}, so they cannot be compared")


def _first(mask: NDArray[np.bool_]) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _show(triple: Any) -> str:
    return f"({', '.join(f'{key!r:.80}' for key in triple)})"


def _matching_order(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.intp]:
    """For each of our triples, the place of the same one among theirs."""
    if ours.shape == theirs.shape and (ours == theirs).all():
        return np.arange(len(ours))
    first, second = (list(map(tuple, triples.tolist())) for triples in (ours, theirs))
    lone = Counter(first) - Counter(second), Counter(second) - Counter(first)
    if any(lone):
        counts = (
            f"{each.total():,} only in the {name}, such as {_show(next(iter(each)))}"
            for name, each in zip(("first", "second"), lone, strict=True)
            if each
        )
        raise InvalidArgument(f"the two reports are of different triples: {', and '.join(counts)}")
    order, places = np.empty(len(first), np.intp), range(len(first))
    order[sorted(places, key=first.__getitem__)] = sorted(places, key=second.__getitem__)
    return order


def _row_values(metrics: Metrics) -> _Values:
    return {**(metrics.per_row or {}), **({} if metrics.ranks is None else {"mean_rank": metrics.ranks})}


def _rank_values(side: SideMetrics) -> _Values:
    """What each query adds to each metric. Under "expected" ties, that is its mean over the ranks that it may have."""
    ranks, best, worst = map(np.asarray, (side.ranks, side.optimistic_ranks, side.pessimistic_ranks))
    if side.ties != "expected":
        return {"mrr": 1 / ranks, **{f"hits@{k}": (ranks <= k) * 1.0 for k in sorted(side.hits)}, "mean_rank": ranks}
    harmonic, places = np.append(0, np.cumsum(1 / np.arange(1, worst.max() + 1))), worst - best + 1
    hits = {f"hits@{k}": ((k - (best - 1)) / places).clip(0, 1) for k in sorted(side.hits)}
    return {"mrr": (harmonic[worst] - harmonic[best - 1]) / places, **hits, "mean_rank": ranks}


def _differences(ours: _Values, theirs: _Values, confidence: float) -> dict[str, Difference]:
    if (count := len(ours["mrr"])) < 2:
        raise InvalidArgument(f"a comparison needs two or more triples or queries; there is {count or 'none'}")
    reach, differences = critical_value(confidence, count - 1), {}
    for name, values in ours.items():
        gaps = values - theirs[name]
        mean, error = float(gaps.mean()), float(gaps.std(ddof=1)) / math.sqrt(count)
        if gaps.min() < gaps.max():
            p_value = two_sided_tail(mean / error, count - 1)
        else:  # equal differences leave t undefined, and the sign test is exact
            p_value = 0.5 ** (count - 1) if mean else 1.0
        interval = mean - reach * error, mean + reach * error
        differences[name] = Difference(float(values.mean()), float(theirs[name].mean()), mean, interval, p_value)
    return differences
