"""One immutable version of a model, resident on a device."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import VARIANCE, Ints, Table
from gausscore_server.kernels.ranges import LARGEST
from gausscore_server.models.known import Known
from gausscore_server.models.pages import TableStats
from gausscore_server.models.tags import Tags
from gausscore_server.models.versions import Hasher
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import SIMILARITIES, Scoring


@dataclass(frozen=True)
class Settings(Scoring):
    """How a model scores. With `inverse_relations`, relation r has the rows 2r and 2r + 1."""

    inverse_relations: bool = False

    def __post_init__(self) -> None:
        if self.similarity not in SIMILARITIES:
            raise InvalidArgument(
                f"similarity is {self.similarity[:80]!r}; it must be one of {', '.join(SIMILARITIES)}"
            )
        if not 1e-20 <= abs(self.scale) <= 1e20:
            raise InvalidArgument(f"scale is {self.scale}; its size must be from 1e-20 to 1e20", "scale")

    @property
    def rows_per_relation(self) -> int:
        return 2 if self.inverse_relations else 1


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Everything in a model except its rows. `page_stats` has "entities" and, if the model has any, "relations"."""

    settings: Settings
    entities: Vocabulary
    relations: Vocabulary
    known: Known
    tags: Tags
    page_stats: dict[str, TableStats]
    hasher: Hasher = field(default_factory=Hasher)
    """Passed on from each version of a model to the next."""

    @property
    def format(self) -> int:
        """The oldest format of model file that can hold it."""
        return 2 if self.tags or self.entities.removed else 1

    @cached_property
    def version(self) -> str:
        """A hash of all that can affect an answer. The first use computes it, so that must be on a worker thread."""
        return self.hasher.version(self)


def check_scores_are_finite(settings: Settings, page_stats: dict[str, TableStats]) -> None:
    """Refuse a model in which some query could divide by zero, or leave float32's range."""
    entities = page_stats["entities"].extent.astype(np.float64)
    others = page_stats.get("relations", page_stats["entities"]).extent.astype(np.float64)
    lowest = {"entities": entities[VARIANCE, 0], "relations": others[VARIANCE, 0]}
    positive = settings.formula.positive
    combine = np.minimum if positive == "both" else np.add
    floor = combine(*lowest.values()) if positive else np.ones(1)
    if not floor.all():
        j = int(floor.argmin())
        name = next(name for name in lowest if not lowest[name][j])
        raise InvalidArgument(
            f"{name}.variance has a zero in dimension {j}; {settings.similarity} divides by it or takes"
            " its logarithm, so it must be positive in float32",
            f"{name}.variance",
        )
    widest = np.abs(entities).max(axis=(1, 2)) * 2 + np.abs(others).max(axis=(1, 2))
    bound = ((widest[0] ** 2 + widest[1]) / min(1, floor.min()) + 200) * len(entities[0, 0]) * 2
    if not bound * max(1, abs(settings.scale)) < LARGEST:
        raise InvalidArgument(
            f"the model's scores could reach 1e{math.log10(bound * abs(settings.scale)):.0f}, too near the end"
            f" of float32's range: it has means up to {widest[0] / 3:.0e} and variances from {floor.min():.0e}"
            f" to {widest[1] / 3:.0e}"
        )


@dataclass(frozen=True, eq=False)
class Model:
    """A catalogue and its tables, which have the same names as its `page_stats`."""

    catalogue: Catalogue
    tables: dict[str, Table]

    @property
    def version(self) -> str:
        return self.catalogue.version

    @property
    def dimension(self) -> int:
        return self.tables["entities"].shape[1]

    @property
    def nbytes(self) -> int:
        """The model's memory, which grows when a table gets its screen."""
        tables = sum(8 * math.prod(table.shape) + sum(table.index_bytes.values()) for table in self.tables.values())
        catalogue = self.catalogue
        extras = (catalogue.entities.labels, catalogue.relations.labels, catalogue.known, catalogue.tags)
        return tables + sum(each.nbytes for each in extras if each)

    def gather(self, table: str, rows: Ints) -> Gaussians:
        return Gaussians(*self.tables[table].gather(rows))


def relation_rows(settings: Settings, ids: Ints) -> Ints:
    """All rows of these relations: with inverses, two for each."""
    return (ids.reshape(-1, 1) * 2 + np.arange(2)).ravel() if settings.inverse_relations else ids
