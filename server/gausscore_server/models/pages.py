"""The statistics of a table: a hash, and the range of the values in each dimension, for each page of rows.

Pages are recorded one by one. So a table is checked and hashed as it streams in, and an update reads only the pages
that it changes. The result depends on the float32 values alone.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.overlays import join_extents
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.ranges import Extent, widen
from gausscore_server.ops.steps import Steps, parts

T = TypeVar("T", bound=np.generic)
PAGE_ROWS = 1024
Gather = Callable[[Ints], tuple[Floats, Floats]]
_GROUP_PAGES = 64
_READ_VALUES = 1 << 17  # so many of a changed page are fetched at a time, which then stay in the processor's cache


def digest_page(values: Floats) -> int:
    return xxhash.xxh3_64_intdigest(values.data)


@dataclass
class PageStats:
    """The statistics of a table while it is being written."""

    digests: NDArray[np.uint64]  # (pages, 2): of the means and of the variances
    extents: Floats  # (pages, 2, 2, d)

    @staticmethod
    def blank(count: int, dimension: int) -> "PageStats":
        pages = -(-count // PAGE_ROWS)
        return PageStats(np.zeros((pages, 2), np.uint64), np.empty((pages, 2, 2, dimension), np.float32))

    @staticmethod
    def bytes_for(count: int, dimension: int) -> int:
        return 16 * (1 + dimension) * -(-count // PAGE_ROWS)

    def record(self, part: int, first_row: int, values: Floats) -> None:
        """Record the MEAN or VARIANCE of whole pages. Only the table's last page may be short."""
        for start in range(0, len(values), PAGE_ROWS):
            page, rows = (first_row + start) // PAGE_ROWS, values[start : start + PAGE_ROWS]
            self.digests[page, part] = digest_page(rows)
            bounds = self.extents[page, part]
            bounds[:] = rows[0]
            widen(bounds, rows)

    def read_page(self, page: int, rows: Ints, gather: Gather) -> None:
        """Record both parts of one page, which has these rows of a table."""
        hashes = xxhash.xxh3_64(), xxhash.xxh3_64()
        for piece in parts(len(rows), _READ_VALUES // self.extents.shape[-1]):
            for state, bounds, values in zip(hashes, self.extents[page], gather(rows[piece]), strict=True):
                state.update(values.data)
                if not piece.start:
                    bounds[:] = values[0]
                widen(bounds, values)
        self.digests[page] = hashes[0].intdigest(), hashes[1].intdigest()

    @property
    def extent(self) -> Extent:
        """The extent of the whole table, once every page is recorded."""
        return _joined(self.extents)


@dataclass(frozen=True, eq=False)
class TableStats:
    """The statistics of one version of a table. Its pages are in groups, and versions share the unchanged groups."""

    digests: NDArray[np.uint64]  # (pages, 2)
    groups: list[Floats]  # the extents of each group's pages
    group_extents: Floats
    extent: Extent

    @staticmethod
    def of(stats: PageStats) -> "TableStats":
        groups = np.split(stats.extents, range(_GROUP_PAGES, len(stats.extents), _GROUP_PAGES))
        group_extents = np.stack([_joined(group) for group in groups])
        return TableStats(stats.digests, groups, group_extents, _joined(group_extents))

    def changing(self, rows: Ints, count: int, gather: Gather) -> Steps["TableStats"]:
        """The statistics of a table of `count` rows in which these rows are changed or new."""
        digests = _resized(self.digests, -(-count // PAGE_ROWS))
        group_extents = _resized(self.group_extents, -(-len(digests) // _GROUP_PAGES))
        groups = self.groups + [self.groups[0][:0]] * (len(group_extents) - len(self.groups))
        pages = np.bincount(rows // PAGE_ROWS).nonzero()[0].tolist()
        for group, members in itertools.groupby(pages, lambda page: page // _GROUP_PAGES):
            own = digests[group * _GROUP_PAGES :][:_GROUP_PAGES]
            stats = PageStats(own, _resized(groups[group], len(own)))
            for page in members:
                yield
                ids = np.arange(page * PAGE_ROWS, min((page + 1) * PAGE_ROWS, count))
                stats.read_page(page % _GROUP_PAGES, ids, gather)
            groups[group], group_extents[group] = stats.extents, stats.extent
        return TableStats(digests, groups, group_extents, _joined(group_extents))

    def changing_bytes(self, rows: int) -> int:
        """The most memory that `changing` takes for so many changed or new rows, wherever they lie."""
        pages = min((rows + 1) * _GROUP_PAGES, len(self.digests) + 1)
        copied: int = self.digests.nbytes + self.group_extents.nbytes + 16 * _READ_VALUES
        return copied + PageStats.bytes_for(rows + pages * PAGE_ROWS, self.extent.shape[-1])


def _joined(extents: Floats) -> Extent:
    joined: Extent = extents[0].copy()
    join_extents(extents, joined)
    return joined


def _resized(values: NDArray[T], length: int) -> NDArray[T]:
    """A copy with space for more."""
    resized = np.empty((length, *values.shape[1:]), values.dtype)
    resized[: len(values)] = values
    return resized
