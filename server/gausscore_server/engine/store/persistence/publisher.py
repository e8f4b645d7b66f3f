"""Changing the models folder from the event loop: locking a model, and publishing, updating and removing it."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from gausscore.errors import Error, FailedPrecondition, quote
from gausscore_server.engine.scheduling.workers import until_done
from gausscore_server.engine.store.disk.folder import WRITE
from gausscore_server.engine.store.disk.lock import FileLock
from gausscore_server.engine.store.disk.status import Signature
from gausscore_server.engine.store.journal import append, replay
from gausscore_server.engine.store.journal.history import Run, View
from gausscore_server.engine.store.journal.history_writer import HistoryWriter
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.journal.stored import ModelFile, Stored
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

    `open_journal` and the methods after it need the model's lock. One that changes the model must run `to_the_end`,
    so that the folder and the registry agree even if its caller leaves.
    """

    def __init__(self, follower: Follower) -> None:
        self.follower, self.folder, self._run = follower, follower.folder, follower.run
        self.to_fold: set[str] = set()
        """The models whose journals this server should fold, since it has written or loaded their records."""

    def history(self, name: str) -> HistoryWriter:
        return HistoryWriter(self.folder.file(name))

    async def has_file(self, name: str) -> bool:
        with disk_errors("read the models folder"):
            return await self._run(lambda: self.folder.signature(name)) is not None

    async def is_writable(self) -> bool:
        return await self._run(self.folder.is_writable)

    @contextlib.asynccontextmanager
    async def locked(self, name: str, patience_seconds: float = math.inf) -> AsyncIterator[None]:
        """Wait until nobody else is changing this model's files, and keep them out for the block."""
        lock, deadline = FileLock(self.folder.file(name)), time.monotonic() + patience_seconds

        def try_lock() -> bool:
            if is_held := self.folder.try_lock(name, lock):
                self.folder.check_spelling(name)
            return is_held

        try:
            with disk_errors(WRITE):
                while not await self._run(try_lock):
                    if time.monotonic() >= deadline:
                        raise FailedPrecondition(f"another server holds the lock of {quote(name)}")
                    await asyncio.sleep(_LOCK_POLL_SECONDS)
                yield
        finally:
            await to_the_end(self._run(lock.release))

    @contextlib.asynccontextmanager
    async def writing(self, name: str) -> AsyncIterator[ModelWriter]:
        """A new file for this model, which is removed unless it is published within the block."""
        path, opened = self.folder.file(name), contextlib.ExitStack()
        with disk_errors(WRITE):
            try:  # creating a file on a busy disk takes a while, and so does removing a large one
                yield await self._run(lambda: opened.enter_context(contextlib.closing(ModelWriter(path))))
            finally:
                await to_the_end(self._run(opened.close))

    async def write(self, writer: ModelWriter, model: Model, source: BinaryIO | None) -> None:
        """Write a served model's whole file. Its unchanged rows keep the precision that they have in `source`."""
        with self.follower.budget.claims() as claim:
            claim.take_host(rewriting_bytes(model), "writing the model's file")
            await self.follower.run_steps(rewrite_file(writer, model, source))

    async def update(self, name: str, version: str, update: Update) -> None:
        """Apply an update to the model's newest version, which another process may just have written."""
        follower, registry, stored = self.follower, self.follower.registry, self.follower.stored.get(name)
        try:
            if stored and name not in registry.problems and version in ("", stored.model.version):
                steps = append.lock_and_append(self.folder, name, stored, update, follower.budget)
                if stored := await follower.run_steps(steps):
                    follower.serve(name, follower.handled[name], stored)
                    return
            async with self.locked(name):
                journal = await self.open_journal(name)
                registry.get(name, version)
                registry.check_file(name)
                assert journal is not None
                stored = await follower.run_steps(
                    append.append(follower.stored[name], journal, update, follower.budget)
                )
                follower.serve(name, follower.handled[name], stored)
        finally:  # an update that is cancelled may have been written all the same
            self.to_fold.add(name)

    async def open_journal(self, name: str) -> Journal | None:
        """Serve the model's newest version, and return its journal. None if it has no file, or one with a problem."""
        for _ in range(_ATTEMPTS):
            before = self.follower.stored.get(name)
            view = await self.follower.catch_up(name)
            if not (view and before and view.journal_of(before.file.identity)):
                view = await self.tidy(name, before)
            if not (stored := self.follower.stored.get(name)) or name in self.follower.registry.problems:
                return None
            if journal := view.journal_of(stored.file.identity):
                return journal
        raise FailedPrecondition(f"the file of {quote(name)} keeps being replaced by someone else; try again")

    async def publish(self, name: str, writer: ModelWriter, model: Model, is_conditional: bool) -> bool:
        """Give a sealed file its name. False if that `is_conditional`, and a file has come that has not been seen."""
        before, expected = self.follower.stored.get(name), self.follower.handled.get(name)
        await self.try_tidy(name, before)
        if not is_conditional:
            await self._run(writer.publish)
        elif not await self._run(lambda: self.folder.replace(name, writer.hidden_path, expected)):
            return False
        signature = Signature.of(status := await self._run(writer.status))
        file = ModelFile(signature.identity, model.version, status.st_size)
        self.follower.serve(name, signature, Stored(model, file, offset=0))
        await self.try_tidy(name, before)
        return True

    async def remove(self, name: str, is_conditional: bool) -> bool:
        """Remove a model's file. False if that `is_conditional`, and a file has come that has not been seen."""
        before, expected = self.follower.stored.get(name), self.follower.handled.get(name) if is_conditional else None
        await self.try_tidy(name, before)
        if not await self._run(lambda: self.folder.remove(name, expected)):
            return False
        self.follower.forget(name, "it was deleted")
        with contextlib.suppress(OSError):  # a full disk must not stop a delete
            await self._run(self.history(name).record_deletion)
        await self.try_tidy(name, before)
        return True

    def switch(
        self, name: str, file: Path, version: str, source: Journal, start: int, run: int = 0
    ) -> Signature | None:
        """On a worker, publish a file together with a journal that has the records of `source` from `start` on.

        Returns the file's signature, or None if someone else's file has come.
        """
        history, status = self.history(name), file.stat()
        history.prepare(status, version, source, start, run)
        try:
            self.folder.replace(name, file, self.follower.handled.get(name))
        finally:
            view = history.settle()
        signature = Signature.of(status)
        return signature if view.current and view.current[0].base.identity == signature.identity else None

    async def tidy(self, name: str, before: Stored | None) -> View:
        """Bring a model's history in line with its file. `before` is what was served before the file last changed."""
        history, stored = self.history(name), self.follower.stored.get(name)
        most_kept_bytes = self.follower.budget.limits.max_kept_bytes
        handled, is_served = self.follower.handled.get(name), stored is not None and not stored.damage

        def settle() -> tuple[View, Run | None]:
            view = history.settle()
            if before is None or before.file.size > most_kept_bytes:
                return view, None
            return view, history.run_without_file(view, before.file.identity)

        def adopt_and_prune() -> View:
            is_unseen = view.file != handled and not view.damage
            adopted = history.adopt(view) if is_served or is_unseen else history.look()
            history.prune(adopted, most_kept_bytes)
            return adopted

        view, lost = await self._run(settle)
        if before and lost:
            await self._rescue(name, before, lost)
        view = await self._run(adopt_and_prune)
        await self.follower.find_kept(name)
        return view

    async def try_tidy(self, name: str, before: Stored | None) -> None:
        """A failure costs no served data, and the next update tries again and reports it, so it is only logged."""
        try:
            with disk_errors(WRITE):
                await self.tidy(name, before)
        except Error as error:
            log.warning("cannot keep a model's history", extra={"model": name, "reason": str(error)})

    async def _rescue(self, name: str, before: Stored, run: Run) -> None:
        """Write out a displaced version from memory, as its file was overwritten in place or could not be linked."""
        last = await self.follower.run_steps(replay.replay(before, run, self.follower.budget))
        if last and not last.damage:
            async with self.writing(name) as writer:
                await self.write(writer, last.model, None)
                await self._run(lambda: self.history(name).rescue(run[0], writer.hidden_path, last.model.version))


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Finish some work even if this task is cancelled meanwhile."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await until_done(task)
        del task  # an error's traceback leads back to this frame, and that cycle would keep the model
