"""Screen, then rescore: the answers of a scan's `count` and `best`, bit for bit, from less arithmetic.

A compact copy of the rows gives each score an interval (see `codes`). Only the rows whose interval holds
a query's threshold are scored. Where there are too many of those, the query scans the rows directly.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.screen.codes import Codebook, Probes
from gausscore_server.kernels.interface import DeviceTable, Floats, Queries
from gausscore_server.kernels.scan import Scan
from gausscore_server.ops.steps import Steps

_TILE_ROWS = 32
_SAMPLE_ROWS, _SAMPLE_VALUES = 2048, 1 << 18  # the most that a codebook is fitted to
_MOVED_AT_ONCE = 1 << 18  # values; on a GPU, each move waits for the scans ahead of it


class CodeTable(Protocol):
    """A table's rows as `codes` encodes them, on the table's device."""

    gain: int
    """About how many times as fast as a direct scan it is."""

    def write(self, first: int, codes: NDArray[np.int8], extras: Floats, /) -> None:
        """Set the rows from `first` on: a multiple of _TILE_ROWS of them, or all that remain."""

    def open(self, direct: Any, probes: Probes) -> Scan:
        """A scan like `direct`, which has at least one query, whose `count` and `best` screen any run of rows."""


class Screen(NamedTuple):
    codebook: Codebook
    codes: CodeTable
    nbytes: int

    def open(self, direct: Scan) -> Scan:
        return self.codes.open(direct, self.codebook.probe(direct.queries))


def build_screen(table: DeviceTable, typical: Queries, order: NDArray[np.integer] | None = None) -> Steps[Screen]:
    """Encode every row, for queries like `typical`; or else the rows in `order`, where −1 stands for any row."""
    count, dimension = table.shape
    sample = np.random.default_rng(0).choice(count, min(count, _SAMPLE_ROWS, _SAMPLE_VALUES // dimension), False)
    codebook = Codebook.fit(typical, *table.gather(sample), has_head=table.screen_kernels == "cpu")
    slots = count if order is None else len(order)
    target, run = allocate_codes(table, slots, codebook), max(1, _MOVED_AT_ONCE // dimension // _TILE_ROWS) * _TILE_ROWS
    for first in range(0, slots, run):
        yield
        ids = np.arange(first, min(first + run, slots))
        ids = ids if order is None else order[ids].clip(0).astype(np.int64)
        target.write(first, *codebook.encode(*table.gather(ids)))
    return Screen(codebook, target, slots * (codebook.length + 4 * codebook.extras))


def allocate_codes(table: Any, count: int, codebook: Codebook) -> CodeTable:
    """An unwritten table of codes. A device's kernels are imported, and so compiled, only where they are used."""
    if table.screen_kernels == "cpu":
        from gausscore_server.index.screen.cpu import CpuCodeTable

        return CpuCodeTable(count, codebook)
    from gausscore_server.index.screen.cuda import CudaCodeTable

    return CudaCodeTable(table, count, codebook.length, codebook.extras)
