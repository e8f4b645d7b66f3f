"""The versions that are kept for a rollback: restoring one, and holding them all within their limit on the disk."""

import contextlib
from dataclasses import replace

from gausscore.errors import Error, FailedPrecondition, quote
from gausscore_server.engine.store.disk.status import Signature
from gausscore_server.engine.store.journal import replay
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.journal.stored import Stored
from gausscore_server.engine.store.persistence.publisher import Publisher


async def load(files: Publisher, name: str) -> tuple[Journal, Stored]:
    """Under the model's lock, load the version that a rollback would restore."""
    follower, history = files.follower, files.history(name)
    view = await files.tidy(name, follower.stored.get(name))
    if not (found := await follower.run(lambda: history.kept(view))):
        follower.registry.get(name)  # a misspelt name gets the usual error
        limit = follower.budget.limits.cite("max_kept_bytes")
        raise FailedPrecondition(f"no earlier version of {quote(name)} is kept; there was none, or it passed {limit}")
    journal = found[0]
    return journal, await follower.run_steps(replay.load_displaced(history, journal, follower.budget))


async def restore(files: Publisher, name: str, journal: Journal, stored: Stored) -> bool:
    """Publish what `load` returned. False if a file has come that has not been seen."""

    def switch() -> Signature | None:
        with files.history(name).copy_of_file(journal) as file:
            signature = files.switch(name, file, journal.base.version, journal, journal.base.start)
        if signature:
            journal.path.unlink()  # even if the rollback displaced nothing, this version is no longer the kept one
        return signature

    before = files.follower.stored.get(name)
    if signature := await files.follower.run(switch):
        file = stored.file._replace(identity=signature.identity)  # it differs if the file had to be copied
        files.follower.serve(name, signature, replace(stored, file=file))
        files.to_fold.add(name)
        await files.try_tidy(name, before)
    return signature is not None


async def trim(files: Publisher) -> None:
    """Remove kept versions, the oldest first, until they fit their limit. A locked one waits for next time."""
    follower = files.follower
    kept, most = dict(follower.registry.kept), follower.budget.limits.max_kept_bytes
    excess = sum(each.bytes for each in kept.values()) - most
    for name in sorted(kept, key=lambda name: (kept[name].bytes <= most, kept[name].since)):
        if excess <= 0 or not await files.is_writable():
            return
        excess -= kept[name].bytes
        with contextlib.suppress(Error):
            async with files.locked(name, 0):
                await follower.run(files.history(name).drop_displaced)
                await follower.find_kept(name)
