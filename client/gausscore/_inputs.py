"""What callers pass (arrays, tensors, data frames, lists, labels), made into the arrays that travel."""

import sys
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.v1.codec import BFLOAT16, Array

_WIRE_TYPES = {np.dtype(name) for name in ("float16", "float32", "float64", "uint8", "int32", "int64")} | {BFLOAT16}
_UNCONVERTIBLE = (ValueError, TypeError, RuntimeError)  # how NumPy and torch refuse


def as_numbers(value: Any, field: str) -> Array:
    """Numbers in a type that the wire has, uncopied where they already are."""
    try:
        array = np.asarray(_from_torch(value))
        if array.dtype.kind == "O":  # perhaps a column of vectors, or a data frame of nullable numbers
            array = np.array(array.tolist())
    except _UNCONVERTIBLE as error:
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
    found = array.dtype if array.ndim else type(value).__name__
    raise InvalidArgument(f"{field} must be an array or a list of real numbers, not {found}", field)


def as_keys(value: Any, field: str) -> Array:
    """Ids as an integer array, or labels as an object array. A number is never taken for a label, nor the reverse."""
    array = value if isinstance(value, np.ndarray) else _untyped_keys(value, field)
    if not array.size:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind in "iu":
        return as_numbers(array, field)
    keys: Array = array.astype(object, copy=False)
    if array.dtype.kind in "UT":
        return keys
    flat = keys.ravel().tolist()
    kinds = set(map(type, flat))
    if all(issubclass(kind, str) for kind in kinds):
        return keys
    if all(hasattr(kind, "__index__") and kind not in (bool, np.bool_, np.ndarray) for kind in kinds):
        try:
            ids = np.array(flat if kinds == {int} else [key.__index__() for key in flat], np.int64)
        except (OverflowError, TypeError):
            raise InvalidArgument(f"{field} has an id that is no 64-bit integer", field) from None
        return ids.reshape(array.shape)
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise InvalidArgument(f"{field} must be a rectangular array of ids (int) or of labels (str), not {found}", field)


def as_labels(value: Any, field: str) -> Array:
    """A table's labels in the order of its rows, from a list of them or a mapping from each to its id."""
    if isinstance(value, Mapping):
        ids = list(value.values())
        if not all(isinstance(each, Integral) for each in ids) or sorted(ids) != list(range(len(ids))):
            raise InvalidArgument(f"{field} is a mapping, so it must give each label its own id, from 0 on", field)
        value = sorted(value, key=value.__getitem__)
    return _row_keys(value, field)


def as_gaussian(value: Any, field: str) -> Gaussian:
    if not isinstance(value, Gaussian):
        raise InvalidArgument(f"{field} must be a gausscore.Gaussian, not {type(value).__name__}", field)
    return value


def as_rows(value: Any, field: str) -> tuple[Array, Gaussian]:
    """New values for some rows of a table."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidArgument(f"{field} must be a pair: the rows' keys, and their Gaussian", field)
    return _row_keys(value[0], field), as_gaussian(value[1], field)


def as_parts(known: Any) -> list[Any]:
    """Known triples as a list of arrays, whether they came as one or as several."""
    known = unrolled(known)
    if is_nested(known):
        first = as_keys(known[0], "known")
        if first.ndim > 1 or not first.size:
            return [first, *known[1:]]
    return [] if known is None else [known]


def as_known(known: Any) -> Array:
    """Known triples as one array, uncopied if they came as one."""
    parts = [keys for part in as_parts(known) if (keys := as_keys(part, "known")).size]
    for keys in parts:
        if keys.ndim != 2 or keys.shape[1] != 3:
            raise InvalidArgument(f"known has shape {keys.shape}; it must be (n, 3), or a list of such", "known")
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, 3), np.int64), *parts])


def unrolled(value: Any) -> Any:
    """A generator, a set, or a column whose cells are lists, as a list; anything else as it is."""
    if hasattr(value, "__array__"):
        is_column = getattr(value, "ndim", 0) == 1 and getattr(value, "dtype", None) == "O"
        return list(value) if is_column and _holds_keys(next(iter(value), None)) else value
    if isinstance(value, (list, tuple, range, str, bytes, int, Mapping)) or not isinstance(value, Iterable):
        return value
    return list(value)


def is_nested(value: Any) -> bool:
    """Whether a value is a Python list or tuple whose members hold keys, rather than being keys."""
    return isinstance(value, list | tuple) and len(value) > 0 and _holds_keys(value[0])


def _holds_keys(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _row_keys(value: Any, field: str) -> Array:
    """Keys that are matched with rows by their position."""
    if isinstance(value, set | frozenset):
        raise InvalidArgument(f"{field} is a set, which has no order; list the keys in the order of their rows", field)
    return as_keys(value, field)


def _untyped_keys(value: Any, field: str) -> Array:
    """Keys as an array. Python's own stay objects, or NumPy would make text of the ids among labels."""
    if not isinstance(value, list):
        if isinstance(value, range):
            return np.arange(value.start, value.stop, value.step)
        if isinstance(value, Mapping):
            raise InvalidArgument(f"{field} is a mapping; it must be a list or an array of ids or labels", field)
        value = unrolled(value)
    try:
        return np.asarray(_from_torch(value)) if hasattr(value, "__array__") else np.array(value, dtype=object)
    except _UNCONVERTIBLE as error:
        raise InvalidArgument(f"{field} is not a rectangular array of ids or labels: {error}", field) from None


def _from_torch(value: Any) -> Any:
    """A torch tensor as an array on the host; anything else as it is. It never imports torch."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return value.numpy(force=True)
