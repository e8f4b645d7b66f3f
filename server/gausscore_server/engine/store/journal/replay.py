"""Bringing a model up to date with its journals, after loading its file or from the version that is being served."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from gausscore.errors import Error, FailedPrecondition
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.drafts import changed_model, loaded_model
from gausscore_server.engine.store.journal.history import History, Run, View
from gausscore_server.engine.store.journal.records import DamagedJournal, Journal
from gausscore_server.models.change import Change
from gausscore_server.models.file import disk_errors
from gausscore_server.models.model import Model
from gausscore_server.ops.steps import Steps

_ATTEMPTS = 3  # at loading a file that keeps being replaced, or folded


@dataclass(frozen=True)
class Stored:
    """A version of a model, and where it is on the disk: a file, and that file's journal up to `offset`."""

    model: Model
    identity: str
    file_version: str
    file_bytes: int
    start: int = 0
    offset: int = 0
    records: int = 0
    """How many records have been applied since that file took the model's name."""
    damage: str | None = None
    """Why there may be acknowledged updates that `model` lacks."""
    appended_to: tuple[Journal, object] | None = None
    """If this server has just appended this version: the journal, and the history's fingerprint after that."""

    @property
    def journal_bytes(self) -> int:
        return self.offset - self.start

    def after(self, model: Model, offset: int) -> "Stored":
        return replace(self, model=model, offset=offset, records=self.records + 1, appended_to=None)

    def in_file(self, identity: str) -> "Stored":
        """The same, where the file is a copy."""
        return replace(self, identity=identity)


def look(history: History) -> View:
    with disk_errors(f"read the history of {history.file.name!r}"):
        return history.look()


def load(history: History, budget: MemoryBudget) -> Steps[tuple[Stored, View]]:
    """A model's file with all its updates."""
    for _ in range(_ATTEMPTS):
        before = look(history)
        try:
            with budget.claims() as claim:
                model = yield from loaded_model(history.file, claim)
        except Error:
            if _identity(look(history)) == _identity(before):
                raise
            continue
        start = before.current[0].base.start if before.current else 0
        stored = Stored(model, _identity(before), model.version, before.size, start, start)
        view = look(history)
        if model.version == before.version and (newest := (yield from follow(stored, view, budget))):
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
    base = journal.base
    with budget.claims() as claim:
        model = yield from loaded_model(history.link(base.identity), claim)
    stored = Stored(model, base.identity, base.version, base.size, base.start, base.start)
    newest = yield from replay(stored, [journal], budget)
    if newest is None or newest.damage:
        reason = newest.damage if newest else "its file has been overwritten"
        raise FailedPrecondition(f"the kept version cannot be restored: {reason}")
    return newest


def follow(stored: Stored, view: View, budget: MemoryBudget) -> Steps[Stored | None]:
    """The newest version, from the journals alone. None if the model's file is not one that `stored` leads to."""
    is_same_file = _identity(view) == stored.identity and view.version in (stored.file_version, None)
    if view.current:
        is_folded = any(
            (each.base.identity, each.base.version) == (stored.identity, stored.file_version) for each in view.current
        )
        newest = (yield from replay(stored, view.current, budget)) if is_same_file or is_folded else None
        if newest is None or (is_same_file and newest.start == view.current[0].base.start):
            return newest
        base = view.current[0].base
        return Stored(
            newest.model, _identity(view), base.version, view.size, base.start, newest.offset, 0, newest.damage
        )
    if is_same_file and stored.model.version == stored.file_version:
        return Stored(stored.model, stored.identity, stored.file_version, view.size, damage=view.damage)
    if is_same_file and (view.damage or not view.displaced):
        return replace(stored, damage=view.damage or "its journal has been removed, and only memory has its updates")
    return None


def replay(stored: Stored, run: Run, budget: MemoryBudget) -> Steps[Stored | None]:
    """Apply the records of a run that come after `stored`. None if that version is not in the run."""
    first = next((i for i, each in enumerate(run) if each.base.start <= stored.offset), None)
    stored, version = replace(stored, damage=None), stored.model.version
    try:
        with disk_errors("read its journal"):
            if first is None or run[first].version_at(stored.offset) != version:
                return None
            for journal in reversed(run[: first + 1]):
                if journal.base.start > stored.offset:
                    return None
                with contextlib.closing(journal.records(stored.offset)) as records:
                    for record in records:
                        with budget.claims() as claim:
                            model = yield from changed_model(stored.model, Change.from_bytes(record.change), claim)
                        stored, version = stored.after(model, record.end), record.version
                        yield
    except DamagedJournal as error:
        stored = replace(stored, damage=str(error))
    if stored.model.version != version:  # only the last version is hashed
        raise DamagedJournal(run[0].path, f"its updates do not lead to version {version}")
    return stored


def _identity(view: View) -> str:
    return view.file.identity if view.file else ""
