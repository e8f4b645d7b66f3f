"""From a response message to JSON with plain numbers.

Protobuf's own JSON mapping would give tensors as base64 bytes, and 64-bit integers as strings.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import orjson
from google.protobuf.descriptor import FieldDescriptor

from gausscore.errors import InvalidArgument
from gausscore.v1.codec import Array, unpack
from gausscore.v1.messages import enum_codes

_CELLS_AT_ONCE = 1 << 14  # orjson holds the GIL
_MOST_EMPTY_LISTS = 1 << 20


def write_json(message: Any) -> bytes:
    """A float32 has the fewest digits that read back as the same number. NaN and infinities become null."""
    return orjson.dumps(_plain(message), option=orjson.OPT_APPEND_NEWLINE)


def _plain(message: Any) -> Any:
    if message.DESCRIPTOR.name == "Tensor":
        return orjson.Fragment(_write_array(unpack(message, None, "response")))
    fields = [each for each in message.DESCRIPTOR.fields if not each.has_presence or message.HasField(each.name)]
    if not any(field.name == "lengths" for field in fields):
        return {field.name: _field(field, getattr(message, field.name)) for field in fields}
    lengths = unpack(message.lengths, None, "response").tolist()  # the other tensors hold a list for each query

    def write(field: FieldDescriptor, value: Any) -> Any:
        return _write_lists(unpack(value, None, "response"), lengths) if field.message_type else _field(field, value)

    return {field.name: write(field, getattr(message, field.name)) for field in fields if field.name != "lengths"}


def _write_lists(values: Array, lengths: list[int]) -> orjson.Fragment:
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return orjson.Fragment(_join(_write_array(values[start:stop]) for start, stop in ends))


def _write_array(array: Array) -> bytes:
    cells = array.size or math.prod(filter(None, array.shape))
    if cells <= _CELLS_AT_ONCE:
        plain = array.tolist() if array.dtype.hasobject or not array.ndim else array
        return orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
    if not array.size and cells > _MOST_EMPTY_LISTS:
        raise InvalidArgument(f"the result has shape {array.shape}, which is too many empty lists for JSON; use gRPC")
    if rows := _CELLS_AT_ONCE * len(array) // cells:
        return _join(_write_array(array[start : start + rows])[1:-1] for start in range(0, len(array), rows))
    return _join(map(_write_array, array))


def _join(members: Iterable[bytes]) -> bytes:
    """A JSON list. It keeps no member, since each result of orjson has kilobytes of spare space."""
    text = bytearray()
    for member in members:
        text += member
        text += b","
    return b"[%s]" % text[:-1]


def _field(field: FieldDescriptor, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {str(key): _value(field.message_type.fields_by_name["value"], value[key]) for key in sorted(value)}
    if field.is_repeated:  # each is written at once, so that a long list never exists as Python objects
        return orjson.Fragment(_join(orjson.dumps(_value(field, each)) for each in value))
    return _value(field, value)


def _value(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type:
        return next((name for name, code in enum_codes(field.enum_type).items() if code == value), None)
    return _plain(value) if field.message_type else value
