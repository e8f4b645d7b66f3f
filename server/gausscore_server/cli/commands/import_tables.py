"""`gausscore import tables`: a model file from bare tables of means and variances."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
import typer
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore_server.cli.describing import announce
from gausscore_server.cli.destination import ModelOutput, Overwrite
from gausscore_server.cli.options import SkipUnknown, panel
from gausscore_server.cli.output import AsJson, note, progress
from gausscore_server.cli.reading import FileOptions, reading

if TYPE_CHECKING:
    from gausscore_server.formats.tabular.lookup import Lookup
    from gausscore_server.models.tags import TagKeys


Similarity = Literal["kl", "expected_likelihood", "reverse_kl", "wasserstein"]
_option = panel("Tensors, each by its name in the files or as a .npy file of its own")


@dataclass(frozen=True)
class TensorNames:
    """The options that say which tensor is which. Each defaults to its own name, such as entity_mean."""

    entity_mean: Annotated[str | None, _option("The means of the entities, or of the items.", metavar="NAME")] = None
    entity_variance: Annotated[str | None, _option("The entities' variances.", metavar="NAME")] = None
    entity_log_variance: Annotated[str | None, _option("Their log-variances, instead.", metavar="NAME")] = None
    entity_std: Annotated[str | None, _option("Their standard deviations, instead.", metavar="NAME")] = None
    relation_mean: Annotated[str | None, _option("The means of the relations.", metavar="NAME")] = None
    relation_variance: Annotated[str | None, _option("The relations' variances.", metavar="NAME")] = None
    relation_log_variance: Annotated[str | None, _option("Their log-variances, instead.", metavar="NAME")] = None
    relation_std: Annotated[str | None, _option("Their standard deviations, instead.", metavar="NAME")] = None

    def given(self) -> dict[str, str]:
        return {role: name for role, name in asdict(self).items() if name is not None}


def import_tables(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="The files of tensors (.safetensors, .npz, .npy, from torch.save, or a folder of .npy files),"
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
    tags: Annotated[
        list[Path] | None, typer.Option(help="Rows of an entity and a tag, to filter by; repeatable.")
    ] = None,
    skip_unknown: SkipUnknown = False,
    exact: Annotated[bool, typer.Option("--exact/--no-exact", help="Whether scores include the constant term.")] = True,
    scale: Annotated[float, typer.Option(help="A factor on every score; a negative one reverses the order.")] = 1.0,
    inverse_relations: Annotated[
        bool, typer.Option("--inverse-relations", help="Relation r has row 2r, and its inverse row 2r + 1.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    names: TensorNames,
    files: FileOptions,
) -> None:
    """Make a model file from tables of means and spreads. Without relations, it is a table of items."""
    sources, out = _source_files(paths[:-1], names), paths[-1]
    output = ModelOutput(out, [*sources, entities, relations, *(known or ()), *(tags or ())], overwrite)
    from gausscore_server.formats.tensors.tables import open_tables
    from gausscore_server.models.building import Builder
    from gausscore_server.models.file import columns_of, save_model
    from gausscore_server.models.known import NO_TRIPLES
    from gausscore_server.models.model import Settings

    settings = Settings(similarity, exact, scale, inverse_relations)
    with open_tables(sources, names.given()) as tables:
        for text in tables.notes:
            note(text)
        tensors = tables.tensors()
        with tables.explaining():
            counts = Builder(settings, columns_of(tensors)).counts
        if not counts[1] and (relations or known):
            raise InvalidArgument("there is no relation_mean, so the model takes no --relations or --known")
        labels = _read_labels([entities, relations], counts, files)
        triples, skipped, tagged = NO_TRIPLES, 0, list["TagKeys"]()
        if known or tags:
            from gausscore_server.formats.tabular.lookup import Lookup

            triples, skipped, tagged = _read_keys(
                known or [], tags or [], Lookup.of(counts, labels), files, skip_unknown
            )
        with output.writing() as path, progress(f"Writing {out}"), tables.explaining():
            catalogue = save_model(path, settings, tensors, labels[0], labels[1], triples, tagged)
    announce(out, catalogue, as_json, skipped_known=skipped)


def _source_files(paths: list[Path], names: TensorNames) -> list[Path]:
    """Each file to read, once: those given, the .npy files of a folder, and the files that options name."""
    files = [file for path in paths for file in sorted(path.glob("*.npy")) or [path]]
    for name in names.given().values():
        is_listed = any(name == file.name or name.startswith(f"{file}:") for file in files)
        if not is_listed and (name.lower().endswith(".npy") or not paths):
            files.append(Path(name))
    if not files:
        raise InvalidArgument("name the file of tables and then the model file, or give --entity-mean a .npy file")
    return list(dict.fromkeys(files))


def _read_labels(paths: list[Path | None], counts: tuple[int, int], files: FileOptions) -> list[list[str] | None]:
    """The labels of the entities and of the relations: both or neither, because a triple is all labels or all ids."""
    if not any(paths):
        return [None, None]
    from gausscore_server.formats.tabular.label_maps import read_labels

    labels: list[list[str] | None] = []
    with reading(files) as reader:
        for option, path, count in zip(("entities", "relations"), paths, counts, strict=True):
            if path or not count:
                labels.append(read_labels(reader, path, count) if path else None)
            else:
                note(f"without --{option}, the labels of the {option} are their ids")
                labels.append(list(map(str, range(count))))
    return labels


def _read_keys(
    known: list[Path], tags: list[Path], lookup: "Lookup", files: FileOptions, skip_unknown: bool
) -> tuple[NDArray[np.int64], int, list["TagKeys"]]:
    """The known triples as ids, how many of them were skipped, and the tags."""
    from gausscore_server.formats.tabular.tags import read_tags
    from gausscore_server.formats.tabular.triples import read_triples
    from gausscore_server.models.known import NO_TRIPLES
    from gausscore_server.models.tags import TagKeys

    with reading(files, lookup) as reader:
        parts = [read_triples(reader, path, skip_unknown) for path in known]
        tagged = [TagKeys(str(path), *read_tags(reader, path, skip_unknown)) for path in tags]
    triples = np.concatenate([NO_TRIPLES, *(part.ids for part in parts)], dtype=np.int64)
    return triples, sum(len(part.skipped) for part in parts), tagged
