"""Folding a model's journal into its file: when the journal is large, when updates pause, and at shutdown.

The file of one version is written while updates go on. They wait only while it takes the old file's place.
"""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gausscore.errors import Error, ResourceExhausted
from gausscore_server.engine.store.journal.history_writer import FOLDED_SECONDS
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.journal.stored import Stored
from gausscore_server.engine.store.persistence.publisher import Publisher, to_the_end
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.models.file import disk_errors

log = logging.getLogger(__name__)

# A larger file waits for a longer pause, so that a trickle of updates does not keep the disk busy.
_PAUSE_SECONDS, _BYTES_A_SECOND_OF_PAUSE = 2.0, 20e6
# A journal is large once it has a quarter of its file's size. A record counts for more than its bytes,
# because each takes time to apply when the model is loaded.
_LARGE_BYTES, _RECORD_BYTES = 64 << 20, 32 << 10
_RETRY_SECONDS, _LOCK_SECONDS = 10.0, 5.0
_OTHERS_SECONDS = 30.0  # another server's updates wait so much longer, since it folds them unless it has been killed
_SPARE_BYTES = 16 << 20  # of the disk, for the updates that come during a fold


@dataclass
class _Timing:
    """What decides when one model's journal is folded."""

    end: int = -1
    grown_at: float = 0.0
    """When the journal reached that `end`, whichever server wrote to it."""
    not_before: float = 0.0
    tidy_at: float = math.inf
    """When the replicas can do without the journal that was last folded."""
    is_failing: bool = False


class JournalFolding:
    """Folds journals one at a time."""

    def __init__(self, files: Publisher, lock: Callable[[str], asyncio.Lock], telemetry: Telemetry) -> None:
        self._files, self._follower, self._lock, self._telemetry = files, files.follower, lock, telemetry
        self._timings = defaultdict[str, _Timing](_Timing)

    async def fold_due(self) -> None:
        for name in {*self._timings, *self._files.to_fold} - self._follower.stored.keys():
            self._timings.pop(name, None)
            self._files.to_fold.discard(name)
        for name in list(self._follower.stored):
            if (stored := self._foldable(name)) and self._is_due(name, stored):
                await self._try_to_fold(name, stored)
            if self._timings[name].tidy_at < time.monotonic():
                self._timings[name].tidy_at = math.inf
                with contextlib.suppress(Error):  # whoever holds the lock tidies too
                    async with self._lock(name), self._files.locked(name, _LOCK_SECONDS):
                        await self._files.try_tidy(name, self._follower.stored.get(name))

    async def fold_all(self) -> None:
        for name in list(self._follower.stored):
            if (stored := self._foldable(name)) and not await self._try_to_fold(name, stored):
                rest = self._foldable(name)
                if rest and rest.file != stored.file:  # another server has folded the first part
                    await self._try_to_fold(name, rest)

    def _foldable(self, name: str) -> Stored | None:
        stored = self._follower.stored.get(name)
        return stored if stored and stored.journal_bytes and not stored.damage else None

    def _is_due(self, name: str, stored: Stored) -> bool:
        timing, now = self._timings[name], time.monotonic()
        if timing.end != stored.offset:
            timing.end, timing.grown_at = stored.offset, now
        if now < timing.not_before:
            return False
        quiet, pause = now - timing.grown_at, max(_PAUSE_SECONDS, stored.file.size / _BYTES_A_SECOND_OF_PAUSE)
        if name not in self._files.to_fold:
            return quiet >= pause + _OTHERS_SECONDS
        size = stored.journal_bytes + _RECORD_BYTES * stored.records
        return quiet >= pause or size >= max(_LARGE_BYTES, stored.file.size / 4)

    async def _try_to_fold(self, name: str, stored: Stored) -> bool:
        timing, start, is_own, is_folded = self._timings[name], time.monotonic(), name in self._files.to_fold, False
        self._files.to_fold.discard(name)  # an update that comes during the fold adds it again
        try:
            is_folded = (is_own or await self._files.is_writable()) and await self._fold(name, stored)
        except Exception as error:  # nothing is lost, since the journal stays
            self._telemetry.folds.labels("failed").inc()
            if not timing.is_failing:
                facts, trace = {"model": name, "reason": str(error)}, not isinstance(error, Error)
                log.warning("cannot fold a model's journal into its file; it stays", extra=facts, exc_info=trace)
            timing.is_failing = True
        now = time.monotonic()
        if is_folded:
            timing.is_failing, timing.tidy_at = False, now + FOLDED_SECONDS + 1
            self._telemetry.folds.labels("ok").inc()
            self._telemetry.fold_seconds.inc(now - start)
            log.info("folded a model's journal into its file", extra={"model": name, "version": stored.model.version})
        else:
            timing.not_before = now + _RETRY_SECONDS
            if is_own:
                self._files.to_fold.add(name)
        return is_folded

    async def _fold(self, name: str, stored: Stored) -> bool:
        """False if another server has folded the journal meanwhile, or another file has come."""
        files, run = self._files, self._follower.run
        with disk_errors("read the model's file"):
            await run(lambda: _check_space(files.folder.path, stored))
            source = await run(lambda: files.folder.file(name).open("rb"))
        try:
            async with files.writing(name) as writer:
                await files.write(writer, stored.model, source)
                async with self._lock(name), files.locked(name, _LOCK_SECONDS):
                    journal = await files.open_journal(name)
                    if not journal or journal.base.identity != stored.file.identity:
                        return False
                    if await run(lambda: journal.version_at(stored.offset)) != stored.model.version:
                        return False
                    return await to_the_end(self._publish(name, writer.hidden_path, journal, stored))
        finally:  # closing it frees the old file's blocks, which is slow, so it comes after the locks
            await to_the_end(run(source.close))

    async def _publish(self, name: str, file: Path, journal: Journal, folded: Stored) -> bool:
        """Publish the file of the `folded` version, with a journal of the records that have come since."""
        switch = partial(self._files.switch, name, file, folded.model.version, journal, folded.offset, journal.base.run)
        signature = await self._follower.run(switch)
        await self._files.open_journal(name)
        return signature is not None


def _check_space(folder: Path, stored: Stored) -> None:
    """A fold that filled the disk would fail the updates that came meanwhile, so it does not begin."""
    disk, needed = shutil.disk_usage(folder), stored.file.size + stored.journal_bytes + _SPARE_BYTES
    if disk.total and disk.free < needed:  # some network file systems give no figures
        raise ResourceExhausted(f"it needs {needed:,} free bytes, and the disk has {disk.free:,}")
