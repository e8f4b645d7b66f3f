"""Files of triples, in any format."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gausscore._column_names import FALSE_MARKS, ROLES, TRUE_MARKS
from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular.binary import ArraySheet
from gausscore_server.formats.tabular.delimited import top_lines
from gausscore_server.formats.tabular.headers import TABLES, Columns, choose_columns, find_header
from gausscore_server.formats.tabular.ntriples import read_ntriples, starts_as_ntriples
from gausscore_server.formats.tabular.reader import Keys, Reader, as_numeric
from gausscore_server.formats.tabular.sheet import Cells, Row, Sheet, as_mask, show

_ADVICE = "see --columns for other columns, --skip-lines for a title, and --delimiter"
_SIGNS = frozenset({"1", "+1", "-1", "1.0", "-1.0"})
_OPENKE_NAME = re.compile(r"2id(_\w+)?\.txt", re.IGNORECASE)
_OPENKE_COLUMNS = Columns((0, 2, 1))


def read_triples(reader: Reader, path: Path, skip_unknown: bool = False, truth: bool = True) -> Keys:
    """A file's triples, as (n, 3) ids of the reader's model. If a column marks them, only those of this `truth`."""
    return reader.resolve(read_triple_cells(reader, path, truth), TABLES, ROLES, skip_unknown)


def read_triple_cells(reader: Reader, path: Path, truth: bool = True) -> Cells:
    """The triples of `read_triples`, as they are written."""
    layout, content = reader.layout, reader.load(path)
    given = Columns.parse(layout.columns or "hrt")
    if isinstance(content, list):
        is_open = not (layout.columns or layout.delimiter or layout.skip_lines)
        is_named = ".nt" in map(str.lower, path.suffixes) and not layout.delimiter
        if is_named or (is_open and starts_as_ntriples(list(top_lines(content).values()))):
            if not is_named:
                reader.note(path, "read it as N-Triples")
            return read_ntriples(path, content, reader.lookup, reader.notes)
    sheet = reader.split(path, content, 3) if isinstance(content, list) else content
    if isinstance(content, list) and _starts_with_count(reader, sheet):
        return _read_openke(reader, sheet, truth)
    start, header = (0, None) if isinstance(sheet, ArraySheet) else find_header(reader, sheet, given, reader.lookup)
    rows = [row for row in sheet.top if row.number > start]
    columns = choose_columns(reader, sheet, header, rows, reader.lookup)
    return _read_columns(reader, sheet, start, columns, header, truth)


def _read_columns(reader: Reader, sheet: Sheet, start: int, columns: Columns, header: Row | None, truth: bool) -> Cells:
    """The triples below line `start`, without those that a column marks with the other `truth`."""
    rows = [row for row in sheet.top if row.number > start]
    others = [place for place in range(columns.width) if place not in (*columns.places, columns.truth)]
    is_explicit = bool(reader.layout.columns) and columns == Columns.parse(reader.layout.columns or "")
    # A column of 1 and −1 may mark triples true and false whatever its name. With no name, so may one of 1 and 0.
    suspect = _SIGNS if header or is_explicit else TRUE_MARKS | FALSE_MARKS
    signs = [i for i in others if {cell.lower() for row in rows for cell in row.cells[i : i + 1]} <= suspect]
    marks = signs if columns.truth is None else [columns.truth]
    cells = sheet.cells(start, columns.width, [*columns.places, *marks], _ADVICE, required=3)
    is_kept = None
    for column, place in enumerate(marks, 3):
        if place == columns.truth:
            is_kept = _read_truth(reader, cells, column, is_explicit, truth)
            others += [place] if is_kept is None else []
        else:
            _check_signs(reader, cells, column, Columns(columns.places, columns.width, place), suspect, is_explicit)
    if not is_explicit:
        reader.note_ignored(sheet.path, others, header.cells if header else [])
    triples = cells.take(slice(None) if is_kept is None else is_kept, slice(3)) if marks else cells
    return reader.trim(triples)


def _marks(cells: Cells, column: int) -> pa.Array:
    return pc.ascii_lower(pc.ascii_trim_whitespace(cells.column(column)))


def _read_truth(reader: Reader, cells: Cells, column: int, is_explicit: bool, truth: bool) -> np.ndarray | None:
    """Which rows a column marks with this `truth`; None if it holds something else, such as a description."""
    marks = _marks(cells, column)
    is_true, is_false = (as_mask(pc.is_in(marks, pa.array(sorted(each)))) for each in (TRUE_MARKS, FALSE_MARKS))
    if not (is_explicit or is_true.any() or is_false.any()):
        return None
    if (is_other := ~is_true & ~is_false).any():
        row = int(is_other.argmax())
        problem = f"{quote(cells.text(row, column))} marks the triple as neither true (1) nor false (0 or -1)"
        raise cells.error(row, f"{problem}; to ignore that column, put a - for it in --columns")
    is_kept, other = (is_true, "false") if truth else (is_false, "true")
    if not is_kept.all():
        count, first = counted(int((~is_kept).sum()), "triple"), cells.lines[is_kept.argmin()]
        reader.note(cells.path, f"left out {count} marked as {other}, the first on {cells.unit} {first}")
    return is_kept


def _check_signs(
    reader: Reader, cells: Cells, column: int, marked: Columns, suspect: frozenset[str], is_explicit: bool
) -> None:
    """Refuse to ignore a column of `suspect` marks, some of them false, unless --columns asks for that."""
    marks = _marks(cells, column)
    is_negative = as_mask(pc.is_in(marks, pa.array(sorted(FALSE_MARKS))))
    if not is_negative.any() or not as_mask(pc.is_in(marks, pa.array(sorted(suspect)))).all():
        return
    remedy = f"--columns={marked} leaves such rows out"
    if not is_explicit:
        ignored, row = Columns(marked.places, marked.width), int(is_negative.argmax())
        problem = (
            f"the {cells.text(row, column).strip()} may mark this triple as false, or mean something else; {remedy}"
        )
        raise cells.error(row, f"{problem}, and --columns={ignored} keeps them")
    reader.note(cells.path, f"took all rows for true, though an ignored column marks some with -1; {remedy}")


def _starts_with_count(reader: Reader, sheet: Sheet) -> bool:
    """Whether a file is in OpenKE's form: the number of triples, and then rows of three ids."""
    widths = [len(row.cells) if all(map(reader.by_id.knows, row.cells)) else 0 for row in sheet.top[:2]]
    is_named = bool(_OPENKE_NAME.search(sheet.path.name))
    return widths in ([1, 3], [1]) and (is_named or (len(widths) == 2 and not reader.layout.skip_lines))


def _read_openke(reader: Reader, sheet: Sheet, truth: bool) -> Cells:
    """OpenKE writes head, tail, relation. If the file's name is not OpenKE's, the model decides the order."""
    path, (first, *rows), lookup = sheet.path, sheet.top, reader.lookup
    holds_ids = reader.layout.ids is not False
    if lookup and lookup.search:  # a model that was trained on these numbers as text has them as labels
        numbers = [cell for row in rows for cell in row.cells]
        holds_ids &= 2 * sum(map(lookup.knows, numbers)) <= len(numbers)
    columns = Columns.parse(reader.layout.columns) if reader.layout.columns else _OPENKE_COLUMNS
    if not reader.layout.columns and not _OPENKE_NAME.search(path.name):
        keys_of = lookup if lookup and not holds_ids else reader.by_id
        as_usual, as_openke = (each.count_triples(rows, keys_of) for each in (Columns(), _OPENKE_COLUMNS))
        if as_usual == as_openke and (row := next((row for row in rows if row.cells[1:2] != row.cells[2:3]), None)):
            raise InvalidArgument(
                f"{path}, line {row.number}: this may be {show(Columns().pick(row))} or, in OpenKE's order,"
                f" {show(_OPENKE_COLUMNS.pick(row))}; say which with --columns hrt or --columns htr"
            )
        columns = Columns() if as_usual > as_openke else _OPENKE_COLUMNS
    cells = _read_columns(reader, sheet, first.number, columns, None, truth)
    if len(cells) != float(first.cells[0]) and first.number > reader.layout.skip_lines:
        raise InvalidArgument(
            f"{path}, line {first.number}: this says that {first.cells[0]} triples follow, but {len(cells):,} do;"
            f" if the file is whole, pass --skip-lines {first.number}"
        )
    kind = "ids" if holds_ids else "labels"
    reader.note(path, f"took line {first.number} for the number of triples, and the rest for {kind} in order {columns}")
    return as_numeric(cells) if holds_ids else cells
