"""NumPy arrays to and from `Tensor` messages, with a chunked payload for those too large for one message."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import DTypeLike, NDArray

from gausscore.errors import InvalidArgument
from gausscore.v1 import frames
from gausscore.v1 import tensor_pb2 as pb

Array: TypeAlias = NDArray[Any]
Buffer: TypeAlias = NDArray[np.uint8] | None
"""A message's payload, once all its chunks have come."""

CHUNK_BYTES = 1 << 20
MAX_AXES = 16
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""Stands for bfloat16, which NumPy lacks, in the client. The server has the real type, from ml_dtypes."""
FEW_STRINGS = 4096
"""Up to this many labels travel in a tensor's `strings`, and more of them as bytes."""
STRING_TAG = pb.Tensor.STRINGS_FIELD_NUMBER << 3 | 2
"""The byte that comes before the length of each of a tensor's `strings` on the wire."""

_NAMES = {code: name.removeprefix("DATA_TYPE_").lower() for name, code in pb.DataType.items() if code}
_NAMES[pb.DATA_TYPE_STRING] = "object"
_CODES: dict[np.dtype[Any], Any] = {np.dtype(name): code for code, name in _NAMES.items() if name != "bfloat16"}
_CODES[BFLOAT16] = pb.DATA_TYPE_BFLOAT16
_STRING = pb.DATA_TYPE_STRING
_LISTS = {"floats": "float64", "ints": "int64", "strings": "object"}  # with their types where none is set
_SOURCES = {field: field.name for field in pb.Tensor.DESCRIPTOR.fields}
_DATA = pb.Tensor.DESCRIPTOR.fields_by_name["data"]
_dtype = cache(np.dtype)  # on first use, as NumPy knows bfloat16 only once ml_dtypes is imported
_STRINGS_AT_ONCE = 1 << 15  # work on text holds the GIL, so it is done in pieces


class Packer:
    """Fills the tensors of one message. What does not fit in `capacity` bytes becomes its payload."""

    def __init__(self, capacity: float = CHUNK_BYTES) -> None:
        self.size = 0
        self._capacity = capacity
        self._pieces: list[Callable[[], Iterable[Array]]] = []

    def put(self, tensor: pb.Tensor, array: Array) -> None:
        """Fill `tensor` with numbers, or with an object array of text. A payload refers to the array, uncopied."""
        tensor.dtype = code = _CODES[array.dtype]
        tensor.shape.extend(array.shape)
        if code == _STRING:
            texts = array.ravel().tolist()
            is_listed = array.ndim and len(texts) <= FEW_STRINGS  # a list without a shape would read as a vector
            if is_listed and (size := 4 * (len(texts) + sum(map(len, texts)))) <= self._capacity:
                self._capacity -= size
                tensor.strings.extend(texts)
                return
            runs = (texts[start : start + _STRINGS_AT_ONCE] for start in range(0, len(texts), _STRINGS_AT_ONCE))
            array = np.frombuffer(b"".join(map(_serialise_strings, runs)), np.uint8)
        self._put_bytes(tensor, array)

    def put_serialised_strings(self, tensor: pb.Tensor, shape: tuple[int, ...], data: NDArray[np.uint8]) -> None:
        """Fill `tensor` with text that is already in its form as bytes."""
        tensor.dtype = pb.DATA_TYPE_STRING
        tensor.shape.extend(shape)
        self._put_bytes(tensor, data)

    def _put_bytes(self, tensor: pb.Tensor, array: Array) -> None:
        if array.nbytes <= self._capacity:
            self._capacity -= array.nbytes
            tensor.data = array.tobytes()
        else:
            self._defer(tensor, array.nbytes, lambda: _blocks(array))

    def put_blocks(self, tensor: pb.Tensor, dtype: DTypeLike, shape: tuple[int, ...], blocks: Iterable[Array]) -> None:
        """Fill `tensor` with numbers in blocks, which may be made only as they are sent."""
        tensor.dtype = _CODES[np.dtype(dtype)]
        tensor.shape.extend(shape)
        self._defer(tensor, np.dtype(dtype).itemsize * math.prod(shape), lambda: blocks)

    def chunks(self) -> Iterator[bytes]:
        """The payload as serialised messages. It can be read again, unless it has lazy blocks."""
        for piece in self._pieces:
            for block in piece():
                flat = np.ascontiguousarray(block).reshape(-1).view(np.uint8)
                for start in range(0, len(flat), CHUNK_BYTES):
                    yield frames.wrap(flat[start : start + CHUNK_BYTES].data)

    def _defer(self, tensor: pb.Tensor, length: int, blocks: Callable[[], Iterable[Array]]) -> None:
        padding = np.zeros(-self.size % 8, np.uint8)
        tensor.range.offset, tensor.range.length = self.size + len(padding), length
        self.size += len(padding) + length
        self._pieces += [lambda: [padding], blocks]


def _serialise_strings(texts: list[str]) -> bytes | bytearray:
    """A `Tensor` with only these `strings`, made several times faster than protobuf makes it.

    On the wire, each string of under 128 bytes follows a tag byte and a length byte. So the texts are joined with a
    tag and a zero before each, and the zeros are overwritten. Protobuf handles longer texts, and those with a zero.
    """
    message = bytearray(f"{STRING_TAG:c}\0".join(["", *texts]), "utf-8")
    data = np.frombuffer(message, np.uint8)
    zeros = np.flatnonzero(data == 0)
    lengths = np.diff(zeros, append=len(data) + 1) - 2
    if len(zeros) != len(texts) or lengths.max() >= 128:
        return pb.Tensor(strings=texts).SerializeToString()
    data[zeros] = lengths
    return message


def _blocks(array: Array) -> Iterator[Array]:
    """An array in pieces, so that making each one contiguous copies at most one chunk."""
    if array.flags.c_contiguous or array.nbytes <= CHUNK_BYTES:
        yield array
    elif rows := CHUNK_BYTES * len(array) // array.nbytes:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _blocks(row)


class Assembly:
    """A payload while its chunks arrive. Memory is touched only as they do."""

    def __init__(self, size: int) -> None:
        self.buffer = np.empty(size, np.uint8)
        self.missing = size

    def add(self, chunk: bytes | memoryview) -> None:
        if not 0 < len(chunk) <= self.missing:
            raise InvalidArgument(f"a chunk has {len(chunk)} bytes, where 1 to {self.missing} are due", "payload")
        start = len(self.buffer) - self.missing
        self.buffer[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
        self.missing -= len(chunk)


def layout(tensor: pb.Tensor, field: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The type and shape that a tensor declares."""
    return _read(tensor, field)[:2]


def _read(tensor: pb.Tensor, field: str) -> tuple[np.dtype[Any], tuple[int, ...], str, Any]:
    """A tensor's type and shape, and the name and content of the field with its values."""
    fields, code, shape = tensor.ListFields(), tensor.dtype, tuple(tensor.shape[:])
    sources = len(fields) - (code != 0) - (shape != ())  # counting is far quicker than asking for each
    if sources > 1:
        raise InvalidArgument(f"{field} may set only one of data, floats, ints, strings and range", field)
    descriptor, values = fields[-1] if sources else (_DATA, b"")
    source = _SOURCES[descriptor]
    if not shape and source in _LISTS:
        shape = (len(values),)
    if shape and (len(shape) > MAX_AXES or min(shape) < 0 or math.prod(filter(None, shape)) >= 2**56):
        raise InvalidArgument(f"{field}.shape is {shape[:MAX_AXES]}; it needs up to {MAX_AXES} sane lengths", field)
    name = _NAMES.get(code) if code else _LISTS.get(source)
    if name is None:
        problem = f"{field} is missing, or its dtype is unset; it needs values, and with bytes a dtype"
        raise InvalidArgument(problem, field)
    return _dtype(name), shape, source, values


def check_length(length: int, dtype: np.dtype[Any], shape: tuple[int, ...], field: str) -> None:
    if length != (needed := dtype.itemsize * math.prod(shape)) and not dtype.hasobject:
        raise InvalidArgument(f"{field} has {length} bytes, but {dtype} of shape {shape} takes {needed}", field)


def check_range(tensor: pb.Tensor, payload_size: int, field: str) -> None:
    if tensor.range.offset % 8 or tensor.range.offset + tensor.range.length > payload_size:
        raise InvalidArgument(
            f"{field}.range must start at a multiple of 8, and end within the payload's {payload_size} bytes", field
        )


def unpack(tensor: pb.Tensor, buffer: Buffer, field: str) -> Array:
    """A tensor's values, uncopied where possible, and so perhaps read-only. Text gives an object array."""
    dtype, shape, source, values = _read(tensor, field)
    if source in _LISTS:
        return _from_list(source, values, dtype, shape, field)
    data = raw_bytes(tensor, buffer, field) if source == "range" else values
    if dtype.hasobject:
        return _from_list("strings", parse_strings(data, field).strings, dtype, shape, field)
    check_length(len(data), dtype, shape, field)
    return np.ndarray(shape, dtype, data)


def raw_bytes(tensor: pb.Tensor, buffer: Buffer, field: str) -> Any:
    """The bytes of a tensor whose values are in `data` or in a range of the payload."""
    if not tensor.HasField("range"):
        return tensor.data
    check_range(tensor, 0 if buffer is None else len(buffer), field)
    return b"" if buffer is None else buffer[tensor.range.offset : tensor.range.offset + tensor.range.length]


def parse_strings(data: Any, field: str) -> pb.Tensor:
    try:
        return pb.Tensor.FromString(bytes(data))
    except DecodeError:
        raise InvalidArgument(f"{field} does not hold a Tensor with UTF-8 strings", field) from None


def _from_list(source: str, values: Any, dtype: np.dtype[Any], shape: tuple[int, ...], field: str) -> Array:
    if len(values) != math.prod(shape):
        raise InvalidArgument(f"{field} has {len(values)} values, but shape {shape} takes {math.prod(shape)}", field)
    if values and ((dtype.kind == "O") != (source == "strings") or (source == "floats" and dtype.kind in "iu")):
        raise InvalidArgument(f"{field} has a list of values that does not suit its dtype", field)
    if source == "strings" and len(values) <= _STRINGS_AT_ONCE:
        return np.array(values[:], dtype).reshape(shape)
    array = np.empty(len(values), dtype)
    try:
        with np.errstate(over="ignore"):  # an infinity gets its own error, with its position
            for start in range(0, len(array), _STRINGS_AT_ONCE):
                array[start : start + _STRINGS_AT_ONCE] = values[start : start + _STRINGS_AT_ONCE]
    except OverflowError:
        raise InvalidArgument(f"{field} has a value that {dtype} cannot hold", field) from None
    return array.reshape(shape)
