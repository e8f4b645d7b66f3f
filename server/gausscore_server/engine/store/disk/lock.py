"""The lock that lets one process at a time change a model's files."""

import contextlib
import fcntl
import os
import weakref
from pathlib import Path

from gausscore_server.engine.store.disk.sharing import share

LOCK_SUFFIX = ".lock"


class FileLock:
    """An flock on a hidden file beside `path`. The system releases it if the process dies, and it works over NFS.

    Each holder creates the hidden file anew, after removing any that nobody has locked. So a holder can `pause`
    between two changes, and if its file is still there at `resume`, nobody else has held the lock meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.with_name(f".{path.name}{LOCK_SUFFIX}")
        self._file: _OpenFile | None = None
        self._is_held = False

    def try_acquire(self) -> bool:
        self.release()
        if os.path.lexists(self._path):
            self._remove_unless_locked()
        try:
            self._file = _OpenFile(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return False
        share(self._path, self._path.parent)
        self._is_held = self._file.try_lock()
        return self._is_held

    def pause(self) -> None:
        """Let others take the lock, but leave the hidden file for `resume`."""
        if self._file and self._is_held:
            self._is_held = False
            fcntl.flock(self._file.descriptor, fcntl.LOCK_UN)

    def resume(self) -> bool:
        """Take the lock again, unless someone else has taken it since `pause`."""
        with contextlib.suppress(OSError):  # NFS reports a removed file as stale
            self._is_held = self._file is not None and self._file.try_lock()
        return self._is_held

    def release(self) -> None:
        """Release the lock, if it is held."""
        if self._is_held:
            with contextlib.suppress(OSError):  # the next holder removes a file that stays behind
                self._path.unlink()
        if self._file:
            self._file.close()
        self._file, self._is_held = None, False

    def _remove_unless_locked(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            try:
                left = _OpenFile(self._path, os.O_WRONLY)  # NFS locks only a file that is open for writing
            except PermissionError:  # another user made it, and has not shared it
                left = _OpenFile(self._path, os.O_RDONLY)
            with contextlib.closing(left):
                if left.try_lock():
                    self._path.unlink()


class _OpenFile:
    """A lock's hidden file. It is closed at the latest when nothing refers to it."""

    def __init__(self, path: Path, flags: int) -> None:
        self._path, self.descriptor = path, os.open(path, flags, 0o666)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self._status = os.fstat(self.descriptor)

    def try_lock(self) -> bool:
        """False if another process has locked the file, or has removed it since it was opened."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            now = self._path.stat()
        except (BlockingIOError, FileNotFoundError):
            return False
        return now.st_nlink > 0 and os.path.samestat(now, self._status)
