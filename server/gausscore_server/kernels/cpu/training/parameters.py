"""The CPU's `Parameters`: NumPy arrays, and the order in which the training kernels' tasks run."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np

from gausscore_server.kernels.arithmetic import FRACTION, KL, LIKELIHOOD, WEIGHTED
from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.cpu.training import gradients, updates, weights
from gausscore_server.kernels.cpu.training.gradients import CLEAR, CLOSE, OBSERVE, OPEN, PUSH
from gausscore_server.kernels.cpu.training.layout import CHUNK, STATISTICS, Block, Work
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.kernels.trainable import NO_ID, Batch, Ids, Objective, Optimiser, Totals

_BLOCK_NUMBERS = 1 << 16  # means in a block of negatives, which stays in the second-level cache
_LISTED_COST = 12  # a listed pair costs as much as this many shared ones
_SLICE_TERMS, _THREAD_TERMS = 20_000_000, 1_500_000  # a core's work between yields; the least that repays a thread
_SLICE_NUMBERS, _THREAD_NUMBERS = 600_000, 60_000  # the same for an update, in uses times dimensions
_SLICE_USES = 1 << 18


def _whole_vectors(count: int) -> int:
    return count + -count % LANES


def _aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    """Zeros that start on a cache line. The system supplies their pages when they are first written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class _Plan:
    """The arrays and the tasks for batches of one shape.

    If a query's shared negatives fit one block, a single task takes a chunk of queries from ids to gradients, and each
    chunk has its own gradients for those negatives. Otherwise the blocks are scored twice: once for the softmax's
    denominator, and once for the gradients, which all chunks that share the negatives add to.
    """

    def __init__(self, count: int, width: int, negatives: int, sharing: int, padded: int, block: int) -> None:
        self.shape = count, width, negatives, sharing
        self._negatives, self._block = negatives, block
        chunk = max(1, min(CHUNK, _SLICE_TERMS // 4 // (_LISTED_COST * width * padded)))
        self.task_terms = min(chunk, count) * (min(block, negatives) + _LISTED_COST * width) * padded
        starts = np.arange(0, count, sharing)[:, None] + np.arange(0, min(sharing, count), chunk)
        self._first = starts[starts < count]
        self._stop, self._place = np.append(self._first[1:], count), self._first % sharing // chunk
        self._fused = not negatives or (negatives <= block and self.task_terms < _SLICE_TERMS and chunk == CHUNK)
        groups = self._first // sharing
        self._copies = groups if self._fused else np.arange(groups[-1] + 1)
        self._use = 2 * count + negatives * (np.arange(len(groups)) if self._fused else groups)
        self._all = self._tasks(0, negatives, OPEN | CLEAR | OBSERVE | PUSH | CLOSE)

        stored = 2 * count + len(self._copies) * negatives + 1
        uses = stored + count * width
        self.operands: list[Any] = [
            *(_aligned((count, padded)) for _ in range(3)),
            _aligned((count,)),
            np.empty(count, np.int64),
        ]
        shapes = (count,), (count, 2 * padded), (count, _whole_vectors(width)), (stored, 2 * padded)
        signs, variances, listed, sums = map(_aligned, shapes)
        statistics = np.empty((count, STATISTICS))
        self.work = Work(np.empty(uses, np.int32), signs, variances, listed, sums, statistics, width)
        self.previous: Ids = np.empty(uses, np.int32)
        self.heads: Ids = np.empty(uses, np.int32)
        self.lengths: Ids = np.empty(uses, np.int32)

    def load(self, batch: Batch, entities: int) -> Generator[None, None, None]:
        """Fill the rows of a batch's uses."""
        count, rows, stored = len(batch.signs), self.work.rows, len(self.work.gradients)
        self.work.signs[:], rows[:count], rows[count : 2 * count] = (
            batch.signs,
            batch.anchors,
            batch.relations + entities,
        )
        shared = batch.shared[self._copies] if len(self._copies) > len(batch.shared) else batch.shared
        rows[stored - 1] = NO_ID  # the spare use
        for target, ids in ((rows[2 * count : stored - 1], shared.ravel()), (rows[stored:], batch.listed.ravel())):
            for part in FULL_PACE.parts(len(ids), 8 * _SLICE_USES):
                if part.start:
                    yield
                target[part] = ids[part]

    def rounds(self) -> Iterator[Ints]:
        """Lists of tasks that may run together, as no two of them have the same chunk or the same gradients."""
        if self._fused:
            yield self._all
            return
        yield self._tasks(0, 0, OPEN)
        turns = max(-(-self._negatives // self._block), int(self._place.max()) + 1)
        for stages in (OBSERVE | CLEAR * (self._place == 0), PUSH):
            for turn in range(turns):
                start = (self._place + turn) % turns * self._block
                tasks = self._tasks(start, np.minimum(self._block, self._negatives - start), stages)
                yield tasks[start < self._negatives]
        yield self._tasks(0, 0, CLOSE)

    def _tasks(self, start: Ints | int, negatives: Ints | int, stages: Ints | int) -> Ints:
        return np.stack(np.broadcast_arrays(self._first, self._stop, self._use + start, negatives, stages), axis=1)


class CpuParameters:
    def __init__(self, entities: int, relations: int, dimension: int) -> None:
        count, self._dimension, self._padded = entities + relations, dimension, _whole_vectors(dimension)
        values, moments, bias = (_aligned((count, width)) for width in (2 * dimension, 4 * dimension, 2))
        self._state = updates.State(values, moments, bias, entities)
        self._places = np.zeros(count, np.int32)
        self._first_rows = {"entities": 0, "relations": entities}
        self._block_rows = size = max(1, min(1024, _BLOCK_NUMBERS // self._padded) // LANES) * LANES
        shapes = (size, self._padded), (size, self._padded), (size * CHUNK,)
        self._blocks = [Block(np.empty(size, np.int32), *map(_aligned, shapes)) for _ in range(cores.count())]
        self._plan: _Plan | None = None
        self._kind = KL

    def write(self, table: str, first: int, mean: Floats, variance: Floats) -> None:
        rows, state = self._rows(table, range(first, first + len(mean))), self._state
        state.values[rows, : self._dimension], state.values[rows, self._dimension :] = mean, variance
        state.moments[rows] = state.bias[rows] = 0

    def read(self, table: str, rows: range) -> tuple[Floats, Floats]:
        values = self._state.values[self._rows(table, rows)]
        return values[:, : self._dimension].copy(), values[:, self._dimension :].copy()

    def _rows(self, table: str, rows: range) -> slice:
        return slice(self._first_rows[table] + rows.start, self._first_rows[table] + rows.stop)

    def differentiate(
        self, batch: Batch, objective: Objective, pace: Pace = FULL_PACE
    ) -> Generator[None, None, Totals]:
        count, width = batch.listed.shape
        shape = count, width, batch.shared.shape[1], batch.sharing
        if self._plan is None or self._plan.shape != shape:
            self._plan = None  # the old arrays go before the new ones come
            self._plan = _Plan(*shape, self._padded, self._block_rows)
        plan, self._kind = self._plan, objective.kind
        yield from plan.load(batch, self._state.entities)
        queries = Queries({KL: WEIGHTED, LIKELIHOOD: FRACTION}[objective.kind], objective.factor, *plan.operands)
        run = partial(gradients.run, self._state.values, queries, plan.work, objective)
        most = max(1, _SLICE_TERMS // plan.task_terms) * cores.count()
        for tasks in plan.rounds():
            for part in pace.parts(len(tasks), most):
                some = tasks[part]
                threads = min(len(some), len(some) * plan.task_terms // _THREAD_TERMS)
                cores.share(partial(self._on_thread, partial(run, some, np.zeros(1, np.int64))), threads, pace)
                yield
        totals = np.zeros(len(Totals._fields))
        for part in pace.parts(count, _SLICE_USES):
            if part.start:
                yield
            weights.add_up(plan.work.statistics[part], totals)
        return Totals(*totals.tolist())

    def _on_thread(self, run: Callable[[Block], None], thread: int) -> None:
        run(self._blocks[thread])

    def update(self, optimiser: Optimiser, pace: Pace = FULL_PACE) -> Generator[None, None, bool]:
        assert self._plan is not None
        plan, found, counters = self._plan, 0, np.zeros(2, np.int64)
        chains, uses = (plan.previous, plan.heads, plan.lengths), len(plan.work.rows)
        for part in pace.parts(uses, _SLICE_USES):
            if part.start:
                yield
            found = updates.link(plan.work.rows, part.start, part.stop, self._places, *chains, found)
        operands = self._kind, plan.operands[0], plan.work, plan.previous
        # Where a chain is cut decides how its sum is rounded, so `longest` depends on neither the pace nor the cores.
        first, longest = 0, _SLICE_NUMBERS // self._padded
        while first < found:
            if first:
                yield
            while plan.lengths[first] > longest:
                plan.heads[first] = updates.shorten(self._state.values, *operands, plan.heads[first], longest)
                plan.lengths[first] -= longest - 1
                yield
            most = next(pace.parts(uses, longest * cores.count())).stop + 1
            count, taken = updates.take_chains(plan.lengths[first:found], most, longest)
            heads, counters[0] = plan.heads[first : first + count], 0
            work = partial(updates.step, self._state, *operands, optimiser, heads, counters)
            cores.share(lambda _: work(), taken * self._padded // _THREAD_NUMBERS, pace)  # noqa: B023
            first += count
        return not counters[1]
