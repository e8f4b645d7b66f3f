"""A file written by `torch.save`, read without torch and without running any of its pickle's code.

A pickle can only call what `find_class` hands it. Here that is always a `Stub`, which notes what it
was given and does nothing else, so loading yields a description of the objects and never the objects.
"""

import math
import pickle
import zipfile
from typing import Any, ClassVar

import numpy as np

from gausscore_server.models.file import Sliceable
from gausscore_server.models.tensor_file import StoredTensor
from gausscore_server.ops.gaussians import BFLOAT16

MAX_PICKLE_BYTES = 1 << 28  # the tensors are stored beside it, and do not count
_STORAGE_TYPES: dict[str, np.dtype[Any]] = {
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": BFLOAT16,
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
}


class Stub:
    """Stands in for an instance of the class `module.name`, or for the result of a function of that name."""

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> "Stub":
        stub = super().__new__(cls)
        stub.arguments, stub.entries, stub.state = arguments, {}, {}
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, _: Any) -> None:
        """A subclass of list gets its items this way."""

    def member(self, name: str) -> Any:
        """An attribute, child or parameter of a torch module; None if it has none of that name."""
        for group in (self.state, self.state.get("_modules", {}), self.state.get("_parameters", {})):
            if name in (members := group.entries if isinstance(group, Stub) else group):
                return members[name]
        return None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Stub]:
        return type("Stub", (Stub,), {"module": module, "name": name})

    def persistent_load(self, reference: Any) -> Any:
        return reference  # ("storage", its class, its key in the archive, the device it was on, its length)


class Checkpoint:
    """`root` stands in for the saved object. A file of another structure raises whichever built-in error fits."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._folder = archive, archive.namelist()[0].partition("/")[0]
        if archive.getinfo(f"{self._folder}/data.pkl").file_size > MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes")
        if f"{self._folder}/byteorder" in archive.namelist() and self._open("byteorder").read(6) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        self.root: Any = _Unpickler(self._open("data.pkl")).load()

    def _open(self, name: str) -> Any:
        return self._archive.open(f"{self._folder}/{name}")

    def tensor(self, parameter: Stub) -> Sliceable:
        """The values of a floating-point parameter, whichever device it was on."""
        (_, kind, key, *_), offset, shape, strides = parameter.arguments[0].arguments[:4]
        dtype, shape = _STORAGE_TYPES[kind.name], tuple(map(int, shape))
        if (offset + math.prod(shape)) * dtype.itemsize > self._archive.getinfo(f"{self._folder}/data/{key}").file_size:
            raise ValueError("a tensor is larger than its storage")
        storage = self._open(f"data/{key}")
        if list(strides) == [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]:
            return StoredTensor(storage, offset * dtype.itemsize, dtype, shape)
        return np.ndarray(shape, dtype, storage.read(), offset * dtype.itemsize, [n * dtype.itemsize for n in strides])
