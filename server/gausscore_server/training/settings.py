"""A trainer's settings: their checks, and their defaults for a graph. docs/training-method.md gives the reasons."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gausscore.errors import InvalidArgument
from gausscore.training import check_similarity
from gausscore_server.models import model

LOSSES = ("infonce", "bpr")
MAX_ROWS = 2**31 - 1
MAX_DIMENSION = 4096
MAX_BATCH = 1 << 20
MAX_NEGATIVES = 1 << 20


class GraphSize(NamedTuple):
    entities: int
    relations: int
    triples: int


@dataclass(frozen=True)
class TrainingSettings:
    """All that decides a model, besides its triples. Make them with `for_graph`."""

    dimension: int
    scoring: model.Settings
    """The settings of the model that comes out."""
    fixed_variance: bool
    loss: str
    temperature: float
    batch: int
    """Triples in a step of an epoch. Each makes a query for its tail and one for its head."""
    negatives: int | Literal["all"]
    shared_negatives: bool
    """Whether queries share their sampled negatives; otherwise each draws its own."""
    learning_rate: float
    weight_decay: float
    epochs: int
    """How many epochs the learning rate takes to fall. Training may stop sooner, or go on at the lowest rate."""
    seed: int

    def __post_init__(self) -> None:
        check_similarity(self.scoring.similarity)
        if self.loss not in LOSSES:
            raise InvalidArgument(f"loss is {self.loss[:80]!r}; training takes {' or '.join(LOSSES)}", "loss")
        _check_range("dimension", self.dimension, 1, MAX_DIMENSION)
        _check_range("batch", self.batch, 1, MAX_BATCH)
        if self.negatives != "all":
            _check_range("negatives", self.negatives, 1, MAX_NEGATIVES, ', or "all"')
        _check_range("temperature", self.temperature, 1e-6, 1e6)
        _check_range("learning_rate", self.learning_rate, 0, 1e38)
        _check_range("weight_decay", self.weight_decay, 0, 1e6)
        _check_range("epochs", self.epochs, 1, 10**9)
        _check_range("seed", self.seed, 0, 2**64 - 1)

    @staticmethod
    def for_graph(size: GraphSize, start: model.Model | None = None, **chosen: Any) -> "TrainingSettings":
        """The defaults for a graph, under the caller's choices. A choice of None is no choice.

        The choices are the fields, with `similarity` and `inverse_relations` in place of `scoring`. A model to `start`
        from fixes those two and the dimension.
        """
        _check_size(size)
        chosen = {name: value for name, value in chosen.items() if value is not None}
        if start is None:
            similarity = chosen.pop("similarity", "kl")
            check_similarity(similarity)
            scoring = model.Settings(similarity, inverse_relations=chosen.pop("inverse_relations", True))
        else:
            scoring = start.catalogue.settings
            _inherit(start, chosen)
        return TrainingSettings(**_defaults(size, chosen) | chosen, scoring=scoring)


def _defaults(size: GraphSize, chosen: dict[str, Any]) -> dict[str, Any]:
    is_shared, is_large = chosen.get("shared_negatives", True), size.entities > 20_000
    # A row decays in each step that uses it. Against all entities that is every step, however large the graph.
    decay_share = min(1.0, 10_000 / size.entities) if chosen.get("negatives") == "all" else 1.0
    return {
        "dimension": 64,
        "fixed_variance": False,
        "loss": "infonce",
        "temperature": round(min(8.0, 4 + 6 * size.entities / size.triples), 1),
        "batch": min(1024, max(16, size.triples // 32)),
        "negatives": (768 if is_large else 256) if is_shared else 32,
        "shared_negatives": True,
        "learning_rate": 0.04 if is_large else 0.05,
        "weight_decay": 0.06 * decay_share,
        "epochs": default_epochs(size),
        "seed": 0,
    }


def default_epochs(size: GraphSize) -> int:
    """How many epochs a graph takes by default. A small graph's epochs have few steps, so it needs more of them."""
    return max(8, min(50, round(6500 / math.sqrt(size.triples))))


def _inherit(start: model.Model, chosen: dict[str, Any]) -> None:
    """Replace the choices that a starting model fixes by its dimension, and refuse those that contradict it."""
    scoring = start.catalogue.settings
    if not start.catalogue.relations.count:
        raise InvalidArgument("start has no relations, so it cannot be trained on triples", "start")
    fixed = {"similarity": scoring.similarity, "inverse_relations": scoring.inverse_relations}
    for name, value in (fixed | {"dimension": start.dimension}).items():
        if (given := chosen.pop(name, value)) != value:
            raise InvalidArgument(f"{name} is {given!r}, but the model to start from has {value!r}; leave it out", name)
    chosen["dimension"] = start.dimension


def _check_size(size: GraphSize) -> None:
    if (rows := size.entities + 2 * size.relations) > MAX_ROWS:
        raise InvalidArgument(f"the ids in triples need {rows:,} rows; the limit is {MAX_ROWS:,}", "triples")


def _check_range(name: str, value: Any, lowest: float, highest: float, otherwise: str = "") -> None:
    if isinstance(value, str) or not lowest <= value <= highest:
        raise InvalidArgument(f"{name} is {value!r:.80}; it must be from {lowest:,} to {highest:,}{otherwise}", name)
