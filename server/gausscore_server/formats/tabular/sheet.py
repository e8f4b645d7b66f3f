"""What every format comes down to: a few first rows to look at, and columns of cells to read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.tabular import distinct

Integers = NDArray[np.integer[Any]]
TOP_ROWS, TOP_COLUMNS = 128, 16
"""How many of a file's first rows, and of the cells in each, are looked at before the rest is read."""
ID_PATTERN = r"^([0-9]{1,18}|[0-9]{1,15}\.0|[0-9](\.[0-9]{1,18})?[eE]\+?0?[0-9])$"
"""An id as text: digits, or a whole number as pandas, R and `numpy.savetxt` write floats."""


@dataclass(frozen=True)
class Row:
    """One of a file's first rows, without the empty cells at its end. A badly quoted row has no cells."""

    number: int
    cells: list[str]
    text: str = ""


@dataclass(frozen=True)
class Cells:
    """Some columns of a file. Cell (i, j) is `texts[codes[i, j]]`; without `texts`, the codes are ids themselves."""

    path: Path
    texts: pa.Array | None
    codes: Integers
    lines: Integers  # where each row is in the file, counted from 1
    unit: str = "line"  # what `lines` counts: lines of text, or the rows of a binary file
    numeric: bool = False  # the format says that these are numbers, and so probably ids

    @staticmethod
    def encode(path: Path, pieces: list[pa.Array], width: int, lines: Sequence[Integers], **more: Any) -> "Cells":
        """Cells from pieces of text in row-major order. The list is emptied, so that its memory is freed early."""
        texts, codes = distinct.encode(pieces)
        return Cells(path, texts, codes.reshape(-1, width), np.concatenate([np.empty(0, np.int32), *lines]), **more)

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: Any = slice(None), columns: Any = slice(None)) -> "Cells":
        return replace(self, codes=self.codes[rows][:, columns], lines=self.lines[rows])

    def rewrite(self, texts: pa.Array) -> "Cells":
        """The same cells with new texts, some of which may have become equal."""
        encoded = texts.dictionary_encode()
        return replace(self, texts=encoded.dictionary, codes=encoded.indices.to_numpy()[self.codes])

    def text(self, row: int, column: int) -> str:
        code = int(self.codes[row, column])
        return str(code if self.texts is None else self.texts[code].as_py())

    def column(self, column: int) -> pa.Array:
        codes = pa.array(self.codes[:, column])
        return codes.cast(pa.string()) if self.texts is None else self.texts.take(codes)

    def error(self, row: int, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.path}, {self.unit} {self.lines[row]}: {problem}")

    def numbers(self) -> NDArray[np.int64]:
        """Each cell as an id, or as a negative number if it is none."""
        return self.codes.astype(np.int64, copy=False) if self.texts is None else parse_ids(self.texts)[self.codes]


class Sheet(Protocol):
    """An open file of any format."""

    path: Path
    names: list[str] | None
    """The names of the columns, if the format stores them apart from the rows."""
    top: list[Row]
    """The first rows that are not blank."""

    def cells(self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None) -> Cells:
        """Some columns of the rows after line `start`. The sheet can be read only once.

        A row with over `width` cells is an error, which ends with `advice`. So is a row with nothing in one of the
        first `required` of these columns, which by default are all of them.
        """

    def cell_parts(
        self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None
    ) -> Iterator[Cells]:
        """The same as `cells`, a few megabytes at a time."""


def parse_ids(texts: pa.Array) -> NDArray[np.int64]:
    """The id that each text spells, or −1."""
    is_digits = pc.and_(pc.ascii_is_decimal(texts), pc.less_equal(pc.binary_length(texts), 18))
    ids: NDArray[np.int64] = np.array(pc.if_else(is_digits, texts, "-1").cast(pa.int64()))
    others = np.flatnonzero(ids < 0)
    floats = others[as_mask(pc.match_substring_regex(texts.take(others), ID_PATTERN))]
    values = texts.take(floats).cast(pa.float64()).to_numpy()
    ids[floats] = np.where(values % 1 == 0, values, -1)
    return ids


def as_mask(values: pa.Array) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = values.to_numpy(zero_copy_only=False)
    return mask


def first_true(mask: NDArray[np.bool_]) -> tuple[int, int]:
    """The row and column of the first true cell."""
    return divmod(int(mask.argmax()), int(mask.shape[1]))


def usual_width(rows: Iterable[Sequence[str]], least: int = 1) -> int:
    """The most common number of cells among the rows that have at least `least`; 0 if none has."""
    counts = Counter(len(row) for row in rows if len(row) >= least)
    return max(counts, key=lambda width: (counts[width], -width), default=0)


def show(cells: Sequence[str]) -> str:
    return f"({', '.join(map(quote, cells[:8]))}{', …' if len(cells) > 8 else ''})"
