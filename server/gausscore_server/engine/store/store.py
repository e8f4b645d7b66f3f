"""Every change to the models being served: uploads, updates, deletions and rollbacks.

A new version is built and checked on worker threads while the old one serves. If the model has a file, the change is
on the disk before it is served. Changes to one name take turns, in all the processes that share the folder.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
from pyroaring import FrozenBitMap

from gausscore.errors import FailedPrecondition, ResourceExhausted, quote
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.drafts import Draft, updated_model
from gausscore_server.engine.store.journal import replay
from gausscore_server.engine.store.journal.stored import Stored
from gausscore_server.engine.store.persistence import kept_versions
from gausscore_server.engine.store.persistence.follower import Follower
from gausscore_server.engine.store.persistence.polling import Polling
from gausscore_server.engine.store.persistence.publisher import Publisher, to_the_end
from gausscore_server.engine.store.registry import Registry, Resident, check_name, is_valid_name
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.kernels.interface import Table
from gausscore_server.models.building import Builder, Column
from gausscore_server.models.id_sets import NO_IDS
from gausscore_server.models.known import Known
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Model, Settings
from gausscore_server.models.tags import NO_TAGS, Tags
from gausscore_server.models.updating import Update
from gausscore_server.ops.steps import Steps


class Store:
    """A write's `replaces` is the version that the model must be at, or "" if there must be none, or None for any."""

    def __init__(
        self, registry: Registry, budget: MemoryBudget, workers: Workers, folder: Folder | None, telemetry: Telemetry
    ) -> None:
        self._registry, self._budget, self._workers, self._telemetry = registry, budget, workers, telemetry
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._files = None
        if folder:
            self._files = Publisher(Follower(folder, registry, budget, workers, telemetry, self._check_place))

    @property
    def stored(self) -> dict[str, Stored]:
        """Where each model of the folder is on the disk. Any thread may ask."""
        return dict(self._files.follower.stored) if self._files else {}

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Load the folder's models, and follow it within the block."""
        async with Polling(self._files, self._lock, self._telemetry) if self._files else nullcontext():
            yield

    async def load(self, name: str, path: Path) -> None:
        """Serve a file from anywhere, with its updates. Later changes are made in memory alone."""
        async with self._lock(name):
            self._check_place(name)
            model = await self._workers.run_steps(replay.load_whole(path, self._budget), Lane.STORE)
            if self._files:
                self._files.follower.stored.pop(name, None)
            self._registry.install(name, model, "memory")

    @asynccontextmanager
    async def draft(self, name: str, builder: Builder, temporary: bool, allocate: bool = True) -> AsyncIterator[Draft]:
        """Begin a whole new model. Unless it is committed within the block, it leaves nothing behind."""
        self._check_place(name, temporary)
        with self._budget.claims() as claim:
            async with self._files.writing(name) if self._files and not temporary else nullcontext() as writer:
                take_memory = claim.allocate if allocate else claim.take_buffers
                await self._workers.run(partial(take_memory, builder), Lane.STORE)
                draft = Draft(name, temporary, builder, writer, self._workers, claim.backend)
                try:
                    yield draft
                finally:
                    await draft.stop()

    async def commit(self, draft: Draft, finish: Steps[Model], replaces: str | None = None) -> Resident:
        """Run `finish`, which ends in `draft.finish`, and serve its model in place of any of that name."""
        await draft.drain()
        model, name = await self._workers.run_steps(finish, Lane.STORE), draft.name
        files = self._files if draft.writer else None
        async with self._lock(name), files.locked(name) if files else nullcontext():
            await self._check_replaces(name, replaces, files)
            self._check_place(name, draft.temporary)
            if not (files and draft.writer):
                return self._registry.install(name, model, "temporary" if draft.temporary else "memory")
            if not await to_the_end(files.publish(name, draft.writer, model, replaces is not None)):
                await self._refuse_overtaken(name, replaces, files)
            resident = self._registry.get(name)
        await kept_versions.trim(files)
        return resident

    async def put_tables(
        self,
        name: str,
        settings: Settings,
        tables: dict[str, Table],
        labels: tuple[Labels | None, Labels | None],
        known: Known,
        temporary: bool,
        replaces: str | None = None,
        tags: Tags = NO_TAGS,
        removed: FrozenBitMap = NO_IDS,
    ) -> Resident:
        """Serve tables that are on the device already, without copying them. Nothing may write to them afterwards."""
        float32 = np.dtype(np.float32)
        columns = [Column(key, part, float32, tables[key].shape) for key in tables for part in ("mean", "variance")]
        async with self.draft(name, Builder(settings, columns), temporary, allocate=False) as draft:
            draft.builder.removed = removed
            await self._workers.run_steps(draft.adopt(tables), Lane.STORE)
            return await self.commit(draft, draft.finish(*labels, known, tags), replaces)

    async def update(self, name: str, version: str, update: Update) -> Resident:
        async with self._lock(name):
            if files := await self._files_of(name):
                await files.update(name, version, update)
                return self._registry.get(name)
            old = self._registry.get(name, version)
            model, _ = await self._workers.run_steps(updated_model(old.model, update, self._budget), Lane.STORE)
            return self._registry.install(name, model, old.storage, is_update=True)

    async def delete(self, name: str, version: str) -> None:
        """Remove a model. Without a `version`, its file goes whatever it holds, even if it was refused."""
        async with self._lock(name):
            if not (files := await self._files_of(name)):
                self._registry.get(name, version)
                self._registry.remove(name, "it was deleted")
                return
            async with files.locked(name):
                if version:
                    await files.follower.catch_up(name)
                    self._registry.get(name, version)
                    self._registry.check_file(name)
                if not await to_the_end(files.remove(name, bool(version))):
                    await self._refuse_overtaken(name, version, files)
        await kept_versions.trim(files)

    async def rollback(self, name: str, replaces: str | None) -> Resident:
        """Serve the kept version again. The one that it displaces is kept in its turn."""
        check_name(name)
        if not (files := self._files):
            raise FailedPrecondition("only a server with a models folder keeps earlier versions to roll back to")
        async with self._lock(name), files.locked(name):
            await files.open_journal(name)
            self._registry.check_replaces(name, replaces)
            self._check_place(name)
            journal, stored = await kept_versions.load(files, name)
            if not await to_the_end(kept_versions.restore(files, name, journal, stored)):
                await self._refuse_overtaken(name, replaces, files)
            resident = self._registry.get(name)
        await kept_versions.trim(files)
        return resident

    async def _check_replaces(self, name: str, replaces: str | None, files: Publisher | None) -> None:
        if files and replaces is not None:
            await files.open_journal(name)  # another process may just have changed the model
        self._registry.check_replaces(name, replaces)

    async def _refuse_overtaken(self, name: str, replaces: str | None, files: Publisher) -> NoReturn:
        """Fail a change because someone who takes no lock has just published another file."""
        await self._check_replaces(name, replaces, files)
        raise FailedPrecondition(f"someone else has just replaced the file of {quote(name)}; try again")

    async def _files_of(self, name: str) -> Publisher | None:
        """The folder's publisher if this model has a file there, even one that has not been loaded."""
        if resident := self._registry.residents.get(name):
            return self._files if resident.storage == "disk" else None
        if not self._files or name in self._registry.problems:
            return self._files
        return self._files if is_valid_name(name) and await self._files.has_file(name) else None

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _check_place(self, name: str, temporary: bool = False) -> None:
        """Refuse a new model if its name is unusable, or the server has no place for it."""
        check_name(name)
        resident, limits = self._registry.residents.get(name), self._budget.limits
        if resident is None and len(self._registry.residents) >= limits.max_models:
            raise ResourceExhausted(f"the server's models are at {limits.cite('max_models')}; delete one")
        if temporary and resident and resident.storage != "temporary":
            raise FailedPrecondition(
                f"a temporary model cannot replace the lasting model {quote(name)}; choose another name"
            )
