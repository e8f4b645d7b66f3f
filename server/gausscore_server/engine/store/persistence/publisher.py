"""Changing the models folder from the event loop: locking a model, and publishing, updating and removing it."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from gausscore.errors import Error, FailedPrecondition, quote
from gausscore_server.engine.scheduling.workers import Lane, until_done
from gausscore_server.engine.store.disk.folder import Signature
from gausscore_server.engine.store.disk.lock import FileLock
from gausscore_server.engine.store.disk.swap import identity_of
from gausscore_server.engine.store.journal import append, replay
from gausscore_server.engine.store.journal.append import WRITE
from gausscore_server.engine.store.journal.history import View
from gausscore_server.engine.store.journal.history_writer import HistoryWriter
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.journal.replay import Stored
from gausscore_server.engine.store.persistence.follower import Follower
from gausscore_server.models.file import ModelWriter, disk_errors
from gausscore_server.models.model import Model
from gausscore_server.models.rewriting import rewrite_file, rewriting_bytes
from gausscore_server.models.updating import Update

T = TypeVar("T")
log = logging.getLogger(__name__)
_LOCK_POLL_SECONDS = 0.005
_ATTEMPTS = 3  # at opening the journal of a file that others keep replacing


class Publisher:
    """Serves each change that it makes, so that the server does not load its own files again.

    The methods from `open_journal` to `tidy` need the model's lock. One that changes the model must run `to_the_end`,
    so that the folder and the registry agree even if its caller leaves.
    """

    def __init__(self, follower: Follower) -> None:
        self.follower, self.folder, self._workers = follower, follower.folder, follower.workers
        self._most_kept_bytes = follower.budget.limits.max_kept_bytes

    async def signature(self, name: str) -> Signature | None:
        with disk_errors("read the models folder"):
            return await self._run(lambda: self.folder.signature(name))

    @contextlib.asynccontextmanager
    async def locked(self, name: str, patience_seconds: float = math.inf) -> AsyncIterator[None]:
        """Wait until nobody else is changing this model's files, and keep them out for the block."""
        lock, deadline = FileLock(self.folder.file(name)), time.monotonic() + patience_seconds
        try:
            with disk_errors(WRITE):
                while not await self._run(lambda: self.folder.try_lock(name, lock)):
                    if time.monotonic() >= deadline:
                        raise FailedPrecondition(f"another server holds the lock of {quote(name)}")
                    await asyncio.sleep(_LOCK_POLL_SECONDS)
                await self._run(lambda: self.folder.check_spelling(name))
                yield
        finally:
            await to_the_end(self._run(lock.release))

    @contextlib.asynccontextmanager
    async def writing(self, name: str, kind: type[ModelWriter] = ModelWriter) -> AsyncIterator[ModelWriter]:
        """A new file for this model, which is removed unless it is published within the block."""
        with disk_errors(WRITE):
            writer = kind(self.folder.file(name))
            try:
                yield writer
            finally:
                await to_the_end(self._run(writer.close))  # removing a large file takes a while

    async def write(self, writer: ModelWriter, model: Model, source: BinaryIO | None) -> None:
        """Write a served model's whole file. Its unchanged rows keep the precision that they have in `source`."""
        with self.follower.budget.claims() as claim:
            claim.take_host(rewriting_bytes(model), "writing the model's file")
            await self._workers.run_steps(rewrite_file(writer, model, source), Lane.STORE)

    async def update(self, name: str, version: str, update: Update) -> None:
        """Apply an update to the model's newest version, which another process may just have written."""
        follower, registry, stored = self.follower, self.follower.registry, self.follower.stored.get(name)
        if stored and name not in registry.problems and version in ("", stored.model.version):
            steps = append.appended_at_once(self.folder, name, stored, update, follower.budget)
            if stored := await self._workers.run_steps(steps, Lane.STORE):
                follower.serve(name, follower.handled[name], stored)
                return
        async with self.locked(name):
            journal = await self.open_journal(name)
            registry.get(name, version)
            registry.check_file(name)
            assert journal is not None
            stored = await self._workers.run_steps(
                append.appended(follower.stored[name], journal, update, follower.budget), Lane.STORE
            )
            follower.serve(name, follower.handled[name], stored)

    async def open_journal(self, name: str) -> Journal | None:
        """Serve the model's newest version, and return its journal. None if it has no file, or one with a problem."""
        for _ in range(_ATTEMPTS):
            before = self.follower.stored.get(name)
            view, stored = await self.follower.catch_up(name), self.follower.stored.get(name)
            if not (view and view.is_settled and before and stored and before.identity == stored.identity):
                view = await self._tidy(name, before)
            if not stored or name in self.follower.registry.problems:
                return None
            if view.is_settled and view.current[0].base.identity == stored.identity:
                return view.current[0]
        raise FailedPrecondition(f"the file of {quote(name)} keeps being replaced by someone else; try again")

    async def publish(self, name: str, writer: ModelWriter, model: Model, is_conditional: bool) -> bool:
        """Give a sealed file its name. False if that `is_conditional`, and a file has come that has not been seen."""
        before, expected = self.follower.stored.get(name), self.follower.handled.get(name)
        await self.tidy(name, before)
        if not is_conditional:
            await self._run(writer.publish)
        elif not await self._run(lambda: self.folder.replace(name, writer.hidden_path, expected)):
            return False
        signature = Signature.of(status := await self._run(writer.status))
        self.follower.serve(name, signature, Stored(model, signature.identity, model.version, status.st_size))
        await self.tidy(name, before)
        return True

    async def remove(self, name: str, is_conditional: bool) -> bool:
        """Remove a model's file. False if that `is_conditional`, and a file has come that has not been seen."""
        before, expected = self.follower.stored.get(name), self.follower.handled.get(name) if is_conditional else None
        await self.tidy(name, before)
        if not await self._run(lambda: self.folder.remove(name, expected)):
            return False
        self.follower.forget(name, "it was deleted")
        with contextlib.suppress(OSError):  # a full disk must not stop a delete
            await self._run(self._keeper(name).close)
        await self.tidy(name, before)
        return True

    async def load_kept(self, name: str) -> tuple[Journal, Stored]:
        """Load the version that a rollback would restore."""
        keeper, view = self._keeper(name), await self._tidy(name, self.follower.stored.get(name))
        if not (kept := await self._run(lambda: keeper.kept(view))):
            self.follower.registry.get(name)  # a misspelt name gets the usual error
            limit = self.follower.budget.limits.cite("max_kept_bytes")
            raise FailedPrecondition(
                f"no earlier version of {quote(name)} is kept; there was none, or it passed {limit}"
            )
        steps = replay.load_displaced(keeper, kept[0], self.follower.budget)
        return kept[0], await self._workers.run_steps(steps, Lane.STORE)

    async def restore(self, name: str, journal: Journal, stored: Stored) -> bool:
        """Publish a kept file again, with its updates. False if a file has come that has not been seen."""

        def switch() -> os.stat_result | None:
            with self._keeper(name).copy_of_file(journal) as file:
                status = self._switch(name, file, journal.base.version, journal, journal.base.start, 0)
            if status:
                journal.path.unlink()  # even if the rollback displaced nothing, this version is no longer the kept one
            return status

        before = self.follower.stored.get(name)
        if status := await self._run(switch):
            signature = Signature.of(status)
            self.follower.serve(name, signature, stored.in_file(signature.identity))
            await self.tidy(name, before)
        return status is not None

    async def replace_by_fold(self, name: str, file: Path, journal: Journal, folded: Stored) -> bool:
        """Publish the file of the `folded` version, with a journal of the records that have come since."""
        version, run = folded.model.version, journal.base.run
        status = await self._run(lambda: self._switch(name, file, version, journal, folded.offset, run))
        await self.open_journal(name)
        return status is not None

    async def tidy(self, name: str, before: Stored | None) -> None:
        """Bring a model's history in line with its file. `before` is what was served before the file last changed.

        A failure costs no served data, and the next update tries again and reports it, so here it is only logged.
        """
        try:
            with disk_errors(WRITE):
                await self._tidy(name, before)
        except Error as error:
            log.warning("cannot keep a model's history", extra={"model": name, "reason": str(error)})

    async def trim(self) -> None:
        """Remove kept versions, the oldest first, until they fit their limit. A locked one waits for next time."""
        kept, most = dict(self.follower.registry.kept), self._most_kept_bytes
        excess = sum(each.bytes for each in kept.values()) - most
        for name in sorted(kept, key=lambda name: (kept[name].bytes <= most, kept[name].since)):
            if excess <= 0 or not await self._run(self.folder.is_writable):
                return
            excess -= kept[name].bytes
            with contextlib.suppress(Error):
                async with self.locked(name, 0):
                    await self._run(self._keeper(name).drop_displaced)
                    await self.follower.find_kept(name)

    async def _tidy(self, name: str, before: Stored | None) -> View:
        keeper, stored = self._keeper(name), self.follower.stored.get(name)
        view = await self._run(keeper.settle)
        if before and before.file_bytes <= self._most_kept_bytes:
            await self._rescue(name, view, before)
        is_unseen = view.file != self.follower.handled.get(name) and not view.damage
        is_served = stored is not None and not stored.damage
        view = await self._run(lambda: keeper.adopt(view) if is_served or is_unseen else keeper.look())
        await self._run(lambda: keeper.prune(view, self._most_kept_bytes))
        await self.follower.find_kept(name)
        return view

    async def _rescue(self, name: str, view: View, before: Stored) -> None:
        """Write out a displaced version from memory, if its file was overwritten in place or could not be linked."""
        keeper = self._keeper(name)
        run = await self._run(lambda: keeper.run_without_file(view, before.identity))
        if run:
            last = await self._workers.run_steps(replay.replay(before, run, self.follower.budget), Lane.STORE)
            if last and not last.damage:
                async with self.writing(name) as writer:
                    await self.write(writer, last.model, None)
                    await self._run(lambda: keeper.rescue(run[0], writer.hidden_path, last.model.version))

    def _switch(
        self, name: str, file: Path, version: str, source: Journal, start: int, run: int
    ) -> os.stat_result | None:
        """Publish a file together with a journal. Returns the file's status, or None if someone else's has come."""
        keeper, status = self._keeper(name), file.stat()
        keeper.prepare(status, version, source, start, run)
        try:
            self.folder.replace(name, file, self.follower.handled.get(name))
        finally:
            view = keeper.settle()
        return status if view.current and view.current[0].base.identity == identity_of(status) else None

    def _keeper(self, name: str) -> HistoryWriter:
        return HistoryWriter(self.folder.file(name))

    async def _run(self, work: Callable[[], T]) -> T:
        return await self._workers.run(work, Lane.STORE)


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Finish some work even if this task is cancelled meanwhile."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await until_done(task)
        del task  # an error's traceback leads back to this frame, and that cycle would keep the model
