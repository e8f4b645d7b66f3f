"""Splitting a text file into cells, in the dialect that makes the most sense of it.

Punctuation alone cannot tell whether `"Heroes"` is a quoted label or a label with quotes, or whether a
comma ends a cell. The model can: of the dialects that fit a sample, the one that yields its labels wins.
"""

import csv
import itertools
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.output import counted

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "space": " "}
Knows = Callable[[str], bool]
"""Whether some text is a key of the model."""

_SAMPLE_LINES = 50
_VOTING_LINES = 30
_BLOCK_LINES = 512
# Where dialects part ways: at a quote that opens a cell, and at a space that pads one.
_MARKS = [mark for edge in "\t,;\n" for mark in (f'{edge}"', f"{edge} ", f" {edge}")] + [' "']


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # a name in DELIMITERS
    quotes: bool
    trims: bool

    def reader(self, lines: Sequence[str]) -> Any:
        spaced = self.delimiter == "space"
        return csv.reader(
            (line.replace("\t", " ") for line in lines) if spaced else lines,
            delimiter=DELIMITERS[self.delimiter],
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=spaced or self.trims,
            strict=True,
        )

    def tidy(self, row: list[str]) -> list[str]:
        """A row without the empty cells at its end."""
        cells = [cell.strip(" \t") for cell in row] if self.trims else row
        while cells and not cells[-1].strip(" \t"):
            cells.pop()
        return cells

    def split(self, line: str) -> list[str] | None:
        """One line's cells; None if it breaks the rules of quoting."""
        try:
            return self.tidy(next(self.reader([line])))
        except csv.Error:
            return None


@dataclass(frozen=True)
class Sheet:
    """A file's lines, and the dialect to split them in."""

    path: Path
    lines: list[str]
    dialect: Dialect

    @staticmethod
    def of(
        path: Path, text: str, width: int, knows: Knows, delimiter: str | None = None, quotes: bool | None = None
    ) -> "Sheet":
        """A file whose rows have `width` cells or more. What `delimiter` and `quotes` leave open is found out."""
        lines = text.split("\n")
        delimiters = [delimiter] if delimiter else list(DELIMITERS)
        quotings = [True, False] if quotes is None else [quotes]
        dialects = [Dialect(*each) for each in itertools.product(delimiters, quotings, (False, True))]
        sample = list(itertools.islice((line for line in lines if line.strip("\t,; ")), _SAMPLE_LINES))
        sample = list(dict.fromkeys([*_marked_lines(text), *sample]))
        readings = _fitting({dialect: [dialect.split(line) or [] for line in sample] for dialect in dialects}, width)

        disputed = [i for i in range(len(sample)) if len({tuple(rows[i]) for rows in readings.values()}) > 1]
        disputed = disputed[:: len(disputed) // _VOTING_LINES + 1]
        votes = {
            dialect: sum(sum(map(knows, rows[i][:8])) for i in disputed if len(rows[i]) >= width)
            for dialect, rows in readings.items()
        }
        best, *rivals = (dialect for dialect in readings if votes[dialect] == max(votes.values()))
        for rival, i in itertools.product((each for each in rivals if each.trims == best.trims), disputed):
            ours, theirs = readings[best][i], readings[rival][i]
            if ours != theirs and len(ours) == len(theirs) >= width and all(map(knows, ours + theirs)):
                remedy = "--quotes or --no-quotes" if rival.delimiter == best.delimiter else "--delimiter"
                raise InvalidArgument(
                    f"{path}, line {lines.index(sample[i]) + 1}: this may be {_show(ours)} or {_show(theirs)},"
                    f" as the model has all of these labels; say which with {remedy}"
                )
        return Sheet(path, lines, best)

    def top(self, more: int = 0) -> Iterator[tuple[int, list[str]]]:
        """The first rows that are not blank, each with its line number. A badly quoted row has no cells."""
        rows = ((number, self.dialect.split(line)) for number, line in enumerate(self.lines, 1) if line.strip())
        return itertools.islice(((number, row or []) for number, row in rows if row != []), _SAMPLE_LINES + more)

    def usual_width(self) -> int:
        return statistics.mode([len(row) for _, row in self.top() if row] or [1])

    def cells(
        self, start: int, width: int, columns: Sequence[int], advice: str
    ) -> tuple[NDArray[np.object_], NDArray[np.int64]]:
        """Some columns of all rows after line `start`, and each row's line number. Only blank rows are left out."""
        blocks, numbers = [np.empty((0, len(columns)), object)], [np.empty(0, np.int64)]
        for first in range(start, len(self.lines), _BLOCK_LINES):
            rows = self._split(first, self.lines[first : first + _BLOCK_LINES])
            kept = np.arange(first + 1, first + 1 + len(rows))
            if self.dialect.trims or set(map(len, rows)) != {width} or not all(map(all, rows)):
                rows = [self._fill(row, first + 1 + i, width, columns, advice) for i, row in enumerate(rows)]
                kept = kept[list(map(bool, rows))]
            # Labels repeat, so sharing their strings saves most of the memory.
            flat = np.fromiter(map(sys.intern, itertools.chain.from_iterable(rows)), object, len(kept) * width)
            blocks.append(flat.reshape(-1, width)[:, columns])
            numbers.append(kept)
        return np.concatenate(blocks), np.concatenate(numbers)

    def _split(self, first: int, lines: list[str]) -> list[list[str]]:
        """A row for each line. A quote that runs on past its line would swallow other rows."""
        try:
            if len(rows := list(self.dialect.reader(lines))) == len(lines):
                return rows
        except csv.Error:
            pass
        i = next(i for i, line in enumerate(lines) if self.dialect.split(line) is None)
        problem = (
            "has a quote that does not close at the end of its cell; if quotes are part of labels, pass --no-quotes"
            if self.dialect.quotes and '"' in lines[i]
            else f"has a cell of over {csv.field_size_limit():,} characters, or is not text"
        )
        raise InvalidArgument(f"{self.path}, line {first + i + 1}: {quote(lines[i])} {problem}")

    def _fill(self, row: list[str], number: int, width: int, columns: Sequence[int], advice: str) -> list[str]:
        """A row at its full width, or no cells if it is blank."""
        if not (cells := self.dialect.tidy(row)):
            return cells
        if not max(columns) < len(cells) <= width:
            raise InvalidArgument(
                f"{self.path}, line {number}: {quote(self.lines[number - 1])} has"
                f" {counted(len(cells), f'{self.dialect.delimiter}-separated cell')}, not {width}; {advice}"
            )
        for column in columns:
            if not cells[column]:
                raise InvalidArgument(f"{self.path}, line {number}: cell {column + 1} is empty")
        return cells + [""] * (width - len(cells))


def _fitting(readings: dict[Dialect, list[list[str]]], width: int) -> dict[Dialect, list[list[str]]]:
    """The readings with many rows of `width` cells or, if none has any, of as many cells as there are."""
    width = min(width, max((len(row) for rows in readings.values() for row in rows), default=0))
    fits = {dialect: sum(len(row) >= width for row in rows) for dialect, rows in readings.items()}
    return {dialect: rows for dialect, rows in readings.items() if 2 * fits[dialect] >= max(fits.values())}


def _marked_lines(text: str) -> Iterator[str]:
    """A few lines, from anywhere in a file, for each way in which dialects differ."""
    for mark in _MARKS if '"' in text or " " in text else ():
        for match in itertools.islice(re.finditer(re.escape(mark), text), 10):
            at = match.start() + mark.startswith("\n")
            end = text.find("\n", at)
            yield text[text.rfind("\n", 0, at) + 1 : end if end >= 0 else None]


def _show(row: list[str]) -> str:
    return f"({', '.join(map(quote, row))})"
