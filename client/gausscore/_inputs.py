"""What callers pass (arrays, tensors, lists, labels), made into the arrays and messages that travel."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.v1 import query_service_pb2, tensor_pb2
from gausscore.v1.codec import BFLOAT16, Array, Packer

_WIRE_TYPES = {np.dtype(name) for name in ("float16", "float32", "float64", "uint8", "int32", "int64")} | {BFLOAT16}


def _from_torch(value: Any) -> Any:
    """A torch tensor as an array on the host; anything else as it is. It never imports torch."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return value.numpy(force=True)


def as_numbers(value: Any, field: str) -> Array:
    """Numbers in a type that the wire has, uncopied where they already are."""
    try:
        array = np.asarray(_from_torch(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"{field} is not a rectangular array of numbers: {error}", field) from None
    if array.dtype in _WIRE_TYPES:
        return array
    if array.dtype.name == "bfloat16":
        return array.view(BFLOAT16)
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    if array.dtype.kind in "iu" and array.max(initial=0) < 2**63:
        return array.astype(np.int64)
    if array.dtype.kind == "f":
        return array.astype(f"f{min(array.itemsize, 8)}")
    raise InvalidArgument(f"{field} must hold real numbers, not {array.dtype}", field)


def as_keys(value: Any, field: str) -> Array:
    """Ids as an integer array, or labels as an object array. A number is never taken for a label, nor the reverse."""
    value = _from_torch(value)
    if isinstance(value, range):
        return np.arange(value.start, value.stop, value.step)
    if not isinstance(value, np.ndarray):
        if isinstance(value, Iterable) and not isinstance(value, Sequence) and not hasattr(value, "__array__"):
            value = list(value)
        try:
            value = np.array(value, dtype=object)
        except ValueError:
            raise InvalidArgument(f"{field} is not a rectangular array of ids or labels", field) from None
    if not value.size:
        return np.empty(value.shape, np.int64)
    if value.dtype.kind in "iu":
        return as_numbers(value, field)
    keys: Array = value.astype(object, copy=False)
    if value.dtype.kind in "UT":
        return keys
    flat = keys.ravel().tolist()
    kinds = set(map(type, flat))
    if all(issubclass(kind, str) for kind in kinds):
        return keys
    if all(hasattr(kind, "__index__") and kind not in (bool, np.bool_, np.ndarray) for kind in kinds):
        try:
            return np.array(flat if kinds == {int} else [key.__index__() for key in flat], np.int64).reshape(
                value.shape
            )
        except (OverflowError, TypeError):
            raise InvalidArgument(f"{field} has an id that is no 64-bit integer", field) from None
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise InvalidArgument(f"{field} must be a rectangular array of ids (int) or of labels (str), not {found}", field)


def as_gaussian(value: Any, field: str) -> Gaussian:
    if not isinstance(value, Gaussian):
        raise InvalidArgument(f"{field} must be a gausscore.Gaussian, not {type(value).__name__}", field)
    return value


def as_rows(value: Any, field: str) -> tuple[Array, Gaussian]:
    """New values for some rows of a table."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidArgument(f"{field} must be a pair: the rows' keys, and their Gaussian", field)
    return as_keys(value[0], field), as_gaussian(value[1], field)


def as_parts(known: Any) -> list[Any]:
    """Known triples as a list of arrays, whether they came as one or as several."""
    if is_nested(known) and ((first := as_keys(known[0], "known")).ndim > 1 or not first.size):
        return [first, *known[1:]]
    return [] if known is None else [known]


def put_keys(packer: Packer, tensor: tensor_pb2.Tensor, value: Any, field: str) -> Array:
    keys = as_keys(value, field)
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
    lengths: Array | None
    if is_nested(value):
        lists = [as_keys(keys, f"{field}[{i}]").ravel() for i, keys in enumerate(value)]
        lengths = np.array([len(keys) for keys in lists])
        keys = lists[0] if len(lists) == 1 else np.concatenate(lists)
    else:
        keys = as_keys(value, field)
        if keys.ndim > 2:
            raise InvalidArgument(f"{field} has shape {keys.shape}; it must be a list, or a list for each query", field)
        lengths = np.full(len(keys), keys.shape[1]) if keys.ndim == 2 else None
    put_keys(packer, message.keys, keys.ravel(), field)
    if lengths is None:
        return keys.size
    packer.put(message.lengths, lengths)
    return int(lengths.max(initial=0))


def is_nested(value: Any) -> bool:
    """Whether a value is a Python list or tuple whose members hold keys, rather than being keys."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Iterable) and not isinstance(first, str) and getattr(first, "ndim", 1) > 0
