"""The GPU's `Parameters`. The tables, the moments and the gradients never leave the device.

A step uploads its ids in one transfer. It waits for the device twice, for its totals and for the update's flag, unless
it is long enough to need several slices.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from gausscore_server.kernels.arithmetic import KL
from gausscore_server.kernels.cuda.training.launches import Launch, Plan
from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.kernels.trainable import Batch, Objective, Optimiser, Totals

if TYPE_CHECKING:
    from gausscore_server.kernels.cuda.backend import CudaTable

_FEWEST_PROGRAMS = 512  # a smaller launch would leave part of a GPU idle, and take no less time


class CudaParameters:
    def __init__(self, table: "CudaTable", entities: int) -> None:
        """`table` is empty, and has a row for each entity and then for each relation."""
        self._table, self._device, self._entities = table, table.device, entities
        self._first = {"entities": 0, "relations": entities}
        (rows, dimension), zeros = table.shape, table.cells.new_zeros
        with self._device.loading():
            self._diverged = zeros(1, dtype=torch.int32)
            self._state = zeros((rows, 2, 2, dimension)), zeros((rows, 2)), entities, self._diverged
        self._plan: Plan | None = None
        self._kind = KL

    def write(self, table: str, first: int, mean: Floats, variance: Floats) -> None:
        start = self._first[table] + first
        self._table.write(MEAN, range(start, start + len(mean)), mean)
        self._table.write(VARIANCE, range(start, start + len(mean)), variance)

    def read(self, table: str, rows: range) -> tuple[Floats, Floats]:
        return self._table.gather(self._first[table] + np.arange(rows.start, rows.stop))

    def differentiate(
        self, batch: Batch, objective: Objective, pace: Pace = FULL_PACE
    ) -> Generator[None, None, Totals]:
        with self._device.scanning():
            if self._plan is None or self._plan.shape != Plan.shape_of(batch):
                self._plan = None  # the old arrays go before the new ones come
                self._plan = Plan(self._table.cells, self._table.shape[1], batch)
            plan, self._kind = self._plan, objective.kind
            plan.upload(batch, self._entities)
        yield from self._run(plan.differentiate(objective), pace)
        with self._device.scanning():
            return Totals(*plan.totals.sum(1).tolist())

    def update(self, optimiser: Optimiser, pace: Pace = FULL_PACE) -> Generator[None, None, bool]:
        assert self._plan is not None
        yield from self._run(self._plan.update(self._kind, self._state, optimiser), pace)
        with self._device.scanning():
            return not self._diverged.item()

    def _run(self, launches: Iterator[Launch], pace: Pace) -> Iterator[None]:
        """Queue the launches without waiting. After a slice's worth, wait for them and yield."""
        parts = self._launch_slices(launches, pace)
        while True:
            with self._device.scanning():  # it sets this thread's stream, so it must not last through a yield
                if not next(parts, False):
                    return
                self._diverged.item()
            yield

    def _launch_slices(self, launches: Iterator[Launch], pace: Pace) -> Iterator[bool]:
        spent = 0
        for kernel, form, tile, programs, terms, arguments in launches:
            first, cost = 0, max(1, terms // max(1, programs))
            while first < programs:
                if spent >= (budget := self._slice_terms(pace)):
                    yield True
                    spent = 0
                some = min(programs - first, max(_FEWEST_PROGRAMS, budget // cost))
                self._device.launch(kernel, form, tile, some, first, *arguments)
                first, spent = first + some, spent + some * cost

    def _slice_terms(self, pace: Pace) -> int:
        full = self._device.slice_terms
        return int(next(pace.parts(full, full)).stop)
