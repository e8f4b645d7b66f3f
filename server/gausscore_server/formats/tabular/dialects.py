"""Splitting lines into cells, and choosing the delimiter and quoting that make the most sense of a file.

Punctuation alone cannot tell whether `"Heroes"` is a quoted label or a label with quotes, or whether a comma ends a
cell. The model can: the dialect that yields most of its labels wins. Without a model, the shape of the rows decides.

Lines are split by Arrow's string functions. Its CSV parser would lose their numbers, lets an open quote swallow the
lines after it, and takes neither runs of spaces nor rows of different lengths.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gausscore.errors import InvalidArgument
from gausscore_server.formats.tabular.lookup import Lookup
from gausscore_server.formats.tabular.sheet import TOP_COLUMNS, as_mask, show, usual_width

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
"""In order of preference, where several make equal sense."""
QUOTED = r'"(?:[^"]|"")*"'

Reading = list[list[str] | None]
"""The cells of some lines in one dialect, with None for a line that breaks its rules of quoting."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # a name in DELIMITERS
    quotes: bool

    def split(self, lines: pa.Array) -> pa.ListArray:
        """Each line's cells, of which there is at least one. A badly quoted cell is null."""
        rows = self._split_plainly(lines)
        if not self.quotes:
            return rows
        if _only_enclose(rows.values):
            return pa.ListArray.from_arrays(rows.offsets, pc.ascii_trim(rows.values, '"'))
        is_quoted, is_broken = _find_quoted(rows.values)
        if is_broken.any():  # usually because a delimiter lies between quotes, so these lines need a closer look
            again = np.logical_or.reduceat(is_broken, rows.offsets.to_numpy()[:-1])
            both = pa.concat_arrays([rows, self._split_around_quotes(lines.filter(again))])
            rows = both.take(np.where(again, len(rows) + again.cumsum() - 1, np.arange(len(rows))))
            is_quoted, is_broken = _find_quoted(rows.values)
        inner = pc.binary_slice(pc.ascii_trim(rows.values, " ").view(pa.binary()), 1, -1)
        cells = pc.if_else(is_quoted, pc.replace_substring(inner, '""', '"').view(pa.string()), rows.values)
        return pa.ListArray.from_arrays(rows.offsets, pc.if_else(is_broken, None, cells))

    def read(self, lines: list[str]) -> Reading:
        """The cells of a few lines, without the empty ones at the end of each."""
        rows = self.split(pa.array(lines, pa.string())).to_pylist()
        for row in rows:
            while row and row[-1] is not None and not row[-1].strip(" \t"):
                row.pop()
        return [None if None in row else row for row in rows]

    def _split_plainly(self, lines: pa.Array) -> pa.ListArray:
        if self.delimiter == "space":
            return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        return pc.split_pattern(lines, DELIMITERS[self.delimiter])

    def _split_around_quotes(self, lines: pa.Array) -> pa.ListArray:
        mark = DELIMITERS[self.delimiter]
        cell = rf"\s*({QUOTED}|\S+)\s+" if self.delimiter == "space" else rf"( *{QUOTED} *|[^{mark}]*)[{mark}]"
        ended = pc.replace_substring_regex(pc.binary_join_element_wise(lines, mark, ""), cell, "\\1\n")
        return pc.split_pattern(ended, "\n")


def _only_enclose(cells: pa.Array) -> bool:
    """Whether every quote is the first or last character of a cell that has both. This usual case needs no regex."""
    is_enclosed = as_mask(pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"')))
    enclosed = np.count_nonzero(is_enclosed & (pc.binary_length(cells).to_numpy() > 1))
    return bool(np.count_nonzero(np.frombuffer(cells.buffers()[2] or b"", np.uint8) == ord('"')) == 2 * enclosed)


def _find_quoted(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are rightly enclosed in quotes, and which start with a quote but are not."""
    opens = as_mask(pc.starts_with(pc.ascii_ltrim(cells, " "), '"'))
    is_quoted = np.zeros(len(cells), bool)
    is_quoted[opens] = as_mask(pc.match_substring_regex(cells.filter(opens), f"^ *{QUOTED} *$"))
    return is_quoted, opens & ~is_quoted


def choose_dialect(
    path: Path, sample: dict[int, str], dialects: list[Dialect], width: int, lookup: Lookup | None
) -> Dialect:
    """The best of `dialects` for a file whose rows have `width` cells or more, from some lines by their numbers."""
    readings = {dialect: dialect.read(list(sample.values())) for dialect in dialects}
    if lookup:
        cells = [cell for rows in readings.values() for row in rows for cell in (row or ())[:TOP_COLUMNS]]
        # The words of the first lines may be needed to tell a title from a triple, and one call fetches them too.
        words = [word for line in list(sample.values())[:10] for word in first_words(line)]
        lookup.prefetch([*cells, *(cell.strip(" \t") for cell in cells), *words])
        votes = {dialect: _count_keys(rows, width, lookup) for dialect, rows in readings.items()}
        best = max(votes, key=votes.__getitem__)
        if votes[best][0]:
            for other in (each for each in dialects if each != best and votes[each][0] == votes[best][0]):
                for number, ours, theirs in _differences(sample, readings[best], readings[other], width):
                    if len(ours) == len(theirs) and all(map(lookup.knows, ours + theirs)):
                        raise _ambiguous(path, number, {best: ours, other: theirs}, "the model has all these labels")
            return best
    return _choose_by_shape(path, sample, readings, width, is_final=lookup is None)


def first_words(line: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', line[:1000])[:3]


def _count_keys(rows: Reading, width: int, lookup: Lookup) -> tuple[int, int]:
    """How good a reading is: first how many of the needed cells are keys, then how few other cells there are."""
    usual, keys, others = usual_width(filter(None, rows), width), 0, 0
    for row in rows:
        cells = (row or [])[:TOP_COLUMNS]
        known = sum(lookup.knows(cell) or lookup.knows(cell.strip(" \t")) for cell in cells)
        keys += min(known, width) if row and width <= len(row) <= usual else 0
        others += TOP_COLUMNS if row is None else len(cells) - known
    return keys, -others


def _choose_by_shape(
    path: Path, sample: dict[int, str], readings: dict[Dialect, Reading], width: int, is_final: bool
) -> Dialect:
    """The dialect that gives most rows one length. With `is_final`, no model will catch a wrong choice later."""
    width = min(width, max((len(row or ()) for rows in readings.values() for row in rows), default=0))
    fits = {}
    for dialect, rows in readings.items():
        usual = usual_width(filter(None, rows), width)
        fits[dialect] = sum(row is not None and len(row) == usual for row in rows)
    # Labels often hold spaces and seldom tabs. So a tab wins, and a space loses, unless far fewer rows fit.
    plausible = [dialect for dialect in readings if 2 * fits[dialect] >= max(fits.values())]
    best = max(plausible, key=lambda each: (each.delimiter == "tab", each.delimiter != "space", fits[each]))
    for other in (each for each in plausible if is_final and each != best and fits[each] == fits[best]):
        if other.delimiter == best.delimiter:
            is_open = best.delimiter in ("tab", "space") and not _looks_like_csv(list(sample.values()))
        else:
            is_open = best.delimiter != "tab" and other.delimiter != "space"
        if is_open and (differences := _differences(sample, readings[best], readings[other], width)):
            number, ours, theirs = differences[0]
            raise _ambiguous(path, number, {best: ours, other: theirs}, "there is no model to tell by")
    return best


def _looks_like_csv(lines: list[str]) -> bool:
    """Whether a CSV writer put in the quotes: it encloses all text, or only the cells that need it."""
    return any('""' in line for line in lines) or 10 * sum(line.count('"') >= 4 for line in lines) >= 9 * len(lines)


def _differences(
    sample: dict[int, str], first: Reading, second: Reading, width: int
) -> list[tuple[int, list[str], list[str]]]:
    """The lines that have enough cells in both readings, but not the same ones, apart from spaces around them."""
    rows = zip(sample, first, second, strict=True)
    wide = [(number, a, b) for number, a, b in rows if a and b and min(len(a), len(b)) >= width]
    return [(number, a, b) for number, a, b in wide if list(map(str.strip, a)) != list(map(str.strip, b))]


def _ambiguous(path: Path, number: int, rows: dict[Dialect, list[str]], reason: str) -> InvalidArgument:
    remedy = "--delimiter" if len({dialect.delimiter for dialect in rows}) > 1 else "--quotes or --no-quotes"
    both = " or ".join(map(show, rows.values()))
    return InvalidArgument(f"{path}, line {number}: this may be {both}, and {reason}; say which with {remedy}")
