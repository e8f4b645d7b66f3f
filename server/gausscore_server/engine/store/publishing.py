"""Changing the files of the models folder from the event loop: locking, writing, publishing and removing them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from gausscore_server.engine.scheduling.workers import Lane, Workers, until_done
from gausscore_server.engine.store.folder import Signature
from gausscore_server.engine.store.following import Follower
from gausscore_server.engine.store.locking import FileLock
from gausscore_server.models.file import ModelWriter, disk_errors

T = TypeVar("T")
_WRITE = "write to the models folder"
_LOCK_POLL_SECONDS = 0.005


class Publisher:
    """Tells the follower of each change that it makes, so that the server does not load its own files again."""

    def __init__(self, follower: Follower, workers: Workers) -> None:
        self.follower, self._folder, self._workers = follower, follower.folder, workers

    async def signature(self, name: str) -> Signature | None:
        with disk_errors("read the models folder"):
            return await self._run(lambda: self._folder.signature(name))

    @contextlib.asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[None]:
        """Wait until no other process is changing this model's file, and keep them out for the block."""
        lock = FileLock(self._folder.file(name))
        try:
            with disk_errors(_WRITE):
                while not await self._run(lambda: self._folder.try_lock(name, lock)):
                    await asyncio.sleep(_LOCK_POLL_SECONDS)
                yield
        finally:
            await to_the_end(self._run(lock.release))

    @contextlib.asynccontextmanager
    async def writing(self, name: str) -> AsyncIterator[ModelWriter]:
        """A new file for this model, which is removed unless it is published within the block."""
        with disk_errors(_WRITE):
            writer = ModelWriter(self._folder.file(name))
            try:
                yield writer
            finally:
                await to_the_end(self._run(writer.close))  # removing a large file takes a while

    async def publish(self, name: str, writer: ModelWriter, replacing: Signature | None) -> bool:
        """Under the lock, give a sealed file its name. False if `replacing` is given and is not the file there."""
        if signature := await self._run(lambda: self._folder.publish(writer, replacing)):
            self.follower.note(name, signature)
        return signature is not None

    async def remove(self, name: str, expected: Signature | None) -> bool:
        """Under the lock, remove a model's file. False if it is not the `expected` one."""
        if is_removed := await self._run(lambda: self._folder.remove(name, expected)):
            self.follower.note(name, None)
        return is_removed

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
