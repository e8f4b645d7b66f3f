"""Tags, between the mappings that callers use and the messages that carry them."""

from typing import Any

import numpy as np

from gausscore._inputs import as_selection
from gausscore._requests import pack_keys
from gausscore.errors import InvalidArgument, quote
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1.codec import Array, Buffer, Packer, unpack


def put_tags(packer: Packer, messages: Any, tags: Any, field: str) -> None:
    """Fill a request's tags. A tensor holds ids or labels, so tags of each kind get a message of their own."""
    by_kind: dict[bool, dict[str, Array]] = {}
    for name, value in _items(tags, field):
        keys = as_key_list(value, f"{field}[{quote(name)}]")
        by_kind.setdefault(keys.dtype == object, {})[name] = keys
    for named in by_kind.values() or [{}]:
        message, lists = messages.add(), list(named.values()) or [np.empty(0, np.int64)]
        pack_keys(packer, message.names, np.array(list(named), object), field)
        packer.put(message.lengths, np.array([len(keys) for keys in named.values()], np.int64))
        pack_keys(packer, message.keys, lists[0] if len(lists) == 1 else np.concatenate(lists), field)


def put_untag(packer: Packer, request: pb.UpdateModelRequest, untag: Any) -> None:
    """None in place of a tag's keys deletes the tag."""
    items = _items(untag, "untag")
    pack_keys(packer, request.delete_tags, np.array([name for name, keys in items if keys is None], object), "untag")
    put_tags(packer, request.untag, {name: keys for name, keys in items if keys is not None}, "untag")


def as_key_list(value: Any, field: str) -> Array:
    """One key, or a list of them, as a vector."""
    keys = as_selection(value, field)
    if sum(length > 1 for length in keys.shape) > 1:
        raise InvalidArgument(f"{field} has shape {keys.shape}; it must be a list of keys", field)
    return keys.reshape(-1)


def read_tags(messages: Any, buffer: Buffer) -> dict[str, Array]:
    tags: dict[str, Array] = {}
    for each in messages:
        names, lengths, ids = (unpack(tensor, buffer, "tags") for tensor in (each.names, each.lengths, each.keys))
        tags.update(zip(names.tolist(), np.split(np.require(ids, requirements="W"), lengths.cumsum()), strict=False))
    return tags


def _items(tags: Any, field: str) -> list[tuple[str, Any]]:
    if not hasattr(tags, "items"):  # a mapping, or a pandas Series of lists
        found = type(tags).__name__
        raise InvalidArgument(
            f"{field} must map the name of each tag to its keys, as a dict does; it is {found}", field
        )
    items = list(tags.items())
    for name, _ in items:
        if not isinstance(name, str):
            raise InvalidArgument(f"{field} has a tag whose name is {type(name).__name__}; names are text", field)
    return items
