"""The lock that lets one process at a time change a model's file."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from gausscore_server.engine.store.disk.swap import status_of

LOCK_SUFFIX = ".lock"


class FileLock:
    """An flock on a hidden file beside `path`. The system releases it if the process dies, and it works over NFS.

    The hidden file exists only while the lock is held, so servers that run as different users can share a folder.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.with_name(f".{path.name}{LOCK_SUFFIX}")
        self._file: BinaryIO | None = None

    def try_acquire(self) -> bool:
        with contextlib.ExitStack() as closing:
            file = closing.enter_context(self._path.open("ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            status = status_of(self._path)
            if not (status and os.path.samestat(status, os.fstat(file.fileno()))):
                return False  # its last holder removed this file after we had opened it
            closing.pop_all()
        self._file = file
        return True

    def release(self) -> None:
        """Release the lock, if it is held."""
        if file := self._file:
            self._file = None
            with file, contextlib.suppress(OSError):  # a file that stays behind does no harm
                self._path.unlink()
