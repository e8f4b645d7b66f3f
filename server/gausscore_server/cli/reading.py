"""How a command reads its input files: the options for them, and the reader that those set up."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from gausscore import Model, ModelInfo
from gausscore.errors import FailedPrecondition
from gausscore_server.cli.options import panel
from gausscore_server.cli.output import note
from gausscore_server.process.arrow import start_arrow

if TYPE_CHECKING:  # PyArrow is slow to import, and most commands read no file
    from gausscore_server.formats.tabular.lookup import Lookup
    from gausscore_server.formats.tabular.reader import Reader


Delimiter = Literal["tab", "comma", "semicolon", "pipe", "space"]
_option = panel("Input files")


@dataclass(frozen=True)
class FileOptions:
    """The options that say how files are written, where their content does not."""

    columns: Annotated[
        str | None,
        _option("The columns of triple files: head,tail,relation or htr; label marks true and false, and - skips one."),
    ] = None
    delimiter: Annotated[
        Delimiter | None, _option("Between cells: tab, comma, semicolon, pipe or space.", metavar="NAME")
    ] = None
    quotes: Annotated[
        bool | None, _option("Whether double quotes enclose cells, as in CSV.", "--quotes/--no-quotes")
    ] = None
    skip_lines: Annotated[int, _option("Lines of title or header to pass; never a triple of the model.", min=0)] = 0
    encoding: Annotated[str, _option("The text encoding, if not UTF-8.", show_default=False)] = "utf-8"
    ids: Annotated[
        bool | None, _option("Whether numbers are ids, even if the model has labels, or labels.", "--ids/--no-ids")
    ] = None


@contextlib.contextmanager
def reading(options: FileOptions, model: "Lookup | None" = None) -> Iterator["Reader"]:
    """A reader whose notes are printed at the end, also when an error follows, as they may explain it."""
    from gausscore_server.formats.tabular.reader import Layout, Reader

    start_arrow()
    reader = Reader(Layout(**asdict(options)), model)
    try:
        yield reader
    finally:
        for text in dict.fromkeys(reader.notes):
            note(text)


def model_lookup(model: Model, info: ModelInfo, labelled: bool | None = None) -> "Lookup":
    """Look-ups in a model on a server. Files hold labels if it is `labelled`; by default, if all its tables are."""
    from gausscore_server.formats.tabular.lookup import Lookup

    start_arrow()

    def search(labels: Any) -> tuple[Any, Any]:
        found = model.look_up(labels)
        return found.entities, found.relations

    def suggest(label: str, table: int) -> list[str]:
        found = model.look_up([label], suggest=True)
        return (found.near_entities, found.near_relations)[table]

    if labelled is None:
        labelled = info.has_entity_labels and (info.has_relation_labels or not info.relations)
    return Lookup((info.entities, info.relations), search if labelled else None, suggest)


def check_labels_kept(lookup: "Lookup", info: ModelInfo, versions: set[str]) -> None:
    """Refuse answers from later `versions` in which the ids that were looked up mean other entities.

    Pinning the version would be simpler, but then nothing could be evaluated on a model that is updated all the time.
    """
    if versions - {info.version} and not lookup.is_unchanged():
        raise FailedPrecondition("the model was replaced while the files were read; run the command again")
