"""The models folder: which files it holds, and which of them have changed.

It is polled. That costs one `stat` a file, and unlike change notifications works on network
file systems and through the symbolic links that Kubernetes swaps.
"""

import os
from pathlib import Path
from typing import TypeAlias

from gausscore_server.models.file import SUFFIX

Signature: TypeAlias = tuple[int, int, int, int]


def signature(path: Path) -> Signature | None:
    """What changes when a file does; None if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.handled: dict[str, Signature | None] = {}
        """Each file as it was when it was last loaded, refused or written."""
        self._previous: dict[str, Signature | None] | None = None

    def file(self, name: str) -> Path:
        return self.path / f"{name}{SUFFIX}"

    def is_current(self, name: str) -> bool:
        return signature(self.file(name)) == self.handled.get(name)

    def note(self, name: str, state: Signature | None) -> None:
        if state is None:
            self.handled.pop(name, None)
        else:
            self.handled[name] = state

    def changes(self) -> list[str]:
        """The models whose files have come, gone or changed, and have since been still for one poll."""
        files = [entry for entry in os.listdir(self.path) if entry.endswith(SUFFIX) and not entry.startswith(".")]  # noqa: PTH208
        now = {file.removesuffix(SUFFIX): signature(self.path / file) for file in files}
        previous, self._previous, handled = now if self._previous is None else self._previous, now, dict(self.handled)
        return sorted(
            name for name in now.keys() | handled.keys() if previous.get(name) == now.get(name) != handled.get(name)
        )
