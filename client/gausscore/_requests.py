"""Filling the tensors that several requests share: keys, Gaussians, queries and lists of keys."""

import math
from typing import Any

from gausscore._inputs import as_gaussian, as_keys, as_lists, as_numbers
from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.v1 import query_service_pb2, tensor_pb2
from gausscore.v1.codec import Array, Packer


def put_keys(packer: Packer, tensor: tensor_pb2.Tensor, value: Any, field: str) -> Array:
    """Fill `tensor` with whatever a caller gave as keys, and return them as an array."""
    return pack_keys(packer, tensor, as_keys(value, field), field)


def pack_keys(packer: Packer, tensor: tensor_pb2.Tensor, keys: Array, field: str) -> Array:
    """Fill `tensor` with keys that are already checked, and return them."""
    try:
        packer.put(tensor, keys)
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
    return int(lengths.max(initial=0))


def broadcast_size(shapes: list[tuple[int, ...]]) -> int:
    """The size that shapes broadcast to. If they do not broadcast, the server reports it."""
    axes = max(map(len, shapes), default=0)
    return math.prod(max(shape[-i] for shape in shapes if len(shape) >= i) for i in range(1, axes + 1))
