"""The models folder: which files it holds, and which of them have changed. Its methods block, so workers call them.

It is polled. That costs one `stat` for each file, and unlike change notifications it works on network file systems
and through the symbolic links that Kubernetes swaps.
"""

import contextlib
import os
from pathlib import Path

from gausscore.errors import FailedPrecondition, quote
from gausscore_server.engine.store.disk import swap
from gausscore_server.engine.store.disk.lock import LOCK_SUFFIX, FileLock
from gausscore_server.engine.store.disk.status import Signature, signature_of
from gausscore_server.models.file import SUFFIX
from gausscore_server.models.tensor_file import remove_abandoned, sync_folder

WRITE = "write to the models folder"
"""The action that an error of the disk names."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._previous: dict[str, Signature | None] | None = None

    def file(self, name: str) -> Path:
        return self.path / f"{name}{SUFFIX}"

    def signature(self, name: str) -> Signature | None:
        """The signature of a model's file, or None if it has none."""
        return signature_of(self.file(name))

    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    def changes(self, handled: dict[str, Signature]) -> list[str]:
        """The models whose files differ from those `handled`, and have not changed since the previous poll."""
        entries = {path.name: path for path in self.path.iterdir()}
        interrupted = {file for entry in entries if (file := swap.interrupted_file(entry))}
        unsettled = {file.removesuffix(SUFFIX) for file in interrupted if not self._try_to_recover(file)}
        entries |= {file: self.path / file for file in interrupted}
        now = {file.removesuffix(SUFFIX): signature_of(path) for file, path in entries.items() if _is_model_file(file)}
        previous = now if self._previous is None else self._previous
        self._previous = now
        # A file that is missing in the middle of a change has only been given a hidden name.
        still = [name for name in {*now, *handled} if previous.get(name) == now.get(name)]
        return sorted(
            name for name in still if now.get(name) != handled.get(name) and (now.get(name) or name not in unsettled)
        )

    def clean(self) -> None:
        """Remove the unfinished files and the locks of writers that were killed."""
        remove_abandoned(self.path)
        for lock in self.path.glob(f".*{SUFFIX}{LOCK_SUFFIX}"):
            self._try_to_recover(lock.name[1:].removesuffix(LOCK_SUFFIX))

    def try_lock(self, name: str, lock: FileLock) -> bool:
        """Take a model's lock unless another process has it, and finish any change that was interrupted."""
        if (is_held := lock.try_acquire()) and swap.recover(self.file(name)):
            sync_folder(self.path)
        return is_held

    def check_spelling(self, name: str) -> None:
        """Refuse a name that the file system takes for another model's, as those of macOS and Windows ignore case."""
        entries, wanted = os.listdir(self.path), f"{name}{SUFFIX}"  # noqa: PTH208
        alike = [entry.removesuffix(SUFFIX) for entry in entries if entry.casefold() == wanted.casefold()]
        if alike and name not in alike and self.signature(name):
            raise FailedPrecondition(
                f"the models folder ignores case, so {quote(name)} would be the file of the model {quote(alike[0])}",
                "name",
            )

    def replace(self, name: str, source: Path, expected: Signature | None) -> bool:
        """Move a file to a model's name, unless the file there is not the `expected` one. None expects no file."""
        path = self.file(name)
        is_moved = swap.replace_if(path, expected.identity, source) if expected else swap.create_if_free(path, source)
        sync_folder(self.path)
        return is_moved

    def remove(self, name: str, expected: Signature | None) -> bool:
        """Remove a model's file. With `expected`, return False instead if another file has taken its name."""
        if expected is None:
            self.file(name).unlink(missing_ok=True)
        is_removed = expected is None or swap.remove_if(self.file(name), expected.identity)
        sync_folder(self.path)
        return is_removed

    def _try_to_recover(self, file: str) -> bool:
        """Finish an interrupted change. Returns False if its writer is still running, or if the folder is read-only."""
        lock = FileLock(self.path / file)
        try:
            with contextlib.suppress(OSError):
                return self.try_lock(file.removesuffix(SUFFIX), lock)
            return False
        finally:
            lock.release()


def _is_model_file(entry: str) -> bool:
    return entry.endswith(SUFFIX) and not entry.startswith(".")
