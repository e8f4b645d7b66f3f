"""The steps that all kinds of file share: opening one as a sheet, and turning its cells into a model's ids."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular import binary
from gausscore_server.formats.tabular.delimited import DelimitedSheet, quoted_lines, top_lines
from gausscore_server.formats.tabular.dialects import DELIMITERS, Dialect, choose_dialect
from gausscore_server.formats.tabular.lookup import NOUNS, Lookup
from gausscore_server.formats.tabular.sheet import TOP_COLUMNS, TOP_ROWS, Cells, Row, Sheet, as_mask, first_true
from gausscore_server.formats.tabular.source import Block, Source, open_source, read_blocks
from gausscore_server.models.unknown import unknown_label

_ANY_IDS = (1 << 31, 1 << 31)
_LONG_CELL = 1000  # characters; a column of such cells is probably a description, and no key


@dataclass(frozen=True)
class Layout:
    """What the user says about how files are written. None leaves a choice to the reader."""

    columns: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    skip_lines: int = 0
    encoding: str = "utf-8"
    ids: bool | None = None


@dataclass(frozen=True)
class Keys:
    """A file's rows as ids. `skipped` holds the places, among its `cells`, of the rows with an unknown label."""

    cells: Cells
    ids: NDArray[np.int64]
    skipped: NDArray[np.int64]
    is_labelled: bool

    def as_written(self) -> NDArray[np.object_] | NDArray[np.int64]:
        """The labels behind `ids`, or the ids themselves if the file has those."""
        if not self.is_labelled or self.cells.texts is None:
            return self.ids
        labels: NDArray[np.object_] = self.cells.texts.to_numpy(zero_copy_only=False)
        return labels[np.delete(self.cells.codes, self.skipped, axis=0)]


class Reader:
    """Reads the files of one command. `notes` gathers whatever it guessed, passed over or ignored, for the user."""

    def __init__(self, layout: Layout, model: Lookup | None = None) -> None:
        self.layout, self.notes = layout, list[str]()
        self.by_id = Lookup(model.counts if model else _ANY_IDS)
        self.lookup = self.by_id if layout.ids else model
        """What tells keys from other text; None if there is no model, so that any text may be a label."""

    def note(self, path: Path, text: str) -> None:
        self.notes.append(f"{path}: {text}")

    def note_ignored(self, path: Path, places: Iterable[int], names: Sequence[str]) -> None:
        """Name the ignored columns, if there are any, or give their numbers where the header has no name."""
        shown = [quote(names[i]) if i < len(names) and names[i] else str(i + 1) for i in sorted(places)]
        if shown:
            more = ", …" if len(shown) > 8 else ""
            self.note(path, f"ignored the column{'s' if shown[1:] else ''} {', '.join(shown[:8])}{more}")

    def load(self, path: Path) -> Sheet | list[Block]:
        """A binary file as a sheet, or the lines of a text file. The content tells which it is."""
        with open_source(path) as source:
            return self._open_binary(source) or list(read_blocks(source, self.layout.encoding))

    def _open_binary(self, source: Source) -> Sheet | None:
        """Its first rows are looked up in one call, as choosing a dialect does for text, and not one cell at a time."""
        if (sheet := binary.open_sheet(source)) and self.lookup:
            cells = (cell for row in sheet.top for cell in row.cells[:TOP_COLUMNS])
            self.lookup.prefetch(cell for cell in cells if len(cell) < _LONG_CELL)
        return sheet

    def open(self, path: Path, width: int) -> Sheet:
        """A file whose rows have `width` cells or more."""
        content = self.load(path)
        return self.split(path, content, width) if isinstance(content, list) else content

    @contextlib.contextmanager
    def stream(self, path: Path, width: int) -> Iterator[Sheet]:
        """Like `open`, for a file that is read with `cell_parts` and never held whole."""
        with open_source(path) as source:
            if not (sheet := self._open_binary(source)):
                blocks = read_blocks(source, self.layout.encoding)
                sheet = self.split(path, first := list(itertools.islice(blocks, 1)), width)
                is_settled = self.layout.quotes is not None or bool(quoted_lines(first, [sheet.dialect.delimiter]))
                sheet.rest = self._with_dialects(path, blocks, sheet.dialect, width, is_settled)
            yield sheet

    def _with_dialects(
        self, path: Path, blocks: Iterator[Block], dialect: Dialect, width: int, is_settled: bool
    ) -> Iterator[tuple[Block, Dialect]]:
        """What quotes mean is settled by the first block that has a quoted cell."""
        for block in blocks:
            if not is_settled and (quoted := quoted_lines([block], [dialect.delimiter])):
                both = [Dialect(dialect.delimiter, quotes) for quotes in (True, False)]
                dialect, is_settled = choose_dialect(path, quoted, both, width, self.lookup), True
                self._note_dialect(path, dialect, has_quotes=True)
            yield block, dialect

    def split(self, path: Path, blocks: list[Block], width: int) -> DelimitedSheet:
        """Text as a sheet, in the dialect that the options give or that suits it best."""
        layout, top = self.layout, top_lines(blocks, TOP_ROWS + self.layout.skip_lines)
        # In a list of one key a line, any delimiter may be part of a label, so the option does not apply to it.
        delimiters = [layout.delimiter] if layout.delimiter and width > 1 else _delimiters_in(top)
        quoted = quoted_lines(blocks, delimiters)
        quotings = [layout.quotes] if layout.quotes is not None else [True, False] if quoted else [False]
        dialects = [Dialect(delimiter, quotes) for delimiter in delimiters for quotes in quotings]
        passed = 0 if self.lookup else layout.skip_lines  # with a model, these lines may still turn out to be data
        sample = {number: line for number, line in (top | quoted).items() if number > passed} or top
        sheet = DelimitedSheet(path, blocks, choose_dialect(path, sample, dialects, width, self.lookup), top)
        self._note_dialect(path, sheet.dialect, bool(quoted) and bool(quoted_lines(blocks, [sheet.dialect.delimiter])))
        sheet.top = [Row(row.number, list(map(self._trim_cell, row.cells)), row.text) for row in sheet.top]
        return sheet

    def _note_dialect(self, path: Path, dialect: Dialect, has_quotes: bool) -> None:
        """Say what was chosen, unless an option or the file's name said it already, or it is the plain default."""
        is_csv = ".csv" in map(str.lower, path.suffixes)
        if not self.layout.delimiter and dialect.delimiter not in ("tab", "comma" if is_csv else "tab"):
            self.note(path, f"read it as {dialect.delimiter}-separated")
        if self.layout.quotes is None and has_quotes and not (is_csv and dialect.quotes):
            self.note(path, "took quotes to enclose cells" if dialect.quotes else "kept quotes as part of labels")

    def _trim_cell(self, cell: str) -> str:
        trimmed = cell.strip(" \t")
        return cell if trimmed == cell or (self.lookup and self.lookup.knows(cell)) else trimmed

    def trim(self, cells: Cells) -> Cells:
        """Cells of text without the spaces around them, unless more of the model's labels are found with those."""
        if cells.texts is None or cells.unit != "line":
            return cells
        trimmed = pc.ascii_trim(cells.texts, " \t")
        if not len(padded := np.flatnonzero(as_mask(pc.not_equal(trimmed, cells.texts)))):
            return cells
        if self.lookup:
            forms = [texts.take(padded[:TOP_ROWS]).to_pylist() for texts in (cells.texts, trimmed)]
            self.lookup.prefetch(forms[0] + forms[1])
            as_written, without = (sum(map(self.lookup.knows, form)) for form in forms)
            if as_written >= max(without, 1):
                return cells
        self.note(cells.path, f"dropped the spaces around cells, as in {quote(cells.texts[padded[0]].as_py())}")
        return cells.rewrite(trimmed)

    def resolve(self, cells: Cells, tables: Sequence[int], roles: Sequence[str], skip_unknown: bool | None) -> Keys:
        """The ids of cells, where column j has keys of `tables[j]`, and errors call it `roles[j]`.

        `skip_unknown` is None for a kind of file in which no row can be skipped.
        """
        lookup, nothing = self.lookup, np.empty(0, np.int64)
        if not lookup or not lookup.search or cells.texts is None or not self._holds_labels(cells, lookup, tables):
            return Keys(cells, self._checked_ids(cells, tables, roles), nothing, is_labelled=False)
        ids = _find(cells, lookup, tables)
        if ids.min(initial=0) >= 0:
            return Keys(cells, ids, nothing, is_labelled=True)
        if skip_unknown:
            is_skipped = (ids < 0).any(axis=1)
            count = counted(int(is_skipped.sum()), "triple" if len(tables) == 3 else "row")
            first = f"{cells.unit} {cells.lines[is_skipped.argmax()]}"
            self.note(cells.path, f"skipped {count} with an unknown label, the first on {first}")
            return Keys(cells, ids[~is_skipped], np.flatnonzero(is_skipped), is_labelled=True)
        row, column = first_true(ids < 0)
        label, table = cells.text(row, column), tables[column]
        near = lookup.suggest(label, table)
        remedies = [] if skip_unknown is None else ["--skip-unknown skips such rows"]
        if remedies and row == 0 and column < 2:  # a header, or another order of the columns, shows here first
            remedies.append("--skip-lines passes a header, and --columns sets the order")
        if self.by_id.knows(label) and not near:
            remedies.append("--ids reads numbers as ids")
        advice = f" ({'; '.join(remedies)})" if remedies else ""
        raise cells.error(row, f"the {roles[column]} is {unknown_label(label, NOUNS[table], near)}{advice}")

    def _holds_labels(self, cells: Cells, lookup: Lookup, tables: Sequence[int]) -> bool:
        """Text holds labels. Columns of numbers hold ids, unless most of them are labels of the model."""
        if not cells.numeric or self.layout.ids is False or not len(cells):
            return True
        as_labels, as_ids = _find(cells, lookup, tables), cells.numbers()
        if 2 * np.count_nonzero(as_labels >= 0) <= as_labels.size:
            self.note(cells.path, "took its numbers for ids")
            return False
        if not self._is_outside(as_ids, tables).any() and (differs := as_labels != as_ids).any():
            row, column = first_true(differs)
            raise cells.error(
                row,
                f"{as_ids[row, column]} may be an id or the label {quote(cells.text(row, column))}, which are not the"
                f" same {NOUNS[tables[column]]}; say which with --ids or --no-ids",
            )
        self.note(cells.path, "took its numbers for labels")
        return True

    def _is_outside(self, ids: NDArray[np.int64], tables: Sequence[int]) -> NDArray[np.bool_]:
        return ids.view(np.uint64) >= np.array([self.by_id.counts[table] for table in tables], np.uint64)

    def _checked_ids(self, cells: Cells, tables: Sequence[int], roles: Sequence[str]) -> NDArray[np.int64]:
        ids = cells.numbers()
        if not (is_outside := self._is_outside(ids, tables)).any():
            return ids
        row, column = first_true(is_outside)
        text, table = cells.text(row, column), tables[column]
        if not text.removeprefix("-").isdecimal() and ids[row, column] < 0:
            problem = "is no integer id, which a key must be with --ids or for a model without labels"
            raise cells.error(row, f"{quote(text)} {problem}")
        whose = "" if self.by_id.counts == _ANY_IDS else "the model's "
        limits = f"{whose}{NOUNS[table]} ids run from 0 to {self.by_id.counts[table] - 1}"
        raise cells.error(row, f"the {roles[column]} is {text[:40]}; {limits}")


def _delimiters_in(lines: dict[int, str]) -> list[str]:
    """The delimiters that may separate these lines. The tab is always one, as it also reads lines of one cell."""
    return [name for name, mark in DELIMITERS.items() if name == "tab" or any(mark in line for line in lines.values())]


def _find(cells: Cells, lookup: Lookup, tables: Sequence[int]) -> NDArray[np.int64]:
    found, ids = lookup.find(cells.texts).T.copy(), np.empty(cells.codes.shape, np.int64)
    for column, table in enumerate(tables):
        ids[:, column] = found[table][cells.codes[:, column]]
    return ids


def require_rows(cells: Cells) -> Cells:
    if not len(cells):
        raise InvalidArgument(f"{cells.path} is empty")
    return cells


def as_numeric(cells: Cells) -> Cells:
    """Cells of text that are known to hold ids, as those ids. A cell that is no id stays for its error."""
    ids = cells.numbers()
    return replace(cells, texts=None, codes=ids, numeric=True) if ids.min(initial=0) >= 0 else cells
