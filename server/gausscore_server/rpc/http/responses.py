"""From a response message to JSON with plain numbers.

Protobuf's own JSON mapping would give tensors as base64 bytes, and 64-bit integers as strings.
"""

import itertools
from typing import Any

import orjson
from google.protobuf.descriptor import FieldDescriptor

from gausscore.v1.codec import unpack
from gausscore.v1.messages import enum_codes


def write_json(message: Any) -> bytes:
    """A float32 has the fewest digits that read back as the same number. NaN and infinities become null."""
    return orjson.dumps(_plain(message), option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def _plain(message: Any) -> Any:
    if message.DESCRIPTOR.name == "Tensor":
        array = unpack(message, None, "response")
        return array.tolist() if array.dtype == object or not array.ndim else array
    fields = [each for each in message.DESCRIPTOR.fields if not each.has_presence or message.HasField(each.name)]
    plain = {field.name: _field(field, getattr(message, field.name)) for field in fields}
    if "lengths" in plain:  # the other tensors hold one list after another, a list for each query
        ends = list(itertools.pairwise(itertools.accumulate(map(int, plain.pop("lengths")), initial=0)))
        for name in plain.keys() & {field.name for field in fields if field.message_type}:
            rows = (orjson.dumps(plain[name][start:stop], option=orjson.OPT_SERIALIZE_NUMPY) for start, stop in ends)
            plain[name] = orjson.Fragment(b"[%s]" % b",".join(rows))
    return plain


def _field(field: FieldDescriptor, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {str(key): _value(field.message_type.fields_by_name["value"], value[key]) for key in sorted(value)}
    return [_value(field, each) for each in value] if field.is_repeated else _value(field, value)


def _value(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type:
        return next((name for name, code in enum_codes(field.enum_type).items() if code == value), None)
    return _plain(value) if field.message_type else value
