"""The triples that `gausscore train` learns from, and the held-out ones that it ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore import Metrics, Model
from gausscore.errors import InvalidArgument
from gausscore_server.cli.output import progress
from gausscore_server.cli.reading import FileOptions, reading
from gausscore_server.formats.tabular.graph import read_graph

Triples = NDArray[np.integer[Any]]
KS = (1, 3, 10)


@dataclass(frozen=True)
class Result:
    """Filtered metrics in which a triple with an unseen entity or relation is a miss on both sides."""

    seen: Metrics | None
    """Of the other triples alone, if there are any."""
    triples: int
    unseen: int

    @property
    def mrr(self) -> float:
        return self.seen.reciprocal_rank_sum / (2 * self.triples) if self.seen else 0.0

    @property
    def hits(self) -> dict[int, float]:
        return {k: self.seen.hit_sums[k] / (2 * self.triples) if self.seen else 0.0 for k in KS}

    def as_dict(self) -> dict[str, Any]:
        counts = {"triples": self.triples, "unseen": self.unseen, "seen": self.seen and self.seen.as_dict()}
        return {"mrr": self.mrr, "hits": {str(k): share for k, share in self.hits.items()}, **counts}


@dataclass(frozen=True)
class HeldOut:
    """Validation or test triples. Those whose entities and relation all occur in training are `seen`."""

    ids: Triples
    seen: NDArray[np.bool_]

    @property
    def rankable(self) -> Triples:
        return self.ids[self.seen]

    def sample(self, count: int) -> "HeldOut":
        """At most this many of the triples, the same ones in every run."""
        chosen = np.sort(np.random.default_rng(0).permutation(len(self.ids))[:count])
        return HeldOut(self.ids[chosen], self.seen[chosen])

    def rank(self, model: Model, known: "HeldOut | None", advance: Callable[[int, int], None] | None = None) -> Result:
        """Filter by the model's triples, by these, and by the `known` ones."""
        metrics = None
        if self.seen.any():
            others = known.rankable if known and known is not self else None
            metrics = model.evaluate(self.rankable, known=others, ks=KS, on_progress=advance).both
        return Result(metrics, len(self.ids), int((~self.seen).sum()))


@dataclass(frozen=True)
class Splits:
    train: Triples
    labels: dict[str, Any]
    """Those of the training triples alone, as arguments of `Client.trainer`."""
    valid: HeldOut | None
    test: HeldOut | None


def read_splits(train: Path, valid: Path | None, test: Path | None, options: FileOptions) -> Splits:

    paths = [path for path in (train, valid, test) if path]
    with reading(options) as reader, progress("Reading triples"):
        graph = read_graph(reader, paths)
    for path, ids in zip(paths, graph.triples, strict=True):
        if not len(ids):
            raise InvalidArgument(f"{path} has no triples")
    learned, *others = graph.triples
    if max(graph.entities, graph.relations) < 2**31:
        learned = learned.astype(np.int32)
    held_out = [HeldOut(ids, _is_seen(ids, learned)) for ids in others]
    if valid and not held_out[0].seen.any():
        raise InvalidArgument(f"every triple of {valid} has an entity or a relation that {train} lacks")
    labels = {  # labels are numbered as they first appear, so those of the first file come first
        "entity_labels": graph.entity_labels and graph.entity_labels[: learned[:, ::2].max() + 1],
        "relation_labels": graph.relation_labels and graph.relation_labels[: learned[:, 1].max() + 1],
    }
    return Splits(learned, labels, held_out[0] if valid else None, held_out[-1] if test else None)


def _is_seen(ids: Triples, learned: Triples) -> NDArray[np.bool_]:
    return np.isin(ids[:, ::2], learned[:, ::2]).all(axis=1) & np.isin(ids[:, 1], learned[:, 1])
