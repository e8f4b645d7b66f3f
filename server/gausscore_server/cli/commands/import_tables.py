"""`gausscore import tables`: a model file from bare tables of means and variances."""

import enum
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore_server.cli.destination import ModelOutput, Overwrite
from gausscore_server.cli.imported import announce
from gausscore_server.cli.key_files import KeyFile, KeyReader, Layout, blame
from gausscore_server.cli.label_files import read_labels
from gausscore_server.cli.options import panel
from gausscore_server.cli.output import AsJson, counted, note, progress


class Similarity(str, enum.Enum):
    kl = "kl"
    expected_likelihood = "expected_likelihood"
    reverse_kl = "reverse_kl"
    wasserstein = "wasserstein"


_option = panel("Tensors, each by its name in TABLES or as a .npy file of its own")


@dataclass(frozen=True)
class TensorNames:
    """The options that say which tensor is which. Each defaults to its own name, such as entity_mean."""

    entity_mean: Annotated[str | None, _option("The means of the entities, or of the items.", metavar="NAME")] = None
    entity_variance: Annotated[str | None, _option("Their variances,", metavar="NAME")] = None
    entity_log_variance: Annotated[str | None, _option("or their log-variances,", metavar="NAME")] = None
    entity_std: Annotated[str | None, _option("or their standard deviations.", metavar="NAME")] = None
    relation_mean: Annotated[str | None, _option("The means of the relations.", metavar="NAME")] = None
    relation_variance: Annotated[str | None, _option("Their variances,", metavar="NAME")] = None
    relation_log_variance: Annotated[str | None, _option("or their log-variances,", metavar="NAME")] = None
    relation_std: Annotated[str | None, _option("or their standard deviations.", metavar="NAME")] = None

    def given(self) -> dict[str, str]:
        return {role: name for role, name in asdict(self).items() if name is not None}


def import_tables(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="[TABLES]... OUT",
            help="Files of tensors (.safetensors, .npz, .npy or from torch.save) or a folder of .npy files,"
            " and last the model file to write, NAME.safetensors.",
        ),
    ],
    *,
    similarity: Annotated[
        Similarity,
        typer.Option(metavar="NAME", help="kl or expected_likelihood; for items, also reverse_kl or wasserstein."),
    ],
    entities: Annotated[Path | None, typer.Option(help="The entities' labels, one a line.")] = None,
    relations: Annotated[Path | None, typer.Option(help="The relations' labels, one a line.")] = None,
    known: Annotated[list[Path] | None, typer.Option(help="True triples to keep in the model; repeatable.")] = None,
    skip_unknown: Annotated[
        bool, typer.Option("--skip-unknown", help="Skip and count known triples with a label that the model lacks.")
    ] = False,
    exact: Annotated[bool, typer.Option("--exact/--no-exact", help="Whether scores include the constant term.")] = True,
    scale: Annotated[float, typer.Option(help="A factor on every score; a negative one reverses the order.")] = 1.0,
    inverse_relations: Annotated[
        bool, typer.Option("--inverse-relations", help="Relation r has row 2r, and its inverse row 2r + 1.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    names: TensorNames,
    layout: Layout,
) -> None:
    """Make a model file from tables of means and spreads. Without relations, it is a table of items."""
    sources, out = _source_files(paths[:-1], names), paths[-1]
    output = ModelOutput(out, [*sources, entities, relations, *(known or ())], overwrite)
    from gausscore_server.formats.tables import open_tables
    from gausscore_server.models.building import Builder
    from gausscore_server.models.file import columns_of, save_model
    from gausscore_server.models.model import Settings

    settings = Settings(similarity.value, exact, scale, inverse_relations)
    with open_tables(sources, names.given()) as tables, tables.explaining():
        for text in tables.notes:
            note(text)
        tensors = tables.tensors()
        counts = Builder(settings, columns_of(tensors)).counts
        if not counts[1] and (relations or known):
            raise InvalidArgument("there is no relation_mean, so the model takes no --relations or --known")
        labels = _read_labels([entities, relations], counts, layout.encoding)
        triples, skipped = _read_known(known or [], labels, counts, layout, skip_unknown)
        with output.writing() as path, progress(f"Writing {out}"):
            catalogue = save_model(path, settings, tensors, labels[0], labels[1], triples)
    if skipped:
        note(f"skipped {counted(skipped, 'known triple')} with a label that the model lacks")
    announce(out, catalogue, as_json, skipped_known=skipped)


def _source_files(paths: list[Path], names: TensorNames) -> list[Path]:
    """Each file to read, once: those given, the .npy files of a folder, and the files that options name."""
    files = [file for path in paths for file in (sorted(path.glob("*.npy")) or [path] if path.is_dir() else [path])]
    for name in names.given().values():
        is_listed = any(name == file.name or name.startswith(f"{file}:") for file in files)
        if not is_listed and (name.lower().endswith(".npy") or not paths):
            files.append(Path(name))
    if not files:
        raise InvalidArgument("name the file of tables and then the model file, or give --entity-mean a .npy file")
    return list(dict.fromkeys(files))


def _read_labels(paths: list[Path | None], counts: tuple[int, int], encoding: str) -> list[list[str] | None]:
    """The labels of the entities and of the relations: both or neither, as a triple is all labels or all ids."""
    labels: list[list[str] | None] = []
    for option, path, count in zip(("entities", "relations"), paths, counts, strict=True):
        if path or not (count and any(paths)):
            labels.append(read_labels(path, count, encoding) if path else None)
        else:
            note(f"without --{option}, the labels of the {option} are their ids")
            labels.append(list(map(str, range(count))))
    return labels


def _read_known(
    paths: list[Path], labels: list[list[str] | None], counts: tuple[int, int], layout: Layout, skip_unknown: bool
) -> tuple[NDArray[np.int64], int]:
    """The files' triples as ids, and how many were skipped."""
    from gausscore_server.models.building import NO_TRIPLES
    from gausscore_server.models.labels import Labels
    from gausscore_server.models.vocabulary import Vocabulary, resolve_triples

    if not paths:
        return NO_TRIPLES, 0
    entities, relations = (
        Vocabulary(noun, count, None if texts is None else Labels.of(texts, noun))
        for noun, count, texts in zip(("entity", "relation"), counts, labels, strict=True)
    )

    def knows(label: str) -> bool:
        return any(each.find(np.array([label], object), "known")[0] >= 0 for each in (entities, relations))

    def resolve(file: KeyFile) -> tuple[NDArray[np.int64], ...]:
        with blame({"known": file}, "--skip-unknown skips such rows"):
            return resolve_triples(file.keys, entities, relations, "known", skip_unknown)

    reader = KeyReader(layout, knows if entities.labels and not layout.ids else None)
    parts = [resolve(reader.triples(path)) for path in paths]
    return np.concatenate([ids for ids, _ in parts]), sum(len(skipped) for _, skipped in parts)
