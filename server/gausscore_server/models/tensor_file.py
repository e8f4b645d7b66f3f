"""A .safetensors file, read and written a block at a time.

The safetensors library can only read a whole tensor or map the file. A map counts against the process's memory, and
kills it with SIGBUS if the file is overwritten meanwhile. The library also opens a file again by its name, and reports
any failure to do so as a missing file. So the header is read and checked here.
"""

import contextlib
import fcntl
import io
import json
import math
import os
import struct
import uuid
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.ops.gaussians import BFLOAT16, Array

_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (32, 64)},
    "U8": np.dtype("u1"),
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_HEADER_BYTES = 4088  # 4 KiB with its length, which is ample for a model's fourteen tensors
_MAX_HEADER_BYTES = 10**8  # the format's own limit
_PARTIAL = ".partial"
_UNSENT_BYTES = 8 << 20


class Sliceable(Protocol):
    """An array, in memory or in a file."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


class StoredTensor:
    """A tensor in an open file. Slicing its first axis reads those rows."""

    def __init__(self, file: BinaryIO, start: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._file, self._start = file, start
        self.dtype, self.shape = dtype, shape

    def __getitem__(self, rows: slice) -> Array:
        first, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        values = np.empty((stop - first, *self.shape[1:]), self.dtype)
        self._file.seek(self._start + first * math.prod(self.shape[1:]) * self.dtype.itemsize)
        if self._file.readinto(values.reshape(-1).view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
            raise InvalidArgument("it became shorter while it was read")
        return values

    def copied_from(self, whole_file: Array) -> Array:
        size = math.prod(self.shape) * self.dtype.itemsize
        return whole_file[self._start : self._start + size].copy().view(self.dtype).reshape(self.shape)


def read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, StoredTensor]]:
    """An open file's metadata, and its tensors of the types that a model can use."""
    return _read_header(file, os.fstat(file.fileno()).st_size)


def pack_tensors(metadata: dict[str, str], arrays: dict[str, Array]) -> memoryview:
    """The bytes of a file of these arrays. Unlike the library, this lets other threads run while it copies."""
    entries, end = {}, 0
    for name, array in arrays.items():
        entries[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    start = np.frombuffer(struct.pack("<Q", len(header)) + header, np.uint8)
    return np.concatenate([start, *(each.ravel().view(np.uint8) for each in arrays.values() if each.size)]).data


def unpack_tensors(data: bytes | memoryview) -> tuple[dict[str, str], dict[str, Array]]:
    """The metadata and a copy of the arrays in the bytes of a file."""
    whole = np.frombuffer(data, np.uint8)
    header = io.BytesIO(data[: 8 + int.from_bytes(data[:8], "little")])
    metadata, tensors = _read_header(header, len(whole))
    return metadata, {name: tensor.copied_from(whole) for name, tensor in tensors.items()}


def _read_header(file: BinaryIO, file_size: int) -> tuple[dict[str, str], dict[str, StoredTensor]]:
    try:
        (size,) = struct.unpack("<Q", file.read(8))
        if size > min(_MAX_HEADER_BYTES, file_size - 8):
            raise ValueError("its header's length is impossible")
        header = json.loads(file.read(size).decode())
        metadata = header.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not all text")
        _check_entries(header, file_size - 8 - size)
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InvalidArgument(f"it is not a whole .safetensors file ({str(error)[:200]})") from None
    return metadata, {
        name: StoredTensor(file, 8 + size + entry["data_offsets"][0], _TYPES[entry["dtype"]], tuple(entry["shape"]))
        for name, entry in header.items()
        if entry["dtype"] in _TYPES
    }


def _check_entries(header: dict[str, Any], data_bytes: int) -> None:
    """The tensors must follow one another to the end of the file, each with the size that its shape takes."""
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, stop), shape, dtype = entry["data_offsets"], entry["shape"], _TYPES.get(entry["dtype"])
        is_sane = len(shape) <= 32 and all(type(each) is int and each >= 0 for each in [start, stop, *shape])
        if not (is_sane and math.prod(filter(None, shape)) < 2**56 and end == start <= stop):
            raise ValueError(f"the place or the shape of {name!r} is impossible")
        if dtype is not None and stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the size of {name!r} does not suit its shape")
        end = stop
    if end != data_bytes:
        raise ValueError(f"its tensors take {end:,} bytes, and it has {data_bytes:,}")


class TensorWriter:
    """Writes under a hidden name beside `path`. A crash at any moment leaves the old file or the new, whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hidden_path = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
        self._file = self.hidden_path.open("xb")
        fcntl.flock(self._file, fcntl.LOCK_EX)  # tells `remove_abandoned` that the writer is still running
        self._entries: dict[str, dict[str, Any]] = {}
        self._file.seek(8 + _HEADER_BYTES)
        self._size = self._sent = 0

    def append(self, name: str, rows: Array) -> None:
        """Start a tensor, or add rows to the one last started."""
        blank = {"dtype": _CODES[rows.dtype], "shape": [0, *rows.shape[1:]], "data_offsets": [self._size] * 2}
        entry = self._entries.setdefault(name, blank)
        self._size += self._file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        entry["shape"][0] += len(rows)
        entry["data_offsets"][1] = self._size
        if self._size - self._sent >= _UNSENT_BYTES:
            self._send_to_disk()

    def seal(self, metadata: dict[str, str]) -> None:
        """Finish the file and put it on the disk, still under its hidden name."""
        header = json.dumps({"__metadata__": metadata, **self._entries}).encode()
        self._file.seek(0)
        self._file.write(struct.pack("<Q", _HEADER_BYTES) + header.ljust(_HEADER_BYTES))
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self) -> None:
        """Give the file its name, in place of any file that has it."""
        self.hidden_path.replace(self.path)
        sync_folder(self.path.parent)

    def status(self) -> os.stat_result:
        """The status of this very file, though another may have taken its name since."""
        return os.fstat(self._file.fileno())

    def close(self) -> None:
        """Close the file, and remove it unless it has been published."""
        self.hidden_path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the rest of its buffer may find the disk still full
            self._file.close()

    def _send_to_disk(self) -> None:
        """Start writing out the latest rows. One sync of a whole file would be slower, and hold up updates' syncs."""
        if hasattr(os, "posix_fadvise"):  # Linux takes this advice to write the range, and does not wait for that
            os.posix_fadvise(self._file.fileno(), 8 + _HEADER_BYTES + self._sent, 0, os.POSIX_FADV_DONTNEED)
        else:
            os.fsync(self._file.fileno())
        self._sent = self._size


def sync_folder(folder: Path) -> None:
    """Sync a folder, so that a renaming or a removal in it survives a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_abandoned(folder: Path) -> None:
    """Remove the hidden files of writers that were killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}{_PARTIAL}"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
