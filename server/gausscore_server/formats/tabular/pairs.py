"""Files of interactions: on each row a query, an item, and perhaps a grade."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.tabular.lists import pass_title
from gausscore_server.formats.tabular.lookup import ENTITY, Lookup
from gausscore_server.formats.tabular.reader import Reader, require_rows
from gausscore_server.formats.tabular.sheet import Cells, usual_width

_ROLES = {
    role: re.compile(rf"\W*({words})[\W_]*(id|idx|index|key|label|name)?\W*", re.IGNORECASE)
    for role, words in {
        "query": "query|q|user|customer|session|topic",
        "item": "item|doc|document|corpus|product|movie|answer",
        "grade": "grade|relevance|rel|rating|score|gain",
    }.items()
}
_ADVICE = "name the columns in a header, or with --columns as in query,item,grade or query,item,-"


@dataclass(frozen=True)
class Pairs:
    """A file's rows as ids, in which an unknown label that was skipped is −1."""

    cells: Cells
    queries: NDArray[np.int64]
    items: NDArray[np.int64]
    grades: NDArray[np.float64] | None


def read_pairs(reader: Reader, path: Path, queries: Lookup | None, skip_unknown: bool, is_graded: bool) -> Pairs:
    """`queries` finds the first column's keys, if they are not the model's. Grades are read only if `is_graded`."""
    sheet, of_queries = reader.open(path, 2), Reader(reader.layout, queries) if queries else reader
    of_queries.notes = reader.notes
    start, names, rows = pass_title(
        reader, sheet, lambda row: not any(map((of_queries.lookup or reader.by_id).knows, row.cells))
    )
    width = max(usual_width(row.cells for row in rows), len(names), 2)
    places = _named_places(names)
    if (option := reader.layout.columns) and (is_graded or not places):
        if not (places := _named_places(option.split(","))):
            raise InvalidArgument(f"--columns is {quote(option)}; {_ADVICE}")
        width = max(width, option.count(",") + 1) if is_graded else width
    elif not places and is_graded and width > 2:  # a third column may be a grade, or a time
        raise InvalidArgument(f"{path} has {width} columns; {_ADVICE}")
    columns = (places or [0, 1])[: 3 if is_graded else 2]
    if max(columns) >= width:
        raise InvalidArgument(f"{path} has {width} columns, but --columns is {quote(option or '')}; give it a header")
    reader.note_ignored(path, set(range(width)) - set(columns), names)
    cells = reader.trim(require_rows(sheet.cells(start, width, columns, "a row is a query and an item")))
    query_ids = _ids(of_queries, cells.take(columns=[0]), "query", skip_unknown)
    item_ids = _ids(reader, cells.take(columns=[1]), "item", skip_unknown)
    return Pairs(cells, query_ids, item_ids, _grades(cells) if len(columns) == 3 else None)


def _named_places(names: list[str]) -> list[int]:
    """The columns of the query, the item and, if there is one, the grade; none unless the names are clear."""
    found = [[i for i, name in enumerate(names) if pattern.fullmatch(name)] for pattern in _ROLES.values()]
    is_clear = len(found[0]) == len(found[1]) == 1 and len(found[2]) <= 1
    return [place for places in found for place in places] if is_clear else []


def _ids(reader: Reader, cells: Cells, role: str, skip_unknown: bool) -> NDArray[np.int64]:
    keys, ids = reader.resolve(cells, [ENTITY], [role], skip_unknown), np.full(len(cells), -1)
    ids[np.delete(np.arange(len(cells)), keys.skipped)] = keys.ids[:, 0]
    return ids


def _grades(cells: Cells) -> NDArray[np.float64]:
    encoded = cells.column(2).dictionary_encode()
    codes, values = encoded.indices.to_numpy(), np.empty(len(encoded.dictionary))
    for code, text in enumerate(encoded.dictionary.cast(pa.string()).to_pylist()):
        try:
            values[code] = float(text)
        except ValueError:
            raise cells.error(int((codes == code).argmax()), f"the grade is {quote(text)}, not a number") from None
    grades: NDArray[np.float64] = values[codes]
    return grades
