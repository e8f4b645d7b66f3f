"""Parquet and .npy files. They have rows where text has lines, and they say which columns hold numbers."""

import io
import os
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gausscore.errors import InvalidArgument
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular.sheet import TOP_ROWS, Cells, Row, Sheet, as_mask
from gausscore_server.formats.tabular.source import Source, check_size, naming_damage

_PARQUET_START, _NPY_START = rb"PAR1\x15", rb"\x93NUMPY"
_BATCH_CELLS = 1 << 18


def open_sheet(source: Source) -> Sheet | None:
    """A binary file as a sheet; None for any other."""
    if source.starts_with(_NPY_START):
        return ArraySheet(source)
    if source.starts_with(_PARQUET_START) or source.path.suffix.lower() == ".parquet":
        return ParquetSheet(source)
    return None


class ParquetSheet:
    """A `Sheet` of named columns, of which only the wanted ones are read. A lone column of lists counts as several."""

    def __init__(self, source: Source) -> None:
        self.path = source.path
        self._file = pyarrow.parquet.ParquetFile(
            pa.memory_map(os.fsencode(self.path)) if source.is_plain else pa.py_buffer(source.read_all())
        )
        self._fields = [each for each in self._file.schema_arrow if not each.name.startswith("__index_level_")]
        if len({field.name for field in self._fields}) < max(len(self._fields), 1):
            raise InvalidArgument(f"{self.path} has no columns, or two of the same name")
        self._has_lists = len(self._fields) == 1 and hasattr(self._fields[0].type, "value_field")
        first = next(self._batches(self._fields, TOP_ROWS), [])
        rows = zip(*((_as_text(column) or pa.nulls(len(column))).to_pylist() for column in first), strict=True)
        self.top = [Row(number, [cell or "" for cell in row]) for number, row in enumerate(rows, 1)]
        self.names = None if self._has_lists else [field.name for field in self._fields]
        self._width = len(first) if self._has_lists else len(self._fields)

    def cells(self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None) -> Cells:
        pieces, size, numeric = [], 0, True
        for piece, is_numeric in self._pieces(width, columns, advice, required):
            pieces.append(piece)
            numeric &= is_numeric
            check_size(self.path, size := size + piece.nbytes)
        return self._encode(pieces, len(columns), 0, numeric).take(slice(start, None))

    def cell_parts(
        self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None
    ) -> Iterator[Cells]:
        done = 0
        for piece, is_numeric in self._pieces(width, columns, advice, required):
            cells = self._encode([piece], len(columns), done, is_numeric)
            yield cells.take(slice(max(start - done, 0), None))
            done += len(cells)

    def _encode(self, pieces: list[pa.Array], width: int, done: int, numeric: bool) -> Cells:
        rows = np.arange(done, done + sum(map(len, pieces)) // width) + 1
        return Cells.encode(self.path, pieces, width, [rows], unit="row", numeric=numeric)

    def _pieces(
        self, width: int, columns: Sequence[int], advice: str, required: int | None
    ) -> Iterator[tuple[pa.Array, bool]]:
        """Each batch's cells as text in row-major order, and whether the required ones were numbers."""
        if self._width != width and self.top:
            raise InvalidArgument(f"{self.path} has {counted(self._width, 'column')}, not {width}; {advice}")
        fields = self._fields if self._has_lists or not self.top else [self._fields[column] for column in columns]
        count = 0
        with naming_damage(self.path):
            for batch in self._batches(fields, _BATCH_CELLS // width + 1):
                if self._has_lists and len(batch) != width:
                    raise InvalidArgument(f"{self.path}, row {count + 1}: the lists differ in length; {advice}")
                texts, numeric = [], True
                for i, (place, values) in enumerate(zip(columns, self._select(batch, columns), strict=True)):
                    is_required = required is None or i < required
                    texts.append(self._checked_text(values, place, count, is_required))
                    numeric &= not is_required or pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
                by_column = np.arange(len(texts) * len(batch[0])).reshape(len(texts), -1)
                yield pa.concat_arrays(texts).take(by_column.T.ravel()), numeric
                count += len(batch[0])

    def _select(self, batch: list[pa.Array], columns: Sequence[int]) -> list[pa.Array]:
        return [batch[column] for column in columns] if self._has_lists else batch

    def _batches(self, fields: list[pa.Field], rows: int) -> Iterator[list[pa.Array]]:
        done = 0
        for batch in self._file.iter_batches(rows, columns=[field.name for field in fields]):
            batch.validate(full=True)
            columns = [batch.column(field.name) for field in fields]
            if self._has_lists and len(batch):
                lengths = pc.list_value_length(columns[0]).fill_null(0).to_numpy()
                if (is_odd := (lengths != lengths[0]) | (lengths == 0)).any():
                    raise InvalidArgument(f"{self.path}, row {done + is_odd.argmax() + 1}: the lists differ in length")
                values = columns[0].flatten()
                columns = [values.take(np.arange(i, len(values), lengths[0])) for i in range(lengths[0])]
            if len(batch):
                yield columns
            done += len(batch)

    def _checked_text(self, values: pa.Array, place: int, done: int, is_required: bool) -> pa.Array:
        if (text := _as_text(values)) is None:
            if is_required:
                raise InvalidArgument(f"{self.path}: column {place + 1} holds {values.type}, not labels or ids")
            text = pa.nulls(len(values), pa.string())
        text = text.fill_null("")
        if is_required and (is_empty := as_mask(pc.equal(text, ""))).any():
            raise InvalidArgument(f"{self.path}, row {done + is_empty.argmax() + 1}: cell {place + 1} is empty")
        return text


def _as_text(values: pa.Array) -> pa.Array | None:
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        return None


class ArraySheet:
    """A `Sheet` of ids from a .npy file, which stays on disk if it can."""

    names: list[str] | None = None

    def __init__(self, source: Source) -> None:
        self.path = source.path
        try:
            array: Any = np.load(self.path, "r") if source.is_plain else np.load(io.BytesIO(source.read_all()))
        except (ValueError, TypeError, OverflowError, SyntaxError, MemoryError, tokenize.TokenError) as error:
            raise InvalidArgument(f"{self.path} is not a whole .npy file of numbers ({error})") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or 0 in array.shape[1:]:
            found = f"{array.dtype} of shape {array.shape}"
            advice = "; for a mask, save numpy.flatnonzero(mask)" if array.dtype == bool else ""
            raise InvalidArgument(f"{self.path} holds {found}; it must hold rows of integer ids{advice}")
        self.ids = array[:, None] if array.ndim == 1 else array
        top = self.ids[: max(min(TOP_ROWS, _BATCH_CELLS // self.ids.shape[1]), 1), :_BATCH_CELLS]
        self.top = [Row(number, list(map(str, row))) for number, row in enumerate(top.tolist(), 1)]

    def cells(self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None) -> Cells:
        return self._cells(start, len(self.ids), width, columns, advice)

    def cell_parts(
        self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None
    ) -> Iterator[Cells]:
        for first in range(start, len(self.ids), rows := _BATCH_CELLS // width + 1):
            yield self._cells(first, first + rows, width, columns, advice)

    def _cells(self, start: int, stop: int, width: int, columns: Sequence[int], advice: str) -> Cells:
        if self.ids.shape[1] != width:
            advice = "save its transpose" if len(self.ids) == width else advice
            raise InvalidArgument(f"{self.path} has shape {self.ids.shape}, not (n, {width}); {advice}")
        ids = self.ids[start:stop] if list(columns) == list(range(width)) else self.ids[start:stop, columns]
        return Cells(self.path, None, ids, np.arange(start, start + len(ids)) + 1, "row", numeric=True)
