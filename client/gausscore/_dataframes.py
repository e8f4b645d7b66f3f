"""Reading pandas, Polars and Arrow data through its own methods, so that none of those libraries is imported."""

import functools
from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1.codec import Array

_LIBRARIES = frozenset({"pandas", "polars", "pyarrow"})


def library_of(value: Any) -> str | None:
    """The library that defines a value's class or one of its bases, if it is pandas, Polars or Arrow."""
    return _library_of_class(value.__class__)


@functools.lru_cache(maxsize=256)
def _library_of_class(kind: type) -> str | None:
    return next((name for base in kind.__mro__ if (name := base.__module__.split(".")[0]) in _LIBRARIES), None)


def named_columns(value: Any) -> list[tuple[str, Any]] | None:
    """The names and columns of a data frame, a column of structs or a NumPy record array; None for other values."""
    library = library_of(value)
    if library == "pandas":
        if getattr(value, "nlevels", 1) > 1:  # a MultiIndex
            value = value.to_frame(index=False)
        if getattr(value, "ndim", 1) == 2:
            return [(str(name), column) for name, column in value.items()]
    elif library == "polars":
        if hasattr(getattr(value, "dtype", None), "fields"):
            value = value.struct.unnest()
        if hasattr(value, "get_columns"):
            return [(column.name, column) for column in value.get_columns()]
    elif library == "pyarrow":
        if hasattr(value, "column_names"):
            return list(zip(value.column_names, value.columns, strict=True))
        if hasattr(getattr(value, "type", None), "fields") and hasattr(value, "flatten"):
            return list(zip((field.name for field in value.type), value.flatten(), strict=True))
    elif isinstance(value, np.ndarray) and value.dtype.names:
        return [(name, value[name]) for name in value.dtype.names]
    return None


def to_numpy(value: Any, field: str) -> Any:
    """A data frame or a column as an array; any other value as it is.

    A column of equally long lists gives a matrix, and a column of unequal lists gives an array of objects.
    """
    if (columns := named_columns(value)) is not None:
        return side_by_side([to_numpy(column, f"{field}[{name!r}]") for name, column in columns], field)
    library = library_of(value)
    if library is None or not hasattr(value, "__array__"):
        return value.as_py() if library == "pyarrow" and hasattr(value, "as_py") else value
    if library == "polars":
        return _from_polars(value, field)
    if library == "pyarrow":
        return _from_arrow(value, field)
    if hasattr(value.dtype, "pyarrow_dtype"):
        return _from_arrow(getattr(value, "array", value).__arrow_array__(), field)
    if not (isinstance(value.dtype, np.dtype) and value.dtype.kind == "f"):  # there, NaN is a number
        _refuse_missing(value.isna(), field)
    return np.asarray(value)


def side_by_side(columns: list[Array], field: str) -> Array:
    """Columns as one array, in which ids stay integers and labels stay text. A lone column of vectors is a matrix."""
    if len(columns) == 1 and (columns[0].ndim > 1 or _holds_lists(columns[0])):
        return columns[0]
    if len({column.shape for column in columns}) != 1:
        raise InvalidArgument(f"{field} must have one or more columns, all of one shape", field)
    kinds = {column.dtype.kind for column in columns}
    if len(kinds) > 1 and (kinds <= set("iu") or not kinds <= set("iufb")):
        columns = [column.astype(object) for column in columns]  # NumPy would make floats or text of the ids
    return np.stack(columns, axis=1)


def _holds_lists(column: Array) -> bool:
    return column.dtype == object and column.size > 0 and isinstance(column.flat[0], list | tuple | set | np.ndarray)


def index_of(value: Any) -> Any:
    """The index of a pandas Series or data frame; None for other values."""
    return value.index if library_of(value) == "pandas" and hasattr(value, "iloc") else None


def aligned(value: Any, reference: Any) -> Any:
    """`value` with its rows in the order of `reference`'s, where both have a pandas index of the same entries."""
    index = index_of(value)
    wanted = None if index is None else index_of(reference)
    if wanted is None or index.equals(wanted) or len(index) != len(wanted) or not index.is_unique:
        return value
    places = index.get_indexer(wanted)
    return value.iloc[places] if wanted.is_unique and places.min() >= 0 else value


def _from_polars(column: Any, field: str) -> Any:
    if column.null_count():
        _refuse_missing(column.is_null(), field)
    if column.dtype.base_type().__name__ == "List" and len(column):
        lengths = column.list.len()
        if lengths.min() == lengths.max() > 0:
            column = column.list.to_array(lengths.max())
    return column.to_numpy()


def _from_arrow(column: Any, field: str) -> Any:
    if column.null_count:
        _refuse_missing(column.is_null(), field)
    if hasattr(column, "combine_chunks"):
        column = column.combine_chunks()
    if hasattr(column, "value_lengths") and len(column):
        lengths = np.asarray(column.value_lengths())
        if lengths.min() == lengths.max() > 0 and not (values := column.flatten()).null_count:
            cells = _from_arrow(values, field)
            return cells.reshape(len(column), -1, *cells.shape[1:])
    return column.to_numpy(zero_copy_only=False)


def _refuse_missing(missing: Any, field: str) -> None:
    if len(rows := np.flatnonzero(np.asarray(missing))):
        raise InvalidArgument(
            f"{field} has no value in row {rows[0]}, counting from 0; drop or fill such rows", field.partition("[")[0]
        )
