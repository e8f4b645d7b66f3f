"""The named tensors of .npy, .npz, .safetensors and torch files. No pickle's code is ever run."""

import contextlib
import functools
import io
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

from numpy.lib import format as npy

from gausscore.errors import InvalidArgument
from gausscore_server.formats.tensors.checkpoint import LEGACY_MAGIC, MALFORMED, ZIP_ERRORS, ZIP_MAGIC, Checkpoint
from gausscore_server.formats.tensors.strided import LazyTensor, StridedTensor, dense_strides
from gausscore_server.models.tensor_file import Sliceable, read_header

_KINDS = {
    ".npy": ".npy file",
    ".npz": ".npz file",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar"), "file from torch.save"),
}


class FileError(InvalidArgument):
    """An error whose message already names the file that caused it."""


@dataclass(frozen=True)
class FileTensor(LazyTensor):
    """A tensor with the file and the name that errors about it should give."""

    path: Path
    name: str

    @staticmethod
    def of(path: Path, name: str, values: Sliceable) -> "FileTensor":
        return FileTensor(values.dtype, values.shape, naming_file(path)(values.__getitem__), path, name)


@contextlib.contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Turn whatever reading a damaged or foreign file raises into an error that names it."""
    try:
        yield
    except FileError:
        raise
    except InvalidArgument as error:
        raise FileError(f"cannot import {path}: {error}") from None
    except (*ZIP_ERRORS, *MALFORMED, OSError, SyntaxError, tokenize.TokenError) as error:
        cause = f"it is not a whole {_KINDS.get(path.suffix.lower(), 'file of tensors')} ({str(error)[:200]})"
        raise FileError(f"cannot import {path}: {cause}") from None


def read_tensors(path: Path, file: BinaryIO) -> list[FileTensor]:
    """The tensors of real numbers in an open file. One that has no name, as in a .npy file, takes the file's."""
    with naming_file(path):
        return [FileTensor.of(path, name or path.stem, values) for name, values in _read_any(path, file).items()]


def _read_any(path: Path, file: BinaryIO) -> Mapping[str, Sliceable]:
    start, size = file.read(32), file.seek(0, io.SEEK_END)
    file.seek(0)
    suffix = path.suffix.lower()
    if start.startswith(npy.MAGIC_PREFIX):
        if (tensor := _read_npy(lambda: file, size)) is None:
            raise InvalidArgument("it holds objects, text or complex values, not real numbers")
        return {"": tensor}
    if start.startswith(ZIP_MAGIC):
        archive = zipfile.ZipFile(file)
        is_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
        return Checkpoint(file).tensors() if is_torch else _read_npz(archive)
    if LEGACY_MAGIC in start:
        return Checkpoint(file).tensors()
    if suffix == ".safetensors" or start[8:9] == b"{":
        return read_header(file)[1]
    if suffix in (".npy", ".npz"):
        raise ValueError("it does not start like one")
    raise InvalidArgument("it is neither a .npy, .npz or .safetensors file nor one from torch.save")


def _read_npz(archive: zipfile.ZipFile) -> Mapping[str, Sliceable]:
    arrays = {
        entry.filename.removesuffix(".npy"): _read_npy(functools.partial(archive.open, entry), entry.file_size)
        for entry in archive.infolist()
        if entry.filename.endswith(".npy")
    }
    return {name: tensor for name, tensor in arrays.items() if tensor is not None}


def _read_npy(open_file: Callable[[], IO[bytes]], size: int) -> StridedTensor | None:
    """An array of real numbers; None for any other, such as one of objects, which is a pickle."""
    file = open_file()
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the header of a file from Python 2, or of a damaged one
        shape, by_column, dtype = read(file)
    if dtype.kind not in "fiu":
        return None
    return StridedTensor(open_file, size, file.tell(), dtype, shape, dense_strides(shape, by_column))
