"""Writing the whole file of a changed model. Rows that have not changed keep the precision in which they are stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats, Ints
from gausscore_server.models.building import Column, blocks, working_bytes
from gausscore_server.models.file import TENSORS, ModelWriter, disk_errors
from gausscore_server.models.model import Model
from gausscore_server.models.pages import PAGE_ROWS, digest_page
from gausscore_server.models.tensor_file import Sliceable, read_header
from gausscore_server.ops.gaussians import BFLOAT16, Array
from gausscore_server.ops.steps import Steps

_READ = "read the model's file"


def rewriting_bytes(model: Model) -> int:
    """The most host memory that `rewrite_file` takes."""
    return max(working_bytes(*table.shape) for table in model.tables.values())


def rewrite_file(writer: ModelWriter, model: Model, source: BinaryIO | None) -> Steps[None]:
    """Write and seal the file of `model`. `source` is the open file of an earlier version, if there is one."""
    with disk_errors(_READ):
        tensors = read_header(source)[1] if source else {}
    for table in model.tables:
        for part, name in ((MEAN, "mean"), (VARIANCE, "variance")):
            stored: Sliceable | None = tensors.get(TENSORS[table, part])
            if stored is None or not _can_hold(stored, model.dimension):
                stored = np.empty((0, model.dimension), np.float32)
            column = _Column(model, Column(table, name, stored.dtype, stored.shape), stored)
            yield from column.write(writer, *(yield from column.layout()))
    yield from writer.finish(model.catalogue)


def _can_hold(stored: Sliceable, dimension: int) -> bool:
    is_float = stored.dtype.kind == "f" or stored.dtype == BFLOAT16
    return is_float and bool(stored.shape) and stored.shape[1:] in ((), (1,), (dimension,))


@dataclass(frozen=True)
class _Column:
    """The means or the variances of a table, as they are served and as an earlier version stored them."""

    model: Model
    column: Column
    stored: Sliceable

    def layout(self) -> Steps[tuple[np.dtype[Any], int]]:
        """The stored type and the stored number of values in a row, each widened if the new values need it."""
        dtype, dimension = self.stored.dtype, self.model.dimension
        width = dimension if self.stored.shape[1:] == (dimension,) else 1
        differences = self._differences()
        while (dtype.itemsize < 4 or width < dimension) and (found := next(differences, None)):
            yield
            values = found[3]
            with np.errstate(over="ignore"):
                dtype = dtype if np.array_equal(values.astype(dtype), values) else np.dtype(np.float32)
            bits = values.view(np.uint32)
            width = width if (bits == bits[:, :1]).all() else dimension
        return dtype, width

    def write(self, writer: ModelWriter, dtype: np.dtype[Any], width: int) -> Steps[None]:
        for count, old, places, values in self._differences():
            yield
            block = np.empty((count, width), dtype)
            block[: len(old)], block[places] = old, values[:, :width]
            writer.add(self.column, block)

    def _differences(self) -> Iterator[tuple[int, Array, Ints, Floats]]:
        """For each block: its length, its stored rows, and the places and values of the rows that differ from those.

        The digests of the pages tell where to look, so that unchanged pages are never fetched from the device.
        """
        table, part = self.model.tables[self.column.table], self.column.part
        digests = self.model.catalogue.page_stats[self.column.table].digests[:, part]
        for rows in blocks(*table.shape):
            with disk_errors(_READ):
                old = self.stored[min(rows.start, self.stored.shape[0]) : rows.stop]
            old = old[:, None] if old.ndim == 1 else old
            served = np.ascontiguousarray(np.broadcast_to(old, (len(old), table.shape[1])), np.float32)
            is_changed = [
                digest_page(served[first : first + PAGE_ROWS]) != digests[(rows.start + first) // PAGE_ROWS].item()
                for first in range(0, len(rows), PAGE_ROWS)
            ]
            places = np.flatnonzero(np.repeat(is_changed, PAGE_ROWS)[: len(rows)])
            values = table.gather(rows.start + places)[part] if len(places) else served[:0]
            differs, kept = np.ones(len(places), bool), places[places < len(old)]
            differs[: len(kept)] = (values[: len(kept)].view(np.uint32) != served[kept].view(np.uint32)).any(1)
            yield len(rows), old, places[differs], values[differs]
