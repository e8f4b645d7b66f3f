"""What is known of a table besides its rows: a digest and an extent for each page.

Pages are surveyed one by one, so a table is checked and hashed as it streams in, and an update
surveys only the pages that it touches. The result depends on the float32 values alone.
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
        """A copy with room for `count` rows."""
        survey = PageStats.blank(count, self.extents.shape[-1])
        survey.digests[: len(self.digests)], survey.extents[: len(self.digests)] = self.digests, self.extents
        return survey

    def record(self, part: int, first_row: int, values: Floats) -> None:
        """Survey the MEAN or VARIANCE of whole pages, the table's last perhaps a short one."""
        for start in range(0, len(values), PAGE_ROWS):
            page, rows = (first_row + start) // PAGE_ROWS, values[start : start + PAGE_ROWS]
            self.digests[page, part] = xxhash.xxh3_64_intdigest(rows.data)
            self.extents[page, part] = empty_extent(values.shape[1])[part]
            widen(self.extents[page, part], rows)

    @cached_property
    def extent(self) -> Extent:
        """The whole table's, once every page is recorded."""
        return np.stack([self.extents[:, :, 0].min(0), self.extents[:, :, 1].max(0)], axis=1)
