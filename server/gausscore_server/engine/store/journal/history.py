"""Reading a model's history: the hidden folder with its journals, and a link to each file that they follow.

Journals are numbered, and one is begun for each file that takes the model's name. The newest is *current* if it follows
the very file that has the name now. Otherwise someone has published or removed a file, and that alone has *displaced*
the journal, with no writer's help. A *run* is a journal and the earlier ones that it continues, newest first.
"""

import contextlib
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gausscore.errors import InvalidArgument
from gausscore_server.engine.store.disk.status import Signature, identity_of, signature_of, status_of
from gausscore_server.engine.store.journal.records import DamagedJournal, Journal
from gausscore_server.engine.store.registry import Kept
from gausscore_server.models.file import SUFFIX
from gausscore_server.models.tensor_file import read_header

HISTORY = ".gausscore"
_JOURNAL, _VERSION = re.compile(r"([0-9]+)\.journal"), re.compile(r"[0-9a-f]{24}")

Run = list[Journal]


class State(NamedTuple):
    """What changes whenever a history does, and is cheap to poll."""

    numbers: list[int]
    newest: Signature | None


NO_HISTORY = State([], None)


@dataclass(frozen=True)
class View:
    """A model's file and its history at one moment."""

    file: Signature | None
    size: int
    version: str | None
    """What the file's header says: "" if it is not a model's, and None if it could not be read."""
    current: Run
    displaced: list[Run]
    damage: str | None
    """Why the newest journal cannot be read, so that nobody can tell which file it follows."""
    is_settled: bool
    """Whether the file has a journal that can be appended to, and no change is unfinished."""

    @property
    def identity(self) -> str:
        """That of the file, or "" if there is none."""
        return self.file.identity if self.file else ""

    def journal_of(self, identity: str) -> Journal | None:
        """The journal to append to, if the history is settled and the model's file has this identity."""
        return self.current[0] if self.is_settled and self.identity == identity else None


class History:
    """Its methods block, take no lock and write nothing."""

    def __init__(self, file: Path) -> None:
        self.file, self.path = file, file.parent / HISTORY / file.name.removesuffix(SUFFIX)
        self.next = self.path / "next.journal"
        """The journal of a file that a server is about to publish. It is current from the moment of publishing."""
        self.stamp_file = self.path / "stamp"

    def link(self, identity: str) -> Path:
        return self.path / f"{identity}{SUFFIX}"

    def journal(self, number: int) -> Path:
        return self.path / f"{number}.journal"

    def numbers(self) -> list[int]:
        """The journals' numbers, newest first."""
        return _numbers(self.path)

    def stamp(self) -> str:
        """What no copy of the folder can preserve: the inode and change time of a file that is never written to."""
        return f"{status.st_ino} {status.st_ctime_ns}" if (status := status_of(self.stamp_file)) else ""

    def look(self) -> View:
        """Read the file's header and the journals', again if a writer renames one of them meanwhile."""
        while True:
            status, numbers = status_of(self.file), None
            try:
                upcoming = self._upcoming()  # before the listing, which may miss a file that is being renamed
                view = self._view(status, upcoming, numbers := self.numbers())
            except FileNotFoundError:
                if numbers == self.numbers():
                    raise
            else:
                if view.file == signature_of(self.file):
                    return view

    def has_file(self, journal: Journal) -> bool:
        """Whether the history still holds the file that a journal follows. Overwriting it in place changes it too."""
        link = self.link(journal.base.identity)
        return bool(journal.base.identity) and link.exists() and _version_of(link) in (journal.base.version, None)

    def kept(self, view: View) -> tuple[Journal, Kept] | None:
        """What a rollback would restore: the last version displaced, unless that is just the current one again."""
        found, displaced_at = [], view.current[0].base.run if view.current else None
        for journal, *_ in view.displaced:
            if self.has_file(journal):
                status = journal.path.stat()
                size, since = journal.base.size + status.st_size, (displaced_at or status.st_mtime_ns) / 1e9
                found.append((journal, Kept(_last_version(journal), size, since)))
            displaced_at = journal.base.run
        current = _last_version(view.current[0]) if view.current and found else None
        others = [(journal, kept) for journal, kept in found if kept.version != current]
        return next(iter(others or found), None)

    def _upcoming(self) -> Journal | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return Journal.open(self.next)
        return None

    def _view(self, status: os.stat_result | None, upcoming: Journal | None, numbers: list[int]) -> View:
        file, version = (Signature.of(status), _version_of(self.file)) if status else (None, "")
        journals, damage, stamp = [], None, self.stamp()
        for number in numbers:
            try:
                journals.append(Journal.open(self.journal(number)))
            except DamagedJournal as error:
                damage = str(error) if number == numbers[0] else damage
        head = self._journal_of_file(status, version, upcoming, [] if damage else journals) if status else None
        if upcoming and head is upcoming:  # it may have been numbered meanwhile, and must not be listed twice
            journals = [upcoming, *(each for each in journals if each.base != upcoming.base)]
        if head and head is journals[0]:
            current, *displaced = _runs(journals)
        else:
            current, displaced = [head] if head else [], _runs([each for each in journals if each is not head])
        is_settled = bool(head and file and head.base.identity == file.identity and head.base.stamp == stamp)
        is_settled &= upcoming is None
        return View(file, status.st_size if status else 0, version, current, displaced, damage, is_settled)

    def _journal_of_file(
        self, status: os.stat_result, version: str | None, upcoming: Journal | None, journals: list[Journal]
    ) -> Journal | None:
        """The journal that follows the model's file, if there is one."""
        newest = [each for each in (upcoming, *journals[:1]) if each and each.base.identity]
        alike = [each for each in newest if version in (each.base.version, None)]
        for each in alike:
            if each.base.identity == identity_of(status):
                return each
        if restored := self._restored(journals, status, version):
            return restored
        # In a copy of the folder every file has a new identity, so there the version has to decide.
        return next((each for each in reversed(alike) if each.base.stamp != self.stamp()), None)

    def _restored(self, journals: list[Journal], status: os.stat_result, version: str | None) -> Journal | None:
        """The earlier journal that came back linked to the file, if a backup has been copied over the folder."""
        for each in journals:
            link = status_of(self.link(each.base.identity))
            if link and os.path.samestat(link, status) and each.base.version == version:
                # A restored file may get its old inode again, so only the stamp tells it from one that was moved back.
                was_moved_back = each.base.identity == identity_of(status) and each.base.stamp == self.stamp()
                return None if each is journals[0] or was_moved_back else each
        return None


def state_of(history: str) -> State:
    """The state of a history's folder. It is polled for every model, and making a `Path` would double its cost."""
    numbers = _numbers(history)
    return State(numbers, Signature.of(os.stat(f"{history}/{numbers[0]}.journal")) if numbers else None)  # noqa: PTH116


def _numbers(history: Path | str) -> list[int]:
    try:
        matches = map(_JOURNAL.fullmatch, os.listdir(history))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def _runs(journals: list[Journal]) -> list[Run]:
    return [list(run) for _, run in itertools.groupby(journals, lambda each: each.base.run)]


def _last_version(journal: Journal) -> str:
    with contextlib.suppress(DamagedJournal):  # whoever loads it will be told
        return journal.last_version()
    return ""


def _version_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            version = read_header(file)[0].get("version", "")
    except InvalidArgument:
        return ""
    except OSError:
        return None
    return version if _VERSION.fullmatch(version) else ""
