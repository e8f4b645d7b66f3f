"""The CPU's `Parameters`: NumPy arrays, and the training kernels run on all cores, a slice at a time."""

from collections.abc import Generator
from functools import partial

import numpy as np

from gausscore_server.kernels.arithmetic import KL
from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.cpu.arrays import aligned
from gausscore_server.kernels.cpu.training import tasks, updates
from gausscore_server.kernels.cpu.training.layout import Scratch
from gausscore_server.kernels.cpu.training.plan import MOST_SHARED, SLICE_TERMS, SLICE_USES, Plan
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.kernels.trainable import Batch, Objective, Optimiser, Totals

_THREAD_TERMS = 1_500_000  # the least work that repays waking a thread
_SLICE_NUMBERS, _THREAD_NUMBERS = 600_000, 60_000  # for an update, in uses times dimensions


class CpuParameters:
    def __init__(self, entities: int, relations: int, dimension: int) -> None:
        count, self._dimension, self._padded = entities + relations, dimension, dimension + -dimension % LANES
        values, moments, bias = (aligned((count, width)) for width in (2 * dimension, 4 * dimension, 2))
        self._state = updates.State(values, moments, bias, np.zeros(count, np.int32), entities)
        self._first_rows = {"entities": 0, "relations": entities}
        vectors = 3 * dimension, 2 * dimension, 2 * MOST_SHARED
        self._scratch = [Scratch(*(aligned((each * LANES,)) for each in vectors)) for _ in range(cores.count())]
        self._plan: Plan | None = None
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
        if self._plan is None or not self._plan.fits(batch):
            self._plan = None  # the old arrays go before the new ones come
            self._plan = Plan(batch, self._padded)
        plan, self._kind = self._plan, objective.kind
        yield from plan.load(batch, self._state.entities)
        most = max(1, SLICE_TERMS // plan.task_terms) * cores.count()
        for together in plan.rounds():
            for part in pace.parts(len(together), most):
                some = together[part]
                threads = min(len(some), len(some) * plan.task_terms // _THREAD_TERMS)
                cores.share(partial(self._run, plan, objective, some, np.zeros(1, np.int64)), threads, pace)
                yield
        return Totals(*plan.work.totals.sum(0).tolist())

    def _run(self, plan: Plan, objective: Objective, some: Ints, counter: Ints, thread: int) -> None:
        tasks.run(self._state.values, plan.work, objective, some, counter, self._scratch[thread])

    def update(self, optimiser: Optimiser, pace: Pace = FULL_PACE) -> Generator[None, None, bool]:
        assert self._plan is not None
        plan, latest, found, counters = self._plan, self._state.latest, 0, np.zeros(2, np.int64)
        (previous, lengths, named), uses = plan.chains, len(plan.work.rows)
        for part in pace.parts(uses, SLICE_USES):
            if part.start:
                yield
            found = updates.link(plan.work.rows, part.start, part.stop, latest, previous, lengths, named, found)
        operands = self._state, self._kind, plan.work, previous
        # Where a chain is cut decides how its sum is rounded, so `longest` depends on neither the pace nor the cores.
        first, longest = 0, _SLICE_NUMBERS // self._padded
        while first < found:
            if first:
                yield
            while lengths[latest[named[first]]] > longest:
                updates.shorten(*operands, lengths, named[first], longest)
                yield
            most = next(pace.parts(uses, longest * cores.count())).stop + 1
            count, taken = updates.take_chains(named[first:found], latest, lengths, most, longest)
            work, counters[0] = partial(updates.step, *operands, optimiser, named[first : first + count], counters), 0
            cores.share(lambda _: work(), taken * self._padded // _THREAD_NUMBERS, pace)  # noqa: B023
            first += count
        return not counters[1]
