"""Replacing or removing a file only if it is still the one expected, though others publish without a lock.

No system call does that, so the file is first moved to a hidden name, and examined there. If it turns out to be someone
else's, it is put back. The hidden name says all that `recover` needs to finish the job after a crash. The caller
holds the model's lock throughout.
"""

import ctypes
import errno
import os
import re
from pathlib import Path

from gausscore_server.engine.store.disk.status import identity_of, status_of

_LEFTOVER = re.compile(
    r"\.(?P<file>.+)\.(?:moved|(?P<expected>[0-9a-f]{16})\.(?P<incoming>[0-9a-f]{16})\.swap)", re.DOTALL
)
_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)
_renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)  # only Linux has it


def replace_if(path: Path, expected: str, source: Path) -> bool:
    """Move `source` to `path`, if the file there has the `expected` identity. Otherwise remove `source`."""
    incoming = _identity(source)
    try:
        return _swap(path, expected, source)
    except OSError:
        if _identity(hidden := _swap_name(path, expected, incoming)) == incoming:
            hidden.unlink()  # the change has failed, so `recover` must not finish it
        raise


def create_if_free(path: Path, source: Path) -> bool:
    """Move `source` to `path`, if there is no file there. Otherwise remove `source`."""
    is_moved = _move_if_free(source, path)
    source.unlink(missing_ok=True)
    return is_moved


def remove_if(path: Path, expected: str) -> bool:
    """Remove the file at `path`, if it has the `expected` identity."""
    return _identity(path) == expected and _hide(path, expected, None)


def interrupted_file(entry: str) -> str | None:
    """If this entry of a folder was left by a change, the name of the file that was being changed."""
    return match["file"] if (match := _LEFTOVER.fullmatch(entry)) else None


def recover(path: Path) -> bool:
    """Finish or undo the changes to `path` that were interrupted. Returns whether there were any."""
    _restore(path)
    matches = map(_LEFTOVER.fullmatch, os.listdir(path.parent))  # noqa: PTH208
    swaps = [match for match in matches if match and match["file"] == path.name]
    for match in swaps:
        _settle(path, match["expected"], match["incoming"])
    return bool(swaps)


def _identity(path: Path) -> str:
    return identity_of(status) if (status := status_of(path)) else "0" * 16


def _swap_name(path: Path, expected: str, incoming: str) -> Path:
    return path.with_name(f".{path.name}.{expected}.{incoming}.swap")


def _moved_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.moved")


def _swap(path: Path, expected: str, source: Path) -> bool:
    """Exchange two files in one step, so that `path` always names a whole file."""
    if _identity(path) != expected:
        source.unlink()
        return False
    incoming = _identity(source)
    hidden = source.rename(_swap_name(path, expected, incoming))
    try:
        if _rename(hidden, path, _RENAME_EXCHANGE):
            return _settle(path, expected, incoming)
        replaced = _hide(path, expected, hidden)
    except FileNotFoundError:  # someone has just removed the file
        replaced = False
    hidden.unlink(missing_ok=True)
    return replaced


def _settle(path: Path, expected: str, incoming: str) -> bool:
    """Deal with whichever file has a swap's hidden name. Returns whether the incoming file replaced the expected."""
    hidden = _swap_name(path, expected, incoming)
    found = _identity(hidden)
    if found == expected:
        hidden.unlink()
        return True
    if found == incoming:  # the process died before the exchange
        return _swap(path, expected, hidden)
    _swap(path, incoming, hidden)  # someone else's file goes back, unless a still newer one has come
    return False


def _hide(path: Path, expected: str, source: Path | None) -> bool:
    """Remove a file, or replace it where files cannot be exchanged, as on NFS. The name is free for an instant."""
    try:
        moved = path.rename(_moved_name(path))
    except FileNotFoundError:
        return False
    try:
        if done := _identity(moved) == expected and (source is None or _move_if_free(source, path)):
            moved.unlink()
        return done
    finally:
        _restore(path)


def _restore(path: Path) -> None:
    """Put back a file that was given a hidden name, unless a newer one has its name."""
    if os.path.lexists(moved := _moved_name(path)) and not _move_if_free(moved, path):
        moved.unlink()


def _move_if_free(source: Path, path: Path) -> bool:
    try:
        if not _rename(source, path, _RENAME_NOREPLACE):
            os.link(source, path, follow_symlinks=False)
            source.unlink()
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if os.path.lexists(path):  # without hard links, checking and renaming have to be two steps
            return False
        source.rename(path)
    return True


def _rename(source: Path, target: Path, flag: int) -> bool:
    """Rename with one of Linux's flags. Returns False if the system or the file system lacks it."""
    if _renameat2 is None:
        return False
    if _renameat2(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), flag) == 0:
        return True
    if (code := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code), str(target))
