"""A .safetensors file, read and written a block at a time.

The library validates the header, but can only read a whole tensor or map the file. A map counts
against the process's memory, and kills it with SIGBUS if the file is overwritten meanwhile.
"""

import contextlib
import fcntl
import json
import math
import os
import struct
import uuid
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from gausscore.errors import InvalidArgument
from gausscore_server.ops.gaussians import BFLOAT16, Array

_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (32, 64)},
    "U8": np.dtype("u1"),
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_HEADER_BYTES = 4088  # with its length, a page; ample for a model's nine tensors
_PARTIAL = ".partial"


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


def read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, StoredTensor]]:
    """An open file's metadata, and its tensors of the types that a model can use."""
    try:
        with safetensors.safe_open(file.name, "numpy", backend="pread"):
            (size,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(size, 10**8)))
    except (safetensors.SafetensorError, struct.error, ValueError) as error:
        raise InvalidArgument(f"it is not a whole .safetensors file ({str(error)[:200]})") from None
    metadata = header.pop("__metadata__", None) or {}
    return metadata, {
        name: StoredTensor(file, 8 + size + entry["data_offsets"][0], _TYPES[entry["dtype"]], tuple(entry["shape"]))
        for name, entry in header.items()
        if entry["dtype"] in _TYPES
    }


class TensorWriter:
    """Writes under a hidden name beside `path`. A crash at any moment leaves the old file or the new, whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
        self._file = self._partial.open("xb")
        fcntl.flock(self._file, fcntl.LOCK_EX)  # tells `remove_abandoned` that the writer lives
        self._entries: dict[str, dict[str, Any]] = {}
        self._file.seek(8 + _HEADER_BYTES)
        self._size = 0

    def append(self, name: str, rows: Array) -> None:
        """Start a tensor, or add rows to the one last started."""
        blank = {"dtype": _CODES[rows.dtype], "shape": [0, *rows.shape[1:]], "data_offsets": [self._size] * 2}
        entry = self._entries.setdefault(name, blank)
        self._size += self._file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        entry["shape"][0] += len(rows)
        entry["data_offsets"][1] = self._size

    def seal(self, metadata: dict[str, str]) -> None:
        """Finish the file and put it on the disk, still under its hidden name."""
        header = json.dumps({"__metadata__": metadata, **self._entries}).encode()
        self._file.seek(0)
        self._file.write(struct.pack("<Q", _HEADER_BYTES) + header.ljust(_HEADER_BYTES))
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self) -> os.stat_result:
        """Give the file its name. Returns its own status, though another file may have taken that name since."""
        self._partial.replace(self.path)
        sync_folder(self.path.parent)
        return os.fstat(self._file.fileno())

    def close(self) -> None:
        """Close the file, and remove it unless it has been published."""
        self._partial.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the rest of its buffer may find the disk still full
            self._file.close()


def sync_folder(folder: Path) -> None:
    """Make a renaming or a removal last."""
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
