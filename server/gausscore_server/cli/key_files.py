"""Files of a model's keys (triples, candidates, negatives), which remember the line that each row came from."""

import contextlib
import enum
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from gausscore import Model
from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.delimited import Knows, Sheet
from gausscore_server.cli.files import UTF8, read_text
from gausscore_server.cli.options import panel
from gausscore_server.cli.output import note

ROLES = ("head", "relation", "tail")
_HEADINGS = [
    re.compile(rf"\W*({names})([ _.-]?(id|index|label|name|entity|node|type))?s?\W*", re.IGNORECASE)
    for names in (
        "h|head|s|subj|subject|source|src|from|lhs|(e|entity|node)[ _]?1",
        "r|rel|relation|relationship|p|pred|predicate|property|edge",
        "t|tail|o|obj|object|target|dst|destination|to|rhs|(e|entity|node)[ _]?2",
    )
]


class Delimiter(str, enum.Enum):
    tab = "tab"
    comma = "comma"
    semicolon = "semicolon"
    space = "space"


_option = panel("Text files")


@dataclass(frozen=True)
class Layout:
    """The options that say how text files are written, where their content does not."""

    columns: Annotated[
        str | None, _option("The columns of triple files without a header: head,tail,relation or htr; - skips one.")
    ] = None
    delimiter: Annotated[
        Delimiter | None, _option("Between cells: tab, comma, semicolon or space.", metavar="NAME")
    ] = None
    quotes: Annotated[
        bool | None, _option("Whether double quotes enclose cells, as in CSV.", "--quotes/--no-quotes")
    ] = None
    skip_lines: Annotated[int, _option("Lines of title or header in triple files; never a true triple.", min=0)] = 0
    encoding: Annotated[str, _option("The text encoding, if not UTF-8.", show_default=False)] = UTF8
    ids: Annotated[bool, _option("Keys are integer ids, even if the model has labels.", "--ids")] = False

    def places(self) -> tuple[list[int], int]:
        """The columns of the head, the relation and the tail, and how many columns there are."""
        given = (self.columns or "hrt").lower()
        names = [name.strip() for name in given.split(",")] if "," in given else list(given)
        places = _match_roles(names)
        if [len(each) for each in places] != [1, 1, 1] or len(names) - names.count("-") != 3:
            raise InvalidArgument(
                f"--columns is {quote(given)}; it must name head, relation and tail once each, with - for any other"
            )
        return [each[0] for each in places], len(names)


@dataclass(frozen=True)
class KeyFile:
    """A file's keys, and the line of each row."""

    path: Path
    keys: NDArray[Any]
    lines: NDArray[np.int64]

    def take(self, rows: Any, columns: Any = slice(None)) -> "KeyFile":
        keys = np.asarray(self.keys[rows, columns], self.keys.dtype)
        return KeyFile(self.path, keys, np.asarray(self.lines[rows]))

    def as_ids(self) -> "KeyFile":
        texts = self.keys.ravel().tolist()
        if texts and not ("".join(texts).isdecimal() and max(map(len, texts)) <= 18):
            at = next(i for i, text in enumerate(texts) if not text.isdecimal() or len(text) > 18)
            raise InvalidArgument(
                f"{self.path}, line {self.lines[np.unravel_index(at, self.keys.shape)[0]]}: {quote(texts[at])} is no"
                " integer id, which a key must be with --ids or for a model without labels"
            )
        return replace(self, keys=self.keys.astype(np.int64))


@dataclass(frozen=True)
class KeyReader:
    """Reads files of labels, among which `knows` tells the model's; or, without `knows`, files of ids."""

    layout: Layout
    knows: Knows | None

    @staticmethod
    def for_model(model: Model, layout: Layout, labelled: bool) -> "KeyReader":
        @functools.cache
        def knows(label: str) -> bool:
            for table in ("entities", "relations"):
                with contextlib.suppress(InvalidArgument):
                    model.embeddings(**{table: [label]})  # type: ignore[arg-type]
                    return True
            return False

        return KeyReader(layout, knows if labelled and not layout.ids else None)

    def triples(self, path: Path) -> KeyFile:
        """(n, 3) keys: head, relation, tail."""
        sheet = self._sheet(path, 3)
        start, places, width = self._find_start(sheet, *self.layout.places())
        advice = "see --columns for other columns, --skip-lines for a title, and --delimiter"
        return self.typed(KeyFile(path, *sheet.cells(start, width, places, advice)))

    def _find_start(self, sheet: Sheet, places: list[int], width: int) -> tuple[int, list[int], int]:
        """The last line of the title and header, if any; then `places` and `width`, as a header may change them."""
        passed: list[int] = []  # the lines so far, none of them a triple
        titles = 0  # how many of them, from the first on, cannot be one with a slip in it either
        for number, row in sheet.top(self.layout.skip_lines):
            if len(row) > max(places) and all(self._is_key(row[place]) for place in places):
                break
            if all(named := _match_roles(row)):
                if all(len(each) == 1 for each in named):
                    places, width = [each[0] for each in named], len(row)
                elif not self.layout.columns:
                    raise InvalidArgument(
                        f"{sheet.path}, line {number}: several columns could be the head, the relation or the tail;"
                        " choose with --columns, as in head,-,relation,-,tail"
                    )
                if passed:
                    note(f"{sheet.path}: took line {number} for the header, and what is above it for a title")
                return number, places, width
            if number > self.layout.skip_lines and len(row) >= 3 and sum(map(self._is_key, row[:8])) > 1:
                break
            words = re.findall(r'[^\s,;"]+', sheet.lines[number - 1][:1000])
            is_title = len(row) < 3 and not any(map(self._is_key, row + words[:3]))
            titles += titles == len(passed) and (is_title or number <= self.layout.skip_lines)
            passed.append(number)
        else:  # with no triple in sight, nothing says that the rest is a title
            titles = sum(number <= self.layout.skip_lines for number in passed)
        if titles:
            note(f"{sheet.path}: took the text up to line {passed[titles - 1]} for a title or header")
        return passed[titles - 1] if titles else 0, places, width

    def entities(self, path: Path) -> KeyFile:
        """(n,) keys, one a line."""
        sheet = Sheet.of(path, read_text(path, self.layout.encoding), 1, self._is_key, "tab", self.layout.quotes)
        cells, lines = sheet.cells(0, 1, [0], "the file must have one entity a line")
        return self.typed(_not_empty(KeyFile(path, cells[:, 0], lines)))

    def rows(self, path: Path, width: int | None, advice: str) -> KeyFile:
        """(n, width) cells as text; without `width`, as many a row as most rows have."""
        sheet = self._sheet(path, width or 2)
        width = width or sheet.usual_width()
        return _not_empty(KeyFile(path, *sheet.cells(0, width, range(width), advice)))

    def typed(self, file: KeyFile) -> KeyFile:
        return file if self.knows else file.as_ids()

    def _is_key(self, text: str) -> bool:
        return self.knows(text) if self.knows else text.isdecimal()

    def _sheet(self, path: Path, width: int) -> Sheet:
        delimiter = self.layout.delimiter.value if self.layout.delimiter else None
        return Sheet.of(path, read_text(path, self.layout.encoding), width, self._is_key, delimiter, self.layout.quotes)


def _match_roles(names: list[str]) -> list[list[int]]:
    """For the head, the relation and the tail, the places of the names that could mean it."""
    return [[i for i, name in enumerate(names) if len(name) < 40 and heading.fullmatch(name)] for heading in _HEADINGS]


def _not_empty(file: KeyFile) -> KeyFile:
    if not file.keys.size:
        raise InvalidArgument(f"{file.path} is empty")
    return file


@contextlib.contextmanager
def blame(files: Mapping[str, KeyFile], advice: str = "") -> Iterator[None]:
    """Give an error about one key the file and line in place of its field and index. `advice` is for triples."""
    try:
        yield
    except InvalidArgument as error:
        if error.field is None or error.field not in files:
            raise
        file, index = files[error.field], error.index or ()
        if len(index) != file.keys.ndim:
            raise InvalidArgument(f"{file.path}: {error}") from None
        row, problem = index[0] if index else 0, str(error).partition(" is ")[2]
        is_triple = error.field.startswith(("triples", "known"))
        remedies = [advice] if is_triple and advice and file.keys.dtype == object else []
        if is_triple and row == 0 and index[1] < 2:  # where a header, or another order, first shows
            remedies.append("--skip-lines passes a header, and --columns sets the order")
        raise InvalidArgument(
            f"{file.path}, line {file.lines.ravel()[row]}: the {ROLES[index[1]] if is_triple else 'key'} is {problem}"
            + (f" ({'; '.join(remedies)})" if remedies else "")
        ) from None
