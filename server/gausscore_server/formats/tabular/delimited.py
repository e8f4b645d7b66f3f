"""Delimited text: one row a line, with tabs, commas, semicolons, pipes or spaces between the cells."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular.dialects import DELIMITERS, Dialect
from gausscore_server.formats.tabular.distinct import in_threads
from gausscore_server.formats.tabular.sheet import TOP_ROWS, Cells, Integers, Row, as_mask, first_true
from gausscore_server.formats.tabular.source import Block

_SAMPLE_BYTES = 1 << 20
_QUOTED_LINES = 16


def top_lines(blocks: list[Block], count: int = TOP_ROWS) -> dict[int, str]:
    """The first lines that hold more than delimiters, by their numbers. There are fewer if they are very long."""
    lines: dict[int, str] = {}
    size = 0
    for block in blocks:
        for at in np.flatnonzero(as_mask(pc.match_substring_regex(block.lines, r"[^\t,;| ]"))):
            lines[block.first + int(at)] = line = block.lines[at].as_py()
            size += len(line)
            if len(lines) == count or (size > _SAMPLE_BYTES and len(lines) > 2):
                return lines
    return lines


def quoted_lines(blocks: list[Block], delimiters: Iterable[str]) -> dict[int, str]:
    """For each delimiter, a few lines from anywhere in the file in which a cell starts with a quote."""
    lines: dict[int, str] = {}
    for mark in map(DELIMITERS.__getitem__, delimiters):
        wanted = _QUOTED_LINES
        for block in (each for each in blocks if each.has_quotes and wanted):
            found = np.flatnonzero(as_mask(pc.match_substring_regex(block.lines, f'(^|[{mark}]) *"')))[:wanted]
            lines |= {block.first + int(at): block.lines[at].as_py() for at in found}
            wanted -= len(found)
    return lines


class DelimitedSheet:
    """A `Sheet` of text. Its cells keep any spaces around them, as only the model can tell if those belong."""

    names: list[str] | None = None
    rest: Iterable[tuple[Block, Dialect]] = ()
    """The blocks of a streamed file that are still to be read, each with its dialect."""

    def __init__(self, path: Path, blocks: list[Block], dialect: Dialect, top: dict[int, str]) -> None:
        self.path, self.dialect, self._blocks = path, dialect, blocks
        rows = zip(top.items(), dialect.read(list(top.values())), strict=True)
        self.top = [Row(number, cells or [], line) for (number, line), cells in rows if cells != []]

    def cells(self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None) -> Cells:
        blocks = [block.after(start) for block in self._blocks if block.first + len(block.lines) > start + 1]
        self._blocks.clear()
        picked = in_threads(lambda block: self._pick(block, width, np.array(columns), advice, required), blocks)
        pieces, numbers = [piece for piece, _ in picked], [lines for _, lines in picked]
        del picked
        return Cells.encode(self.path, pieces, len(columns), numbers)

    def cell_parts(
        self, start: int, width: int, columns: Sequence[int], advice: str, required: int | None = None
    ) -> Iterator[Cells]:
        yield self.cells(start, width, columns, advice, required)
        for block, dialect in self.rest:
            self._blocks, self.dialect = [block], dialect
            yield self.cells(start, width, columns, advice, required)

    def words(self, start: int) -> Cells:
        """All that lies between white space after line `start`, as one column, however long each line is."""
        pieces, numbers = [], []
        for block in self._blocks:
            split = pc.ascii_split_whitespace(block.lines)
            lines = block.first + split.value_parent_indices().to_numpy()
            is_kept = (lines > start) & as_mask(pc.not_equal(split.values, ""))
            pieces.append(split.values.filter(is_kept))
            numbers.append(lines[is_kept])
        return Cells.encode(self.path, pieces, 1, numbers)

    def _pick(
        self, block: Block, width: int, columns: Integers, advice: str, required: int | None
    ) -> tuple[pa.Array, Integers]:
        """The wanted cells of a block in row-major order, and the numbers of their lines."""
        split = Dialect(self.dialect.delimiter, self.dialect.quotes and block.has_quotes).split(block.lines)
        cells, offsets = split.values, split.offsets.to_numpy()
        if cells.null_count:
            line = int(offsets.searchsorted(as_mask(cells.is_null()).argmax(), "right")) - 1
            problem = "a quote that does not close at the end of its cell; if quotes are part of labels, pass"
            raise self._error(block, line, f"{problem} --no-quotes")
        is_filled = pc.binary_length(pc.ascii_trim(cells, " \t")).to_numpy() > 0
        # A row's length runs to its last cell that is not blank, so a line of delimiters alone has none.
        ends = np.maximum.reduceat(is_filled * np.arange(1, len(cells) + 1, dtype=np.int32), offsets[:-1])
        rows = np.flatnonzero(ends)
        starts, numbers = offsets[rows], (block.first + rows).astype(np.int32)
        lengths = ends[rows] - starts
        needed = columns[:required]
        if (is_wrong := (lengths > width) | (lengths <= needed.max(initial=0))).any():
            at = is_wrong.argmax()
            found = counted(lengths[at], f"{self.dialect.delimiter}-separated cell")
            raise self._error(block, rows[at], f"{found}, not {width}; {advice}")
        if len(cells) == len(rows) * width and is_filled.all() and np.array_equal(columns, np.arange(width)):
            return cells, numbers
        if (is_empty := ~is_filled[starts[:, None] + needed]).any():
            row, column = first_true(is_empty)
            raise InvalidArgument(f"{self.path}, line {numbers[row]}: cell {needed[column] + 1} is empty")
        places = pa.array((starts[:, None] + columns).ravel(), mask=(columns >= lengths[:, None]).ravel())
        return cells.take(places).fill_null(""), numbers

    def _error(self, block: Block, line: int, problem: str) -> InvalidArgument:
        text = quote(block.lines[line].as_py())
        return InvalidArgument(f"{self.path}, line {block.first + line}: {text} has {problem}")
