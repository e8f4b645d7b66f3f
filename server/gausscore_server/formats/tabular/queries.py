"""Files of queries: on each row, the two parts of a triple that ask for the third, or an item."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gausscore._column_names import ROLES, match_roles
from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular.headers import TABLES, holds_keys
from gausscore_server.formats.tabular.lists import find_list, pass_title
from gausscore_server.formats.tabular.lookup import ENTITY, RELATION, Lookup
from gausscore_server.formats.tabular.reader import Keys, Reader
from gausscore_server.formats.tabular.sheet import Cells, Row, Sheet, as_mask, show, usual_width

_UNKNOWN = ["?", ""]
_PAIRS = {"hr": (0, 1), "rt": (1, 2), "ht": (0, 2)}
_ADVICE = "a query is two of head, relation and tail; name them in a header, or with --columns as in hr"


def read_queries(reader: Reader, path: Path, skip_unknown: bool = False) -> Iterator[tuple[list[str], Keys]]:
    """The roles that the queries give, and their keys, a part of the file at a time. An empty file is an error.

    The roles are two parts of a triple, in its order, or "item" if the model has no relations.
    """
    has_relations, part_reader = bool(reader.by_id.counts[RELATION]), reader
    skipped, first_skipped = list[int](), ""  # the number in each part, and the place of the first
    with reader.stream(path, 1 + has_relations) as sheet:
        roles, parts = _of_triples(reader, sheet) if has_relations else _of_items(reader, sheet)
        tables = [RELATION if role == "relation" else ENTITY for role in roles]
        for cells in filter(len, parts):
            keys = part_reader.resolve(part_reader.trim(cells), tables, roles, skip_unknown)
            skipped.append(len(keys.skipped))
            if len(keys.skipped) and not first_skipped:
                first_skipped = f"{cells.unit} {cells.lines[keys.skipped[0]]}"
            yield roles, keys
            # Later parts hold labels if the first did, and each gets a new look-up, which remembers only its own.
            lookup = reader.lookup or reader.by_id
            lookup = Lookup(lookup.counts, lookup.search, lookup.suggest)
            part_reader = Reader(replace(reader.layout, ids=not keys.is_labelled), lookup)
    if not skipped:
        raise InvalidArgument(f"{path} is empty")
    if any(skipped[1:]):
        reader.note(path, f"skipped {counted(sum(skipped), 'row')} in all, the first on {first_skipped}")


def _of_items(reader: Reader, sheet: Sheet) -> tuple[list[str], Iterator[Cells]]:
    return ["item"], sheet.cell_parts(*find_list(reader, sheet, ENTITY))


def _of_triples(reader: Reader, sheet: Sheet) -> tuple[list[str], Iterator[Cells]]:
    path = sheet.path
    start, header, rows = pass_title(reader, sheet, lambda row: True)
    width = max(usual_width(row.cells for row in rows), len(header))
    asked: list[int] = []
    if option := reader.layout.columns:
        names = [name.strip() for name in option.split(",")] if "," in option else list(option)
        if not (places := _named_places(names)):
            raise InvalidArgument(f"--columns is {quote(option)}; {_ADVICE}")
        width = len(names)
    else:
        if not (places := _named_places(header)):
            order = [each[0] for each in match_roles(header) if len(each) == 1]
            places, asked = _places_by_content(reader, path, rows, width, order if len(order) == 3 else [0, 1, 2])
        reader.note_ignored(path, set(range(width)) - {*places.values(), *asked}, header)
    missing = next(name for role, name in enumerate(ROLES) if role not in places)
    parts = sheet.cell_parts(start, width, [*places.values(), *asked], _ADVICE, required=2)
    return [ROLES[role] for role in places], (_without_asked(cells, missing) if asked else cells for cells in parts)


def _without_asked(cells: Cells, role: str) -> Cells:
    """The first two columns, once the third has been found to give nothing."""
    if (is_given := ~as_mask(pc.is_in(pc.ascii_trim_whitespace(cells.column(2)), pa.array(_UNKNOWN)))).any():
        raise cells.error(int(is_given.argmax()), f"this row gives the {role}, which the first rows ask for")
    return cells.take(columns=slice(2))


def _named_places(names: list[str]) -> dict[int, int]:
    """The column of each of two roles, if the names give exactly two."""
    named = {role: places for role, places in enumerate(match_roles(names)) if places}
    is_clear = len(named) == 2 and all(len(places) == 1 for places in named.values())
    return {role: places[0] for role, places in named.items()} if is_clear else {}


def _places_by_content(
    reader: Reader, path: Path, rows: list[Row], width: int, order: list[int]
) -> tuple[dict[int, int], list[int]]:
    """In three columns, a ? marks what is asked for. In two, the tables that their keys belong to tell.

    `order` has the columns of a whole triple. Returns the column of each given role, and that of the ? if any.
    """
    if not rows:
        raise InvalidArgument(f"{path} is empty")
    asked = []
    if width > max(order):
        asked = [
            place for place in order if all(cell in _UNKNOWN for row in rows for cell in row.cells[place : place + 1])
        ]
        fitting = (
            {"": {role: place for role, place in enumerate(order) if place not in asked}} if len(asked) == 1 else {}
        )
    else:
        lookup = reader.lookup or reader.by_id
        fitting = {
            name: {role: place for place, role in enumerate(roles)}
            for name, roles in _PAIRS.items()
            if width == 2 and all(holds_keys(rows, place, lookup, TABLES[role]) for place, role in enumerate(roles))
        }
    if len(fitting) != 1:
        readings = " or ".join(f"--columns {name}" for name in fitting)
        problem = f"may be read as {readings}; say which" if fitting else f"is no query of the model; {_ADVICE}"
        raise InvalidArgument(f"{path}, line {rows[0].number}: {show(rows[0].cells)} {problem}")
    (places,) = fitting.values()
    reader.note(path, f"took each row for a {' and a '.join(ROLES[role] for role in places)}")
    return places, asked
