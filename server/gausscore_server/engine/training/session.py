"""One trainer as the server runs it: its calls take turns, claim their memory, and count as long jobs."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from prometheus_client import Counter

from gausscore.errors import Cancelled, quote
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.engine.store.budget import Claim, MemoryBudget
from gausscore_server.engine.training.graph import Graph
from gausscore_server.kernels.interface import Table
from gausscore_server.models.known import INDEXING_BYTES, NO_KNOWN, Known
from gausscore_server.models.model import Model
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps, parts
from gausscore_server.training.settings import MAX_BATCH
from gausscore_server.training.trainer import Progress, Trainer, footprint, step_bytes

T = TypeVar("T")
_COPIED_AT_ONCE = 1 << 18  # means


class Counters(NamedTuple):
    steps: Counter
    triples: Counter


class Session:
    def __init__(
        self, name: str, trainer: Trainer, graph: Graph, start: Model | None, budget: MemoryBudget, counters: Counters
    ) -> None:
        self.name, self.trainer, self.graph = name, trainer, graph
        self.used = time.monotonic()
        self.is_closed = False
        self._budget, self._counters, self._lock = budget, counters, asyncio.Lock()
        self._known, self._is_indexed = start.catalogue.known if start else NO_KNOWN, False
        self._step_bytes = 0  # of the largest step so far

    @property
    def nbytes(self) -> int:
        """Its memory. Once there has been a snapshot, that includes the index of the known triples."""
        needs = footprint(self.trainer.size, self.trainer.settings)
        return needs.device + needs.host + self.graph.label_bytes + self._known.nbytes

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    async def epoch(self, ticket: Ticket) -> Progress:
        size, settings = self.trainer.size, self.trainer.settings
        needed = step_bytes(size, settings, min(settings.batch, size.triples))
        return await self._train(ticket, self.trainer.epoch(ticket.scheduler.pace), needed, 0)

    async def step(self, ticket: Ticket, batch: Array, tails: Array | None, heads: Array | None) -> Progress:
        count = min(len(batch), MAX_BATCH)  # the trainer refuses a larger one
        needed = step_bytes(self.trainer.size, self.trainer.settings, count, tails, heads)
        return await self._train(ticket, self.trainer.step(batch, tails, heads, ticket.scheduler.pace), needed, count)

    async def copy(self, ticket: Ticket) -> tuple[dict[str, Table], Known]:
        """New tables with the values between two steps, and the known triples."""
        async with self._turn():
            await ticket.run(self.trainer.settle())
            with self._budget.claims() as claim:
                return await ticket.offload_steps(self._watched(self._copy(claim)))

    async def share(self, ticket: Ticket, earlier: Model) -> tuple[dict[str, Table], Known]:
        """The same for an earlier snapshot. Its tables are copied only if the store must overwrite removed rows."""
        if not earlier.catalogue.entities.removed:
            return earlier.tables, earlier.catalogue.known

        def read(name: str, rows: range) -> Iterable[Array]:
            return earlier.tables[name].gather(np.arange(rows.start, rows.stop))

        counts = {name: table.shape[0] for name, table in earlier.tables.items()}
        with self._budget.claims() as claim:
            tables = await ticket.offload_steps(self._new_tables(claim, counts, earlier.dimension, read))
        return tables, earlier.catalogue.known

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                yield
            finally:
                self.used = time.monotonic()

    async def _train(self, ticket: Ticket, work: Steps[Progress], needed: int, given: int) -> Progress:
        """Run an epoch, or a step on the `given` number of triples, whose arrays take `needed` bytes."""
        async with self._turn():
            with self._budget.claims() as claim:
                if needed > self._step_bytes:
                    claim.take(needed - self._step_bytes, "the step's arrays")
                progress = await ticket.run(self._watched(work, given))
            self._step_bytes = max(self._step_bytes, needed)
        ticket.meters.pairs.inc(progress.metrics.positives + progress.metrics.negatives)
        return progress

    def _watched(self, work: Steps[T], given: int = 0) -> Steps[T]:
        """Stop if the trainer is closed, and count steps as they are taken, since an epoch may outlast many scrapes."""
        with contextlib.closing(work):
            while not self.is_closed:
                steps, triples = self.trainer.steps, self._epoch_triples()
                try:
                    next(work)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                finally:
                    if self.trainer.steps > steps:
                        self._counters.steps.inc(self.trainer.steps - steps)
                        self._counters.triples.inc(given or self._epoch_triples() - triples)
                yield
        raise Cancelled(f"the trainer {quote(self.name)} was closed during this call")

    def _epoch_triples(self) -> int:
        return self.trainer.epochs * self.trainer.size.triples + self.trainer.place

    def _copy(self, claim: Claim) -> Steps[tuple[dict[str, Table], Known]]:
        size, settings = self.trainer.size, self.trainer.settings
        if not self._is_indexed:  # the index is several times as large as the triples, so it waits for the first need
            merging = self._known.nbytes + INDEXING_BYTES * size.triples if self._known else 0
            with self._budget.claims() as indexing:
                indexing.take_host(INDEXING_BYTES * size.triples + merging, "the index of the known triples")
                self._known = yield from self._known.adding(self.graph.triples)
            self._is_indexed = True
        counts = {"entities": size.entities, "relations": size.relations * settings.scoring.rows_per_relation}
        return (yield from self._new_tables(claim, counts, settings.dimension, self.trainer.read)), self._known

    def _new_tables(
        self, claim: Claim, counts: dict[str, int], dimension: int, read: Callable[[str, range], Iterable[Array]]
    ) -> Steps[dict[str, Table]]:
        claim.take_tables(8 * sum(counts.values()) * dimension)
        tables = {name: self._budget.backend.allocate(count, dimension) for name, count in counts.items()}
        for name, table in tables.items():
            for block in parts(counts[name], _COPIED_AT_ONCE // dimension):
                yield
                rows = range(block.start, block.stop)
                for part, values in enumerate(read(name, rows)):
                    table.write(part, rows, values)
        return tables
