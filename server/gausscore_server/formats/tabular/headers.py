"""The top of a triple file: where its title and header end, and which column holds what."""

import re
from dataclasses import dataclass

from gausscore._column_names import ROLES, match_roles, names_truth
from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.tabular.dialects import first_words
from gausscore_server.formats.tabular.lookup import ENTITY, RELATION, Lookup
from gausscore_server.formats.tabular.reader import Reader
from gausscore_server.formats.tabular.sheet import TOP_COLUMNS, Row, Sheet, show, usual_width

TABLES = (ENTITY, RELATION, ENTITY)
_VAGUE_NAME = re.compile(r"\W*(source|src|from|target|to|destination|property|edge)s?\W*", re.IGNORECASE)
COMMENT = re.compile(r"#+( |$)|sep=.$|```")


@dataclass(frozen=True)
class Columns:
    """The places of the head, the relation and the tail among `width` columns, and of a mark of truth, if any."""

    places: tuple[int, ...] = (0, 1, 2)
    width: int = 3
    truth: int | None = None

    @staticmethod
    def parse(option: str) -> "Columns":
        """From --columns, such as "htr" or "head,relation,tail,-"."""
        given = option.lower()
        names = [name.strip() for name in given.split(",")] if "," in given else list(given)
        places, truths = match_roles(names), [i for i, name in enumerate(names) if name in ("l", "label")]
        if list(map(len, places)) != [1, 1, 1] or len(truths) > 1 or len(names) != 3 + len(truths) + names.count("-"):
            raise InvalidArgument(
                f"--columns is {quote(given)}; it must name head, relation and tail once each,"
                " with label for a column that marks triples true or false, and - for any other"
            )
        return Columns(tuple(each[0] for each in places), len(names), truths[0] if truths else None)

    def __str__(self) -> str:
        letters = dict(zip((*self.places, self.truth), "hrtl", strict=True))
        return "".join(letters.get(place, "-") for place in range(self.width))

    def pick(self, row: Row) -> list[str]:
        return [row.cells[place] for place in self.places] if len(row.cells) > max(self.places) else []

    def count_triples(self, rows: list[Row], lookup: Lookup) -> int:
        """How many rows are triples of the model when they are read in this order."""
        return sum(bool(cells) and all(map(lookup.knows, cells, TABLES)) for cells in map(self.pick, rows))


def find_header(reader: Reader, sheet: Sheet, columns: Columns, lookup: Lookup | None) -> tuple[int, Row | None]:
    """The last line above the data, or 0; and the header, if there is one."""
    if sheet.names is not None:
        return 0, Row(0, sheet.names)
    skip, rows = reader.layout.skip_lines, sheet.top
    width = usual_width((row.cells for row in rows), 3)
    passed: list[Row] = []
    header, is_blocked = None, False
    for at, row in enumerate(rows):
        if lookup and (cells := columns.pick(row)) and all(map(lookup.knows, cells)):
            break
        if all(match_roles(row.cells)):
            passed, header = rows[: at + 1], row  # whatever is above a header is a title
            break
        is_title = row.number <= skip or _is_title(row, width, lookup)
        if lookup:
            is_data = sum(map(lookup.knows, row.cells[:8])) > 1
        else:  # only a header just below it can show that a line of several cells is a title
            is_data = not any(all(match_roles(each.cells)) for each in rows[at:3])
        if is_data and not is_title and len(row.cells) >= 3:
            break
        if is_title and not is_blocked:
            passed.append(row)
            header = row if len(row.cells) == width and not COMMENT.match(row.text) else header
        elif lookup and not header and not is_blocked and len(row.cells) >= 3 and not _has_key(row, lookup):
            passed.append(header := row)  # only one such line, as more of them are triples of unknown labels
        else:
            is_blocked = True
    else:  # with no triple in sight, nothing says that the rest is a title
        passed = [row for row in passed if row.number <= skip]
        header = header if header in passed else None
    if len(passed) == 1:
        (row,) = passed
        reader.note(sheet.path, f"took line {row.number}, {quote(row.text)}, for a {'header' if header else 'title'}")
    elif passed:
        reader.note(sheet.path, f"took the text up to line {passed[-1].number} for a title or header")
    return passed[-1].number if passed else 0, header


def _is_title(row: Row, width: int, lookup: Lookup | None) -> bool:
    """Whether a line cannot be a triple, not even one with a slip in it."""
    if not lookup:
        return len(row.cells) == 1 or bool(COMMENT.match(row.text))
    if COMMENT.match(row.text):
        return True
    return len(row.cells) != width and not _has_key(row, lookup) and sum(map(lookup.knows, first_words(row.text))) < 2


def _has_key(row: Row, lookup: Lookup) -> bool:
    return any(map(lookup.knows, row.cells[:TOP_COLUMNS]))


def choose_columns(reader: Reader, sheet: Sheet, header: Row | None, rows: list[Row], lookup: Lookup | None) -> Columns:
    """The columns by --columns, or else by the header's names. `rows` are the first rows of data."""
    given = Columns.parse(reader.layout.columns) if reader.layout.columns else None
    if header is None:
        return given or _usual_columns(rows, lookup)
    where = f"{sheet.path}, line {header.number}" if header.number else str(sheet.path)
    named = _match_names(header.cells, rows, lookup)
    width = max(len(header.cells), usual_width((row.cells for row in rows), 3))
    truth = next((place for place, name in enumerate(header.cells) if names_truth(name)), None)
    guessed = Columns(tuple(each[0] for each in named), width, truth) if all(len(each) == 1 for each in named) else None
    if given:
        # One option serves all files of a command, and it may be meant for the others, which have no header.
        if guessed and (
            (lookup and not given.count_triples(rows, lookup) and guessed.count_triples(rows, lookup))
            or (guessed.places == given.places and given.width < width)
        ):
            reader.note(sheet.path, f"followed its header, as --columns {given} does not fit this file")
            return guessed
        if guessed and guessed.places != given.places:
            reader.note(sheet.path, f"followed --columns {given}, though its header suggests {guessed}")
        return given
    if guessed:
        _check_vague_names(where, header, guessed, rows, lookup)
        if guessed.places != Columns().places:
            reader.note(sheet.path, f"took the columns {show(guessed.pick(header))} for head, relation and tail")
        return guessed
    if all(named):
        role, places = next((role, each) for role, each in zip(ROLES, named, strict=True) if len(each) > 1)
        names = " or ".join(quote(header.cells[place]) for place in places[:4])
        problem = f"several columns could be the {role}, {names}; choose with --columns, as in head,-,relation,-,tail"
        raise InvalidArgument(f"{where}: {problem}")
    for place, (role, places) in enumerate(zip(ROLES, named, strict=True)):
        if places and place not in places:
            raise InvalidArgument(
                f"{where}: the {role} may be column {place + 1}, as usual, or column {places[0] + 1},"
                f" which is named {quote(header.cells[places[0]])}; say which with --columns"
            )
    if not header.number and width == 3:
        reader.note(sheet.path, f"took the columns {show(header.cells)} for head, relation and tail")
    return Columns(width=4, truth=3) if (width, truth) == (4, 3) else _usual_columns(rows, lookup)


def _usual_columns(rows: list[Row], lookup: Lookup | None) -> Columns:
    """Head, relation and tail; and further columns too, if the model's labels are in none but the first three."""
    width = usual_width((row.cells for row in rows), 3)
    if not (lookup and lookup.search and 3 < width <= TOP_COLUMNS):
        return Columns()
    if 2 * Columns().count_triples(rows, lookup) <= len(rows):
        return Columns()
    has_more = any(holds_keys(rows, place, lookup, table) for place in range(3, width) for table in (ENTITY, RELATION))
    return Columns() if has_more else Columns(width=width)


def _match_names(names: list[str], rows: list[Row], lookup: Lookup | None) -> list[list[int]]:
    """For each role, the columns that may hold it. Among several, plain names win, and then the model's keys."""
    named = []
    for table, places in zip(TABLES, match_roles(names), strict=True):
        places = [place for place in places if not _VAGUE_NAME.fullmatch(names[place])] or places
        if lookup and len(places) > 1:
            places = [place for place in places if holds_keys(rows, place, lookup, table)] or places
        named.append(places)
    return named


def holds_keys(rows: list[Row], place: int, lookup: Lookup, table: int) -> bool:
    """Whether most of these rows have a key of a table in this column."""
    return 2 * sum(len(row.cells) > place and lookup.knows(row.cells[place], table) for row in rows) > len(rows)


def _check_vague_names(where: str, header: Row, columns: Columns, rows: list[Row], lookup: Lookup | None) -> None:
    """In drug,relation,target,source the last column may be the head, or only say where each fact is from."""
    head, relation, tail = columns.places
    if not (rows and relation < tail < head and _VAGUE_NAME.fullmatch(header.cells[head])):
        return
    numbers = Lookup((1 << 62, 0))  # without a model, any column may hold the heads unless it holds numbers
    for other in range(relation):
        if holds_keys(rows, other, lookup, ENTITY) if lookup else not holds_keys(rows, other, numbers, ENTITY):
            rival = Columns((other, relation, tail), columns.width)
            raise InvalidArgument(
                f"{where}: the head may be the column {quote(header.cells[other])} or {quote(header.cells[head])};"
                f" say which with --columns {rival} or --columns={columns}"
            )
