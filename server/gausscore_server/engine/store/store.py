"""Every change to the models being served: uploads, updates, deletions, and files that come and go.

A new version is built, checked and warmed on worker threads while the old one serves. If it has a file, that is on
the disk before it is served. Changes to one name take turns, within this process and among all that share the folder.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from gausscore.errors import Error, FailedPrecondition, ResourceExhausted, quote
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.drafts import Draft, loaded_model, updated_model
from gausscore_server.engine.store.folder import Folder, Signature
from gausscore_server.engine.store.following import Follower
from gausscore_server.engine.store.publishing import Publisher, to_the_end
from gausscore_server.engine.store.registry import Registry, Resident, check_name, is_valid_name
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.kernels.interface import Table
from gausscore_server.models.building import Builder, Column
from gausscore_server.models.file import ModelWriter
from gausscore_server.models.known import Known
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Model, Settings
from gausscore_server.models.updating import Update
from gausscore_server.ops.steps import Steps

_ATTEMPTS = 3  # at a change whose file others keep replacing


class Store:
    def __init__(
        self, registry: Registry, budget: MemoryBudget, workers: Workers, folder: Folder | None, telemetry: Telemetry
    ) -> None:
        self._registry, self._budget, self._workers, self._folder = registry, budget, workers, folder
        self._files = Publisher(Follower(folder, registry, workers, telemetry, self.load), workers) if folder else None
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def open(self) -> None:
        """Clean up after writers that were killed, and load the folder's models."""
        if self._folder:
            await self._workers.run(self._folder.clean, Lane.STORE)
        await self.follow_folder()

    async def follow_folder(self) -> None:
        """Serve what the folder now holds. A model that is being changed is left for the next poll."""
        if self._files:
            for name in await self._files.follower.stale_names():
                if not (lock := self._lock(name)).locked():
                    async with lock:
                        await self._files.follower.catch_up(name)

    async def load(self, name: str, path: Path, storage: str) -> None:
        self._check_place(name, False)
        with self._budget.claims() as claim:
            model = await self._workers.run_steps(loaded_model(path, claim), Lane.STORE)
        self._registry.install(name, model, storage)

    @asynccontextmanager
    async def draft(self, name: str, builder: Builder, temporary: bool, allocate: bool = True) -> AsyncIterator[Draft]:
        """Begin a whole new model. Unless it is committed within the block, it leaves nothing behind."""
        self._check_place(name, temporary)
        with self._budget.claims() as claim:
            async with self._files.writing(name) if self._files and not temporary else nullcontext() as writer:
                await self._workers.run(
                    partial(claim.allocate if allocate else claim.take_buffers, builder), Lane.STORE
                )
                draft = Draft(name, temporary, builder, writer, self._workers, claim.backend)
                try:
                    yield draft
                finally:
                    await draft.stop()

    async def commit(self, draft: Draft, finish: Steps[Model]) -> Resident:
        """Run `finish`, which ends in `draft.finish`, and serve its model in place of any of that name."""
        await draft.drain()
        model, name = await self._workers.run_steps(finish, Lane.STORE), draft.name
        async with self._lock(name), self._files.locked(name) if self._files and draft.writer else nullcontext():
            self._check_place(name, draft.temporary)
            await to_the_end(self._serve(name, model, "temporary" if draft.temporary else "memory", draft.writer, None))
            return self._registry.get(name)

    async def put_tables(
        self,
        name: str,
        settings: Settings,
        tables: dict[str, Table],
        labels: tuple[Labels | None, Labels | None],
        known: Known,
        temporary: bool,
    ) -> Resident:
        """Serve tables that are on the device already, without copying them. Nothing may write to them afterwards."""
        float32 = np.dtype(np.float32)
        columns = [Column(key, part, float32, tables[key].shape) for key in tables for part in ("mean", "variance")]
        async with self.draft(name, Builder(settings, columns), temporary, allocate=False) as draft:
            await self._workers.run_steps(draft.adopt(tables), Lane.STORE)
            return await self.commit(draft, draft.finish(*labels, known))

    async def update(self, name: str, version: str, update: Update) -> Resident:
        async with self._lock(name):
            await self._change_newest(name, version, partial(self._try_update, update))
            return self._registry.get(name)

    async def delete(self, name: str, version: str) -> None:
        """Remove a model. Without a `version`, its file goes whatever it holds, even if it was refused."""
        async with self._lock(name):
            if not version and (files := await self._files_of(name)):
                async with files.locked(name):
                    await to_the_end(self._remove(name, files, None))
            else:
                await self._change_newest(name, version, self._try_delete)

    async def _change_newest(
        self, name: str, version: str, attempt: Callable[[Resident, Signature | None], Awaitable[bool]]
    ) -> None:
        """Make a change that depends on a model's newest version, which another process may just have written.

        `attempt` gets that version and the signature of its file. It returns False if the file was replaced meanwhile.
        """
        files = await self._files_of(name)
        async with files.locked(name) if files else nullcontext():
            for _ in range(_ATTEMPTS):
                if files:
                    await files.follower.catch_up(name)
                old = self._registry.get(name, version)
                if files and (problem := self._registry.problems.get(name)):
                    raise FailedPrecondition(f"the file of {quote(name)} is not the version being served: {problem}")
                if await attempt(old, files.follower.handled[name] if files else None):
                    return
        raise FailedPrecondition(f"the file of {quote(name)} keeps being replaced by someone else; try again")

    async def _try_update(self, update: Update, old: Resident, source: Signature | None) -> bool:
        files = self._files if source else None
        with self._budget.claims() as claim:
            async with files.writing(old.name) if files else nullcontext() as writer:
                try:
                    model = await self._workers.run_steps(updated_model(old.model, update, claim, writer), Lane.STORE)
                except Error:
                    if files and await files.signature(old.name) != source:
                        return False  # it failed against a version that is no longer the newest
                    raise
                return await to_the_end(self._serve(old.name, model, old.storage, writer, source))

    async def _try_delete(self, old: Resident, source: Signature | None) -> bool:
        return await to_the_end(self._remove(old.name, self._files if source else None, source))

    async def _serve(
        self, name: str, model: Model, storage: str, writer: ModelWriter | None, replacing: Signature | None
    ) -> bool:
        """Like `_remove`, this must run to its end even if the caller leaves, so that folder and registry agree."""
        if writer and self._files and not await self._files.publish(name, writer, replacing):
            return False
        self._registry.install(name, model, "disk" if writer else storage)
        return True

    async def _remove(self, name: str, files: Publisher | None, expected: Signature | None) -> bool:
        if files and not await files.remove(name, expected):
            return False
        self._registry.remove(name, "it was deleted")
        return True

    async def _files_of(self, name: str) -> Publisher | None:
        """The folder's publisher if this model has a file there, even one that has not been loaded."""
        if resident := self._registry.residents.get(name):
            return self._files if resident.storage == "disk" else None
        if name in self._registry.problems or (
            self._files and is_valid_name(name) and await self._files.signature(name)
        ):
            return self._files
        return None

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _check_place(self, name: str, temporary: bool) -> None:
        check_name(name)
        resident, limits = self._registry.residents.get(name), self._budget.limits
        if resident is None and len(self._registry.residents) >= limits.max_models:
            raise ResourceExhausted(f"the server's models are at {limits.cite('max_models')}; delete one")
        if temporary and resident and resident.storage != "temporary":
            raise FailedPrecondition(
                f"a temporary model cannot replace the lasting model {quote(name)}; choose another name"
            )
