"""The permissions of the files that a server adds to a models folder, which servers of other users may share."""

import contextlib
import os
import stat
from pathlib import Path


def share(path: Path, folder: Path) -> None:
    """Let those who may replace the folder's models write to this new file or subfolder too."""
    with contextlib.suppress(OSError):
        parent, mode = folder.stat(), path.stat().st_mode
        allowed = 0o777 if stat.S_ISDIR(mode) else 0o666
        if parent.st_mode & stat.S_ISVTX:  # as in /tmp, where they may not
            return
        if parent.st_mode & stat.S_IWOTH:
            path.chmod(mode | 0o077 & allowed)
        elif parent.st_mode & stat.S_IWGRP:
            os.chown(path, -1, parent.st_gid)
            path.chmod(mode | 0o070 & allowed)
