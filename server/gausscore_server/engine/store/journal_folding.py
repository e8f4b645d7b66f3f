"""Folding a model's journal into its file: when the journal is large, when updates pause, and at shutdown.

The file of one version is written while updates go on. They wait only while it takes the old file's place.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from gausscore.errors import Error
from gausscore_server.engine.scheduling.workers import Lane
from gausscore_server.engine.store.keeping import FOLDED_SECONDS
from gausscore_server.engine.store.publishing import Publisher, to_the_end
from gausscore_server.engine.store.replaying import Stored
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.models.file import ModelWriter, disk_errors
from gausscore_server.ops.gaussians import Array

log = logging.getLogger(__name__)

# A larger file waits for a longer pause, so that a trickle of updates does not keep the disk busy.
_PAUSE_SECONDS, _BYTES_A_SECOND_OF_PAUSE = 2.0, 20e6
# A journal is large once it has a quarter of its file's size. A record counts for more than its bytes,
# because each takes time to apply when the model is loaded.
_LARGE_BYTES, _RECORD_BYTES = 64 << 20, 32 << 10
_RETRY_SECONDS, _LOCK_SECONDS = 10.0, 5.0
_UNSYNCED_BYTES = 8 << 20


class _SyncingWriter(ModelWriter):
    """Syncs as it goes, because one sync of a whole file would hold up those of the updates."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._unsynced = 0

    def append(self, name: str, rows: Array) -> None:
        super().append(name, rows)
        self._unsynced += rows.nbytes
        if self._unsynced >= _UNSYNCED_BYTES:
            self._unsynced = 0
            os.fsync(self._file.fileno())


class JournalFolding:
    """Folds the journals that this server has written to or loaded, one at a time. Only the event loop calls it."""

    def __init__(self, files: Publisher, lock: Callable[[str], asyncio.Lock], telemetry: Telemetry) -> None:
        self._files, self._lock, self._telemetry = files, lock, telemetry
        self._updated: dict[str, float] = {}
        self._failed: dict[str, float] = {}
        self._folded: dict[str, float] = {}

    def note_update(self, name: str) -> None:
        self._updated[name] = time.monotonic()

    async def fold_due(self) -> None:
        for name in list(self._updated):
            stored, now, updated = self._files.follower.stored.get(name), time.monotonic(), self._updated[name]
            if not stored or not stored.journal_bytes or stored.damage:
                if now - updated > _RETRY_SECONDS and not self._lock(name).locked():
                    self._updated.pop(name)
            elif _is_due(stored, now - updated) and now >= self._failed.get(name, -_RETRY_SECONDS) + _RETRY_SECONDS:
                await self._try_to_fold(name, stored)
        for name in [name for name, then in self._folded.items() if time.monotonic() - then > FOLDED_SECONDS + 1]:
            del self._folded[name]
            async with self._lock(name), self._files.locked(name, _LOCK_SECONDS):
                await self._files.tidy(name, None)

    async def fold_all(self) -> None:
        for name in list(self._updated):
            if (stored := self._files.follower.stored.get(name)) and stored.journal_bytes and not stored.damage:
                await self._try_to_fold(name, stored)

    async def _try_to_fold(self, name: str, stored: Stored) -> None:
        start = time.monotonic()
        try:
            is_folded = await self._fold(name, stored)
        except Exception as error:  # nothing is lost, since the journal stays
            self._telemetry.folds.labels("failed").inc()
            if name not in self._failed:
                facts, trace = {"model": name, "reason": str(error)}, not isinstance(error, Error)
                log.warning("cannot fold a model's journal into its file; it stays", extra=facts, exc_info=trace)
            self._failed[name] = time.monotonic()
            return
        self._failed.pop(name, None)
        if is_folded:
            self._folded[name] = time.monotonic()
            self._telemetry.folds.labels("ok").inc()
            self._telemetry.fold_seconds.inc(time.monotonic() - start)
            log.info("folded a model's journal into its file", extra={"model": name, "version": stored.model.version})

    async def _fold(self, name: str, stored: Stored) -> bool:
        """False if another server has folded the journal meanwhile, or another file has come."""
        files, workers = self._files, self._files.follower.workers
        with disk_errors("read the model's file"):
            source = await workers.run(lambda: files.folder.file(name).open("rb"), Lane.STORE)
        try:
            async with files.writing(name, _SyncingWriter) as writer:
                await files.write(writer, stored.model, source)
                async with self._lock(name), files.locked(name, _LOCK_SECONDS):
                    journal = await files.open_journal(name)
                    if not journal or journal.base.identity != stored.identity:
                        return False
                    if await workers.run(lambda: journal.version_at(stored.offset), Lane.STORE) != stored.model.version:
                        return False
                    return await to_the_end(files.replace_by_fold(name, writer.hidden_path, journal, stored))
        finally:  # closing it frees the old file's blocks, which is slow, so it comes after the locks
            await to_the_end(workers.run(source.close, Lane.STORE))


def _is_due(stored: Stored, quiet_seconds: float) -> bool:
    is_large = stored.journal_bytes + _RECORD_BYTES * stored.records >= max(_LARGE_BYTES, stored.file_bytes / 4)
    return is_large or quiet_seconds >= max(_PAUSE_SECONDS, stored.file_bytes / _BYTES_A_SECOND_OF_PAUSE)
