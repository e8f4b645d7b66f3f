"""From triples to batches of queries: the order of an epoch, and each step's negatives.

Every random choice is a function of the seed and of the epoch's or the step's number, so a step that is abandoned and
taken again draws the same.
"""

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.trainable import NO_ID, Batch, Ids
from gausscore_server.ops.gaussians import Array, refuse
from gausscore_server.training.settings import MAX_BATCH, GraphSize, TrainingSettings

SHARING = 128
"""How many queries share one draw of negatives."""
MAX_OWN_NEGATIVES = 1 << 27
"""In all of one step."""

INITIAL, ORDER, NEGATIVES = range(3)
_FEISTEL_ROUNDS = 6
_HEAD, _RELATION, _TAIL = range(3)


def generator(seed: int, purpose: int, number: int = 0) -> np.random.Generator:
    """An independent stream of random numbers."""
    return np.random.default_rng([purpose, number, seed])


def check_triples(triples: Array, size: GraphSize, field: str = "triples") -> Ids:
    """(n, 3) ids as contiguous int32. The kernels take them on trust, so their range is checked here."""
    if triples.ndim != 2 or triples.shape[1] != 3 or not len(triples):
        raise InvalidArgument(f"{field} has shape {triples.shape}; it must be (n, 3), with n of 1 or more", field)
    if triples.min() < 0 or triples.max() >= size.entities or triples[:, _RELATION].max() >= size.relations:
        bad = (triples < 0) | (triples >= [size.entities, size.relations, size.entities])
        refuse(triples, bad, field, f"the trainer has {size.entities} entities and {size.relations} relations")
    return np.ascontiguousarray(triples, np.int32)


def id_counts(size: GraphSize, settings: TrainingSettings, triples: int) -> tuple[int, int]:
    """How many listed and shared ids a batch of this many triples has, with sampled negatives."""
    queries, negatives = 2 * triples, _sampled(size, settings)
    if negatives is None:
        return queries, size.entities
    if settings.shared_negatives:
        return 2 * queries, -(-queries // SHARING) * negatives
    _check_own(queries * negatives, "negatives")
    return queries * (2 + negatives), 0


def _sampled(size: GraphSize, settings: TrainingSettings) -> int | None:
    """How many negatives to draw, or None to take all entities, which is better than drawing as many."""
    return None if settings.negatives == "all" or settings.negatives >= size.entities else settings.negatives


def _check_own(count: int, field: str) -> None:
    if count > MAX_OWN_NEGATIVES:
        problem = f"a step would have {count:,} negatives that are not shared; the limit is {MAX_OWN_NEGATIVES:,}"
        raise InvalidArgument(f"{problem}, so share them or take a smaller batch", field)


class Sampler:
    def __init__(self, triples: Ids, size: GraphSize, settings: TrainingSettings) -> None:
        from gausscore_server.kernels.cpu.training import graphs  # it compiles or loads kernels

        self._triples, self._size, self._settings, self._shuffled = triples, size, settings, graphs.shuffled
        self._negatives = _sampled(size, settings)
        self._everyone = np.arange(size.entities if self._negatives is None else 0, dtype=np.int32)[None]
        self._keys = (-1, np.empty(0, np.uint64))

    def triples(self, epoch: int, places: slice) -> Ids:
        """The triples at these places of an epoch's order."""
        if self._keys[0] != epoch:
            random = generator(self._settings.seed, ORDER, epoch)
            self._keys = epoch, random.integers(2**64, size=_FEISTEL_ROUNDS, dtype=np.uint64)
        chosen = np.empty((places.stop - places.start, 3), np.int32)
        self._shuffled(self._triples, self._keys[1], places.start, chosen)
        return chosen

    def draw(self, triples: Ids, step: int) -> Batch:
        """A query for each triple's tail and one for its head, with negatives drawn uniformly.

        A query's own entity is always among them. It tends to score well, and a uniform draw would rarely find it.
        """
        anchors, relations, signs, answers = self._queries(triples, (_TAIL, _HEAD))
        if self._negatives is None:
            return Batch(anchors, relations, signs, answers[:, None], self._everyone, len(anchors))
        shared = self._settings.shared_negatives
        shape = -(-len(anchors) // SHARING) if shared else len(anchors), self._negatives
        drawn = generator(self._settings.seed, NEGATIVES, step).integers(
            self._size.entities, size=shape, dtype=np.int32
        )
        if shared:
            return Batch(anchors, relations, signs, np.column_stack([answers, anchors]), drawn, SHARING)
        listed = np.column_stack([answers, anchors, drawn])
        return Batch(anchors, relations, signs, listed, self._everyone, len(anchors))

    def given(self, triples: Array, tails: Array | None, heads: Array | None, step: int) -> Batch:
        """The batch of a caller's triples. With negatives, it has queries only for the sides that have some.

        Negatives of shape (K,) or (1, K) are shared by all triples, and those of shape (n, K) are each triple's own.
        """
        triples, count = check_triples(triples, self._size, "batch"), len(triples)
        if count > MAX_BATCH:
            raise InvalidArgument(f"batch has {count:,} triples; the limit is {MAX_BATCH:,}", "batch")
        named = {_TAIL: ("tail_negatives", tails), _HEAD: ("head_negatives", heads)}
        sides = {side: self._check(field, ids, count) for side, (field, ids) in named.items() if ids is not None}
        if not sides:
            id_counts(self._size, self._settings, count)
            return self.draw(triples, step)
        anchors, relations, signs, answers = self._queries(triples, tuple(sides))
        widths = [max((ids.shape[1] for ids in sides.values() if (len(ids) > 1) == own), default=0) for own in (0, 1)]
        _check_own(len(anchors) * widths[1], "batch")
        shared = np.full((len(sides), widths[0]), NO_ID, np.int32)
        listed = np.full((len(anchors), 1 + widths[1]), NO_ID, np.int32)
        listed[:, 0] = answers
        for place, ids in enumerate(sides.values()):
            target = listed[place * count : (place + 1) * count, 1:] if len(ids) > 1 else shared[place : place + 1]
            target[:, : ids.shape[1]] = ids
        return Batch(anchors, relations, signs, listed, shared, count)

    def _check(self, field: str, ids: Array, count: int) -> Array:
        if ids.ndim not in (1, 2) or not ids.size or (ids.ndim == 2 and len(ids) not in (1, count)):
            rule = f"it must be (K,) for negatives that all triples share, or ({count}, K), with K of 1 or more"
            raise InvalidArgument(f"{field} has shape {ids.shape}; {rule}", field)
        refuse(ids, (ids < 0) | (ids >= self._size.entities), field, f"the trainer has {self._size.entities} entities")
        return np.atleast_2d(ids)

    def _queries(self, triples: Ids, sides: tuple[int, ...]) -> tuple[Array, Array, Array, Array]:
        """The anchors, relation rows, signs and answers of the queries that ask for these columns in turn."""
        inverse, relations = self._settings.scoring.inverse_relations, triples[:, _RELATION]
        rows = [2 * relations + (side == _HEAD) if inverse else relations for side in sides]
        signs = np.array([1 if side == _HEAD and not inverse else -1 for side in sides], np.float32)
        anchors, answers = (np.concatenate([triples[:, abs(end - side)] for side in sides]) for end in (_TAIL, _HEAD))
        return anchors, np.concatenate(rows), signs.repeat(len(triples)), answers
