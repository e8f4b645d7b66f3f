"""The work on the models folder that no call asks for: following its files and journals, and folding."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from gausscore.errors import Error
from gausscore_server.engine.store.persistence import kept_versions
from gausscore_server.engine.store.persistence.journal_folding import JournalFolding
from gausscore_server.engine.store.persistence.publisher import Publisher
from gausscore_server.engine.telemetry import Telemetry

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_LOCK_SECONDS = 1.0


class Polling:
    """Each kind of work has a task of its own, so that one model's load or fold never delays another's updates."""

    def __init__(self, files: Publisher, lock: Callable[[str], asyncio.Lock], telemetry: Telemetry) -> None:
        self._files, self._follower, self._lock = files, files.follower, lock
        self._folding = JournalFolding(files, lock, telemetry)
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> None:
        """Clean up after writers that were killed, load the folder's models, and go on following it."""
        await self._follower.run(self._files.folder.clean)
        await self._follow_files()
        await self._follow_histories()
        works = (self._follow_files, self._follow_histories, self._folding.fold_due)
        self._tasks = [asyncio.create_task(_repeat(work)) for work in works]

    async def __aexit__(self, *_: object) -> None:
        """Stop following, and leave every update in its model's file."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._folding.fold_all()

    async def _follow_files(self) -> None:
        """A model that is being changed is left for the next poll."""
        for name in await self._follower.changed_files():
            if not (lock := self._lock(name)).locked():
                async with lock:
                    await self._follow_file(name)

    async def _follow_file(self, name: str) -> None:
        before = self._follower.stored.get(name)
        view, stored = await self._follower.catch_up(name), self._follower.stored.get(name)
        is_tidy = view and before and stored and view.journal_of(before.file.identity)
        if (before or stored) and not is_tidy and await self._files.is_writable():
            with contextlib.suppress(Error):  # whoever holds the lock tidies too
                async with self._files.locked(name, _LOCK_SECONDS):
                    await self._files.try_tidy(name, before)
            if stored and stored.journal_bytes and not before:  # its last writer may have been killed
                self._files.to_fold.add(name)
        await self._follower.find_kept(name)

    async def _follow_histories(self) -> None:
        for name, state in (await self._follower.changed_histories()).items():
            if not (lock := self._lock(name)).locked():
                async with lock:
                    await self._follower.follow_history(name, state)
        await kept_versions.trim(self._files)


async def _repeat(work: Callable[[], Awaitable[None]]) -> None:
    is_failing = False
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            await work()
            is_failing = False
        except Exception:
            if not is_failing:
                log.exception("cannot follow the models folder; its models go on serving")
            is_failing = True
