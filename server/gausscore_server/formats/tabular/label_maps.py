"""A file that names a table's rows: one label a line, or labels beside their ids and perhaps other columns."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular.binary import ArraySheet
from gausscore_server.formats.tabular.delimited import DelimitedSheet, top_lines
from gausscore_server.formats.tabular.dialects import DELIMITERS, Dialect
from gausscore_server.formats.tabular.headers import COMMENT
from gausscore_server.formats.tabular.reader import Reader
from gausscore_server.formats.tabular.sheet import TOP_COLUMNS, Cells, Integers, as_mask, parse_ids, usual_width
from gausscore_server.formats.tabular.source import Block

_LABEL = r"(entity|entities|relation|item|node|label|name)s?"
_ID = r"(id|idx|index)s?"
_LABEL_NAME = re.compile(rf"\W*{_LABEL}([\W_]*{_LABEL})?\W*", re.IGNORECASE)
_ID_NAME = re.compile(rf"\W*({_LABEL}[\W_]*)?{_ID}\W*", re.IGNORECASE)
_NUMBERED = r"^(\d+[ ,;|].+|.+[ ,;|]\d+)$"
_NUMBERED_ROW = re.compile(r"\d+[\t,;|].*\w.*|[^\t,;|]+[\t,;|]\d+")
_MOST_TITLE_LINES = 10


def read_labels(reader: Reader, path: Path, count: int) -> list[str]:
    """The `count` labels of a file, in the order of their ids. A wrong count would shift them, so it is an error."""
    content = reader.load(path)
    if isinstance(content, ArraySheet):
        raise InvalidArgument(f"{path} holds numbers; labels are text, so save them as lines of text or as Parquet")
    if isinstance(content, list):
        cells, names = _read_text(reader, path, content, count)
    else:
        names = content.names or []
        width = len(names) or usual_width(row.cells for row in content.top)
        cells = content.cells(0, width, range(width), "", required=0)
        _check_count(path, len(cells), count)
    column, order = _choose_columns(reader, cells, names) if cells.codes.shape[1] > 1 else (0, np.arange(count))
    labels = cells.column(column)
    if (is_empty := as_mask(pc.equal(labels, ""))).any():
        raise cells.error(int(is_empty.argmax()), "the label is empty")
    _, firsts, which = np.unique(cells.codes[:, column], return_index=True, return_inverse=True)
    if len(firsts) < count:
        row = int((firsts[which] != np.arange(count)).argmax())
        earlier = f"{cells.unit} {cells.lines[firsts[which[row]]]}"
        raise cells.error(row, f"{quote(cells.text(row, column))} is also on {earlier}; labels must differ")
    texts: list[str] = labels.take(order).to_pylist()
    return texts


def _check_count(path: Path, found: int, count: int, advice: str = "") -> None:
    if found != count:
        problem = f"{path} has {counted(found, 'label')} for {counted(count, 'id')}; it needs one a line for each"
        raise InvalidArgument(f"{problem} ({advice})" if advice else problem)


def _read_text(reader: Reader, path: Path, blocks: list[Block], count: int) -> tuple[Cells, list[str]]:
    """The `count` rows of a text file, and the names in its header, if it has one."""
    is_csv = ".csv" in map(str.lower, path.suffixes)
    every = pa.concat_arrays([pa.array([], pa.string()), *(block.lines for block in blocks)])
    is_filled = as_mask(pc.match_substring_regex(every, r"[^ \t,;]" if is_csv else r"[^ \t]"))
    numbers = np.flatnonzero(is_filled) + 1
    if len(numbers) < count:
        blanks = np.flatnonzero(~is_filled[: numbers.max(initial=0)])
        _check_count(path, len(numbers), count, f"line {blanks[0] + 1} is blank" if len(blanks) else "")
    above, numbers = numbers[: len(numbers) - count], numbers[len(numbers) - count :]
    titles = every.take(above[: _MOST_TITLE_LINES + 1] - 1).to_pylist()
    lines, start = every.take(numbers - 1), int(above.max(initial=0))
    has_count = len(titles) == 1 and titles[0].strip() == str(count)
    header = titles[-1] if titles and not has_count and not COMMENT.match(titles[-1]) else ""

    split = _split_columns(path, blocks, lines, start, header, is_csv, has_count) if len(above) == len(titles) else None
    # Without ids to go by, the header must be the only line that looks like one, or the first label could be it.
    is_header = [_is_heading(line) for line in titles if not COMMENT.match(line)]
    is_settled = split and split[2] and not any(map(_NUMBERED_ROW.fullmatch, titles))
    if not (has_count or is_settled or is_header in ([], [False] * (len(is_header) - 1) + [True])):
        _check_count(path, len(above) + count, count, "remove any title")
    if len(above) > len(titles):
        _check_count(path, len(above) + count, count)
    if has_count:
        reader.note(path, "took its first line for the number of labels")
    elif titles:
        reader.note(path, f"took the text up to line {start}, {quote(titles[-1])}, for a title or header")
    if split:
        return split[0], split[1]
    labels = _whole_lines(path, lines, numbers, is_csv)
    _note_doubts(reader, path, labels, bool(header))
    return Cells.encode(path, [labels], 1, [numbers]), []


def _is_heading(line: str) -> bool:
    names = re.split(r"[\t,;|]", line[:1000])
    return any(_LABEL_NAME.fullmatch(name) or _ID_NAME.fullmatch(name) for name in names if len(name) < 40)


def _split_columns(
    path: Path, blocks: list[Block], lines: pa.Array, start: int, header: str, is_csv: bool, has_count: bool
) -> tuple[Cells, list[str], bool] | None:
    """The cells, the header's names and whether a column has the ids; or None if each line is one label."""
    sample = list(top_lines([Block(1, lines, True)]).values())
    # "Route 0" and "Route 1" are labels, so spaces separate columns only in OpenKE's files.
    for delimiter in (name for name in DELIMITERS if name != "space" or (has_count and "2id" in path.name)):
        if not any(DELIMITERS[delimiter] in line for line in sample):
            continue
        # Bare tab-separated maps, as OpenKE and DGL-KE write them, have no quoting, unless even their ids are quoted.
        has_quoted_ids = bool(re.search(r'(^|\t)"\d+"(\t|$)', sample[0]))
        dialect = Dialect(delimiter, quotes=is_csv or delimiter != "tab" or bool(header) or has_quoted_ids)
        rows = dialect.read(sample)
        if None in rows and not is_csv:
            rows = (dialect := Dialect(delimiter, quotes=False)).read(sample)
        names = [name.strip() for name in (dialect.read([header])[0] or ())]
        width = max(usual_width(filter(None, rows)), len(names))
        if width < 2 or (len(names) < 2 and 2 * sum(len(row or ()) > 1 for row in rows) <= len(rows)):
            continue
        has_ids = _has_ids(dialect.split(lines), width)
        if has_ids or len(names) > 1 or delimiter == "tab" or (is_csv and all(len(row or ()) > 1 for row in rows)):
            advice = "put quotes around a label that has the delimiter in it"
            cells = DelimitedSheet(path, blocks, dialect, {}).cells(start, width, range(width), advice, required=0)
            if len(cells) < len(lines):
                _check_count(path, len(cells), len(lines))
            return cells.rewrite(pc.ascii_trim(cells.texts, " \t")), names, has_ids
    return None


def _has_ids(rows: pa.ListArray, width: int) -> bool:
    """Whether some column numbers the rows. Numbers from 1 count too, so that they are refused and not read as text."""
    offsets, cells = rows.offsets.to_numpy(), rows.values.fill_null("")
    columns = (
        cells.take(np.minimum(offsets[:-1] + place, offsets[1:] - 1)) for place in range(min(width, TOP_COLUMNS))
    )
    numbers = (parse_ids(pc.ascii_trim(column, " \t")) for column in columns)
    return any(_order_of(ids - first) is not None for ids in numbers for first in ((0, 1) if len(ids) > 2 else (0,)))


def _order_of(ids: Integers) -> Integers | None:
    """The row that has each id, if these are the ids from 0, each once."""
    if ids.min(initial=0) < 0 or ids.max(initial=-1) != len(ids) - 1:
        return None
    order = np.full(len(ids), -1)
    order[ids] = np.arange(len(ids))
    return order if order.min(initial=0) >= 0 else None


def _choose_columns(reader: Reader, cells: Cells, names: list[str]) -> tuple[int, Integers]:
    """Which of several columns holds the labels, and the row of each id."""
    path, (count, width) = cells.path, cells.codes.shape
    titles = [quote(names[i]) if names[i : i + 1] not in ([], [""]) else f"column {i + 1}" for i in range(width)]

    def named(places: list[int], pattern: re.Pattern[str]) -> list[int]:
        return [i for i in places if i < len(names) and len(names[i]) < 40 and pattern.fullmatch(names[i])]

    orders = {i: order for i, ids in enumerate(cells.numbers().T) if (order := _order_of(ids)) is not None}
    ids = named(list(orders), _ID_NAME) or list(orders)
    if any(not np.array_equal(orders[i], orders[ids[0]]) for i in ids):
        both = f"{titles[ids[0]]} or {titles[ids[-1]]}"
        raise InvalidArgument(f"{path}: either column could hold the ids, {both}; add a header of id and label")
    rest = [i for i in range(width) if i not in ids] or [1]
    if not ids and (named(rest, _ID_NAME) or not named(rest, _LABEL_NAME)):
        raise cells.error(
            0,
            f"this is not one label, and none of its {width} columns holds the ids 0 to {count - 1}, each once;"
            " put quotes around labels that have a comma or a semicolon",
        )
    choices = named(rest, _LABEL_NAME) or [i for i in rest if i not in orders] or rest
    distinct = [i for i in choices if len(np.unique(cells.codes[:, i])) == count] or choices[:1]
    column, *rivals = named(distinct, re.compile("label", re.IGNORECASE)) or distinct
    if rivals:
        both = f"{titles[column]} or {titles[rivals[0]]}"
        raise InvalidArgument(f"{path}: the labels may be in {both}; add a header that calls one of them label")
    if ignored := [titles[i] for i in rest if i != column]:
        reader.note(path, f"took {titles[column]} for the labels, and ignored {', '.join(ignored[:8])}")
    return column, orders[ids[0]] if ids else np.arange(count)


def _whole_lines(path: Path, lines: pa.Array, numbers: Integers, is_csv: bool) -> pa.Array:
    """A line is its label. Only in a .csv file do quotes enclose it."""
    labels = pc.ascii_trim(lines, " \t")
    is_wrong = as_mask(pc.match_substring(labels, "\t"))
    if is_csv:
        labels = Dialect("tab", quotes=True).split(pc.ascii_rtrim(labels, " \t,;"))
        labels = pc.list_element(labels, 0)
        is_wrong = is_wrong | as_mask(labels.is_null())
    if is_wrong.any():
        at = int(is_wrong.argmax())
        problem = "is not one label; another column must hold each id, from 0"
        raise InvalidArgument(f"{path}, line {numbers[at]}: {quote(lines[at].as_py())} {problem}")
    return labels


def _note_doubts(reader: Reader, path: Path, labels: pa.Array, has_header: bool) -> None:
    """Say so where whole lines were taken for labels, and may have been meant otherwise."""
    first = labels[0].as_py() if len(labels) else ""
    if not has_header and _is_heading(first):
        reader.note(path, f"took {quote(first)} for the first label, as the count leaves no line for a header")
    if pc.all(pc.match_substring_regex(labels, '^".*"$')).as_py():
        reader.note(path, "kept the quotes around the labels; they are removed from a file whose name ends in .csv")
    elif len(labels) > 1 and pc.all(pc.match_substring_regex(labels, _NUMBERED)).as_py():
        reader.note(path, f"took whole lines, such as {quote(first)}, for labels, as no column holds the ids from 0")
