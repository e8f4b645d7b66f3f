"""A file that names a table's rows: one label a line, or labels beside their ids."""

import re
from pathlib import Path

from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.delimited import DELIMITERS, Dialect
from gausscore_server.cli.files import read_text
from gausscore_server.cli.output import counted, note

_WORD = r"(entity|entities|relation|item|node|label|name|id|index)s?"
_HEADER = re.compile(rf'[\s",;#]*{_WORD}([\s",;_-]+{_WORD}){{0,3}}[\s",;]*', re.IGNORECASE)
_NUMBERED = re.compile(r"\d+[ ,;].+|.+[ ,;]\d+")
_Line = tuple[int, str]


def read_labels(path: Path, count: int, encoding: str) -> list[str]:
    """The `count` labels of a file, in the order of their ids. A wrong count shifts them all, so it is an error."""
    every = read_text(path, encoding).rstrip("\n").split("\n")
    spreadsheet = ".csv" in map(str.lower, path.suffixes)
    lines = [(number, line) for number, line in enumerate(every, 1) if line.strip(" \t,;" if spreadsheet else " \t")]
    header, surplus = "", len(lines) - count
    # The header must be the only line that looks like one, or the first label could be taken for it.
    if 0 < surplus <= 10 and [i for i in range(surplus) if _HEADER.fullmatch(lines[i][1])] == [surplus - 1]:
        (number, header), lines = lines[surplus - 1], lines[surplus:]
        note(f"{path}: took line {number}, {quote(header)}, for a header")
    elif surplus == 1 and lines[0][1].strip() == str(count):
        lines = lines[1:]
        note(f"{path}: took its first line for the number of labels")
    elif surplus:
        problem = f"{path} has {counted(len(lines), 'label')} for {counted(count, 'id')}; it needs one a line for each"
        if surplus > 0:
            raise InvalidArgument(f"{problem} (remove any title, and all columns but id and label)")
        blank = next((number for number, line in enumerate(every, 1) if lines and not line.strip()), None)
        raise InvalidArgument(f"{problem} (line {blank} is blank)" if blank else problem)
    labelled = _by_id(path, lines, header, spreadsheet)
    if labelled is None:
        labelled = [(number, _label(path, number, line, spreadsheet)) for number, line in lines]
        _note_doubts(path, [label for _, label in labelled], header)
    _check_distinct(path, labelled)
    return [label for _, label in labelled]


def _note_doubts(path: Path, labels: list[str], header: str) -> None:
    """Say so where whole lines were taken for labels, and may have been meant otherwise."""
    if not header and _HEADER.fullmatch(labels[0]):
        note(f"{path}: took {quote(labels[0])} for the first label, as the count leaves no line for a header")
    if all(label[0] == label[-1] == '"' for label in labels if label):
        note(f"{path}: kept the quotes around the labels; they are removed from a file whose name ends in .csv")
    elif len(labels) > 1 and all(_NUMBERED.fullmatch(label) for label in labels):
        note(f"{path}: took whole lines, such as {quote(labels[0])}, for labels; a tab would set a column of ids apart")


def _label(path: Path, number: int, line: str, spreadsheet: bool) -> str:
    """A line is its label. Only in a .csv file do quotes enclose it."""
    if spreadsheet and line.startswith('"'):
        cells = Dialect("comma", quotes=True, trims=False).split(line.rstrip(" \t;"))
    else:
        cells = line.strip(" \t").rstrip(",;" if spreadsheet else "").split("\t")
    if not cells or len(cells) > 1:
        raise InvalidArgument(
            f"{path}, line {number}: {quote(line)} is not one label; another column must hold each id, from 0"
        )
    return cells[0]


def _by_id(path: Path, lines: list[_Line], header: str, spreadsheet: bool) -> list[_Line] | None:
    """The labels in order, if each line has two cells, and one column numbers the lines from 0."""
    # "Route 0", "Route 1", … are labels, so spaces never separate columns here.
    for delimiter in ("tab", "comma", "semicolon"):
        mark = DELIMITERS[delimiter]
        dialect = Dialect(delimiter, quotes=spreadsheet or delimiter != "tab" or bool(header), trims=True)
        names = [name.lower() for name in dialect.split(header) or ()]
        if len(names or dialect.split(lines[0][1]) or ()) < 2:
            continue
        rows = [dialect.split(line) or [] if '"' in line else dialect.tidy(line.split(mark)) for _, line in lines]
        if odd := next((number for (number, _), row in zip(lines, rows, strict=True) if len(row) != 2), None):
            if names or (spreadsheet and min(map(len, rows)) > 1):
                raise InvalidArgument(f"{path}, line {odd}: with several columns, a row must be an id and a label")
            continue
        wanted = set(map(str, range(len(rows))))
        ids = [column for column in (0, 1) if {row[column] for row in rows} == wanted]
        if len(ids) == 2 and any(first != second for first, second in rows):
            ids = [column for column in ids if names[column : column + 1] == ["id"]]
            if not ids:
                raise InvalidArgument(f"{path}: either column could hold the ids; add a header of id and label")
        if ids:
            order = sorted(range(len(rows)), key=lambda i: int(rows[i][ids[0]]))
            return [(lines[i][0], rows[i][1 - ids[0]]) for i in order]
        if spreadsheet or names:
            raise InvalidArgument(
                f"{path} has two columns, and neither holds the ids 0 to {len(rows) - 1}, each once;"
                " put quotes around labels that have a comma or a semicolon"
            )
    return None


def _check_distinct(path: Path, labelled: list[_Line]) -> None:
    if len({label for _, label in labelled}) == len(labelled):
        return
    first: dict[str, int] = {}
    for number, label in labelled:
        if first.setdefault(label, number) != number:
            raise InvalidArgument(
                f"{path}, line {number}: {quote(label)} is also on line {first[label]}; labels must differ"
            )
