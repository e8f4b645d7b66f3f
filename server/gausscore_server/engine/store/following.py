"""Keeping the registry in step with the models folder, as files come, change and go."""

import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from gausscore.errors import Error, InvalidArgument
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.folder import Folder, Signature
from gausscore_server.engine.store.registry import Registry
from gausscore_server.engine.telemetry import Telemetry

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 10.0


class _Retry(NamedTuple):
    due: float
    delay: float


class Follower:
    """Knows which file each model was last loaded from, or written to. Only the event loop calls it."""

    def __init__(
        self,
        folder: Folder,
        registry: Registry,
        workers: Workers,
        telemetry: Telemetry,
        load: Callable[[str, Path, str], Awaitable[None]],
    ) -> None:
        self.folder = folder
        self.handled: dict[str, Signature] = {}
        """Each file as it was when it was last loaded, refused or written."""
        self._registry, self._workers, self._telemetry, self._load = registry, workers, telemetry, load
        self._retries: dict[str, _Retry] = {}

    async def stale_names(self) -> list[str]:
        """The models whose files have changed, and those whose failed loads are due to be tried again."""
        handled = dict(self.handled)
        changed = await self._workers.run(lambda: self.folder.changes(handled), Lane.STORE)
        return sorted({*changed, *(name for name, retry in self._retries.items() if retry.due <= time.monotonic())})

    def note(self, name: str, signature: Signature | None) -> None:
        """Record the file that a model now has."""
        self._retries.pop(name, None)
        if signature is None:
            self.handled.pop(name, None)
        else:
            self.handled[name] = signature

    async def catch_up(self, name: str) -> None:
        """Serve what a model's file now holds. If that cannot be loaded, say why, and keep the last version."""
        signature = await self._workers.run(lambda: self.folder.signature(name), Lane.STORE)
        if signature == self.handled.get(name) and name not in self._retries:
            return
        if signature is None:
            self.note(name, None)
            resident = self._registry.residents.get(name)
            if not resident or resident.storage == "disk":
                self._registry.remove(name, "its file is gone")
            return
        try:
            await self._load(name, self.folder.file(name), "disk")
        except Exception as error:  # no one file may stop the server, or the loading of the others
            self._refuse(name, signature, error)
        else:
            self.note(name, signature)
            self._telemetry.loads.labels("ok").inc()

    def _refuse(self, name: str, signature: Signature, error: Exception) -> None:
        unexpected = f"its file failed to load with {type(error).__name__}; the server's log has more"
        reason = str(error) if isinstance(error, Error) else unexpected
        last = self._retries.get(name) if signature == self.handled.get(name) else None
        self.note(name, signature)
        if not isinstance(error, InvalidArgument):  # the contents are not to blame, so the fault may pass
            delay = min(2 * last.delay, _LONGEST_RETRY_SECONDS) if last else _FIRST_RETRY_SECONDS
            self._retries[name] = _Retry(time.monotonic() + delay, delay)
        self._telemetry.loads.labels("failed").inc()
        self._registry.problems[name] = reason
        if last:  # it has been logged already
            return
        if isinstance(error, Error):
            facts = {"model": name, "status": error.status}
            log.warning("a model's file was refused; `gausscore models` says why", extra=facts)
        else:
            log.error("a model's file failed to load", extra={"model": name}, exc_info=error)
