"""What `Model.classify` returns: how well a model tells true triples from false ones."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore._column_names import ROLES
from gausscore.results import write_csv

_FIGURES = ("accuracy", "f1", "roc_auc", "brier_score", "calibration_error")


@dataclass(frozen=True)
class Rule:
    """A triple counts as true if `weights` · features reaches `threshold`; the margin is the log-odds that it is."""

    weights: tuple[float, ...]
    threshold: float


@dataclass(frozen=True)
class Classification:
    """The figures on the test triples, and the rules that were fitted on the validation triples."""

    accuracy: float
    f1: float
    roc_auc: float
    brier_score: float
    calibration_error: float
    version: str
    overall: Rule = field(repr=False)
    by_relation: dict[int | str, Rule] = field(repr=False)
    """The rules of the relations that had enough validation triples, by key. The others follow `overall`."""
    fallback_triples: int
    """How many test triples followed the overall rule."""
    contradictions: int
    """How many triples were given as both true and false in one split. They count once as each."""
    triples: NDArray[Any] = field(repr=False)
    """The true test triples and then the false ones, as the caller gave them. The arrays below are in this order."""
    truth: NDArray[np.bool_] = field(repr=False)
    features: NDArray[np.float64] = field(repr=False)
    """(n, 8): as a tail and then as a head, the score, and how far it is above the best, 10th and 100th answer's."""
    probabilities: NDArray[np.float64] = field(repr=False)

    @property
    def predictions(self) -> NDArray[np.bool_]:
        return self.probabilities >= 0.5

    def as_dict(self) -> dict[str, Any]:
        """Everything but the individual triples, ready for JSON."""
        true = int(self.truth.sum())
        return {
            **{name: getattr(self, name) for name in (*_FIGURES, "version", "fallback_triples", "contradictions")},
            "triples": {"true": true, "false": len(self.truth) - true},
            "overall": asdict(self.overall),
            "by_relation": {str(key): asdict(rule) for key, rule in self.by_relation.items()},
        }

    def save_probabilities(self, path: str | Path) -> None:
        """Write a CSV file with each test triple's truth, score, probability and prediction.

        A label that a spreadsheet would run as a formula gets an apostrophe in front.
        """
        columns = dict(zip(ROLES, self.triples.T.tolist(), strict=True))
        columns |= {"truth": (self.truth * 1).tolist(), "score": self.features[:, 0].astype(np.float32)}
        columns |= {"probability": self.probabilities.tolist(), "predicted": (self.predictions * 1).tolist()}
        write_csv(path, columns)
