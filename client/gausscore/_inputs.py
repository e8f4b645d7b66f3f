"""What callers pass (arrays, tensors, data frames, lists, labels), converted to the arrays that requests carry."""

import sys
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from gausscore._dataframes import aligned, index_of, library_of, named_columns, to_numpy
from gausscore._triple_frames import read_triples
from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.v1.codec import BFLOAT16, Array

_WIRE_TYPES = {np.dtype(name) for name in ("float16", "float32", "float64", "uint8", "int32", "int64")} | {BFLOAT16}
_UNCONVERTIBLE = (ValueError, TypeError, RuntimeError)  # what NumPy and torch raise when they cannot convert
_MASK_ADVICE = "numpy.flatnonzero gives the ids that a mask selects"


def as_numbers(value: Any, field: str) -> Array:
    """Numbers in a type that a request can carry. An array that already has such a type is not copied."""
    value = to_numpy(value, field)
    try:
        array = np.asarray(_from_torch(value))
        if array.dtype.kind == "O":  # perhaps a column of vectors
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
    array = _untyped_keys(value, field)
    if not array.size:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind in "iu":
        return np.asarray(array) if array.dtype in _WIRE_TYPES else as_numbers(array, field)
    keys: Array = array.astype(object, copy=False)
    if array.dtype.kind in "UT":
        return keys
    flat = keys.ravel().tolist()
    kinds = set(map(type, flat))
    if kinds == {str} or all(issubclass(kind, str) for kind in kinds):
        return keys
    if all(hasattr(kind, "__index__") and kind not in (bool, np.bool_, np.ndarray) for kind in kinds):
        try:
            ids = np.array(flat if kinds == {int} else [key.__index__() for key in flat], np.int64)
        except (OverflowError, TypeError):
            raise InvalidArgument(f"{field} has an id that is no 64-bit integer", field) from None
        return ids.reshape(array.shape)
    if kinds <= {bool, np.bool_}:
        raise InvalidArgument(f"{field} holds bool, not ids (int) or labels (str); {_MASK_ADVICE}", field)
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise InvalidArgument(f"{field} must be a rectangular array of ids (int) or of labels (str), not {found}", field)


def as_selection(value: Any, field: str) -> Array:
    """Keys that select some rows of a table. A mask of bytes would pass for the ids 0 and 1, so it is refused."""
    array = _untyped_keys(value, field)
    if array.dtype.char in "bB" and array.size > 1 and array.min() >= 0 and array.max() <= 1:
        raise InvalidArgument(
            f"{field} holds only 0 and 1 as {array.dtype}, like a mask; {_MASK_ADVICE}."
            " If these are ids, pass them as int64",
            field,
        )
    return as_keys(array, field)


def as_lists(value: Any, field: str) -> tuple[Array, Array | None]:
    """A list of keys for each query, as all the keys in a row and each list's length; or one list for all, and None."""
    value = unrolled(to_numpy(value, field))
    if is_nested(value):
        lists = [as_selection(keys, f"{field}[{i}]").ravel() for i, keys in enumerate(value)]
        return lists[0] if len(lists) == 1 else np.concatenate(lists), np.array([len(keys) for keys in lists])
    keys = as_selection(value, field)
    if keys.ndim > 2:
        raise InvalidArgument(f"{field} has shape {keys.shape}; it must be a list, or a list for each query", field)
    return keys.ravel(), np.array(keys.shape[1:]).repeat(len(keys)) if keys.ndim == 2 else None


def as_candidate_sets(value: Any) -> list[tuple[Any, Array]]:
    """An evaluation's candidates, as pairs of a relation (None for all) and its entities."""
    pairs = value.items() if _is_mapping_of_lists(value) or isinstance(value, Mapping) else [(None, value)]
    sets = [(relation, as_selection(keys, "candidates")) for relation, keys in pairs if keys is not None]
    for _, keys in sets:
        if sum(length > 1 for length in keys.shape) > 1:
            raise InvalidArgument(
                f"candidates has shape {keys.shape}; it must be one list for all triples."
                " A list for each triple goes in head_negatives or tail_negatives",
                "candidates",
            )
    return sets


def as_triples(value: Any, field: str) -> Array:
    """Keys with the head, the relation and the tail along the last axis. A data frame's column names count."""
    columns = named_columns(value)
    return as_keys(read_triples(columns, field) if columns and len(columns) >= 3 else value, field)


def as_labels(value: Any, field: str, table: Any = None) -> Array:
    """A table's labels in the order of its rows, from a list, a mapping from label to id, or a pandas Series.

    A Series maps its index to its values, either way round. But if the means of the Gaussian `table` have an index
    too, each label goes with the row that has the same entry there.
    """
    if index_of(value) is not None and value.ndim == 1:
        return _series_labels(value, field, getattr(table, "mean", None))
    if isinstance(value, Mapping):
        ids = [each if isinstance(each, Integral) else -1 for each in value.values()]
        return _in_id_order(as_keys(list(value), field), np.array(ids), field, "a mapping")
    labels = _row_keys(value, field)
    return labels[:, 0] if labels.shape[1:] == (1,) and named_columns(value) else labels


def _series_labels(series: Any, field: str, means: Any) -> Array:
    series = aligned(series, means)
    shares_index, has_ids_as_index = series.index.equals(index_of(means)), series.index.dtype.kind in "iu"
    values = as_keys(series, field)
    if values.dtype != object and not has_ids_as_index:
        if shares_index and not np.array_equal(values, np.arange(len(values))):
            raise InvalidArgument(f"{field} gives ids that differ from the places of its labels among the means", field)
        return _in_id_order(as_keys(series.index, field), values, field, "a Series of ids")
    if shares_index or not has_ids_as_index or series.index.is_monotonic_increasing or not series.index.is_unique:
        return values
    return _in_id_order(values, as_keys(series.index, field), field, "a Series with ids as index")


def _in_id_order(labels: Array, ids: Array, field: str, kind: str) -> Array:
    order = np.argsort(ids)
    if not np.array_equal(ids[order], np.arange(len(ids))):
        raise InvalidArgument(
            f"{field} is {kind}, so it must give each label its own id, from 0 on;"
            " or pass a plain list of the labels in the order of the rows",
            field,
        )
    return labels[order]


def as_gaussian(value: Any, field: str) -> Gaussian:
    if not isinstance(value, Gaussian):
        raise InvalidArgument(f"{field} must be a gausscore.Gaussian, not {type(value).__name__}", field)
    return value


def as_rows(value: Any, field: str) -> tuple[Array, Gaussian]:
    """The keys of some rows of a table, and the new values for those rows."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidArgument(f"{field} must be a pair: the rows' keys, and their Gaussian", field)
    gaussian = as_gaussian(value[1], field)
    return _row_keys(aligned(value[0], gaussian.mean), field), gaussian


def as_parts(known: Any) -> list[Array]:
    """Known triples as a list of arrays, whether they came as one or as several."""
    known = unrolled(known)
    if is_nested(known):
        first = as_triples(known[0], "known")
        if first.ndim > 1 or not first.size:
            return [first, *(as_triples(part, "known") for part in known[1:])]
    return [] if known is None else [as_triples(known, "known")]


def as_known_by_kind(known: Any) -> list[Array]:
    """Known triples as at most two (n, 3) arrays, one of ids and one of labels. A lone array is not copied."""
    parts = [keys for keys in as_parts(known) if keys.size]
    for keys in parts:
        if keys.ndim != 2 or keys.shape[1] != 3:
            raise InvalidArgument(f"known has shape {keys.shape}; it must be (n, 3), or a list of such", "known")
    groups = ([keys for keys in parts if (keys.dtype == object) == labelled] for labelled in (False, True))
    return [group[0] if len(group) == 1 else np.concatenate(group) for group in groups if group]


def unrolled(value: Any) -> Any:
    """A generator, a set, or a column whose cells are lists, as a list; anything else as it is."""
    if library_of(value):
        if named_columns(value) is not None or _is_mapping_of_lists(value):
            return value  # its names still count
        value = to_numpy(value, "a column")
    if hasattr(value, "__array__"):
        is_column = getattr(value, "ndim", 0) == 1 and getattr(value, "dtype", None) == "O"
        return list(value) if is_column and _holds_keys(next(iter(value), None)) else value
    if isinstance(value, (list, tuple, range, str, bytes, int, Mapping)) or not isinstance(value, Iterable):
        return value
    return list(value)


def _is_mapping_of_lists(value: Any) -> bool:
    """Whether a value is a pandas Series of lists whose index has a name or labels, as `groupby` gives."""
    index = index_of(value)
    if index is None or value.ndim != 1 or (index.name is None and index.dtype.kind in "iu"):
        return False
    return len(value) > 0 and _holds_keys(value.iloc[0])


def is_nested(value: Any) -> bool:
    """Whether a value is a Python list or tuple whose members hold keys, rather than being keys."""
    return isinstance(value, list | tuple) and len(value) > 0 and _holds_keys(value[0])


def _holds_keys(value: Any) -> bool:
    is_collection = isinstance(value, Iterable) or hasattr(value, "column_names")  # an Arrow table is not iterable
    return is_collection and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _row_keys(value: Any, field: str) -> Array:
    """Keys that are matched with rows by their position."""
    if isinstance(value, set | frozenset):
        raise InvalidArgument(f"{field} is a set, which has no order; list the keys in the order of their rows", field)
    return as_keys(value, field)


def _untyped_keys(value: Any, field: str) -> Array:
    """Keys as an array. Python values stay objects, because NumPy would turn the ids among labels into text."""
    if isinstance(value, np.ndarray) and not value.dtype.names:
        return value
    if type(value) is int or (type(value) is list and set(map(type, value)) == {int}):
        try:
            return np.array(value, np.int64)
        except OverflowError:
            raise InvalidArgument(f"{field} has an id that is no 64-bit integer", field) from None
    if not isinstance(value, list | str):
        if isinstance(value, range):
            return np.arange(value.start, value.stop, value.step)
        if isinstance(value, Mapping):
            raise InvalidArgument(f"{field} is a mapping; it must be a list or an array of ids or labels", field)
        value = unrolled(to_numpy(value, field))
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
