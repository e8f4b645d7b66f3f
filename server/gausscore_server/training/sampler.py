"""From triples to batches of queries: the order of an epoch, and each step's negatives.

Every random choice is a function of the seed and of the epoch's or the step's number, so a step that is abandoned and
taken again draws the same.
"""

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.trainable import NO_ID, Batch, Ids
from gausscore_server.ops.gaussians import Array, refuse
from gausscore_server.ops.steps import Steps, parts, pause
from gausscore_server.training.settings import MAX_BATCH, GraphSize, TrainingSettings

SHARING = 128
"""How many queries share one draw of negatives."""
MAX_OWN_NEGATIVES = 1 << 27
"""In all of one step."""

INITIAL, ORDER, NEGATIVES = range(3)
_FEISTEL_ROUNDS = 6
_HEAD, _RELATION, _TAIL = range(3)
_FIELDS = {_TAIL: "tail_negatives", _HEAD: "head_negatives"}
_SLICE_TRIPLES, _SLICE_IDS = 1 << 14, 1 << 18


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


def widths(*negatives: Array) -> tuple[int, int]:
    """The most negatives that a query has of its own, and the most that it shares, among a caller's arrays."""
    own = [ids.shape[1] for ids in negatives if ids.ndim == 2 and len(ids) > 1]
    shared = [ids.size for ids in negatives if ids.ndim != 2 or len(ids) == 1]
    return max(own, default=0), max(shared, default=0)


def _sampled(size: GraphSize, settings: TrainingSettings) -> int | None:
    """How many negatives to draw, or None to take all entities, which is better than drawing as many."""
    return None if settings.negatives == "all" or settings.negatives >= size.entities else settings.negatives


def _check_own(count: int, field: str) -> None:
    if count > MAX_OWN_NEGATIVES:
        problem = f"a step would have {count:,} negatives that are not shared; the limit is {MAX_OWN_NEGATIVES:,}"
        raise InvalidArgument(f"{problem}, so share them or take a smaller batch", field)


class Sampler:
    def __init__(self, triples: Ids, size: GraphSize, settings: TrainingSettings, present: Ids | None = None) -> None:
        """Negatives are drawn from the `present` entities, which by default are all."""
        from gausscore_server.kernels.cpu.training import graphs  # it compiles or loads kernels

        self._triples, self._size, self._settings, self._shuffled = triples, size, settings, graphs.shuffled
        self._negatives = _sampled(size, settings)
        self._present = np.arange(size.entities, dtype=np.int32) if present is None else present
        self._round_keys = (-1, np.empty(0, np.uint64))

    def triples(self, epoch: int, places: slice) -> Steps[Ids]:
        """The triples at these places of an epoch's order."""
        if self._round_keys[0] != epoch:
            random = generator(self._settings.seed, ORDER, epoch)
            self._round_keys = epoch, random.integers(2**64, size=_FEISTEL_ROUNDS, dtype=np.uint64)
        chosen = np.empty((places.stop - places.start, 3), np.int32)
        for rows in parts(len(chosen), _SLICE_TRIPLES):
            yield from pause(rows)
            self._shuffled(self._triples, self._round_keys[1], places.start + rows.start, chosen[rows])
        return chosen

    def draw(self, triples: Ids, step: int) -> Steps[Batch]:
        """A query for each triple's tail and one for its head, with negatives drawn uniformly.

        A query's own entity is always among them. It tends to score well, and a uniform draw would rarely find it.
        """
        if self._negatives is None:
            batch = yield from self._queries(triples, (_TAIL, _HEAD), 0)
            return batch._replace(shared=self._present[None], sharing=len(batch.anchors))
        is_shared = self._settings.shared_negatives
        batch = yield from self._queries(triples, (_TAIL, _HEAD), 1 if is_shared else 1 + self._negatives)
        batch.listed[:, 1], drawn = batch.anchors, batch.listed[:, 2:]
        if is_shared:
            drawn = np.empty((-(-len(batch.anchors) // SHARING), self._negatives), np.int32)
            batch = batch._replace(shared=drawn, sharing=SHARING)
        random = generator(self._settings.seed, NEGATIVES, step)
        for rows in parts(len(drawn), _SLICE_IDS // self._negatives):
            yield from pause(rows)
            places = random.integers(len(self._present), size=drawn[rows].shape, dtype=np.int32)
            drawn[rows] = places if len(self._present) == self._size.entities else self._present[places]
        return batch

    def given(self, triples: Array, tails: Array | None, heads: Array | None, step: int) -> Steps[Batch]:
        """The batch of a caller's triples. With negatives, it has queries only for the sides that have some.

        Negatives of shape (K,) or (1, K) are shared by all triples, and those of shape (n, K) are each triple's own.
        """
        if (count := len(triples)) > MAX_BATCH:
            raise InvalidArgument(f"batch has {count:,} triples; the limit is {MAX_BATCH:,}", "batch")
        triples = check_triples(triples, self._size, "batch")
        sides = {side: ids for side, ids in ((_TAIL, tails), (_HEAD, heads)) if ids is not None}
        if not sides:
            id_counts(self._size, self._settings, count)
            return (yield from self.draw(triples, step))
        for side, ids in sides.items():
            yield from self._check(_FIELDS[side], ids, count)
        own, common = widths(*sides.values())
        _check_own(len(sides) * count * own, "batch")
        batch = yield from self._queries(triples, tuple(sides), own)
        shared = np.full((len(sides), common), NO_ID, np.int32)
        for place, ids in enumerate(map(np.atleast_2d, sides.values())):
            target = batch.listed[place * count :, 1:] if len(ids) > 1 else shared[place:]
            for rows in parts(len(ids), _SLICE_IDS // ids.shape[1]):
                yield from pause(rows)
                target[rows, : ids.shape[1]] = ids[rows]
        return batch._replace(shared=shared)

    def _check(self, field: str, ids: Array, count: int) -> Steps[None]:
        if ids.ndim not in (1, 2) or not ids.size or (ids.ndim == 2 and len(ids) not in (1, count)):
            rule = f"it must be (K,) for negatives that all triples share, or ({count}, K), with K of 1 or more"
            raise InvalidArgument(f"{field} has shape {ids.shape}; {rule}", field)
        entities = self._size.entities
        for rows in parts(len(ids), _SLICE_IDS * len(ids) // ids.size):
            yield from pause(rows)
            bad = (ids[rows] < 0) | (ids[rows] >= entities)
            refuse(ids[rows], bad, field, f"the trainer has {entities} entities", rows.start)

    def _queries(self, triples: Ids, sides: tuple[int, ...], own: int) -> Steps[Batch]:
        """The queries that ask for these columns in turn, with space for `own` negatives each, but with none yet."""
        shape, inverse = (len(sides), len(triples)), self._settings.scoring.inverse_relations
        anchors, relations, signs = np.empty(shape, np.int32), np.empty(shape, np.int32), np.empty(shape, np.float32)
        listed = np.empty((*shape, 1 + own), np.int32)
        for rows in parts(len(triples), min(_SLICE_TRIPLES, _SLICE_IDS // (1 + own))):
            yield from pause(rows)
            listed[:, rows], relation = NO_ID, triples[rows, _RELATION]
            for place, side in enumerate(sides):
                anchors[place, rows], listed[place, rows, 0] = triples[rows, _TAIL - side], triples[rows, side]
                relations[place, rows] = 2 * relation + (side == _HEAD) if inverse else relation
                signs[place, rows] = 1 if side == _HEAD and not inverse else -1
        no_ids = np.empty((len(sides), 0), np.int32)
        return Batch(
            anchors.ravel(), relations.ravel(), signs.ravel(), listed.reshape(-1, 1 + own), no_ids, len(triples)
        )
