"""A validator's best snapshot, kept in the caller's memory, where no restart of the server can lose it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gausscore._options import as_real
from gausscore._snapshots import RemoteSnapshot
from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore.results import ModelContents, Report


@dataclass(frozen=True)
class BestSnapshot:
    """A report and its model. `client.put_model(name, **vars(best.contents))` serves that very version."""

    number: int
    """Its place among the validator's submissions, from 1."""
    score: float
    report: Report | Metrics
    contents: ModelContents = field(repr=False)


class BestKeeper:
    def __init__(self, keep_best: Any) -> None:
        if not (isinstance(keep_best, bool) or callable(keep_best)):
            problem = f"keep_best is {keep_best!r:.80}; it must be True, False, or a function that scores a report"
            raise InvalidArgument(problem, "keep_best")
        self._score: Callable[[Any], Any] | None = _mrr if keep_best is True else keep_best or None
        self.best: BestSnapshot | None = None

    def consider(self, number: int, report: Report | Metrics, remote: RemoteSnapshot) -> None:
        """Read the model back if its report beats all earlier ones. A score that is NaN never does."""
        if self._score:
            score = as_real(self._score(report), "the result of keep_best")
            if score > (self.best.score if self.best else float("-inf")):
                self.best = BestSnapshot(number, score, report, remote.use(lambda model: model.read()))


def _mrr(report: Report | Metrics) -> float:
    return (report.both if isinstance(report, Report) else report).mrr
