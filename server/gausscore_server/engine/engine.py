"""The engine: a device, its queue and its models, put together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from gausscore.errors import InvalidArgument
from gausscore_server.engine.gauges import watch_device, watch_folder, watch_models, watch_queue
from gausscore_server.engine.kernel_check import check_kernels
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.queries.filters import FilterCache
from gausscore_server.engine.queries.recall.search import ApproximateSearch
from gausscore_server.engine.scheduling.admission import Admission
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.indexes import IndexBuilder
from gausscore_server.engine.store.registry import Registry
from gausscore_server.engine.store.store import Store
from gausscore_server.engine.store.table_folding import TableFolding
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.engine.training.trainers import Trainers
from gausscore_server.kernels.interface import Backend

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25


class Engine:
    def __init__(self, backend: Backend, limits: Limits, folder: Path | None, telemetry: Telemetry) -> None:
        if folder and not folder.is_dir():
            raise InvalidArgument(f"the models folder {folder} is not a folder")
        self.backend, self.limits, self.telemetry = backend, limits, telemetry
        self.device = backend.local
        """This process's own back end, for a caller's tensors, which are not worth sending to other processes."""
        self.registry, self.workers = Registry(), Workers()
        self.budget = MemoryBudget(backend, limits)
        self.store = Store(self.registry, self.budget, self.workers, Folder(folder) if folder else None, telemetry)
        indexes = IndexBuilder(self.registry, self.budget, self.workers)
        self._folding = TableFolding(self.registry, self.budget, self.workers, indexes.turn)
        self.admission = Admission(limits, backend, self.workers, indexes)
        self.filters = FilterCache()
        self.recall = ApproximateSearch(self.admission.scheduler, self.registry, telemetry)
        self.trainers = Trainers(self.registry, self.store, self.budget, telemetry)
        watch_queue(telemetry, self.admission)
        watch_models(telemetry, self.registry)
        watch_folder(telemetry, self.store, self.registry)
        watch_device(telemetry, backend)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Check the kernels and load the folder; then, within the block, follow the folder and the leases."""
        try:
            await self.workers.run(lambda: check_kernels(self.backend), Lane.STORE)
            async with self.store.following():
                upkeep, folding = asyncio.create_task(self._expire_leases()), asyncio.create_task(self._folding.run())
                try:
                    yield
                finally:
                    upkeep.cancel()
                    folding.cancel()
        finally:
            self.admission.scheduler.stop()
            await self.recall.stop()
            await self.admission.indexes.stop()
            self.workers.stop()

    def is_alive(self) -> bool:
        """Whether the compute thread runs and the device computes. It may block."""
        try:
            self.backend.check()
        except Exception as error:
            log.exception("the device has failed", extra={"reason": str(error)})
            return False
        return self.admission.scheduler.alive

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self.registry.expire(self.limits.lease_seconds)
            self.trainers.expire(self.limits.lease_seconds)
