"""Files of tags: each row has an entity and one of its tags."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore_server.formats.tabular.headers import holds_keys
from gausscore_server.formats.tabular.lists import pass_title
from gausscore_server.formats.tabular.lookup import ENTITY
from gausscore_server.formats.tabular.reader import Reader, require_rows
from gausscore_server.formats.tabular.sheet import TOP_COLUMNS, Row, as_mask, usual_width

_TAG_HEADING = re.compile(r"\W*(tags?|categor(y|ies))([\W_]+(name|label))?\W*", re.IGNORECASE)
_ADVICE = "a row is an entity and one tag"


class TagLists(NamedTuple):
    """The distinct tags, how many rows each has, and the entity ids of those rows, one tag after another."""

    names: NDArray[np.object_]
    lengths: NDArray[np.int64]
    ids: NDArray[np.int64]


def read_tags(reader: Reader, path: Path, skip_unknown: bool) -> TagLists:
    """A row with an empty tag says nothing."""
    sheet = reader.open(path, 2)
    start, names, rows = pass_title(
        reader, sheet, lambda row: any(map(_TAG_HEADING.fullmatch, row.cells[:TOP_COLUMNS]))
    )
    width = len(names) if len(names) > 1 else usual_width((row.cells for row in rows), 2) or 2
    columns = _choose_columns(reader, path, names, rows, width)
    reader.note_ignored(path, set(range(width)) - set(columns), names)
    cells = require_rows(sheet.cells(start, width, columns, _ADVICE, required=1))
    keys = reader.resolve(reader.trim(cells.take(columns=[0])), [ENTITY], ["entity"], skip_unknown)
    tags = pc.ascii_trim(cells.column(1), " \t")
    if not (is_tagged := as_mask(pc.not_equal(tags, ""))).any():
        raise InvalidArgument(f"{path} has no tag, as text, in column {columns[1] + 1}; {_ADVICE}")
    encoded = tags.filter(is_tagged).dictionary_encode()
    codes = np.full(len(cells), -1)
    codes[is_tagged] = encoded.indices.to_numpy()
    codes = np.delete(codes, keys.skipped)
    codes, ids = codes[codes >= 0], keys.ids[codes >= 0, 0]
    lengths = np.bincount(codes, minlength=len(encoded.dictionary))
    return TagLists(encoded.dictionary.to_numpy(zero_copy_only=False), lengths, ids[codes.argsort()])


def _choose_columns(reader: Reader, path: Path, names: list[str], rows: list[Row], width: int) -> list[int]:
    """The places of the entity and of the tag. Unless the header or the keys say otherwise, the entity comes first."""
    named = [place for place, name in enumerate(names) if _TAG_HEADING.fullmatch(name)]
    named = [place for place in named if "tag" in names[place].lower()] or named
    others = [place for place in range(min(width, TOP_COLUMNS)) if place not in named]
    keyed = [place for place in others if holds_keys(rows, place, reader.lookup or reader.by_id, ENTITY)]
    if width == 2 and len(named) < 2:
        entity = (keyed or others)[0]
        return [entity, 1 - entity]
    if len(named) != 1 or len(keyed) != 1:
        raise InvalidArgument(
            f"{path} has {width} columns; it needs two, or a header that calls one 'tag' and one other that holds keys"
        )
    return [keyed[0], named[0]]
