"""Triples from a data frame, whose column names say which is the head, the relation and the tail."""

from typing import Any

import numpy as np

from gausscore._column_names import FALSE_MARKS, ROLES, TRUE_MARKS, match_roles, names_truth
from gausscore._dataframes import side_by_side, to_numpy
from gausscore.errors import InvalidArgument, quote
from gausscore.v1.codec import Array


def read_triples(columns: list[tuple[str, Any]], field: str) -> Array:
    """The (n, 3) keys of a frame. Its other columns are ignored, unless one of them marks a triple as false."""
    places = _find_roles([name for name, _ in columns], field)
    for place, (name, column) in enumerate(columns):
        if place not in places:
            _refuse_false_triples(name, column, field)
    return side_by_side([to_numpy(columns[place][1], f"{field}[{columns[place][0]!r}]") for place in places], field)


def _find_roles(names: list[str], field: str) -> list[int]:
    """The places of the head, the relation and the tail."""
    matches = match_roles(names)
    # A role's own name beats its synonyms, as "head" does "source".
    matches = [
        [place for place in places if names[place].lower() == role] or places
        for role, places in zip(ROLES, matches, strict=True)
    ]
    if all(len(places) == 1 for places in matches):
        return [places[0] for places in matches]
    if len(names) == len(ROLES) and all(role in places for role, places in enumerate(matches) if places):
        return [0, 1, 2]  # no name contradicts the usual order
    shown = ", ".join(map(quote, names[:10]))
    raise InvalidArgument(
        f"{field} has the columns {shown}, which do not say for certain where the head, the relation and the tail are;"
        " name three of its columns head, relation and tail",
        field,
    )


def _refuse_false_triples(name: str, column: Any, field: str) -> None:
    """Refuse a column that is named like a truth column, or holds only booleans or ±1, unless it marks no row false."""
    values = np.asarray(column)
    if values.ndim != 1 or not len(values):
        return
    named = names_truth(name)
    if not named and str(values[0]).lower() not in TRUE_MARKS | FALSE_MARKS:
        return
    cells = set(values.tolist()) if values.dtype != object else set(map(str, values.tolist()))
    marks = {str(cell).strip().lower() for cell in cells}
    if marks & FALSE_MARKS and (named or marks <= {"true", "false"} or marks in ({"1", "-1"}, {"1.0", "-1.0"})):
        raise InvalidArgument(
            f"the column {quote(name)} of {field} marks some triples as false, but all of them would be taken for true;"
            " keep only the true rows, or drop that column if it means something else",
            field,
        )
