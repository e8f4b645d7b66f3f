"""Files that list the entities to rank among: candidates, each relation's candidates, and negatives."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.tabular.binary import ArraySheet
from gausscore_server.formats.tabular.delimited import DelimitedSheet
from gausscore_server.formats.tabular.headers import COMMENT, holds_keys
from gausscore_server.formats.tabular.lookup import ENTITY, NOUNS, RELATION
from gausscore_server.formats.tabular.reader import Keys, Reader, require_rows
from gausscore_server.formats.tabular.sheet import TOP_COLUMNS, Cells, Row, Sheet, usual_width

SIDES = ("both", "head", "tail")
_WORD = r"(candidate|entity|entities|relation|item|node|head|tail|label|name|id|index|key)s?"
_HEADING = re.compile(rf"\W*{_WORD}([\W_]+{_WORD}){{0,3}}\W*", re.IGNORECASE)
_BY_RELATION = ("relation", "side", "entity")

Ids = NDArray[np.int64]
Sets = dict[str, dict[int, Ids]]
"""For each side, the candidates of each relation that has any."""


def read_candidates(reader: Reader, path: Path, table: int = ENTITY) -> Ids:
    """(n,) ids from a file with one key a line."""
    sheet = reader.open(path, 1)
    return _resolve(reader, sheet.cells(*find_list(reader, sheet, table)), [table]).ids[:, 0]


def find_list(reader: Reader, sheet: Sheet, table: int) -> tuple[int, int, list[int], str]:
    """The arguments of `Sheet.cells` for a file with one key a line, perhaps beside other columns."""
    path = sheet.path
    if isinstance(sheet, ArraySheet) and sheet.ids.itemsize == 1 and sheet.ids.size and sheet.ids.max() <= 1:
        raise InvalidArgument(f"{path} holds a mask of 0s and 1s; save the ids, numpy.flatnonzero(mask)")
    start, _, rows = pass_title(reader, sheet, lambda row: any(map(_HEADING.fullmatch, row.cells[:TOP_COLUMNS])))
    width = len(sheet.names) if sheet.names else usual_width(row.cells for row in rows) or 1
    place, advice = 0, f"the file must have one {NOUNS[table]} a line"
    if width > 1:
        lookup = reader.lookup or reader.by_id
        places = [each for each in range(min(width, TOP_COLUMNS)) if holds_keys(rows, each, lookup, table)]
        if len(places) != 1:
            first = f"{path}, {'row' if sheet.names else 'line'} {rows[0].number}" if rows else path
            raise InvalidArgument(f"{first}: {len(places) or 'none'} of its {width} columns hold keys; {advice}")
        place = places[0]
        reader.note(path, f"took column {place + 1} for the keys, and ignored the others")
    return start, width, [place], advice


def read_negatives(reader: Reader, path: Path, test: Keys) -> Ids:
    """(n, K) ids, with a row for each test triple that was not skipped."""
    sheet = reader.open(path, 2)
    start, _, rows = pass_title(reader, sheet, lambda row: True)
    width = usual_width(row.cells for row in rows) or 1
    cells = require_rows(sheet.cells(start, width, range(width), "every triple needs the same number of negatives"))
    if len(cells) != len(test.cells):
        raise InvalidArgument(
            f"{path} has {len(cells):,} rows; it needs one for each of the {len(test.cells):,} in {test.cells.path}"
        )
    if len(test.skipped):
        cells = cells.take(np.delete(np.arange(len(cells)), test.skipped))
    return _resolve(reader, cells, [ENTITY] * width).ids


def read_relation_candidates(reader: Reader, path: Path) -> Sets:
    """From rows of relation, side and entity, or from OpenKE's type_constrain.txt."""
    sheet = reader.open(path, 3)
    has_count = bool(sheet.top) and sheet.top[0].text.strip().isdecimal()
    if isinstance(sheet, DelimitedSheet) and path.name.startswith("type_constrain") and has_count:
        return _read_type_constraints(reader, sheet)
    start, names, _ = pass_title(reader, sheet, lambda row: not any(cell.lower() in SIDES for cell in row.cells))
    names = [name.strip().lower() for name in names]
    columns, width = [0, 1, 2], 3
    if set(names) >= set(_BY_RELATION):
        columns, width = list(map(names.index, _BY_RELATION)), len(names)
        reader.note_ignored(path, set(range(width)) - set(columns), names)
    cells = require_rows(sheet.cells(start, width, columns, "a row is a relation, a side and an entity"))
    codes, firsts, which = np.unique(cells.codes[:, 1], return_index=True, return_inverse=True)
    sides = np.empty(len(codes), np.int64)
    for i in np.argsort(firsts):
        if (side := cells.text(firsts[i], 1).strip().lower()) not in SIDES:
            raise cells.error(firsts[i], f"the side is {quote(side)}, not head, tail or both")
        sides[i] = SIDES.index(side)
    relations, entities = _resolve(reader, cells.take(columns=[0, 2]), [RELATION, ENTITY]).ids.T
    return _group(sides[which], relations, entities)


def _read_type_constraints(reader: Reader, sheet: DelimitedSheet) -> Sets:
    """After a count, each relation has a line of heads and one of tails: its id, their number, and their ids."""
    cells = require_rows(sheet.words(sheet.top[0].number))
    starts = np.flatnonzero(np.diff(cells.lines, prepend=-1))
    lengths, numbers = np.diff(starts, append=len(cells)), cells.numbers()[:, 0]
    is_wrong = (lengths < 2) | (numbers[np.minimum(starts + 1, len(numbers) - 1)] != lengths - 2)
    is_wrong |= numbers[starts] != numbers[starts[np.minimum(np.arange(len(starts)) ^ 1, len(starts) - 1)]]
    is_wrong[-1:] |= len(starts) % 2 == 1
    if is_wrong.any():
        problem = "each relation needs two lines, for heads and tails, of its id, a count and that many ids"
        raise cells.error(starts[is_wrong.argmax()], problem)
    lines = np.repeat(np.arange(len(starts)), lengths)
    members = np.flatnonzero(np.arange(len(cells)) - starts[lines] >= 2)
    by_id = Reader(reader.layout, reader.by_id)
    relations = by_id.resolve(cells.take(starts), [RELATION], ["key"], None).ids[:, 0]
    entities = by_id.resolve(require_rows(cells.take(members)), [ENTITY], ["key"], None).ids[:, 0]
    reader.note(sheet.path, "read it as OpenKE's type constraints, which hold ids")
    return _group(1 + lines[members] % 2, relations[lines[members]], entities)


def _group(sides: Ids, relations: Ids, entities: Ids) -> Sets:
    scopes = relations * len(SIDES) + sides
    order = np.argsort(scopes, kind="stable")
    distinct, starts = np.unique(scopes[order], return_index=True)
    sets: Sets = {}
    for scope, members in zip(distinct.tolist(), np.split(entities[order], starts[1:]), strict=True):
        sets.setdefault(SIDES[scope % len(SIDES)], {})[scope // len(SIDES)] = members
    return sets


def _resolve(reader: Reader, cells: Cells, tables: list[int]) -> Keys:
    return reader.resolve(reader.trim(require_rows(cells)), tables, ["key"] * len(tables), None)


def pass_title(reader: Reader, sheet: Sheet, is_header: Callable[[Row], bool]) -> tuple[int, list[str], list[Row]]:
    """The last line of the title and header, or 0; the names of the columns, if any; and the first rows of data.

    A title and a header hold no key, and there is one in the line below them.
    """
    lookup, last, headers = reader.lookup or reader.by_id, None, 0
    lines = [row for row in sheet.top if row.text]  # the rows of a binary file have no text, and no title
    for row in lines:
        if COMMENT.match(row.text) and not lookup.knows(row.cells[0] if row.cells else ""):
            last = row
        elif any(map(lookup.knows, row.cells[:TOP_COLUMNS])):
            break
        elif row.number <= reader.layout.skip_lines:
            last = row
        elif is_header(row) and (len(row.cells) == 1 or not headers):  # further rows are data, with unknown labels
            last, headers = row, headers + (len(row.cells) > 1)
    else:
        last = None
    if last:
        reader.note(sheet.path, f"took the text up to line {last.number}, {quote(last.text)}, for a title or header")
    start, names = (last.number, last.cells) if last else (0, [])
    return start, sheet.names or names, [row for row in sheet.top if row.number > start]
