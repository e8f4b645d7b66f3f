"""Telling one file from another by its status, without reading it."""

import os
from pathlib import Path
from typing import NamedTuple

import xxhash


class Signature(NamedTuple):
    """What changes when a file does. `changed` also shows a change of its permissions."""

    identity: str
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> "Signature":
        return Signature(identity_of(status), status.st_ctime_ns)


def identity_of(status: os.stat_result) -> str:
    """What tells one file's contents from another's, and stays the same when the file is renamed."""
    return xxhash.xxh3_64_hexdigest(f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode())


def status_of(path: Path) -> os.stat_result | None:
    """A file's status, or None if there is no such file."""
    try:
        return path.stat()
    except FileNotFoundError:
        return None
    except OSError:  # a link that cannot be followed is a file to refuse, and must not hide the others
        return path.lstat()


def signature_of(path: Path) -> Signature | None:
    return Signature.of(status) if (status := status_of(path)) else None
