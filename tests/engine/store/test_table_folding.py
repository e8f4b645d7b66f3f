"""Folding in the background: it moves the served version to a new base, and waits while memory is short."""

import asyncio
import contextlib
import logging
from types import SimpleNamespace

import pytest

from gausscore_server.engine.limits import Limits
from gausscore_server.engine.scheduling.workers import Workers
from gausscore_server.engine.store import table_folding
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.registry import Registry, Resident
from gausscore_server.index.changed.folding import needs_folding
from tests.index.changed.test_table import Version
from tests.kernels.backends import opened


@pytest.mark.parametrize("refusals", [0, 3])
def test_a_served_table_is_folded_once_there_is_memory(refusals, monkeypatch, caplog):
    backend, registry, workers = opened("cpu"), Registry(), Workers()
    version, free = Version.first(backend, 500).changed(written=30, removed=4), iter([0] * refusals)
    registry.residents["shop"] = Resident("shop", SimpleNamespace(tables={"entities": version.table}), "memory")
    monkeypatch.setattr(backend, "memory", lambda: (0, next(free, 1 << 30)))
    monkeypatch.setattr(table_folding, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(table_folding, "_RETRY_SECONDS", 0.001)

    async def until_folded():
        budget = MemoryBudget(backend, Limits())
        task = asyncio.create_task(table_folding.TableFolding(registry, budget, workers, asyncio.Lock()).run())
        while needs_folding(version.table):
            await asyncio.wait([task], timeout=0.001)
            assert not task.done()

    with contextlib.ExitStack() as stack, caplog.at_level(logging.WARNING):
        stack.callback(workers.stop)
        asyncio.run(asyncio.wait_for(until_folded(), 120))
    assert sum("too little free memory" in record.message for record in caplog.records) == bool(refusals)
    version.check()
