"""Filling the tensors that several requests share: keys, Gaussians, queries and lists of keys."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gausscore._inputs import as_gaussian, as_keys, as_lists, as_numbers
from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.v1 import query_service_pb2, tensor_pb2
from gausscore.v1.codec import Array, Packer

# So many ids travel as int32 if they can. Fewer gain nothing by it, and the copy of more would take too much memory.
_NARROWED = range((1 << 18) + 1, 1 << 24)
_FILTER = 'it must be a list of tags and of lists of tags, such as ["in_stock", ["shoes", "boots"]]'


def put_keys(packer: Packer, tensor: tensor_pb2.Tensor, value: Any, field: str) -> Array:
    """Fill `tensor` with whatever a caller gave as keys, and return them as an array."""
    return pack_keys(packer, tensor, as_keys(value, field), field)


def pack_keys(packer: Packer, tensor: tensor_pb2.Tensor, keys: Array, field: str) -> Array:
    """Fill `tensor` with keys that are already checked, and return them."""
    is_narrowed = keys.size in _NARROWED and keys.dtype == np.int64 and keys.view(np.uint64).max() < 2**31
    try:
        packer.put(tensor, keys.astype(np.int32) if is_narrowed else keys)
    except ValueError:  # a lone surrogate
        raise InvalidArgument(f"{field} has a label that is not valid Unicode", field) from None
    return keys


def put_gaussian(packer: Packer, message: tensor_pb2.Gaussians, value: Gaussian, field: str) -> tuple[int, ...]:
    """Fill `message`, and return the shape of the means."""
    mean = as_numbers(as_gaussian(value, field).mean, f"{field}.mean")
    packer.put(message.mean, mean)
    packer.put(getattr(message, value.spread_name), as_numbers(value.spread, f"{field}.{value.spread_name}"))
    return mean.shape


def put_queries(packer: Packer, message: query_service_pb2.Queries, **given: Any) -> list[tuple[int, ...]]:
    """Fill `message` with those of heads, relations, tails and items that are not None; return their shapes."""
    shapes = []
    for name, value in given.items():
        if value is None:
            continue
        target = getattr(message, name)
        if name == "relations":
            shapes.append(put_keys(packer, target, value, name).shape)
        elif isinstance(value, Gaussian):
            shapes.append(put_gaussian(packer, target.gaussians, value, name)[:-1])
        else:
            shapes.append(put_keys(packer, target.keys, value, name).shape)
    return shapes


def put_lists(packer: Packer, message: query_service_pb2.KeyLists, value: Any, field: str) -> int:
    """Fill `message` with one list of keys for all queries, or a list for each; return the longest's length."""
    keys, lengths = as_lists(value, field)
    pack_keys(packer, message.keys, keys, field)
    if lengths is None:
        return keys.size
    packer.put(message.lengths, lengths)
    return lengths.item(lengths.argmax()) if lengths.size else 0  # `max` has a far higher cost a call


def put_filter(
    request: query_service_pb2.TopKRequest | query_service_pb2.EvaluateItemsRequest, where: Any, where_not: Any
) -> None:
    """Each is None, a tag, or a list of tags and of lists of tags."""
    try:
        for group in [] if where is None else _as_list(where, "where"):
            request.where.add(tags=_as_tags(group, "where"))
        for group in [] if where_not is None else _as_list(where_not, "where_not"):
            request.where_not.extend(_as_tags(group, "where_not"))
    except UnicodeError:
        raise InvalidArgument("where or where_not has a tag that is not valid Unicode", "where") from None


def _as_list(value: Any, field: str) -> list[Any]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise InvalidArgument(f"{field} has a value of type {type(value).__name__}; {_FILTER}", field)
    return [value] if isinstance(value, str | bytes) else list(value)


def _as_tags(group: Any, field: str) -> list[str]:
    tags = _as_list(group, field)
    for tag in tags:
        if not isinstance(tag, str):
            raise InvalidArgument(f"{field} has a tag of type {type(tag).__name__}; {_FILTER}", field)
        tag.encode()
    return tags


def broadcast_size(shapes: list[tuple[int, ...]]) -> int:
    """The size that shapes broadcast to. If they do not broadcast, the server reports it."""
    size = 1
    for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=0):
        size *= max(lengths)
    return size
