"""What the calls on a resident model return."""

import csv
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore._column_names import ROLES
from gausscore.gaussian import Gaussian
from gausscore.metrics import Metrics


@dataclass(frozen=True)
class ModelInfo:
    """One version of a resident model. `storage` is "disk", "memory" or "temporary".

    `entities` counts every id, including those of the `removed` entities. `tags` has the size of each tag.
    """

    name: str
    version: str
    similarity: str
    exact: bool
    scale: float
    inverse_relations: bool
    entities: int
    relations: int
    dimension: int
    known_triples: int
    has_entity_labels: bool
    has_relation_labels: bool
    bytes: int
    device: str
    storage: str
    lease_seconds: float
    removed: int = 0
    tags: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class KeptVersion:
    """What a rollback would restore. `bytes` is its disk, and `since` is when it was displaced, as in `time.time`."""

    version: str
    bytes: int
    since: float


class ModelList(list[ModelInfo]):
    """A server's models, by name."""

    problems: dict[str, str]
    """The reason why each refused model file could not be loaded, by the model's name."""
    kept: dict[str, KeptVersion]
    """The version that a rollback would restore, by the model's name. A deleted model can have one too."""

    def __repr__(self) -> str:
        problems = getattr(self, "problems", None)
        return f"ModelList({super().__repr__()}, problems={problems!r})" if problems else super().__repr__()


@dataclass(frozen=True)
class ModelContents:
    """A model as it is served. `client.put_model(name, **vars(contents))` uploads the same version."""

    entities: Gaussian
    relations: Gaussian | None
    similarity: str
    exact: bool
    scale: float
    inverse_relations: bool
    entity_labels: list[str] | None
    relation_labels: list[str] | None
    known: NDArray[np.int64] | None
    tags: dict[str, NDArray[np.int64]] | None = None
    removed: NDArray[np.int64] | None = None
    """The ids of removed entities. Each keeps its label, and its row has the mean 0 and the variance 1."""


class Scores(np.ndarray[Any, np.dtype[np.float32]]):
    """An array of scores that also names the model version that gave them."""

    version: str

    @staticmethod
    def of(values: NDArray[np.float32], version: str) -> "Scores":
        scores = values.view(Scores)
        scores.version = version
        return scores

    def __array_finalize__(self, source: Any) -> None:
        self.version = getattr(source, "version", "")  # a slice keeps the version

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)  # arithmetic gives a plain array

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Scores.of, (self.view(np.ndarray), self.version)  # NumPy's own pickles drop attributes


class ScoreLists(list[NDArray[np.float32]]):
    """One array of scores for each query."""

    version: str


@dataclass(frozen=True)
class TopK:
    """An array of up to k answers for each query, best first. `labels` is None if the model has no labels."""

    ids: list[NDArray[np.int64]]
    scores: list[NDArray[np.float32]]
    labels: list[NDArray[np.object_]] | None
    version: str


@dataclass(frozen=True)
class LabelIds:
    """What `Model.look_up` found: each label's id among the entities and among the relations, or −1."""

    entities: NDArray[np.int64]
    relations: NDArray[np.int64]
    version: str
    near_entities: list[str]
    near_relations: list[str]


@dataclass(frozen=True)
class Intervals:
    """Bootstrap confidence intervals, each (low, high)."""

    mrr: tuple[float, float]
    mean_rank: tuple[float, float]
    hits: dict[int, tuple[float, float]]


@dataclass(frozen=True, repr=False)
class SideMetrics(Metrics):
    """One side's metrics, with `ranks` and `candidates` for each query. "both" has the head queries first."""

    optimistic_ranks: NDArray[np.int64] | None = field(default=None, compare=False)
    pessimistic_ranks: NDArray[np.int64] | None = field(default=None, compare=False)
    intervals: Intervals | None = field(default=None, compare=False)

    def as_dict(self) -> dict[str, Any]:
        return {**super().as_dict(), **({"intervals": asdict(self.intervals)} if self.intervals else {})}


@dataclass(frozen=True)
class Group:
    """The metrics of one relation's test triples, or one relation type's. A side that was not ranked is None."""

    both: Metrics
    head: Metrics | None
    tail: Metrics | None
    relation_type: str
    relation: Metrics | None = None


@dataclass(frozen=True)
class Report:
    """The result of an evaluation. A side that was not ranked is None, and `both` pools those that were."""

    both: SideMetrics
    head: SideMetrics | None
    tail: SideMetrics | None
    version: str
    known: dict[str, int]
    """How many triples from each source filtered the candidates: "model", "caller" and "evaluated"."""
    triples: NDArray[Any] = field(repr=False)
    """The test triples that were ranked, as the caller gave them."""
    skipped: NDArray[np.int64]
    """The positions of the test triples skipped for an unknown label."""
    skipped_known: int
    by_relation: dict[str, Group]
    """Keyed by label or, in a model without relation labels, by the id as text."""
    by_relation_type: dict[str, Group]
    relation: SideMetrics | None = None

    def as_dict(self) -> dict[str, Any]:
        """Everything but the individual ranks, ready for JSON."""
        summary = {
            **{name: side.as_dict() for name, side in _sides(self).items()},
            "version": self.version,
            "ties": self.both.ties,
            "triples": len(self.triples),
            "known": self.known,
            "skipped": {"test": len(self.skipped), "known": self.skipped_known},
        }
        for title, groups in (("by_relation", self.by_relation), ("by_relation_type", self.by_relation_type)):
            for name, group in groups.items():
                sides = {side: metrics.as_dict() for side, metrics in _sides(group).items()}
                summary.setdefault(title, {})[name] = {"type": group.relation_type, **sides}
        return summary

    def save_ranks(self, path: str | Path) -> None:
        """Write a CSV file with each triple's ranks and candidate counts.

        A label that a spreadsheet would run as a formula gets an apostrophe in front.
        """
        columns = dict(zip(ROLES, self.triples.T.tolist(), strict=True))
        for name, side in _sides(self).items():
            if name != "both":
                columns |= {f"{name}_rank": side.ranks.tolist(), f"{name}_candidates": side.candidates.tolist()}
        write_csv(path, columns)


FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _sides(result: Report | Group) -> dict[str, Any]:
    return {name: side for name in ("both", "head", "tail", "relation") if (side := getattr(result, name)) is not None}


def write_csv(path: str | Path, columns: dict[str, Any]) -> None:
    """Write columns under their names. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        rows = zip(*(map(_escape_formula, cells) for cells in columns.values()), strict=True)
        csv.writer(file).writerows([list(columns), *rows])


def _escape_formula(key: Any) -> Any:
    return f"'{key}" if isinstance(key, str) and key.startswith(FORMULA_STARTS) else key
