"""Folding a model's journal into its file: when the journal is large, when updates pause, and at shutdown.

The file of one version is written while updates go on. They wait only while it takes the old file's place.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from gausscore.errors import Error, ResourceExhausted
from gausscore_server.engine.scheduling.workers import Lane
from gausscore_server.engine.store.journal.history_writer import FOLDED_SECONDS
from gausscore_server.engine.store.journal.replay import Stored
from gausscore_server.engine.store.persistence.publisher import Publisher, to_the_end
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
_OTHERS_SECONDS = 30.0  # another server's updates wait so much longer, since it folds them unless it has been killed
_SPARE_BYTES = 16 << 20  # of the disk, for the updates that come during a fold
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
    """Folds journals one at a time. Only the event loop calls it."""

    def __init__(self, files: Publisher, lock: Callable[[str], asyncio.Lock], telemetry: Telemetry) -> None:
        self._files, self._lock, self._telemetry = files, lock, telemetry
        self._own: set[str] = set()
        """The models that this server has updated or loaded since it last folded them."""
        self._grown: dict[str, tuple[int, float]] = {}
        """Where each journal ends, and since when, whichever server writes to it."""
        self._unfolded: dict[str, float] = {}
        """When the last attempt ended, if it folded nothing."""
        self._failing: set[str] = set()
        self._folded: dict[str, float] = {}

    def note_update(self, name: str) -> None:
        self._own.add(name)

    async def fold_due(self) -> None:
        for name in list(self._files.follower.stored):
            if (stored := self._foldable(name)) and self._is_due(name, stored):
                await self._try_to_fold(name, stored)
        for name in self._grown.keys() - self._files.follower.stored.keys():
            self._own.discard(name)
            del self._grown[name]
        for name in [name for name, then in self._folded.items() if time.monotonic() - then > FOLDED_SECONDS + 1]:
            del self._folded[name]
            with contextlib.suppress(Error):  # whoever holds the lock tidies too
                async with self._lock(name), self._files.locked(name, _LOCK_SECONDS):
                    await self._files.tidy(name, self._files.follower.stored.get(name))

    async def fold_all(self) -> None:
        for name in list(self._files.follower.stored):
            if (stored := self._foldable(name)) and not await self._try_to_fold(name, stored):
                rest = self._foldable(name)
                if rest and rest.identity != stored.identity:  # another server has folded the first part
                    await self._try_to_fold(name, rest)

    def _foldable(self, name: str) -> Stored | None:
        stored = self._files.follower.stored.get(name)
        return stored if stored and stored.journal_bytes and not stored.damage else None

    def _is_due(self, name: str, stored: Stored) -> bool:
        now = time.monotonic()
        if name not in self._grown or self._grown[name][0] != stored.offset:
            self._grown[name] = stored.offset, now
        if name in self._unfolded and now < self._unfolded[name] + _RETRY_SECONDS:
            return False
        quiet, pause = now - self._grown[name][1], max(_PAUSE_SECONDS, stored.file_bytes / _BYTES_A_SECOND_OF_PAUSE)
        if name not in self._own:
            return quiet >= pause + _OTHERS_SECONDS
        size = stored.journal_bytes + _RECORD_BYTES * stored.records
        return quiet >= pause or size >= max(_LARGE_BYTES, stored.file_bytes / 4)

    async def _try_to_fold(self, name: str, stored: Stored) -> bool:
        start, is_own, is_folded = time.monotonic(), name in self._own, False
        self._own.discard(name)
        try:
            if is_own or await self._files.follower.workers.run(self._files.folder.is_writable, Lane.STORE):
                is_folded = await self._fold(name, stored)
        except Exception as error:  # nothing is lost, since the journal stays
            self._telemetry.folds.labels("failed").inc()
            if name not in self._failing:
                facts, trace = {"model": name, "reason": str(error)}, not isinstance(error, Error)
                log.warning("cannot fold a model's journal into its file; it stays", extra=facts, exc_info=trace)
            self._failing.add(name)
        if not is_folded:
            self._unfolded[name] = time.monotonic()
            self._own.update([name] if is_own else [])
            return False
        self._unfolded.pop(name, None)
        self._failing.discard(name)
        self._folded[name] = time.monotonic()
        self._telemetry.folds.labels("ok").inc()
        self._telemetry.fold_seconds.inc(time.monotonic() - start)
        log.info("folded a model's journal into its file", extra={"model": name, "version": stored.model.version})
        return True

    async def _fold(self, name: str, stored: Stored) -> bool:
        """False if another server has folded the journal meanwhile, or another file has come."""
        files, workers = self._files, self._files.follower.workers
        with disk_errors("read the model's file"):
            await workers.run(lambda: _check_space(files.folder.path, stored), Lane.STORE)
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


def _check_space(folder: Path, stored: Stored) -> None:
    """A fold that filled the disk would fail the updates that came meanwhile, so it does not begin."""
    disk, needed = shutil.disk_usage(folder), stored.file_bytes + stored.journal_bytes + _SPARE_BYTES
    if disk.total and disk.free < needed:  # some network file systems give no figures
        raise ResourceExhausted(f"it needs {needed:,} free bytes, and the disk has {disk.free:,}")
