"""The model file: tables, labels, known triples, tags and settings in one .safetensors file (docs/model-file.md)."""

import contextlib
import errno
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from gausscore.errors import Error, FailedPrecondition, InvalidArgument, ResourceExhausted
from gausscore_server.kernels.interface import MEAN, VARIANCE, Ints
from gausscore_server.models import id_sets
from gausscore_server.models.building import Builder, Column, label_bytes
from gausscore_server.models.known import NO_TRIPLES
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Catalogue, Model, Settings
from gausscore_server.models.pages import PageStats
from gausscore_server.models.tags import TagKeys, Tags, tag_bytes
from gausscore_server.models.tensor_file import Sliceable, StoredTensor, TensorWriter, read_header
from gausscore_server.models.triple_keys import TRIPLE_BYTES, TripleKeys
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps, complete

_FORMATS = ("1", "2")
SUFFIX = ".safetensors"
TENSORS = {
    ("entities", MEAN): "entity_mean",
    ("entities", VARIANCE): "entity_variance",
    ("relations", MEAN): "relation_mean",
    ("relations", VARIANCE): "relation_variance",
}


@runtime_checkable
class ReadsFiles(Protocol):
    """A table that reads its rows from a model file by itself, so that they need not pass through this process."""

    def read(self, path: Path, settings: Settings, column: Column, stats: PageStats) -> None:
        """Do for a whole column of a model file what `Builder.add` does for a block."""


class ModelWriter(TensorWriter):
    def add(self, column: Column, rows: Array) -> None:
        self.append(TENSORS[column.table, column.part], rows)

    def finish(self, catalogue: Catalogue) -> Steps[None]:
        """Write the labels, the known triples, the tags and the settings, and sync the file."""
        for vocabulary in (catalogue.entities, catalogue.relations):
            if vocabulary.labels:
                self._add_texts(f"{vocabulary.noun}_label", vocabulary.labels)
        for triples in catalogue.known.blocks():
            yield
            self.append("known", triples.astype(np.int32))
        for ids in id_sets.id_blocks(catalogue.entities.removed):
            self.append("removed", ids.astype(np.int32))
        if catalogue.tags:
            yield from self._add_tags(catalogue.tags)
        settings = catalogue.settings
        flags = {name: str(bool(getattr(settings, name))).lower() for name in ("exact", "inverse_relations")}
        scoring = {"similarity": settings.similarity, "scale": repr(float(settings.scale)), **flags}
        self.seal({"gausscore_format": str(catalogue.format), "version": catalogue.version, **scoring})

    def _add_texts(self, prefix: str, texts: Labels) -> None:
        for offsets in texts.offset_blocks():
            self.append(f"{prefix}_offsets", offsets)
        for data in texts.byte_blocks():
            self.append(f"{prefix}_bytes", data)

    def _add_tags(self, tags: Tags) -> Steps[None]:
        names = sorted(tags)
        self._add_texts("tag_name", Labels.of(names, "tags"))
        self.append("tag_offsets", np.cumsum([0, *(len(tags[name]) for name in names)], dtype=np.int64))
        self.append("tag_members", np.empty(0, np.int32))
        for ids in tags.member_blocks(names):
            yield
            self.append("tag_members", ids.astype(np.int32))


@contextlib.contextmanager
def disk_errors(action: str) -> Iterator[None]:
    """Turn a full, read-only or otherwise failing disk into an error that says so."""
    try:
        yield
    except Error:  # DeadlineExceeded is a TimeoutError, and so an OSError
        raise
    except OSError as error:
        kind = ResourceExhausted if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else FailedPrecondition
        raise kind(f"cannot {action}: {error.strerror or error}") from None


def columns_of(tensors: Mapping[str, Sliceable]) -> list[Column]:
    """The columns of a model among tensors with a model file's names."""
    tables = ["entities", *(["relations"] if {"relation_mean", "relation_variance"} & tensors.keys() else [])]
    wanted = {key: name for key, name in TENSORS.items() if key[0] in tables}
    if missing := [name for name in wanted.values() if name not in tensors]:
        found = ", ".join(repr(name[:60]) for name in list(tensors)[:8]) or "none"
        raise InvalidArgument(f"there is no tensor of numbers named {' or '.join(missing)}; the tensors are {found}")
    return [
        Column(table, "mean" if part == MEAN else "variance", tensors[name].dtype, tensors[name].shape)
        for (table, part), name in wanted.items()
    ]


def _feed(builder: Builder, column: Column, tensors: Mapping[str, Sliceable]) -> Iterator[Array]:
    tensor = tensors[TENSORS[column.table, column.part]]
    for rows in builder.blocks(column):
        yield builder.add(column, rows, tensor[rows.start : rows.stop])


def save_model(
    path: Path,
    settings: Settings,
    tensors: Mapping[str, Sliceable],
    entity_labels: Sequence[str] | None = None,
    relation_labels: Sequence[str] | None = None,
    known: Array = NO_TRIPLES,
    tags: Sequence[TagKeys] = (),
) -> Catalogue:
    """Check a model and write its file. `tensors` has the names in TENSORS, and `known` is (n, 3) keys."""
    builder = Builder(settings, columns_of(tensors))
    labels = [
        None if texts is None else Labels.of(texts, field)
        for field, texts in (("entity_labels", entity_labels), ("relation_labels", relation_labels))
    ]
    with disk_errors(f"write {path}"), contextlib.closing(ModelWriter(path)) as writer:
        for column in builder.columns:
            for rows in _feed(builder, column, tensors):
                writer.add(column, rows)
        catalogue = complete(builder.finish(labels[0], labels[1], [TripleKeys("known", known)], tags))
        complete(writer.finish(catalogue))
        writer.publish()
    return catalogue


def load_model(path: Path, allocate: Callable[[Builder], object]) -> Steps[Model]:
    """Read and check a model file. `allocate` gives the builder its tables, or refuses their size."""
    try:
        with disk_errors("read it"), path.open("rb") as file:
            metadata, tensors = read_header(file)
            if metadata.get("gausscore_format") == "1":  # other programs may have added tensors of their own to it
                tensors = {name: each for name, each in tensors.items() if not name.startswith(("removed", "tag_"))}
            settings, columns = _read_settings(metadata), columns_of(tensors)
            known = TripleKeys("known", tensors.get("known", NO_TRIPLES))
            builder = Builder(settings, columns, TRIPLE_BYTES * known.rows + _label_and_tag_bytes(tensors))
            allocate(builder)
            if "removed" in tensors:
                builder.remove(tensors["removed"][:])
            for column in builder.columns:
                if isinstance(table := builder.tables.get(column.table), ReadsFiles):
                    table.read(path, builder.settings, column, builder.page_stats[column.table])
                else:
                    for _ in _feed(builder, column, tensors):
                        yield
            labels = _read_texts(tensors, "entity_label"), _read_texts(tensors, "relation_label")
            catalogue = yield from builder.finish(*labels, [known], _read_tags(tensors))
        if catalogue.version != metadata.get("version"):
            raise InvalidArgument("it is damaged: its contents do not match the hash that it was written with")
    except Error as error:
        raise type(error)(f"cannot load {path.name!r}: {error}") from None
    return Model(catalogue, builder.tables)


def _read_settings(metadata: dict[str, str]) -> Settings:
    if "gausscore_format" not in metadata:
        raise InvalidArgument("it is not a gausscore model; make one from it with `gausscore import tables`")
    if (found := metadata["gausscore_format"]) not in _FORMATS:
        raise InvalidArgument(f"it has format {found[:20]!r}; this release reads {' and '.join(_FORMATS)}")
    try:
        exact, inverse = ({"true": True, "false": False}[metadata[name]] for name in ("exact", "inverse_relations"))
        return Settings(metadata["similarity"], exact, float(metadata["scale"]), inverse)
    except (KeyError, ValueError) as error:
        raise InvalidArgument(f"its settings are damaged ({str(error)[:200]})") from None


def _label_and_tag_bytes(tensors: Mapping[str, StoredTensor]) -> int:
    def total(*suffixes: str) -> int:
        return sum(math.prod(tensor.shape) for name, tensor in tensors.items() if name.endswith(suffixes))

    texts = label_bytes(total("_label_bytes", "tag_name_bytes"), total("_label_offsets"))
    return texts + tag_bytes(total("tag_offsets"), total("tag_members")) + 24 * total("removed")


def _read_texts(tensors: Mapping[str, StoredTensor], prefix: str) -> Labels | None:
    data, offsets = tensors.get(f"{prefix}_bytes"), tensors.get(f"{prefix}_offsets")
    if data is None or offsets is None:
        return None
    checked = _read_offsets(offsets, data, np.uint8, f"{prefix.replace('_', ' ')}s")
    return Labels.of_bytes(data[:], checked, f"{prefix}s")


def _read_tags(tensors: Mapping[str, StoredTensor]) -> list[TagKeys]:
    names, members, offsets = _read_texts(tensors, "tag_name"), tensors.get("tag_members"), tensors.get("tag_offsets")
    if names is None or members is None or offsets is None:
        return []
    lengths = np.diff(_read_offsets(offsets, members, np.int32, "tags"))
    return [TagKeys("tags", names.texts(np.arange(len(names))), lengths, members)]


def _read_offsets(tensor: StoredTensor, values: StoredTensor, dtype: type, what: str) -> Ints:
    """Offsets that cut a whole vector of this type into runs."""
    offsets = tensor[:]
    well_typed = values.dtype == dtype and offsets.dtype == np.int64 and len(values.shape) == offsets.ndim == 1
    spans_values = well_typed and len(offsets) and offsets[0] == 0 and offsets[-1] == values.shape[0]
    if not (spans_values and (offsets[1:] >= offsets[:-1]).all()):
        raise InvalidArgument(f"its {what} are damaged")
    return offsets
