"""Two models that are to be compared: whether they rank the same things, and how a file's keys are found in both."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gausscore import Model, ModelInfo
from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.connection import any_query
from gausscore_server.cli.reading import model_lookup
from gausscore_server.formats.tabular.lookup import Lookup
from gausscore_server.formats.tabular.sheet import as_mask
from gausscore_server.process.arrow import start_arrow

Key = int | str


@dataclass(frozen=True)
class NamedModel:
    """One of the two models, and its `name` on the command line."""

    name: str
    model: Model
    info: ModelInfo

    def answers(self, of_relations: bool) -> tuple[pa.Array, NDArray[np.int64]]:
        """The keys and the ids of all entities that have not been removed, or of all relations.

        They are all the answers to any one query, which costs far less than reading the model.
        """
        count = self.info.relations if of_relations else self.info.entities
        found = self.model.top_k(**any_query(self.info, of_relations), k=count, exclude_known=False)
        return pa.array(found.labels[0], pa.large_string()) if found.labels else pa.array(found.ids[0]), found.ids[0]


@dataclass(frozen=True)
class Overlap:
    """The entities, or the relations, that two models rank."""

    shared: NDArray[Any]
    lone: list[list[Key]]
    """For each model, those that the other lacks."""
    has_same_ids: bool

    @staticmethod
    def of(a: NamedModel, b: NamedModel, of_relations: bool) -> "Overlap":
        if bool(a.info.relations) != bool(b.info.relations):
            raise InvalidArgument(f"one of {a.name} and {b.name} is a table of items, and the other has relations")
        if len({(each.info.has_entity_labels, each.info.has_relation_labels) for each in (a, b)}) > 1:
            raise InvalidArgument(f"only one of {a.name} and {b.name} has labels, so their rows cannot be matched")
        start_arrow()
        (ours, our_ids), (theirs, their_ids) = a.answers(of_relations), b.answers(of_relations)
        places = pc.index_in(ours, theirs)
        is_shared, matched = as_mask(places.is_valid()), places.drop_null().to_numpy()
        lone = ours.filter(~is_shared), theirs.take(np.delete(np.arange(len(theirs)), matched))
        return Overlap(
            ours.filter(is_shared).to_numpy(zero_copy_only=False),
            [sorted(keys.to_pylist()) for keys in lone],
            np.array_equal(our_ids[is_shared], their_ids[matched]),
        )

    def describe(self, a: NamedModel, b: NamedModel) -> str:
        """How many each model has alone, with examples."""
        return ", and ".join(
            f"{len(keys):,} only in {each.name} ({', '.join(quote(str(key)) for key in keys[:3])}"
            f"{', …' if keys[3:] else ''})"
            for each, keys in zip((a, b), self.lone, strict=True)
            if keys
        )


def shared_lookup(a: NamedModel, b: NamedModel) -> Lookup:
    """Look-ups in the first model that find only the labels that the second has too."""
    ours, theirs = (model_lookup(each.model, each.info) for each in (a, b))
    if not ((first := ours.search) and (second := theirs.search)):
        return ours

    def search(labels: Any) -> tuple[Any, Any]:
        entities, relations = (np.where(b >= 0, a, -1) for a, b in zip(first(labels), second(labels), strict=True))
        return entities, relations

    return replace(ours, search=search)
