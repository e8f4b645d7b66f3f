"""Folding the changes of served tables into new bases, in the background."""

import asyncio
import logging
from functools import partial

from gausscore.errors import ResourceExhausted
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.registry import Registry
from gausscore_server.engine.store.warming import typical_queries
from gausscore_server.index.changed.folding import Fold, fold, folding_bytes, needs_folding
from gausscore_server.index.changed.table import ChangedTable
from gausscore_server.index.clusters.layout import working_bytes
from gausscore_server.index.table import CLUSTERS
from gausscore_server.models.model import Model
from gausscore_server.ops.steps import Steps

log = logging.getLogger(__name__)
_POLL_SECONDS, _RETRY_SECONDS = 0.25, 10.0


class TableFolding:
    """Folds one table at a time, on a worker and within the memory budget. Updates and queries go on meanwhile.

    A fold changes no answer and no version, so it needs no model's lock. It takes turns with the building of
    indexes, which it would otherwise make useless before they were finished.
    """

    def __init__(self, registry: Registry, budget: MemoryBudget, workers: Workers, turn: asyncio.Lock) -> None:
        self._registry, self._budget, self._workers, self._turn = registry, budget, workers, turn
        self._lacks_memory = False

    async def run(self) -> None:
        """Look for tables to fold until it is cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            results = [await self._fold(name, table) for name, table in self._due()]
            if not all(results):
                await asyncio.sleep(_RETRY_SECONDS)

    def _due(self) -> list[tuple[str, str]]:
        """The names of the models and tables that need folding."""
        models = {name: resident.model for name, resident in self._registry.residents.items()}
        return [
            (name, table_name)
            for name in models
            for table_name, table in models[name].tables.items()
            if needs_folding(table)
        ]

    async def _fold(self, name: str, table_name: str) -> bool:
        """Returns False if the fold failed. The table then goes on serving with its changes beside it."""
        try:
            async with self._turn:
                if (name, table_name) not in self._due():
                    return True
                done = await self._workers.run_steps(
                    self._steps(self._registry.residents[name].model, table_name), Lane.STORE
                )
        except ResourceExhausted:
            if not self._lacks_memory:
                log.warning("there is too little free memory to fold a model's changes", extra={"model": name})
            self._lacks_memory = True
            return False
        except Exception:
            log.exception("a model's changes could not be folded", extra={"model": name})
            return False
        self._lacks_memory = False
        self._apply(done)
        await asyncio.sleep(_POLL_SECONDS)
        self._apply(done)  # an update that was under way has made its version from the old base
        return True

    def _steps(self, model: Model, table_name: str) -> Steps[Fold]:
        table = model.tables[table_name]
        assert isinstance(table, ChangedTable)
        with self._budget.claims() as claim:
            claim.take(folding_bytes(table), "the folded table")
            if CLUSTERS in table.index_bytes:
                claim.take_host(working_bytes(*table.shape), "the folded table's clusters")
            return (yield from fold(table, partial(typical_queries, model)))

    def _apply(self, done: Fold) -> None:
        for resident in self._registry.residents.values():
            for table in resident.model.tables.values():
                done.apply(table)
