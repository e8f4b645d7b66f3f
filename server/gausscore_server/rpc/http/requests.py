"""From the JSON that a person would write to a request message.

The rules follow a field's type and not its method, so a new field or method needs nothing here. Protobuf's own JSON
mapping reads the scalars, but it would want each tensor as a shape and base64 bytes, which is not plain.
"""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from gausscore.errors import InvalidArgument, quote
from gausscore.v1.codec import MAX_AXES, Array, Packer
from gausscore.v1.messages import enum_codes
from gausscore.v1.methods import Method
from gausscore_server.ops.steps import parts

_DEFAULTS = {"TopK": {"k": 10}}  # as in the Python client
_CELLS_AT_ONCE, _MOST_LISTS = 1 << 15, 100_000
_KINDS: list[tuple[set[type], type]] = [({int}, np.int64), ({bool}, np.uint8), ({str}, object), ({int, float}, float)]


def read_request(method: Method, body: bytes | bytearray) -> Any:
    request = method.request_class(**_DEFAULTS.get(method.name, {}))
    _fill_fields(request, _parse(body), "")
    return request


def _parse(body: bytes | bytearray) -> Any:
    """Parsing holds the GIL. Lists take the longest, and most of that would be the garbage collector's time."""
    if body.count(b"[") + body.count(b"{") > _MOST_LISTS:
        raise InvalidArgument(
            f"the body is over the limit of {_MOST_LISTS:,} lists and objects for HTTP; split the call, or use gRPC"
        )
    gc.disable()
    try:
        return orjson.loads(body or b"{}")
    except orjson.JSONDecodeError as error:
        raise InvalidArgument(f"the body is not valid JSON: {error}") from None
    finally:
        gc.enable()


def _fill(message: Any, value: Any, path: str) -> None:
    message.SetInParent()
    name, fields = message.DESCRIPTOR.name, message.DESCRIPTOR.fields
    if name == "Tensor":
        Packer(np.inf).put(message, _as_array(value, path))
    elif name in _SHORT_FORMS:
        _fill_fields(message, _SHORT_FORMS[name](value), path)
    else:  # a message with a single field may be written as that field's value
        _fill_fields(message, value if len(fields) > 1 or isinstance(value, dict) else {fields[0].name: value}, path)


def _fill_fields(message: Any, value: Any, path: str) -> None:
    fields = {field.name: field for field in message.DESCRIPTOR.fields if field.name != "payload"}
    if not isinstance(value, dict):
        raise InvalidArgument(f"{path or 'the body'} must be an object, with some of {', '.join(fields)}", path or None)
    for name, given in value.items():
        if name not in fields:
            takes = ", ".join(fields) or "none"
            raise InvalidArgument(f"{path or 'the request'} has no field {quote(name)}; it takes {takes}", path or None)
        if given is not None:
            _fill_field(message, fields[name], given, f"{path}.{name}" if path else name)


def _fill_field(message: Any, field: FieldDescriptor, value: Any, path: str) -> None:
    values = value if field.is_repeated and isinstance(value, list) else [value]
    if field.message_type:
        target = getattr(message, field.name)
        for i, each in enumerate(values):
            _fill(target.add() if field.is_repeated else target, each, f"{path}[{i}]" if field.is_repeated else path)
        return
    if field.enum_type:
        codes = enum_codes(field.enum_type)
        if not all(isinstance(each, str) and each in codes for each in values):
            raise InvalidArgument(f"{path} must be one of {', '.join(codes)}", path)
        values = [codes[each] for each in values]
    try:
        json_format.ParseDict({field.name: values if field.is_repeated else values[0]}, message)
    except json_format.ParseError as error:
        raise InvalidArgument(f"{path} has a value of the wrong kind ({str(error)[:200]})", path) from None


def _as_array(value: Any, path: str) -> Array:
    """Nested lists as an array. It works in blocks, because one call into NumPy would hold the GIL throughout."""
    shape, cells = list[int](), [value]
    while cells and type(cells[0]) is list and len(shape) < MAX_AXES:
        shape.append(len(cells[0]))
        if any(type(cell) is not list or len(cell) != shape[-1] for cell in cells):
            raise InvalidArgument(f"{path} must be rectangular: its lists have different lengths", path)
        cells = _joined(cells)
    blocks = list(parts(len(cells), _CELLS_AT_ONCE))
    kinds = {kind for block in blocks for kind in set(map(type, cells[block]))}
    dtype = next((dtype for allowed, dtype in _KINDS if kinds <= allowed), None)
    if dtype is None:
        raise InvalidArgument(f"{path} must hold only numbers or only text, in lists of equal length", path)
    array: Array = np.empty(len(cells), dtype)
    try:
        for block in blocks:
            array[block] = np.fromiter(cells[block], dtype)
    except OverflowError:
        raise InvalidArgument(f"{path} has a whole number that does not fit in 64 bits", path) from None
    return array.reshape(shape)


def _joined(lists: list[list[Any]]) -> list[Any]:
    joined = []
    for each in lists:
        joined += each
    return joined


def _entities(value: Any) -> Any:
    return {"gaussians" if isinstance(value, dict) else "keys": value}


def _key_lists(value: Any) -> Any:
    """One list for all queries, or a list of any length for each."""
    if isinstance(value, list) and value and all(isinstance(each, list) for each in value):
        return {"keys": _joined(value), "lengths": [len(each) for each in value]}
    return {"keys": value}


_SHORT_FORMS: dict[str, Callable[[Any], Any]] = {
    "ModelRef": lambda value: {"name": value} if isinstance(value, str) else value,
    "Entities": _entities,
    "KeyLists": _key_lists,
}
