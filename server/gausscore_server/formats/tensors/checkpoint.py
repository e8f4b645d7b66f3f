"""A file written by `torch.save`, read without torch and without running any of its pickle's code.

A pickle can only call what `find_class` hands it. Here that is always a `Stub`, which records its arguments and does
nothing else, so loading gives a description of the objects and never the objects themselves.
"""

import functools
import io
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, ClassVar

import numpy as np

from gausscore_server.formats.tensors.strided import StridedTensor
from gausscore_server.ops.gaussians import BFLOAT16

MAX_PICKLE_BYTES = 1 << 28  # the tensors are stored beside it, and do not count
ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # a pickled number that opens files before torch 1.6
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # the last: encrypted, or an unknown method
# A damaged pickle, or one of another structure than its reader expects, raises any of these.
MALFORMED = (pickle.PickleError, struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_MAX_DEPTH = 32
_STORAGE_TYPES: dict[str, np.dtype[Any]] = {
    "BFloat16Storage": BFLOAT16,
    "HalfStorage": np.dtype("<f2"),
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
    "ComplexFloatStorage": np.dtype("<c8"),
    "ComplexDoubleStorage": np.dtype("<c16"),
    "BoolStorage": np.dtype("b1"),
    "ByteStorage": np.dtype("u1"),
    "CharStorage": np.dtype("i1"),
    "ShortStorage": np.dtype("<i2"),
    "IntStorage": np.dtype("<i4"),
    "LongStorage": np.dtype("<i8"),
}


class Stub:
    """Stands in for an instance of the class `module.name`, or for the result of a function of that name."""

    module: ClassVar[str] = ""
    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> "Stub":
        stub = super().__new__(cls)
        stub.arguments, stub.entries, stub.state = arguments, {}, {}
        return stub

    def __call__(self, *arguments: Any) -> "Stub":
        """A pickle may call what an earlier call returned, such as a method from `getattr`."""
        return Stub(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, _: Any) -> None:
        """A subclass of list gets its items this way."""

    append = extend

    def member(self, name: str) -> Any:
        """An attribute, child, parameter or buffer of a torch module; None if it has none of that name."""
        return self.state.get(name, self.children().get(name))

    def children(self) -> dict[Any, Any]:
        """The entries of a dictionary, or the parameters, buffers and children of a torch module."""
        state = self.state if isinstance(self.state, dict) else {}
        groups = [state.get(name, {}) for name in ("_parameters", "_buffers", "_modules")]
        members = [group.entries if isinstance(group, Stub) else group for group in groups]
        return {name: value for group in (self.entries, *members) for name, value in group.items()}


# The C unpickler keeps its memo in an array, so one damaged index would make it fill gigabytes.
class _Unpickler(pickle._Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storage_types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> type[Stub]:
        return type("Stub", (Stub,), {"module": module, "name": name})

    def persistent_load(self, reference: Any) -> Any:
        """A storage is ("storage", its class, its key in the file, the device it was on, its length)."""
        if reference[0] != "storage":
            return reference[1]  # old files name a module's class this way, beside its source code
        self.storage_types[reference[2]] = reference[1].name
        return reference

    def load(self) -> Any:
        try:
            return super().load()
        except (MemoryError, AssertionError, EOFError, *MALFORMED) as error:
            raise ValueError(f"its pickle is damaged: {str(error)[:100] or type(error).__name__}") from None


class Checkpoint:
    """`root` stands in for the saved object. A file of another structure raises one of MALFORMED or ZIP_ERRORS."""

    def __init__(self, file: IO[bytes]) -> None:
        # For each storage: how to open its file, the byte at which it starts there, and that at which it ends.
        self._storages: dict[str, tuple[Callable[[], IO[bytes]], int, int]] = {}
        file.seek(0)
        is_legacy = LEGACY_MAGIC in file.read(32)
        file.seek(0)
        self.root: Any = self._load_legacy(file) if is_legacy else self._load_zip(zipfile.ZipFile(file))

    def _load_zip(self, archive: zipfile.ZipFile) -> Any:
        folder = archive.namelist()[0].partition("/")[0]
        if archive.getinfo(f"{folder}/data.pkl").file_size > MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes")
        if f"{folder}/byteorder" in archive.namelist() and archive.open(f"{folder}/byteorder").read(6) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        for entry in archive.infolist():
            key = entry.filename.removeprefix(f"{folder}/data/")
            self._storages[key] = functools.partial(archive.open, entry), 0, entry.file_size
        return _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()

    def _load_legacy(self, file: IO[bytes]) -> Any:
        """The old format is five pickles, and then each storage's length and bytes."""
        readers = [_Unpickler(file) for _ in range(5)]
        _, _, machine, root, keys = (reader.load() for reader in readers)
        if not machine["little_endian"]:
            raise ValueError("it was saved on a big-endian machine")
        start, size = file.tell(), file.seek(0, io.SEEK_END)
        for key in keys:
            file.seek(start)
            (length,) = struct.unpack("<Q", file.read(8))
            end = start + 8 + length * _STORAGE_TYPES[readers[3].storage_types[key]].itemsize
            if end > size:
                raise EOFError("it ends before a tensor does")
            self._storages[key], start = (lambda: file, start + 8, end), end
        return root

    def tensor(self, value: Any) -> StridedTensor | None:
        """A dense tensor or parameter of real numbers, whichever device it was on; None for anything else."""
        if not (isinstance(value, Stub) and value.module in ("torch._utils", "torch._tensor")):
            return None
        function, arguments = value.name, value.arguments
        if function == "_rebuild_from_type_v2":  # a subclass of Tensor, or a tensor with attributes
            function, arguments = arguments[0].name, arguments[2]
        if function.startswith("_rebuild_parameter"):
            return self.tensor(arguments[0])
        if function not in ("_rebuild_tensor", "_rebuild_tensor_v2") or any(arguments[6:]):  # a lazy negation
            return None
        (_, kind, key, *_), offset, shape, strides = arguments[:4]
        dtype = _STORAGE_TYPES.get(kind.name)
        if dtype is None or dtype.kind in "bc":
            return None
        open_file, start, end = self._storages[key]
        return StridedTensor(open_file, end, start + int(offset) * dtype.itemsize, dtype, shape, strides)

    def tensors(self) -> dict[str, StridedTensor]:
        """Every tensor in nested dictionaries, lists and modules, under its path joined with dots."""
        return dict(self._walk(self.root, (), set()))

    def _walk(self, value: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, StridedTensor]]:
        if (tensor := self.tensor(value)) is not None:
            yield ".".join(path), tensor
        elif isinstance(value, Stub | dict | list | tuple) and id(value) not in seen and len(path) < _MAX_DEPTH:
            seen.add(id(value))
            members = value.children() if isinstance(value, Stub) else value
            for key, member in members.items() if isinstance(members, dict) else enumerate(members):
                if isinstance(key, str | int):
                    yield from self._walk(member, (*path, str(key)), seen)
