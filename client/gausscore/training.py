"""What the calls on a trainer return, and the similarities that it takes."""

from dataclasses import dataclass
from typing import Literal

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics

SIMILARITIES = ("kl", "expected_likelihood")
"""Those that a trainer takes."""


def check_similarity(name: object) -> None:
    if name not in SIMILARITIES:
        raise InvalidArgument(f"similarity is {name!r:.80}; training takes {' or '.join(SIMILARITIES)}", "similarity")


@dataclass(frozen=True)
class TrainerSettings:
    """The caller's choices, and the server's for the rest. `client.trainer(triples, **vars(settings))` repeats them."""

    dimension: int
    similarity: str
    inverse_relations: bool
    fixed_variance: bool
    loss: str
    temperature: float
    batch: int
    negatives: int | Literal["all"]
    shared_negatives: bool
    learning_rate: float
    weight_decay: float
    epochs: int
    seed: int


@dataclass(frozen=True)
class TrainerInfo:
    """A trainer's graph and settings, and how many `steps` and `epochs` it has finished."""

    name: str
    settings: TrainerSettings
    entities: int
    relations: int
    triples: int
    steps: int
    epochs: int
    bytes: int
    device: str
    lease_seconds: float


@dataclass(frozen=True)
class TrainingResult:
    """What an epoch or a step saw, each batch before its update. `steps` and `epochs` are the trainer's so far."""

    loss: float
    metrics: Metrics
    """Of each answer's rank among its query's negatives, which is no substitute for an evaluation."""
    steps: int
    epochs: int
    learning_rate: float
