"""Building a model's indexes in the background, each once the model is scanned often enough to be worth it."""

import asyncio
import contextlib
import logging
import time
import weakref
from dataclasses import dataclass
from typing import TypeVar, cast

from gausscore.errors import ResourceExhausted
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.registry import Registry
from gausscore_server.engine.store.warming import typical_queries
from gausscore_server.index.changed.table import base_of
from gausscore_server.index.clusters.layout import working_bytes
from gausscore_server.index.table import CLUSTERS, Indexable
from gausscore_server.kernels.interface import Table
from gausscore_server.models.model import Model
from gausscore_server.ops.steps import Steps, advance

T = TypeVar("T")
log = logging.getLogger(__name__)

# An index is built once this many queries could have used it. For rankings, a large one waits for more,
# so that a short evaluation needs almost no memory.
_QUERIES_FIRST, _LARGE_RANKINGS_FIRST = 8, 2048
_LARGE_BYTES = 400 << 20
_RETRY_SECONDS = 10.0


@dataclass
class _Demand:
    share: float = 0.0  # of the scans that an index waits for
    not_before: float = 0.0  # when a build may next begin
    has_failed: bool = False


class IndexBuilder:
    """Builds one index at a time, on a worker and within the memory budget. Only the event loop may call it."""

    def __init__(self, registry: Registry, budget: MemoryBudget, workers: Workers) -> None:
        self._registry, self._budget, self._workers = registry, budget, workers
        self._demands = weakref.WeakKeyDictionary[Table, dict[str, _Demand]]()
        self.turn, self._tasks = asyncio.Lock(), set[asyncio.Task[None]]()

    def expect(self, model: Model, kind: str, queries: int, *, is_ranking: bool = False) -> None:
        """Note that so many queries are about to search all of a model's entities, and could use such an index."""
        table = base_of(model.tables["entities"])
        if kind not in table.index_needs:
            return
        demand = self._demands.setdefault(table, {}).setdefault(kind, _Demand())
        is_large = table.shape[0] * (3 * table.shape[1] + 20) > _LARGE_BYTES
        demand.share += queries / (_LARGE_RANKINGS_FIRST if is_ranking and is_large else _QUERIES_FIRST)
        if demand.share >= 1 and time.monotonic() >= demand.not_before:
            demand.not_before = float("inf")
            self._tasks.add(task := asyncio.create_task(self._build(weakref.ref(table), kind, demand)))
            task.add_done_callback(self._tasks.discard)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _build(self, reference: "weakref.ref[Table]", kind: str, demand: _Demand) -> None:
        """The table is held weakly, so that a model that is replaced while this waits for its turn is freed."""
        try:
            async with self.turn:
                if model := _serving(self._registry, reference()):
                    await self._workers.run_steps(self._steps(model, kind), Lane.STORE)
        except ResourceExhausted:
            if not demand.has_failed:
                log.warning("there is too little free memory for a model's %s; it does without until there is", kind)
            demand.has_failed = True
        except Exception:
            log.exception("a model's %s could not be built, so it does without", kind)
        demand.not_before = time.monotonic() + _RETRY_SECONDS

    def _steps(self, model: Model, kind: str) -> Steps[None]:
        table = cast(Indexable, base_of(model.tables["entities"]))
        with self._budget.claims() as claim:
            claim.take(table.index_needs[kind], f"the {kind}")
            if kind == CLUSTERS:
                claim.take_host(working_bytes(*table.shape), "the clusters")
            yield from while_served(self._registry, table, table.build_index(kind, typical_queries(model)))


def while_served(registry: Registry, table: Table, steps: Steps[T]) -> Steps[T | None]:
    """Work on a base table. It is dropped once no model is served from that table, so that the table is freed."""
    with contextlib.closing(steps):
        while _serving(registry, table):
            if result := advance(steps, 0):
                return result[0]
            yield
    return None


def _serving(registry: Registry, table: Table | None) -> Model | None:
    models = (resident.model for resident in list(registry.residents.values()))
    return next((model for model in models if base_of(model.tables["entities"]) is table), None)
