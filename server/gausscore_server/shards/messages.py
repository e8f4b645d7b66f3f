"""Values as bytes between two ranks: a JSON outline, then the arrays that it points to. Nothing is pickled.

| length of all | length of the outline | outline | array | array | …
"""

import json
import math
import struct
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Lists, Queries

Bytes: TypeAlias = NDArray[np.uint8]

FRAME_BYTES = 8192
"""The shortest message. It holds one query of 600 dimensions, 1,000 answers, or the counts of 500 queries."""
_LENGTHS = struct.Struct("<QQ")
_ALIGNMENT = 16
_RECORDS: dict[str, Any] = {"Queries": Queries, "Lists": Lists}


def length(frame: Bytes) -> int:
    """The length of the message that starts with this frame."""
    return int(_LENGTHS.unpack_from(frame.data)[0])


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def write(value: Any) -> Bytes:
    """Tuples are read back as lists."""
    arrays: list[NDArray[Any]] = []
    starts = [0]
    text = json.dumps(_outline(value, arrays, starts), separators=(",", ":")).encode()
    head = _LENGTHS.size + len(text)
    message = np.zeros(max(FRAME_BYTES, _aligned(head) + starts[-1]), np.uint8)
    message.data[:head] = _LENGTHS.pack(len(message), len(text)) + text
    for array, start in zip(arrays, starts, strict=False):
        _view(message[_aligned(head) :], array.dtype.str, array.shape, start)[...] = array
    return message


def _outline(value: Any, arrays: list[NDArray[Any]], starts: list[int]) -> Any:
    """A value for JSON. Its arrays are added to `arrays`, and to `starts` where the next one will go."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        starts.append(starts[-1] + _aligned(value.nbytes))
        return {"array": [value.dtype.str, value.shape, starts[-2]]}
    if isinstance(value, Queries | Lists):
        return {type(value).__name__: _outline([*value], arrays, starts)}
    if isinstance(value, range):
        return {"range": [value.start, value.stop]}
    if isinstance(value, tuple | list):
        return [_outline(each, arrays, starts) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def read(message: Bytes) -> Any:
    """The arrays are views of the message."""
    end = _LENGTHS.size + _LENGTHS.unpack_from(message.data)[1]

    def restore(outline: dict[str, Any]) -> Any:
        ((kind, content),) = outline.items()
        if kind == "array":
            return _view(message[_aligned(end) :], *content)
        if kind == "range":
            return range(*content)
        return _RECORDS[kind](*content)

    return json.loads(message[_LENGTHS.size : end].tobytes(), object_hook=restore)


def _view(data: Bytes, dtype: str, shape: tuple[int, ...], offset: int) -> NDArray[Any]:
    return data[offset : offset + math.prod(shape) * np.dtype(dtype).itemsize].view(dtype).reshape(shape)
