"""The tensors of a .safetensors or .npz file, read a block at a time."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from gausscore.errors import InvalidArgument
from gausscore_server.models.file import Sliceable, columns_of
from gausscore_server.models.tensor_file import StoredTensor, read_header

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # the last: encrypted, or an unknown method
_STREAMED = {np.dtype(name) for name in ("float16", "float32", "float64")}


@contextlib.contextmanager
def open_tables(path: Path) -> Iterator[Mapping[str, Sliceable]]:
    """A file's tensors by name, among them a model's. They can be read until the context ends."""
    if path.suffix.lower() not in (".npz", ".safetensors"):
        raise InvalidArgument(
            f"{path} is neither a .safetensors nor an .npz file; save the tables with safetensors or numpy.savez"
        )
    with path.open("rb") as file:
        try:
            try:
                tensors = _read_npz(zipfile.ZipFile(file)) if path.suffix.lower() == ".npz" else read_header(file)[1]
                columns_of(tensors)
            except ValueError as error:
                raise InvalidArgument(f"cannot import {path}: {error}") from None
            yield tensors
        except ZIP_ERRORS as error:
            raise InvalidArgument(f"cannot import {path}: it is not a whole .npz file ({error})") from None


def _read_npz(archive: zipfile.ZipFile) -> Mapping[str, Sliceable]:
    """Its arrays of real numbers. Those of objects, which are pickles, are never read."""
    tensors: dict[str, Sliceable] = {}
    for name in (name for name in archive.namelist() if name.endswith(".npy")):
        member: Any = archive.open(name)
        read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(member)
        if dtype.kind not in "fiu":
            continue
        if dtype in _STREAMED and not by_column:
            tensor: Sliceable = StoredTensor(member, member.tell(), dtype, shape)
        else:
            member.seek(0)
            tensor = npy.read_array(member).astype(np.float32 if dtype.itemsize <= 4 else np.float64)
        tensors[name.removesuffix(".npy")] = tensor
    return tensors
