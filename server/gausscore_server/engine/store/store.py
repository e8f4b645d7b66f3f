"""Every change to the models being served: uploads, updates, deletions, and files that come and go.

A new version is built, checked and warmed on worker threads while the old one serves. If it has a file,
that is on the disk before it is served. Changes to one name take turns.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from gausscore.errors import Error, FailedPrecondition, ResourceExhausted, quote
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.folder import Folder, signature, signature_of
from gausscore_server.engine.store.registry import Registry, Resident, check_name
from gausscore_server.engine.store.warming import warm
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.models.building import Builder, Column
from gausscore_server.models.file import ModelWriter, disk_errors, load_model
from gausscore_server.models.known import Known
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Model
from gausscore_server.models.tensor_file import sync_folder
from gausscore_server.models.updating import apply_patches, plan_patch, rewrite_file
from gausscore_server.ops.gaussians import Array, Gaussians

log = logging.getLogger(__name__)
T = TypeVar("T")
_WRITE = "write to the models folder"


class Upload:
    """A model on its way in. One block is taken in on a worker thread while the next arrives."""

    def __init__(self, builder: Builder, writer: ModelWriter | None) -> None:
        self.builder, self.writer = builder, writer
        self._adding: asyncio.Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "gausscore-upload")  # malloc keeps freed blocks for each thread used

    async def add(self, column: Column, rows: range, values: Array) -> None:
        await self.drain()
        self._adding = asyncio.get_running_loop().run_in_executor(self._thread, self._add, column, rows, values)

    async def drain(self) -> None:
        try:
            if self._adding:
                await self._adding
        finally:
            self._adding = None

    def _add(self, column: Column, rows: range, values: Array) -> None:
        stored = self.builder.add(column, rows, values)
        if self.writer:
            self.writer.add(column, stored)

    def finish(self, entity_labels: Labels | None, relation_labels: Labels | None, known: Array | Known) -> Model:
        model = warm(Model(self.builder.finish(entity_labels, relation_labels, known), self.builder.tables))
        if self.writer:
            self.writer.finish(model.catalogue)
        return model


class Store:
    def __init__(self, registry: Registry, room: MemoryBudget, folder: Folder | None, telemetry: Telemetry) -> None:
        self._registry, self._room, self._folder, self._telemetry = registry, room, folder, telemetry
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def upload(self, name: str, builder: Builder, temporary: bool) -> AsyncIterator[Upload]:
        """Begin an upload. Unless it is committed within the block, it leaves nothing behind."""
        check_name(name)
        self._check_place(name, temporary)
        with self._room.claims() as claim, self._writing(name, not temporary) as writer:
            await asyncio.to_thread(claim.allocate, builder)
            upload = Upload(builder, writer)
            try:
                yield upload
            finally:
                with contextlib.suppress(Exception):
                    await upload.drain()

    async def commit(self, name: str, upload: Upload, temporary: bool, finish: Callable[[], Model]) -> Resident:
        await upload.drain()
        model = await asyncio.to_thread(finish)
        async with self._lock(name):
            self._check_place(name, temporary)
            return await _to_the_end(self._publish(name, model, upload.writer, "temporary" if temporary else "memory"))

    async def update(
        self, name: str, version: str, rows: dict[str, tuple[Array, Gaussians]], known: Array, add: bool
    ) -> Resident:
        async with self._lock(name):
            old = self._registry.get(name, version)
            with self._room.claims() as claim, self._writing(name, old.storage == "disk") as writer:

                def build() -> Model:
                    patches = {table: plan_patch(old.model, table, *given, add) for table, given in rows.items()}
                    claim.take_tables(sum(8 * patch.count * old.model.dimension for patch in patches.values()))
                    model = warm(apply_patches(old.model, patches, known))
                    if writer:
                        self._check_file_is_served(name)
                        rewrite_file(writer.path, writer, model, patches)
                        self._check_file_is_served(name)
                    return model

                return await _to_the_end(self._publish(name, await asyncio.to_thread(build), writer, old.storage))

    async def delete(self, name: str, version: str) -> None:
        async with self._lock(name):
            is_refused = name in self._registry.problems and not version
            has_file = is_refused or self._registry.get(name, version).storage == "disk"
            await _to_the_end(self._unlink(name, self._folder if has_file else None))

    async def load(self, name: str, path: Path, storage: str) -> None:
        check_name(name)
        self._check_place(name, False)
        with self._room.claims() as claim:
            model = await asyncio.to_thread(lambda: warm(load_model(path, claim.allocate)))
        self._registry.install(name, model, storage)

    async def follow_folder(self) -> None:
        """Serve what the folder now holds. A file that cannot be loaded is reported, and its last version stays."""
        if not self._folder:
            return
        for name in await asyncio.to_thread(self._folder.changes):
            async with self._lock(name):
                if not self._folder.is_current(name):
                    await self._follow(name, self._folder)

    async def _follow(self, name: str, folder: Folder) -> None:
        state = signature(folder.file(name))
        folder.note(name, state)
        if state is None:
            resident = self._registry.residents.get(name)
            if not resident or resident.storage == "disk":
                self._registry.remove(name, "its file is gone")
            return
        try:
            await self.load(name, folder.file(name), "disk")
            self._telemetry.loads.labels("ok").inc()
        except Error as error:
            self._refuse(name, str(error))
            facts = {"model": name, "status": error.status}
            log.warning("a model's file was refused; `gausscore models` says why", extra=facts)
            if isinstance(error, ResourceExhausted):  # room may come free
                folder.retry_later(name)
        except Exception as error:  # no one file may stop the server, or the loading of the others
            self._refuse(name, f"its file failed to load with {type(error).__name__}; the server's log has more")
            log.exception("a model's file failed to load", extra={"model": name})

    def _refuse(self, name: str, reason: str) -> None:
        self._telemetry.loads.labels("failed").inc()
        self._registry.problems[name] = reason

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _check_place(self, name: str, temporary: bool) -> None:
        resident, limits = self._registry.residents.get(name), self._room.limits
        if resident is None and len(self._registry.residents) >= limits.max_models:
            raise ResourceExhausted(f"the server's models are at {limits.cite('max_models')}; delete one")
        if temporary and resident and resident.storage != "temporary":
            raise FailedPrecondition(
                f"a temporary model cannot replace the lasting model {quote(name)}; choose another name"
            )

    def _check_file_is_served(self, name: str) -> None:
        if self._folder and (name in self._registry.problems or not self._folder.is_current(name)):
            raise FailedPrecondition(
                f"the file of {quote(name)} is not the version being served, so it cannot be updated"
            )

    @contextlib.contextmanager
    def _writing(self, name: str, durable: bool) -> Iterator[ModelWriter | None]:
        if not (durable and self._folder):
            yield None
            return
        with disk_errors(_WRITE), contextlib.closing(ModelWriter(self._folder.file(name))) as writer:
            yield writer

    async def _publish(self, name: str, model: Model, writer: ModelWriter | None, storage: str) -> Resident:
        if writer and self._folder:
            self._folder.note(name, signature_of(await asyncio.to_thread(writer.publish)))
        return self._registry.install(name, model, "disk" if writer else storage)

    async def _unlink(self, name: str, folder: Folder | None) -> None:
        if folder:
            with disk_errors(_WRITE):
                await asyncio.to_thread(folder.file(name).unlink, missing_ok=True)
                await asyncio.to_thread(sync_folder, folder.path)
            folder.note(name, None)
        self._registry.remove(name, "it was deleted")


async def _to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Finish a change even if its caller leaves, so that the folder and the registry agree."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
