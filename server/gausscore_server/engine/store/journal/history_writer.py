"""Writing a model's history: beginning a journal for each file that takes its name, and removing what is not needed.

The caller holds the model's lock. A file that needs its journal from its first instant, as after a fold or a rollback,
has it written beforehand as the `next` one. Publishing the file is then the one step that makes the change, and
`settle` numbers that journal or removes it, whether the writer went on or was killed.
"""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gausscore_server.engine.store.disk.sharing import share
from gausscore_server.engine.store.disk.status import identity_of
from gausscore_server.engine.store.journal.history import History, Run, View
from gausscore_server.engine.store.journal.records import Base, Journal
from gausscore_server.models.file import SUFFIX
from gausscore_server.models.tensor_file import sync_folder

log = logging.getLogger(__name__)

FOLDED_SECONDS = 60.0
"""How long after its last record a folded journal stays, for the replicas that have yet to read it."""
_INCOMING, _PARTIAL = "incoming", "journal.partial"
_MOST_FOLDED = 3  # a replica that is further behind than this many folds loads the model again


class HistoryWriter(History):
    def prepare(self, status: os.stat_result, version: str, source: Journal | None, start: int, run: int = 0) -> None:
        """Write the next journal, for the file with this status. It takes the records of `source` from `start` on.

        It continues the given `run`, or begins a new one.
        """
        self._make_folder()
        base = Base(version, identity_of(status), status.st_size, start, self.stamp(), run or time.time_ns())
        self._write(self.next, base, source)

    def settle(self) -> View:
        """Number the next journal if its file was published, and remove it if not."""
        view = self.look()
        if view.current and view.current[0].path == self.next:
            sync_folder(self.file.parent)  # its writer may have been killed before it did this
            self.next.rename(self._new_journal())
            sync_folder(self.path)
        elif self.next.exists():
            self.next.unlink()
        else:
            return view
        return self.look()

    def adopt(self, view: View) -> View:
        """Give the model's file a journal of its own. In a copy of the folder, that takes over the copied records."""
        if view.file and view.version and not view.is_settled:
            source = view.current[0] if view.current else None
            start, run = (source.base.start, source.base.run) if source else (0, time.time_ns())
            self._make_folder()
            base = Base(view.version, view.file.identity, view.size, start, self.stamp(), run)
            self._sync_file()
            self._hold(base.identity)
            self._write(self._new_journal(), base, source)
        return self.look()

    def record_deletion(self) -> None:
        """Begin a journal that follows no file, so that the last stays displaced even if its file comes back."""
        if self.numbers():
            self._write(self._new_journal(), Base("0" * 24, "", 0, 0, "", time.time_ns()), None)

    def run_without_file(self, view: View, identity: str) -> Run | None:
        """The displaced run that once followed this file, if the history lacks its last file as that was."""
        run = next((run for run in view.displaced if any(each.base.identity == identity for each in run)), None)
        if run and self.has_file(run[0]):
            last = run[0].base.identity
            return None if identity_of(self.link(last).stat()) == last else run
        return run

    def rescue(self, journal: Journal, file: Path, version: str) -> None:
        """Keep a new file in place of a displaced journal and the file that it followed."""
        status = file.stat()
        file.replace(self.link(identity := identity_of(status)))
        self._write(journal.path, replace(journal.base, version=version, identity=identity, size=status.st_size), None)

    @contextlib.contextmanager
    def copy_of_file(self, journal: Journal) -> Iterator[Path]:
        """A second name for a journal's file, or a copy where there are no hard links, to be published."""
        link, path = self.link(journal.base.identity), self.path / _INCOMING
        path.unlink(missing_ok=True)
        try:
            try:
                os.link(link, path)
            except OSError:
                with shutil.copyfile(link, path).open("rb") as file:
                    os.fsync(file.fileno())
            yield path
        finally:
            path.unlink(missing_ok=True)

    def prune(self, view: View, most_kept_bytes: int) -> None:
        """Leave the current journal, those that replicas may still need, and one displaced version if it fits."""
        if view.damage or not self.path.is_dir():
            return
        if view.current:
            self._hold(view.current[0].base.identity)
        journals = [*view.current[:1], *self._displaced_to_keep(view, most_kept_bytes)]
        needed = {path for each in journals for path in (each.path, self.link(each.base.identity), self.stamp_file)}
        folded = view.current[1 : 1 + _MOST_FOLDED]
        needed |= {each.path for each in folded if time.time() - each.path.stat().st_mtime < FOLDED_SECONDS}
        # The oldest go first, so that a crash cannot make an old journal the newest.
        others = [self.path / _INCOMING, self.path / _PARTIAL, *self.path.glob(f"*{SUFFIX}"), self.stamp_file]
        for path in [*map(self.journal, reversed(self.numbers())), *others]:
            if path not in needed:
                path.unlink(missing_ok=True)
        if not needed:
            with contextlib.suppress(OSError):  # NFS renames a removed file that is still open
                self.path.rmdir()

    def drop_displaced(self) -> None:
        self.prune(self.settle(), 0)

    def _displaced_to_keep(self, view: View, most_bytes: int) -> list[Journal]:
        """The journal of the kept version if it fits, with the record of its deletion if the model has no file."""
        if not view.displaced:
            return []
        last = view.displaced[0][0]
        if last.base.identity and not self.has_file(last):
            log.warning("a displaced version cannot be kept, as its file is gone", extra=self._facts(last.base.version))
        if not (found := self.kept(view)):
            return []
        journal, kept = found
        if kept.bytes > most_bytes:
            log.info("a displaced version does not fit --max-kept-bytes", extra=self._facts(kept.version))
            return []
        return [journal] if view.current or last.base.identity else [journal, last]

    def _facts(self, version: str) -> dict[str, str]:
        return {"model": self.path.name, "version": version}

    def _sync_file(self) -> None:
        """An update is only as durable as the file that it follows, which whoever published it may not have synced."""
        with contextlib.suppress(FileNotFoundError), self.file.open("rb") as file:
            os.fsync(file.fileno())
        sync_folder(self.file.parent)

    def _hold(self, identity: str) -> None:
        """Link the model's file, so that it outlives its name. Where that is not allowed, `rescue` has to keep it."""
        with contextlib.suppress(OSError):
            os.link(self.file.resolve(), link := self.link(identity))
            if identity_of(link.stat()) != identity:  # someone has just published another
                link.unlink()

    def _new_journal(self) -> Path:
        return self.journal(max(self.numbers(), default=0) + 1)

    def _write(self, path: Path, base: Base, source: Journal | None) -> None:
        partial = self.path / _PARTIAL
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            share(partial, self.file.parent)
            Journal.write(file, base, source)
        partial.replace(path)
        sync_folder(self.path)

    def _make_folder(self) -> None:
        for folder in (self.path.parent, self.path):
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                share(folder, self.file.parent)
                sync_folder(folder.parent)
        with contextlib.suppress(FileExistsError):
            self.stamp_file.touch(exist_ok=False)
