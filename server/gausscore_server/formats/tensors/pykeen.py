"""A KG2E model from the files that PyKEEN's `save_to_directory` or `save_model` writes."""

import contextlib
import gzip
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from gausscore import _kg2e
from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.tensors.checkpoint import MALFORMED, ZIP_ERRORS, Checkpoint, Stub
from gausscore_server.formats.tensors.files import FileError, FileTensor, naming_file
from gausscore_server.formats.tensors.pykeen_representations import Representations, class_name, pykeen_class
from gausscore_server.formats.tensors.strided import LazyTensor
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.file import save_model
from gausscore_server.models.known import NO_TRIPLES
from gausscore_server.models.model import Catalogue, Settings
from gausscore_server.models.tensor_file import Sliceable
from gausscore_server.ops.gaussians import Array

_TRIPLES = "numeric_triples.tsv.gz"
_NOUNS = ("entity", "relation")


def import_pykeen(path: Path, training: Path | None, out: Path, note: Callable[[str], None]) -> Catalogue:
    """Write the model file `out` from a pickled model, with the labels and triples in the folder `training`."""
    with path.open("rb") as file:
        with naming_file(path):
            settings, tensors = _read_model(Checkpoint(file), path)
        rows = [tensors[f"{noun}_mean"].shape[0] for noun in _NOUNS]
        counts = rows[0], rows[1] // settings.rows_per_relation
        labels: list[list[str] | None] = [None, None]
        if training and any(training.glob("*_to_id.tsv.gz")):  # a triples factory made from ids alone saves neither
            paths = [training / f"{noun}_to_id.tsv.gz" for noun in _NOUNS]
            labels = [_read_labels(each, count, note) for each, count in zip(paths, counts, strict=True)]
        known = _read_triples(training / _TRIPLES, counts) if training else NO_TRIPLES
        try:
            return save_model(out, settings, tensors, labels[0], labels[1], known)
        except FileError:
            raise
        except InvalidArgument as error:
            raise FileError(f"cannot import {path}: {error}") from None


def _read_model(checkpoint: Checkpoint, path: Path) -> tuple[Settings, dict[str, Sliceable]]:
    tensors: dict[str, Sliceable] = {}
    try:
        settings = _read_settings(checkpoint.root)
        for noun in _NOUNS:
            mean, variance = (FileTensor.of(path, noun, values) for values in _read_table(checkpoint, noun))
            if mean.shape != variance.shape or len(mean.shape) != 2:
                raise InvalidArgument(f"its {noun} means have shape {mean.shape}, and its variances {variance.shape}")
            tensors |= {f"{noun}_mean": mean, f"{noun}_variance": _floored(variance, noun, settings.similarity)}
    except InvalidArgument:
        raise
    except MALFORMED as error:
        raise InvalidArgument(f"it is not a model as PyKEEN 1.11 saves one ({str(error)[:200]})") from None
    return settings, tensors


def _read_table(checkpoint: Checkpoint, noun: str) -> Iterator[Sliceable]:
    """The means and then the variances of the entities or of the relations."""
    representations = checkpoint.root.member(f"{noun}_representations").children().values()
    for part, representation in zip(("means", "variances"), representations, strict=True):
        try:
            yield Representations(checkpoint).values(representation)
        except InvalidArgument as error:
            raise InvalidArgument(
                f"its {noun} {part} are computed by {error}; save their values, and use `gausscore import tables`"
            ) from None


def _read_settings(model: object) -> Settings:
    if not (isinstance(model, Stub) and pykeen_class(model)):
        raise InvalidArgument(
            f"it holds a {quote(class_name(model))}, not one of PyKEEN's own models;"
            " `gausscore import tables` takes a state_dict or bare tables"
        )
    interaction = model.member("interaction")
    if pykeen_class(interaction) != "KG2EInteraction":
        raise InvalidArgument(f"it holds a {quote(model.name)} model; only KG2E has Gaussian embeddings")
    similarity = interaction.member("similarity")
    scoring = _kg2e.settings(pykeen_class(similarity) or class_name(similarity), similarity.state["exact"])
    return Settings(**scoring, inverse_relations=bool(model.state["use_inverse_triples"]))


def _floored(variances: Sliceable, noun: str, similarity: str) -> LazyTensor:
    """Variances raised to the floor that PyKEEN applies as it scores, which a model trained with c_min=0 relies on.

    PyKEEN raises each sum of variances to the machine epsilon, so each variance in the sum gets an equal share of it.
    A negative variance that is added to others has no such equivalent, and is left to be refused.
    """
    dtype, summed = variances.dtype, 3 if similarity != "kl" else 2 if noun == "entity" else 1
    epsilon = np.nextafter(np.ones((), dtype), np.full((), 2, dtype)).item() - 1
    floor = np.array(epsilon / summed, dtype)

    def read(rows: slice) -> Array:
        values = variances[rows]
        with np.errstate(invalid="ignore"):
            return np.where((values < floor) & ((values >= 0) | (summed == 1)), floor, values)

    return LazyTensor(dtype, variances.shape, read)


@contextlib.contextmanager
def _open_table(path: Path, *columns: str) -> Iterator[tuple[TextIO, str]]:
    """One of the tab-separated files, past its header, and the line ending of the system that wrote it."""
    try:
        with gzip.open(path, "rt", encoding="utf-8", newline="\n") as file:
            header = file.readline(200)
            if tuple(header.split()) != columns:
                raise ValueError(f"its columns are not {', '.join(columns)}")
            yield file, "\r\n" if header.endswith("\r\n") else "\n"
    except (OSError, ValueError, *ZIP_ERRORS) as error:
        raise InvalidArgument(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _read_labels(path: Path, count: int, note: Callable[[str], None]) -> list[str]:
    """A label for each of `count` ids. PyKEEN ranks the ids that have none too, so they get made-up labels."""
    labels: dict[int, str] = {}
    with _open_table(path, "id", "label") as (file, line_end):
        for number, label in _split_labels(file.read(), line_end):
            if number >= count or number in labels:
                raise ValueError(f"it has the id {number} twice, or beyond the model's {count:,} ids")
            labels[number] = label
        if len(taken := set(labels.values())) < len(labels):
            raise ValueError("two of its ids have the same label")
    for number in (unlabelled := [number for number in range(count) if number not in labels]):
        labels[number] = f"<unlabelled {number}>"
        while labels[number] in taken:
            labels[number] += "'"
    if unlabelled:
        note(
            f"{path} has no label for {len(unlabelled):,} of {count:,} ids; they stay candidates, as in PyKEEN,"
            f" under labels such as {quote(labels[unlabelled[0]])}"
        )
    return [labels[number] for number in range(count)]


def _split_labels(text: str, line_end: str) -> Iterator[tuple[int, str]]:
    """Rows of an id and a label, as pandas writes them.

    pandas may leave a carriage return in a label unquoted, and CSV readers would end the row there.
    """
    row = re.compile(rf'(\d{{1,18}})\t(?:"([^"]*(?:""[^"]*)*)"|([^"\t\n]*)){line_end}')
    start = 0
    while start < len(text):
        if not (match := row.match(text, start)):
            line = text.count("\n", 0, start) + 2
            raise ValueError(f"line {line} is not an id and a label")
        yield int(match[1]), match[3] if match[2] is None else match[2].replace('""', '"')
        start = match.end()


def _read_triples(path: Path, counts: tuple[int, int]) -> Ints:
    with _open_table(path, "head", "relation", "tail") as (file, _), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns of a file without rows
        triples = np.loadtxt(file, np.int64, delimiter="\t", ndmin=2, usecols=(0, 1, 2))
        if len(wrong := np.flatnonzero(((triples < 0) | (triples >= (*counts, counts[0]))).any(axis=1))):
            raise ValueError(f"line {wrong[0] + 2} has an id that the model lacks; are the files from one run?")
    return triples
