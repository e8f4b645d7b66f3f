"""A KG2E model from the folder that PyKEEN's `save_to_directory` writes."""

import contextlib
import csv
import gzip
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from gausscore import _kg2e
from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.checkpoint import Checkpoint, Stub
from gausscore_server.formats.tables import ZIP_ERRORS
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.file import Sliceable, save_model
from gausscore_server.models.model import Catalogue, Settings

MODEL = "trained_model.pkl"
TRIPLES = "training_triples/numeric_triples.tsv.gz"
LABELS = ("training_triples/entity_to_id.tsv.gz", "training_triples/relation_to_id.tsv.gz")
_MALFORMED = (pickle.UnpicklingError, AttributeError, LookupError, OverflowError, TypeError, ValueError)


def import_pykeen(folder: Path, out: Path) -> Catalogue:
    """Write the model file `out`, with the labels, and the training triples as its known ones."""
    for name in (MODEL, TRIPLES):
        if not (folder / name).is_file():
            raise InvalidArgument(f"{folder} has no {name}; name the folder that PyKEEN's save_to_directory wrote")
    try:
        with zipfile.ZipFile(folder / MODEL) as archive:
            settings, tensors = _read_model(archive, folder / MODEL)
            # A triples factory made from ids alone saves neither file.
            labelled = any((folder / name).exists() for name in LABELS)
            entities, relations = (_read_labels(folder / name) if labelled else None for name in LABELS)
            return save_model(out, settings, tensors, entities, relations, _read_triples(folder / TRIPLES))
    except ZIP_ERRORS as error:
        raise InvalidArgument(f"{folder / MODEL} is not a whole file from torch.save ({error})") from None


def _read_model(archive: zipfile.ZipFile, path: Path) -> tuple[Settings, dict[str, Sliceable]]:
    try:
        checkpoint = Checkpoint(archive)
        model, tensors = checkpoint.root, {}
        settings = _read_settings(model)
        for noun in ("entity", "relation"):
            for place, part in enumerate(("mean", "variance")):
                table = model.member(f"{noun}_representations").member(str(place))
                if _pykeen_class(table) != "Embedding" or table.member("normalizer") is not None:
                    raise InvalidArgument(
                        f"its {noun} {part}s are computed, not stored in a plain Embedding;"
                        " save their values, and use `gausscore import tables`"
                    )
                tensors[f"{noun}_{part}"] = checkpoint.tensor(table.member("_embeddings").member("weight"))
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot import {path}: {error}") from None
    except _MALFORMED as error:
        raise InvalidArgument(f"{path} is not a model as PyKEEN 1.11 saves one ({str(error)[:200]})") from None
    return settings, tensors


def _read_settings(model: object) -> Settings:
    if not (isinstance(model, Stub) and _pykeen_class(model)):
        kind = f"{model.module}.{model.name}" if isinstance(model, Stub) else type(model).__name__
        raise InvalidArgument(
            f"it holds a {quote(kind)}, not one of PyKEEN's own models; `gausscore import tables` takes bare tables"
        )
    interaction = model.member("interaction")
    if _pykeen_class(interaction) != "KG2EInteraction":
        raise InvalidArgument(f"it holds a {quote(model.name)} model; only KG2E has Gaussian embeddings")
    similarity = interaction.member("similarity")
    scoring = _kg2e.settings(
        _pykeen_class(similarity) or f"{similarity.module}.{similarity.name}", similarity.state["exact"]
    )
    return Settings(**scoring, inverse_relations=bool(model.state["use_inverse_triples"]))


def _pykeen_class(value: object) -> str | None:
    """The name of a value's class, if PyKEEN defines it. Any other class may score in a way of its own."""
    return value.name if isinstance(value, Stub) and value.module.startswith("pykeen.") else None


@contextlib.contextmanager
def _open_table(path: Path, *columns: str) -> Iterator[TextIO]:
    """One of the tab-separated files, past its header."""
    try:
        with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
            if tuple(file.readline(200).split()) != columns:
                raise ValueError(f"its columns are not {', '.join(columns)}")
            yield file
    except (OSError, ValueError, csv.Error, *ZIP_ERRORS) as error:
        raise InvalidArgument(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _read_labels(path: Path) -> list[str]:
    with _open_table(path, "id", "label") as file:
        rows = sorted((int(number), label) for number, label in csv.reader(file, delimiter="\t"))
        if any(number != place for place, (number, _) in enumerate(rows)):
            raise ValueError(f"its ids are not 0 to {len(rows) - 1}, each once")
    return [label for _, label in rows]


def _read_triples(path: Path) -> Ints:
    with _open_table(path, "head", "relation", "tail") as file:
        return np.loadtxt(file, np.int64, delimiter="\t", ndmin=2)
