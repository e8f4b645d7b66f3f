"""Queries to a model, from what the caller names to what the kernels take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Ints, Lists, Queries, Rows, Table
from gausscore_server.models.answers import query_codes
from gausscore_server.models.model import Model
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops.gaussians import Array, Gaussians, broadcast, locate
from gausscore_server.ops.similarities import Prepared, difference

Given: TypeAlias = Ints | Gaussians
"""The model's own entities or relations by id, or new entities."""

_SIDES = {
    ("heads", "relations"): "tail",
    ("tails", "relations"): "head",
    ("heads", "tails"): "relation",
    ("items",): "item",
}


@dataclass(frozen=True, slots=True)
class QueryBatch:
    """An array of queries that ask for one `side`. The arrays in `given` have its shape."""

    model: Model
    side: str
    shape: tuple[int, ...]
    given: tuple[Given, ...]
    source: "tuple[QueryBatch, slice | Ints] | None" = None
    """The batch that these queries were taken from and their flat positions there, for error messages."""

    @staticmethod
    def ask(model: Model, check_ids: bool = True, /, **named: Array | Gaussians) -> "QueryBatch":
        """From the caller's heads, relations, tails or items: keys, or checked Gaussians.

        Without `check_ids`, an unknown key is no error, and the caller must leave out the `lacking` queries.
        """
        names = next((names for names in _SIDES if set(names) == named.keys()), None)
        has_relations = bool(model.catalogue.relations.count)
        if names is None or (names == ("items",)) == has_relations:
            wanted = "two of heads, relations and tails" if has_relations else "items, as it has no relations"
            raise InvalidArgument(f"queries to this model need {wanted}; these have {', '.join(named) or 'nothing'}")
        given = [_resolve(model, name, named[name], check_ids) for name in names]
        shapes = [_shape(each) for each in given]
        shape = broadcast(**dict(zip(names, shapes, strict=True)))
        if len(set(shapes)) > 1:
            given = [_stretch(each, shape) for each in given]
        return QueryBatch(model, _SIDES[names], shape, tuple(given))

    @staticmethod
    def join(batches: Sequence["QueryBatch"]) -> "QueryBatch":
        """The queries of batches of one `kind`, in turn, as a vector."""
        if len(batches) == 1:
            return batches[0] if len(batches[0].shape) == 1 else batches[0].take(slice(None))
        columns = zip(*(QueryBatch.join([batch]).given for batch in batches), strict=True)
        given = tuple(map(_concatenate, columns))
        return QueryBatch(batches[0].model, batches[0].side, (sum(map(len, batches)),), given)

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> tuple[object, ...]:
        """What batches must share to be joined."""
        return self.model, self.side, *map(type, self.given)

    @property
    def table(self) -> Table:
        """The table that holds the answers."""
        return self.model.tables[self._table_name]

    @property
    def _table_name(self) -> str:
        return "relations" if self.side == "relation" else "entities"

    @property
    def answers(self) -> Vocabulary:
        return self.model.catalogue.relations if self.side == "relation" else self.model.catalogue.entities

    @property
    def stride(self) -> int:
        """An answer's row in `table` is its id times this."""
        return self.model.catalogue.settings.rows_per_relation if self.side == "relation" else 1

    def rows(self, ids: Ints | None = None) -> Rows:
        """The rows of these answers, or of all."""
        if self.stride == 1:
            return range(self.answers.count) if ids is None else ids
        return (np.arange(self.answers.count) if ids is None else ids) * self.stride

    def take(self, which: slice | Ints) -> "QueryBatch":
        """The queries at these flat positions, as a vector."""
        if len(self.shape) == 1:
            index: tuple[slice | Ints | None, ...] = (which,)
        elif self.shape:
            places = np.arange(*which.indices(len(self))) if isinstance(which, slice) else which
            index = np.unravel_index(places, self.shape)
        else:
            index = (None,)
        given = tuple(_select(each, index) for each in self.given)
        return QueryBatch(self.model, self.side, _shape(given[0]), given, (self, which))

    def lacking(self) -> NDArray[np.bool_]:
        """Which of a vector of queries name an unknown or removed key."""
        names = next(names for names, side in _SIDES.items() if side == self.side)
        lacking = np.zeros(len(self), bool)
        for name, given in zip(names, self.given, strict=True):
            if not isinstance(given, Gaussians):
                lacking |= _vocabulary(self.model, name).lacks(np.ascontiguousarray(given))
        return lacking

    def known_codes(self) -> Ints | None:
        """The query codes of a vector of queries; None if they can have no known answers."""
        first, second = self.given[0], self.given[-1]
        if self.side == "item" or isinstance(first, Gaussians) or isinstance(second, Gaussians):
            return None
        return query_codes(first, second)

    def known(self) -> Lists:
        """The model's known answers to a vector of queries."""
        codes, known = self.known_codes(), self.model.catalogue.known
        return known.answers[self.side].of(codes) if known and codes is not None else Lists.empty(len(self))

    def known_lengths(self) -> Ints:
        """How long the lists of `known` would be."""
        codes, known = self.known_codes(), self.model.catalogue.known
        return known.answers[self.side].lengths(codes) if known and codes is not None else np.zeros(len(self), np.int64)

    def prepare(self) -> Queries:
        """A vector of queries, ready for `table`."""
        queries, bounded = self._prepare()
        if not bounded.all():
            index, similarity = self._locate(int(bounded.argmin())), self.model.catalogue.settings.similarity
            raise InvalidArgument(
                f"{locate('queries', index) if index else 'the query'} has no finite {similarity} score in float32 with"
                " some rows: a variance that is divided by or logged is zero, or the values are too extreme",
                "queries",
                index,
            )
        return queries

    def _prepare(self) -> Prepared:
        catalogue, first = self.model.catalogue, self._entities(0)
        settings, extent = catalogue.settings, catalogue.page_stats[self._table_name].extent
        if self.side == "item":
            return settings.prepare_pair(first, extent)
        if self.side == "relation":
            with np.errstate(over="ignore"):
                return settings.prepare_pair(difference(first, self._entities(1)), extent)
        side, rows = self.side, np.asarray(self.given[1])
        if settings.inverse_relations:
            side, rows = "tail", 2 * rows + (side == "head")
        return settings.prepare_triple(side, first, self.model.gather("relations", np.ascontiguousarray(rows)), extent)

    def _locate(self, place: int) -> tuple[int, ...]:
        """The index, among the caller's queries, of the one at a flat position."""
        if self.source is None:
            return tuple(map(int, np.unravel_index(place, self.shape)))
        batch, which = self.source
        places = range(len(batch))[which] if isinstance(which, slice) else which
        return batch._locate(int(places[place]))

    def _entities(self, place: int) -> Gaussians:
        given = self.given[place]
        return given if isinstance(given, Gaussians) else self.model.gather("entities", np.ascontiguousarray(given))


def _vocabulary(model: Model, name: str) -> Vocabulary:
    return model.catalogue.relations if name == "relations" else model.catalogue.entities


def _resolve(model: Model, name: str, value: Array | Gaussians, check_ids: bool) -> Given:
    if not isinstance(value, Gaussians):
        vocabulary = _vocabulary(model, name)
        return vocabulary.resolve(value, name) if check_ids else vocabulary.find(value, name)
    if value.mean.shape[-1] != model.dimension:
        raise InvalidArgument(f"{name} has {value.mean.shape[-1]} dimensions; the model has {model.dimension}", name)
    return value


def _shape(given: Given) -> tuple[int, ...]:
    shape: tuple[int, ...] = given.mean.shape[:-1] if isinstance(given, Gaussians) else given.shape
    return shape


def _select(given: Given, index: tuple[slice | Ints | None, ...]) -> Given:
    return Gaussians(given.mean[index], given.variance[index]) if isinstance(given, Gaussians) else given[index]


def _concatenate(column: Sequence[Given]) -> Given:
    if isinstance(column[0], Gaussians):
        return Gaussians(*map(np.concatenate, zip(*column, strict=True)))
    return np.concatenate(column)


def _stretch(given: Given, shape: tuple[int, ...]) -> Given:
    if isinstance(given, Gaussians):
        return Gaussians(*(np.broadcast_to(part, (*shape, part.shape[-1])) for part in given))
    return np.broadcast_to(given, shape)
