"""Keeping the registry in step with the models folder, as files come, change and go, and as journals grow."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from gausscore.errors import Error, InvalidArgument
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.disk.status import Signature
from gausscore_server.engine.store.journal import replay
from gausscore_server.engine.store.journal.history import HISTORY, NO_HISTORY, History, State, View, state_of
from gausscore_server.engine.store.journal.stored import Stored
from gausscore_server.engine.store.registry import Kept, Registry
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.ops.steps import Steps

T = TypeVar("T")
log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 10.0


class _Retry(NamedTuple):
    due: float
    delay: float


class Follower:
    """Knows where on the disk each model's served version is. Only the event loop calls it, and it writes nothing."""

    def __init__(
        self,
        folder: Folder,
        registry: Registry,
        budget: MemoryBudget,
        workers: Workers,
        telemetry: Telemetry,
        check_place: Callable[[str], None],
    ) -> None:
        self.folder, self.registry, self.budget, self._workers = folder, registry, budget, workers
        self.handled: dict[str, Signature] = {}
        """Each file as it was when it was last loaded, refused or written."""
        self.stored: dict[str, Stored] = {}
        """The served version of each model whose file was not refused."""
        self._states: dict[str, State] = {}
        """Each history as it was when it was last followed."""
        self._telemetry, self._check_place = telemetry, check_place
        self._retries: dict[str, _Retry] = {}

    async def run(self, work: Callable[[], T]) -> T:
        return await self._workers.run(work, Lane.STORE)

    async def run_steps(self, steps: Steps[T]) -> T:
        return await self._workers.run_steps(steps, Lane.STORE)

    async def changed_files(self) -> list[str]:
        """The models whose files have changed, and those whose failed loads are due to be tried again."""
        handled = dict(self.handled)
        changed = await self.run(lambda: self.folder.changes(handled))
        return sorted({*changed, *(name for name, retry in self._retries.items() if retry.due <= time.monotonic())})

    async def changed_histories(self) -> dict[str, State]:
        """The state of each history that has changed since it was last followed."""
        names, root = set(self._states), self.folder.path / HISTORY

        def read() -> dict[str, State]:
            with contextlib.suppress(OSError):
                names.update(os.listdir(root))  # noqa: PTH208
            states = {}
            for name in names:
                with contextlib.suppress(OSError):  # loading the model reports a history that cannot be read
                    states[name] = state_of(f"{root}/{name}")
            return states

        states = await self.run(read)
        return {name: state for name, state in states.items() if state != self._states.get(name, NO_HISTORY)}

    async def follow_history(self, name: str, state: State) -> None:
        """Apply a model's new records. A new file is left to `changed_files`, which waits until it stops changing."""
        stored, earlier = self.stored.get(name), self._states.get(name, NO_HISTORY)
        is_own_update = stored and stored.last_append and state == (earlier.numbers, stored.last_append.signature)
        if not is_own_update:
            if stored and name not in self._retries:
                await self.catch_up(name, may_load=False)
            await self.find_kept(name)
        self._states[name] = state
        if state == NO_HISTORY:
            del self._states[name]

    async def find_kept(self, name: str) -> None:
        def read() -> Kept | None:
            with contextlib.suppress(OSError, Error):  # what cannot be read cannot be restored
                return kept[1] if (kept := history.kept(history.look())) else None
            return None

        history = History(self.folder.file(name))
        if kept := await self.run(read):
            self.registry.kept[name] = kept
        else:
            self.registry.kept.pop(name, None)

    def serve(self, name: str, signature: Signature, stored: Stored) -> None:
        """Serve a version that is on the disk, whether this server found it there or wrote it."""
        old, resident = self.stored.get(name), self.registry.residents.get(name)
        self._retries.pop(name, None)
        self.handled[name], self.stored[name] = signature, stored
        if not resident or resident.model is not stored.model:
            is_update = old is not None and old.file.identity == stored.file.identity
            self.registry.install(name, stored.model, "disk", is_update)
        self.registry.problems.pop(name, None)
        if stored.damage:
            self.registry.problems[name] = stored.damage
            if not (old and old.damage):
                log.error("a model's journal is damaged; `gausscore models` says how", extra={"model": name})

    def forget(self, name: str, reason: str) -> None:
        """Stop serving a model whose file is gone."""
        for each in (self._retries, self.handled, self.stored, self.registry.problems):
            each.pop(name, None)
        resident = self.registry.residents.get(name)
        if not resident or resident.storage == "disk":
            self.registry.remove(name, reason)

    async def catch_up(self, name: str, may_load: bool = True) -> View | None:
        """Serve what a model's file and journal now hold. If that fails, say why, and keep the last version."""
        history, signature, is_loading = History(self.folder.file(name)), self.handled.get(name), False
        try:
            stored, view = await self.run_steps(replay.follow(history, self.stored.get(name), self.budget))
            is_same_file, signature = view.file == signature, view.file
            was_refused = is_same_file and name not in self.stored and name not in self._retries
            if not stored and not was_refused and (may_load or is_same_file):
                if is_loading := signature is not None:
                    stored, view = await self._load(name, history)
                if not stored:
                    self.forget(name, "its file is gone")
        except Exception as error:  # no one file may stop the server, or the loading of the others
            if is_loading:
                self.stored.pop(name, None)
            self._refuse(name, signature, error)
            return None
        if stored and view.file:
            self.serve(name, view.file, stored)
        return view

    async def _load(self, name: str, history: History) -> tuple[Stored | None, View]:
        """None if the file is removed meanwhile, which is no fault."""
        self._check_place(name)
        try:
            loaded = await self.run_steps(replay.load(history, self.budget))
        except Error:
            if (view := await self.run(lambda: replay.look(history))).file:
                raise
            return None, view
        self._telemetry.loads.labels("ok").inc()
        return loaded

    def _refuse(self, name: str, signature: Signature | None, error: Exception) -> None:
        unexpected = f"its file failed to load with {type(error).__name__}; the server's log has more"
        reason = str(error) if isinstance(error, Error) else unexpected
        is_same_file, last = signature == self.handled.get(name), self._retries.pop(name, None)
        last = last if is_same_file else None
        if signature:
            self.handled[name] = signature
        # Unless the file's contents are to blame, the fault may pass.
        if not (signature and isinstance(error, InvalidArgument)):
            delay = min(2 * last.delay, _LONGEST_RETRY_SECONDS) if last else _FIRST_RETRY_SECONDS
            self._retries[name] = _Retry(time.monotonic() + delay, delay)
        self._telemetry.loads.labels("failed").inc()
        self.registry.problems[name] = reason
        if last:  # it has been logged already
            return
        if isinstance(error, Error):
            facts = {"model": name, "status": error.status}
            log.warning("a model's file was refused; `gausscore models` says why", extra=facts)
        else:
            log.error("a model's file failed to load", extra={"model": name}, exc_info=error)
