"""A file's bytes, unpacked, and its lines of text. A file is read once from start to end, so it may be a pipe."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gausscore.errors import Error, InvalidArgument

MAX_BYTES = (1 << 31) - 1
"""The most that a file may hold once unpacked. Arrow's offsets into text have 32 bits."""
_BLOCK_CHARACTERS = 1 << 21
_LONGEST_LINE = 1 << 24
_DAMAGE = (
    OSError,
    EOFError,
    UnicodeError,
    NotImplementedError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def _unzip(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    members = [each for each in archive.infolist() if not each.is_dir() and not each.filename.startswith("__MACOSX")]
    if len(members) != 1:
        raise OSError("it is a workbook or an archive of several files; save the table by itself, as CSV")
    try:
        return archive.open(members[0])
    except RuntimeError:
        raise OSError("it is encrypted, or packed in an unusual way; unpack it first") from None


_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {  # by the pattern that a file starts with
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    rb"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
    rb"PK\x03\x04": _unzip,
}


@dataclass(frozen=True)
class Source:
    """An open file. It `is_plain` if it is an uncompressed file on disk, which can be mapped into memory."""

    path: Path
    stream: io.BufferedReader
    is_plain: bool

    def starts_with(self, pattern: bytes) -> bool:
        return bool(re.match(pattern, self.stream.peek(16)))

    def read_all(self) -> bytearray:
        data = bytearray()
        while piece := self.stream.read(_BLOCK_CHARACTERS):
            data += piece
            check_size(self.path, len(data))
        return data


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    with naming_damage(path), path.open("rb") as file:
        source = Source(path, file, path.is_file())
        unpack = next((each for start, each in _UNPACKERS.items() if source.starts_with(start)), None)
        yield Source(path, io.BufferedReader(unpack(file)), False) if unpack else source


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turn a library's failure to read a file into an error that names the file."""
    try:
        yield
    except Error:  # a server's DeadlineExceeded is an OSError too
        raise
    except _DAMAGE as error:
        raise InvalidArgument(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidArgument(f"{path} is over the limit of {MAX_BYTES:,} bytes for a file, once unpacked; split it")


@dataclass(frozen=True)
class Block:
    """A few megabytes of lines, without their ends. `first` is the number of the first, counted from 1."""

    first: int
    lines: pa.Array
    has_quotes: bool

    def after(self, line: int) -> "Block":
        skipped = max(line + 1 - self.first, 0)
        return Block(self.first + skipped, self.lines[skipped:], self.has_quotes)


def read_blocks(source: Source, encoding: str) -> Iterator[Block]:
    """The lines of a text file, whichever way they end."""
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        # An undecodable byte becomes a lone surrogate, which fails below, where its line is known.
        file = io.TextIOWrapper(source.stream, "utf-8-sig" if name == "utf-8" else name, "surrogateescape")
    except (LookupError, ValueError):
        raise InvalidArgument(f"--encoding is {encoding}, which is no text encoding") from None
    first, size, text = 1, 0, ""
    try:
        while text := file.read(_BLOCK_CHARACTERS):
            text += (rest := file.readline(_LONGEST_LINE))
            if len(rest) == _LONGEST_LINE:
                number = first + text.count("\n", 0, -1)
                raise InvalidArgument(f"{source.path}, line {number}: a line may have {_LONGEST_LINE:,} characters")
            data = text.removesuffix("\n").encode()
            check_size(source.path, size := size + len(data) + 1)
            yield (block := Block(first, pc.split_pattern(pa.array([data], pa.string()), "\n").values, b'"' in data))
            first += len(block.lines)
    except UnicodeError as error:
        number = first + (text.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0)
        raise InvalidArgument(
            f"{source.path}, line {number}: this is not {name} text;"
            " save the file as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"
        ) from None
