"""The models folder: which files it holds, and which of them have changed.

It is polled. That costs one `stat` a file, and unlike change notifications works on network
file systems and through the symbolic links that Kubernetes swaps.
"""

import math
import os
import time
from pathlib import Path
from typing import TypeAlias

from gausscore_server.models.file import SUFFIX

Signature: TypeAlias = tuple[int, int, int, int]
_RETRY_SECONDS = 10


def signature(path: Path) -> Signature | None:
    """What changes when a file does; None if there is no such file."""
    try:
        return signature_of(path.stat())
    except FileNotFoundError:
        return None
    except OSError:  # a link that cannot be followed is a file to refuse, and must not hide the others
        return signature_of(path.lstat())


def signature_of(status: os.stat_result) -> Signature:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.handled: dict[str, Signature | None] = {}
        """Each file as it was when it was last loaded, refused or written."""
        self._previous: dict[str, Signature | None] | None = None
        self._retries: dict[str, float] = {}

    def file(self, name: str) -> Path:
        return self.path / f"{name}{SUFFIX}"

    def is_current(self, name: str) -> bool:
        return self._is_handled(name, signature(self.file(name)))

    def note(self, name: str, state: Signature | None) -> None:
        self._retries.pop(name, None)
        if state is None:
            self.handled.pop(name, None)
        else:
            self.handled[name] = state

    def retry_later(self, name: str) -> None:
        """Have a file come up among the changes again in a while, even if it stays as it is."""
        self._retries[name] = time.monotonic() + _RETRY_SECONDS

    def changes(self) -> list[str]:
        """The models whose files have come, gone or changed, and have since been still for one poll."""
        files = [entry for entry in os.listdir(self.path) if entry.endswith(SUFFIX) and not entry.startswith(".")]  # noqa: PTH208
        now = {file.removesuffix(SUFFIX): signature(self.path / file) for file in files}
        previous = now if self._previous is None else self._previous
        self._previous = now
        still = [name for name in {**now, **self.handled} if previous.get(name) == now.get(name)]
        return sorted(name for name in still if not self._is_handled(name, now.get(name)))

    def _is_handled(self, name: str, state: Signature | None) -> bool:
        return state == self.handled.get(name) and time.monotonic() < self._retries.get(name, math.inf)
