"""An update from start to end on a worker: apply it, and append it to the journal."""

import contextlib
from dataclasses import replace

from gausscore_server.engine.store.budget import Claim, MemoryBudget
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.disk.lock import FileLock
from gausscore_server.engine.store.drafts import changed_model, resolved_change
from gausscore_server.engine.store.journal import replay
from gausscore_server.engine.store.journal.history import History
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.journal.replay import Stored
from gausscore_server.models.change import Change
from gausscore_server.models.file import disk_errors
from gausscore_server.models.model import Model
from gausscore_server.models.updating import Update
from gausscore_server.ops.steps import Steps

WRITE = "write to the models folder"


def updated(old: Model, update: Update, budget: MemoryBudget) -> Steps[Model]:
    """The next version of a model that has no file."""
    with budget.claims() as claim:
        return (yield from _apply(old, update, claim))[0]


def appended(stored: Stored, journal: Journal, update: Update, budget: MemoryBudget) -> Steps[Stored]:
    """The next version, once its record is on the disk. The caller holds the lock, and `stored` is the newest version.

    If the call is cancelled during the write, the version is not returned, and the next poll finds and serves it.
    """
    with budget.claims() as claim:
        model, change = yield from _apply(stored.model, update, claim)
        claim.take_host(change.nbytes, "the update")
        yield
        return stored.after(model, journal.append(stored.offset, change.to_bytes(), model.version))


def appended_at_once(
    folder: Folder, name: str, stored: Stored, update: Update, budget: MemoryBudget
) -> Steps[Stored | None]:
    """`appended`, taking the lock too, as each hand-over to a worker costs about as much as a small update.

    Returns None, having changed nothing, if the lock is taken or `stored` is no longer the newest version.
    """
    history = History(folder.file(name))
    lock = FileLock(history.file)
    try:
        with disk_errors(WRITE):
            if not (folder.try_lock(name, lock) and (journal := _journal_ending_at(history, stored))):
                return None
            stored = yield from appended(stored, journal, update, budget)
            with contextlib.suppress(OSError):  # the update is durable, so nothing may fail it now
                stored = replace(stored, appended_to=(journal, history.fingerprint(journal)))
            return stored
    finally:
        lock.release()


def _journal_ending_at(history: History, stored: Stored) -> Journal | None:
    """The current journal, if it ends at `stored`. No file is read if none has changed since the last update."""
    if stored.appended_to:
        journal, fingerprint = stored.appended_to
        with contextlib.suppress(OSError):
            if fingerprint and history.fingerprint(journal) == fingerprint:
                return journal
    view = replay.look(history)
    is_current = view.is_settled and view.current[0].base.identity == stored.identity
    return view.current[0] if is_current and view.current[0].ends_at(stored.offset, stored.model.version) else None


def _apply(old: Model, update: Update, claim: Claim) -> Steps[tuple[Model, Change]]:
    change = yield from resolved_change(old, update, claim)
    model = yield from changed_model(old, change, claim)
    _ = model.version  # it is hashed on first use, which must not be on the event loop
    return model, change
