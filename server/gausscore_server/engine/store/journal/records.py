"""One journal file: the updates that follow one model file, as checksummed records (docs/model-file.md).

Records are only appended, so readers need no lock and write nothing, on any machine that mounts the folder. SQLite
would not do: it commits with one sync only in its WAL mode, which needs all readers on one machine, and which drops
the commits after a damaged one without an error.

A record's *offset* counts the bytes of all records before it, including those in the journals that this one continues.
"""

import contextlib
import json
import os
import shutil
import struct
from collections.abc import Generator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from gausscore.errors import InvalidArgument

_MAGIC = b"gcjrnl01"
_NUMBER = struct.Struct("<Q")
_MARK = struct.Struct("<QQ")  # the offset up to which records were acknowledged, and its checksum
_TRAILER = struct.Struct("<24sQ")  # the model's version after a record, and the record's checksum
_FRAME_BYTES = _NUMBER.size + _TRAILER.size


class DamagedJournal(InvalidArgument):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"its journal {'/'.join(path.parts[-3:])!r} is damaged: {problem}")


class Record(NamedTuple):
    change: bytes
    version: str
    end: int
    """The offset of the next record."""


@dataclass(frozen=True)
class Base:
    """The model file that a journal follows."""

    version: str
    identity: str
    size: int
    start: int
    """The offset of the journal's first record."""
    stamp: str
    """What tells the folder in which the journal was written from a copy of it."""
    run: int
    """When the model was published, in nanoseconds. A fold's journal continues the one before, and has the same."""


@dataclass(frozen=True)
class Journal:
    path: Path
    base: Base
    header_bytes: int

    @staticmethod
    def open(path: Path) -> "Journal":
        with path.open("rb") as file:
            magic = file.read(len(_MAGIC) + _MARK.size)[: len(_MAGIC)]
            if magic == _MAGIC and (record := _read_record(file, 0)):
                return Journal(path, Base(**json.loads(record.change)), file.tell())
        raise DamagedJournal(path, "its header cannot be read")

    @staticmethod
    def write(file: BinaryIO, base: Base, source: "Journal | None") -> None:
        """Fill a new file and sync it. It takes over the records of `source` from `base.start` on."""
        with source.path.open("rb") if source else contextlib.nullcontext() as old:
            file.write(_MAGIC + _mark(_read_mark(old) if old else 0))
            _write_record(file, json.dumps(asdict(base)).encode(), base.version, 0)
            if source and old:
                old.seek(source._position(base.start))
                shutil.copyfileobj(old, file)
        file.flush()
        os.fsync(file.fileno())

    def records(self, offset: int) -> Generator[Record, None, None]:
        """The records from an offset on. A bad one ends them if it was never acknowledged, and is damage if it was."""
        with self.path.open("rb") as file:
            acknowledged, size = _read_mark(file), os.fstat(file.fileno()).st_size
            file.seek(self._position(offset))
            while file.tell() < size and (record := _read_record(file, offset)):
                yield record
                offset = record.end
        if offset < acknowledged:
            raise DamagedJournal(self.path, f"its last {acknowledged - offset:,} bytes of updates cannot be read")

    def version_at(self, offset: int) -> str | None:
        """The model's version after the record that ends at this offset. None if the journal does not reach it."""
        if offset <= self.base.start:
            return self.base.version if offset == self.base.start else None
        with self.path.open("rb") as file:
            acknowledged = _read_mark(file)
            file.seek(self._position(offset) - _TRAILER.size)
            if len(trailer := file.read(_TRAILER.size)) == _TRAILER.size:
                return str(_TRAILER.unpack(trailer)[0].decode("latin-1"))
        if offset <= acknowledged:
            raise DamagedJournal(self.path, "it has been cut short")
        return None

    def ends_at(self, offset: int, version: str) -> bool:
        """Whether nothing follows this offset, not even part of a record, and the model has this version there."""
        with self.path.open("rb") as file:
            if not (os.fstat(file.fileno()).st_size == self._position(offset) and _read_mark(file) <= offset):
                return False
            file.seek(-_TRAILER.size, os.SEEK_END)  # the header ends as a record does
            return file.read().startswith(version.encode())

    def last_version(self) -> str:
        with self.path.open("rb") as file:
            offset = max(_read_mark(file), self.base.start)
        version = self.version_at(offset)
        for record in self.records(offset):
            version = record.version
        return str(version)

    def append(self, offset: int, change: bytes | memoryview, version: str) -> int:
        """Under the model's lock, add a record after the last whole one, which ends at `offset`. Returns its end.

        The mark is written after the one sync, so on the disk it may lag behind the records but never leads them.
        """
        position, end = self._position(offset), offset + _FRAME_BYTES + len(change)
        try:
            with self.path.open("r+b") as file:
                if os.fstat(file.fileno()).st_size > position:
                    file.truncate(position)  # a writer was killed in the middle of a record
                file.seek(position)
                _write_record(file, change, version, offset)
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(OSError):  # the update is durable whatever happens to the mark
                    os.pwrite(file.fileno(), _mark(end), len(_MAGIC))
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(self.path, position)
            raise
        return end

    def _position(self, offset: int) -> int:
        return self.header_bytes + offset - self.base.start


def _checksum(change: bytes | memoryview, version: bytes, offset: int) -> int:
    state = xxhash.xxh3_64(change, seed=offset)
    state.update(version)
    return state.intdigest()


def _write_record(file: BinaryIO, change: bytes | memoryview, version: str, offset: int) -> None:
    trailer = _TRAILER.pack(version.encode(), _checksum(change, version.encode(), offset))
    file.writelines([_NUMBER.pack(len(change)), change, trailer])


def _read_record(file: BinaryIO, offset: int) -> Record | None:
    with contextlib.suppress(struct.error):  # the file ends within the record
        (length,) = _NUMBER.unpack(file.read(_NUMBER.size))
        if length <= os.fstat(file.fileno()).st_size - file.tell():
            change = file.read(length)
            version, checksum = _TRAILER.unpack(file.read(_TRAILER.size))
            if checksum == _checksum(change, version, offset):
                return Record(change, version.decode(), offset + _FRAME_BYTES + length)
    return None


def _mark(offset: int) -> bytes:
    return _MARK.pack(offset, xxhash.xxh3_64_intdigest(_NUMBER.pack(offset)))


def _read_mark(file: BinaryIO) -> int:
    """The offset up to which records were acknowledged, or 0 if that is being written at this instant."""
    data = os.pread(file.fileno(), _MARK.size, len(_MAGIC))
    offset = int.from_bytes(data[: _NUMBER.size], "little")
    return offset if data == _mark(offset) else 0
