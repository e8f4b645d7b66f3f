"""The arrays of a training step on the CPU, and its tasks in order."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from gausscore_server.kernels.cpu.arrays import aligned
from gausscore_server.kernels.cpu.training.layout import CHUNK, STATISTICS, Work
from gausscore_server.kernels.cpu.training.tasks import CLEAR, OBSERVE, PUSH
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.scan import FULL_PACE
from gausscore_server.kernels.trainable import NO_ID, Batch, Totals

SLICE_TERMS, SLICE_USES = 30_000_000, 1 << 18  # a core's work between yields
MOST_SHARED = 1024  # negatives in a task
# The means in a block of shared negatives. If one chunk alone has them, a larger block costs no memory, and saves
# scoring them twice.
_BLOCK_NUMBERS, _LONE_BLOCK_NUMBERS = 1 << 16, 1 << 18
_LISTED_COST = 10  # a listed pair costs as much as this many shared ones


def _block_rows(numbers: int, padded: int) -> int:
    return max(1, min(MOST_SHARED, numbers // padded) // LANES) * LANES


def _shape_of(batch: Batch) -> tuple[int, ...]:
    return *batch.listed.shape, batch.shared.shape[1], batch.sharing


class Plan:
    """The arrays and the tasks for batches of one shape.

    If a query's negatives fit one block, a single task takes a chunk of queries from ids to gradients, and each chunk
    has its own gradients for the shared ones. Otherwise the blocks are scored twice: once for the softmax's
    denominator, and once for the gradients, which all chunks that share the negatives add to.
    """

    def __init__(self, batch: Batch, padded: int) -> None:
        self._shape = count, width, negatives, sharing = _shape_of(batch)
        chunk, block = CHUNK if negatives else LANES, _block_rows(_BLOCK_NUMBERS, padded)
        self._block = _block_rows(_LONE_BLOCK_NUMBERS, padded) if min(sharing, count) <= chunk else block
        self._listed = min(width, block * LANES // 2 // chunk)  # the most listed entities in a task
        self.task_terms = min(chunk, count) * (min(self._block, negatives) + _LISTED_COST * self._listed) * padded
        starts = np.arange(0, count, sharing)[:, None] + np.arange(0, min(sharing, count), chunk)
        first = starts[starts < count]
        self._chunks = np.arange(len(first)), first, np.append(first[1:], count)
        self._place, groups = first % sharing // chunk, first // sharing
        self._is_fused = negatives <= self._block and width == self._listed
        self._copies = groups if self._is_fused else np.arange(groups[-1] + 1)
        self._use = 2 * count + negatives * (np.arange(len(groups)) if self._is_fused else groups)
        self._whole = self._tasks(0, width, 0, negatives, CLEAR | OBSERVE | PUSH)

        stored = 2 * count + len(self._copies) * negatives + 1
        rows, *self.chains = np.empty((4, stored + count * width), np.int32)
        self.work = Work(
            rows=rows,
            signs=aligned((count,)),
            queries=aligned((count, 3 * padded)),
            relation_uses=np.empty(count, np.int32),
            weights=aligned((count, width)),
            gradients=aligned((stored, 2 * padded)),
            statistics=aligned((len(first), chunk // LANES, STATISTICS)),
            totals=np.empty((len(first), len(Totals._fields))),
        )

    def fits(self, batch: Batch) -> bool:
        return self._shape == _shape_of(batch)

    def load(self, batch: Batch, entities: int) -> Generator[None, None, None]:
        """Fill the rows of a batch's uses."""
        count, rows, stored = len(batch.signs), self.work.rows, len(self.work.gradients)
        self.work.signs[:], rows[:count] = batch.signs, batch.anchors
        np.add(batch.relations, entities, out=rows[count : 2 * count])
        shared = batch.shared[self._copies] if len(self._copies) > len(batch.shared) else batch.shared
        rows[stored - 1] = NO_ID  # the spare use
        for target, ids in ((rows[2 * count : stored - 1], shared.ravel()), (rows[stored:], batch.listed.ravel())):
            for part in FULL_PACE.parts(len(ids), 8 * SLICE_USES):
                if part.start:
                    yield
                target[part] = ids[part]

    def rounds(self) -> Iterator[Ints]:
        """Lists of tasks that may run together, as no two of them have the same chunk or the same gradients."""
        if self._is_fused:
            yield self._whole
            return
        _, width, negatives, _ = self._shape
        yield self._tasks(0, self._listed, 0, 0, OBSERVE)
        turns = max(-(-negatives // self._block), int(self._place.max()) + 1) if negatives else 0
        for stages in (OBSERVE | CLEAR * (self._place == 0), PUSH):
            for column in range(self._listed, width, self._listed):
                yield self._tasks(column, min(self._listed, width - column), 0, 0, stages)
            for turn in range(turns):
                start = (self._place + turn) % turns * self._block
                yield self._tasks(0, 0, start, np.minimum(self._block, negatives - start), stages)[start < negatives]
        yield self._tasks(0, self._listed, 0, 0, PUSH)

    def _tasks(self, column: int, listed: int, start: Any, shared: Any, stages: Any) -> Ints:
        """A task for each chunk, with the fields that `tasks.run` takes."""
        return np.stack(np.broadcast_arrays(*self._chunks, column, listed, self._use + start, shared, stages), axis=1)
