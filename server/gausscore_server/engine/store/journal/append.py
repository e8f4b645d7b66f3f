"""An update from start to end on a worker: apply it, and append it to the journal.

If the call is cancelled during the write, the new version is not returned, and the next poll finds and serves it.
"""

import contextlib

from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.disk.folder import WRITE, Folder
from gausscore_server.engine.store.disk.lock import FileLock
from gausscore_server.engine.store.disk.status import identity_of, signature_of, status_of
from gausscore_server.engine.store.drafts import updated_model
from gausscore_server.engine.store.journal import replay
from gausscore_server.engine.store.journal.history import History
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.journal.stored import LastAppend, Stored
from gausscore_server.models.file import disk_errors
from gausscore_server.models.updating import Update
from gausscore_server.ops.steps import Steps


def append(stored: Stored, journal: Journal, update: Update, budget: MemoryBudget) -> Steps[Stored]:
    """The next version, once its record is on the disk. The caller holds the lock, and `stored` is the newest."""
    model, change = yield from updated_model(stored.model, update, budget)
    with budget.claims() as claim:
        claim.take_host(change.nbytes, "the update")
        yield
        end = journal.append(stored.offset, change.to_bytes(), model.version)
    return Stored(model, stored.file, end, stored.records + 1)


def lock_and_append(
    folder: Folder, name: str, stored: Stored, update: Update, budget: MemoryBudget
) -> Steps[Stored | None]:
    """`append`, taking the lock too, as each hand-over to a worker costs about as much as a small update.

    Returns None, having changed nothing, if the lock is taken or `stored` is no longer the newest version.
    """
    last = stored.last_append
    path, lock = (last.path, last.lock) if last else (folder.file(name), FileLock(folder.file(name)))
    paused = None
    try:
        with disk_errors(WRITE):
            if last and lock.resume() and _files_are_untouched(last):
                journal: Journal | None = last.journal
            else:
                journal = _journal_ending_at(History(path), stored) if folder.try_lock(name, lock) else None
            if not journal:
                return None
            new = yield from append(stored, journal, update, budget)
        with contextlib.suppress(OSError):  # the update is durable, so nothing may fail it now
            signature = signature_of(journal.path)
            lock.pause()
            paused = LastAppend(path, lock, journal, signature)
        return Stored(new.model, new.file, new.offset, new.records, last_append=paused)
    finally:
        if not paused:
            lock.release()


def _files_are_untouched(last: LastAppend) -> bool:
    """Whether those who take no lock have left the model's file and its journal alone."""
    file = status_of(last.path)
    is_current = file is not None and identity_of(file) == last.journal.base.identity
    return is_current and last.signature is not None and signature_of(last.journal.path) == last.signature


def _journal_ending_at(history: History, stored: Stored) -> Journal | None:
    """The current journal, if it ends at `stored`."""
    journal = replay.look(history).journal_of(stored.file.identity)
    return journal if journal and journal.ends_at(stored.offset, stored.model.version) else None
