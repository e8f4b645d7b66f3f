"""The statistics of a table: a hash, and the range of the values in each dimension, for each page of rows.

Pages are recorded one by one. So a table is checked and hashed as it streams in, and an update reads only the pages
that it changes. The result depends on the float32 values alone.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.ranges import Extent, empty_extent, widen

PAGE_ROWS = 1024


@dataclass
class PageStats:
    digests: NDArray[np.uint64]  # (pages, 2): of the means and of the variances
    extents: Floats  # (pages, 2, 2, d)

    @staticmethod
    def blank(count: int, dimension: int) -> "PageStats":
        pages = -(-count // PAGE_ROWS)
        return PageStats(np.zeros((pages, 2), np.uint64), np.empty((pages, 2, 2, dimension), np.float32))

    @staticmethod
    def bytes_for(count: int, dimension: int) -> int:
        return 16 * (1 + dimension) * -(-count // PAGE_ROWS)

    def grown(self, count: int) -> "PageStats":
        """A copy with space for `count` rows."""
        stats = PageStats.blank(count, self.extents.shape[-1])
        stats.digests[: len(self.digests)], stats.extents[: len(self.digests)] = self.digests, self.extents
        return stats

    def record(self, part: int, first_row: int, values: Floats) -> None:
        """Record the MEAN or VARIANCE of whole pages. Only the table's last page may be short."""
        for start in range(0, len(values), PAGE_ROWS):
            page, rows = (first_row + start) // PAGE_ROWS, values[start : start + PAGE_ROWS]
            self.digests[page, part] = xxhash.xxh3_64_intdigest(rows.data)
            self.extents[page, part] = empty_extent(values.shape[1])[part]
            widen(self.extents[page, part], rows)

    @cached_property
    def extent(self) -> Extent:
        """The extent of the whole table, once every page is recorded."""
        return np.stack([self.extents[:, :, 0].min(0), self.extents[:, :, 1].max(0)], axis=1)
