"""Serialising a response a piece at a time. Protobuf holds the GIL, so one long list would hold up every other call."""

from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from typing import Any

_AT_ONCE = 128  # messages of a list


def serialise_in_pieces(message: Any) -> bytes:
    """Protobuf merges messages that are joined end to end, so these bytes read back as the whole message."""
    return b"".join([piece.SerializeToString() for piece in _pieces(message)])


def listed_messages(message: Any) -> int:
    """How many messages there are in a message's lists, and in those of its fields."""
    return sum(len(get(message)) for get in _list_getters(message.DESCRIPTOR))


def _pieces(message: Any) -> Iterator[Any]:
    if listed_messages(message) <= _AT_ONCE:
        yield message
        return
    for field, value in message.ListFields():
        values: Any = [value]
        if _is_list(field):
            values = (value[start : start + _AT_ONCE] for start in range(0, len(value), _AT_ONCE))
        elif field.message_type and not field.is_repeated:
            values = _pieces(value)
        yield from (type(message)(**{field.name: each}) for each in values)


@cache
def _list_getters(descriptor: Any) -> list[Any]:
    return [attrgetter(path) for path in _list_paths(descriptor)]


def _list_paths(descriptor: Any) -> Iterator[str]:
    for field in descriptor.fields:
        if _is_list(field):
            yield field.name
        elif field.message_type and not field.is_repeated:
            yield from (f"{field.name}.{path}" for path in _list_paths(field.message_type))


def _is_list(field: Any) -> bool:
    return bool(field.is_repeated and field.message_type and not field.message_type.GetOptions().map_entry)
