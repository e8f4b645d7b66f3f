"""Which rank holds which row: a table's pages are given to the process ranks in turn.

So any long run of rows is divided evenly, a table can grow, and each page is checked whole. A rank keeps
its rows in their order, so ties break among its local ids as they do among the table's.
"""

from typing import Any, NamedTuple

import numpy as np

from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Ints, Lists, Rows
from gausscore_server.kernels.masks import WORD_ROWS, Mask, Words
from gausscore_server.models.pages import PAGE_ROWS


class Partition(NamedTuple):
    """The rows of one rank out of `size`."""

    rank: int
    size: int

    def before(self, ids: Any) -> Any:
        """How many of its rows lie before each of the table's ids. For a row of its own, that is the local id."""
        rounds, rest = divmod(ids, self.size * PAGE_ROWS)
        return rounds * PAGE_ROWS + np.minimum(np.maximum(rest - self.rank * PAGE_ROWS, 0), PAGE_ROWS)

    def table_ids(self, local: Any) -> Any:
        pages, rest = divmod(local, PAGE_ROWS)
        return (pages * self.size + self.rank) * PAGE_ROWS + rest

    def local(self, rows: Rows) -> Rows:
        """The local ids of those of `rows` that it holds."""
        if isinstance(rows, range):
            return range(self.before(rows.start), self.before(rows.stop))
        local: Ints = self.before(rows[self.places(rows)])
        return local

    def places(self, rows: Rows) -> Ints:
        """Where in `rows` those stand."""
        ids = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        return np.flatnonzero(ids // PAGE_ROWS % self.size == self.rank)

    def local_lists(self, lists: Lists) -> Lists:
        places = self.places(lists.ids)
        return Lists(places.searchsorted(lists.offsets), self.before(lists.ids[places]))

    def local_words(self, mask: Mask) -> Words:
        """The words of the mask that holds the same rows by their local ids."""
        page = PAGE_ROWS // WORD_ROWS
        words = np.pad(mask.words, (0, -len(mask.words) % (page * self.size) + page * self.size))
        return words.reshape(-1, self.size, page)[:, self.rank].ravel()

    def local_floors(self, floors: Ints) -> Ints:
        """Packed keys that its rows pass by their local ids exactly when they pass `floors` by the table's."""
        ids = keys.unpack(floors)[1]
        return np.where(floors == keys.NONE, floors, floors + ids - self.before(ids))

    def table_keys(self, local: Ints) -> Ints:
        ids = keys.unpack(local)[1]
        return np.where(local == keys.NONE, local, local + ids - self.table_ids(ids))
