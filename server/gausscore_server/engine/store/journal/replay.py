"""Bringing a model up to date with its journals, after loading its file or from the version that is being served."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gausscore.errors import Error, FailedPrecondition
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.drafts import changed_model, loaded_model
from gausscore_server.engine.store.journal.history import History, Run, View
from gausscore_server.engine.store.journal.records import DamagedJournal, Journal, Record
from gausscore_server.engine.store.journal.stored import ModelFile, Stored
from gausscore_server.models.change import Change
from gausscore_server.models.change_batch import ChangeBatch
from gausscore_server.models.file import disk_errors
from gausscore_server.models.model import Model
from gausscore_server.ops.steps import Steps

_ATTEMPTS = 3  # at loading a file that keeps being replaced, or folded


def look(history: History) -> View:
    with disk_errors(f"read the history of {history.file.name!r}"):
        return history.look()


def load(history: History, budget: MemoryBudget) -> Steps[tuple[Stored, View]]:
    """A model's file with all its updates."""
    for _ in range(_ATTEMPTS):
        before = look(history)
        try:
            model = yield from loaded_model(history.file, budget)
        except Error:
            if look(history).identity == before.identity:
                raise
            continue
        if model.version == before.version:
            start = before.current[0].base.start if before.current else 0
            stored = Stored(model, ModelFile(before.identity, model.version, before.size, start), start)
            newest, view = yield from follow(history, stored, budget)
            if newest:
                return newest, view
    raise FailedPrecondition(f"cannot load {history.file.name!r}: it keeps being replaced while it is read")


def load_whole(path: Path, budget: MemoryBudget) -> Steps[Model]:
    """The model of a file in any folder, or of a symbolic link to one. A damaged journal is an error."""
    history = History(path)
    stored, _ = yield from load(history if history.path.exists() else History(path.resolve()), budget)
    if stored.damage:
        raise FailedPrecondition(f"cannot load {path.name!r}: {stored.damage}")
    return stored.model


def load_displaced(history: History, journal: Journal, budget: MemoryBudget) -> Steps[Stored]:
    """The last version of a journal that is no longer current."""
    base = journal.base
    model = yield from loaded_model(history.link(base.identity), budget)
    stored = Stored(model, ModelFile(base.identity, base.version, base.size, base.start), base.start)
    newest = yield from replay(stored, [journal], budget)
    if newest is None or newest.damage:
        reason = newest.damage if newest else "its file has been overwritten"
        raise FailedPrecondition(f"the kept version cannot be restored: {reason}")
    return newest


def follow(history: History, stored: Stored | None, budget: MemoryBudget) -> Steps[tuple[Stored | None, View]]:
    """The newest version, from the journals alone. None if the model's file is not one that `stored` leads to.

    A reader takes no lock, so a writer may rename or remove a journal between the look and the reading. A journal that
    is missing or damaged therefore counts only if a second look finds the same ones.
    """
    view = look(history)
    while stored:
        try:
            newest = yield from _follow_view(view, stored, budget)
        except FailedPrecondition:
            if (again := look(history)).current == view.current:
                raise
        else:
            if not (newest and newest.damage) or (again := look(history)).current == view.current:
                return newest, view
        view = again
    return None, view


def _follow_view(view: View, stored: Stored, budget: MemoryBudget) -> Steps[Stored | None]:
    file = stored.file
    is_same_file = view.identity == file.identity and view.version in (file.version, None)
    if view.current:
        base = view.current[0].base
        is_in_run = any((each.base.identity, each.base.version) == file[:2] for each in view.current)
        newest = (yield from replay(stored, view.current, budget)) if is_same_file or is_in_run else None
        if newest is None or (is_same_file and file.start == base.start):
            return newest
        folded = ModelFile(view.identity, base.version, view.size, base.start)
        return Stored(newest.model, folded, newest.offset, damage=newest.damage)
    if is_same_file and stored.model.version == file.version:
        return Stored(stored.model, file._replace(start=0), 0, damage=view.damage)
    if is_same_file and (view.damage or not view.displaced):
        return replace(stored, damage=view.damage or "its journal has been removed, and only memory has its updates")
    return None


def replay(stored: Stored, run: Run, budget: MemoryBudget) -> Steps[Stored | None]:
    """Apply the records of a run that come after `stored`. None if that version is not in the run."""
    first = next((i for i, each in enumerate(run) if each.base.start <= stored.offset), None)
    progress = _Progress(stored, budget)
    try:
        with disk_errors("read its journal"):
            if first is None or run[first].version_at(stored.offset) != stored.model.version:
                return None
            for journal in reversed(run[: first + 1]):
                if journal.base.start > progress.offset:
                    return None
                with contextlib.closing(journal.records(progress.offset)) as records:
                    yield from progress.read(records)
        damage = None
    except DamagedJournal as error:
        damage = str(error)
    if progress.offset == stored.offset:
        return replace(stored, damage=damage)
    yield from progress.apply()
    if progress.model.version != progress.version:
        raise DamagedJournal(run[0].path, f"its updates do not lead to version {progress.version}")
    return Stored(progress.model, stored.file, progress.offset, progress.records, damage)


class _Progress:
    """A model while records are applied to it. Records are gathered into batches, and each batch is one change."""

    def __init__(self, stored: Stored, budget: MemoryBudget) -> None:
        self.model, self._budget, self._batch = stored.model, budget, ChangeBatch()
        self.offset, self.version, self.records = stored.offset, stored.model.version, stored.records
        """The end, the version and the number of the last record that was read."""

    def read(self, records: Iterable[Record]) -> Steps[None]:
        for record in records:
            yield
            with self._budget.claims() as claim:
                claim.take_host(len(record.change), "an update in its journal")
                change = Change.from_bytes(record.change)
            if not self._batch.try_add(change):
                yield from self.apply()
                self._batch.try_add(change)
            self.offset, self.version, self.records = record.end, record.version, self.records + 1

    def apply(self) -> Steps[None]:
        """Bring `model` up to the last record that was read."""
        batch, self._batch = self._batch, ChangeBatch()
        self.model = yield from changed_model(self.model, batch.joined(), self._budget)
