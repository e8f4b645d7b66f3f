"""Describing a model in a line, as the commands that write or list models do."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gausscore_server.cli.output import counted, print_json, say

if TYPE_CHECKING:
    from gausscore_server.models.model import Catalogue

Out = Annotated[Path, typer.Argument(metavar="OUT", help="The model file to write, NAME.safetensors.")]


def describe_scoring(similarity: str, exact: bool, scale: float, inverse_relations: bool) -> str:
    """A similarity, and the settings that differ from their defaults."""
    unusual = {"inexact": not exact, f"scale {scale:g}": scale != 1, "inverse relations": inverse_relations}
    return ", ".join([similarity, *(name for name, applies in unusual.items() if applies)])


def describe_contents(entities: int, relations: int, known: int) -> str:
    if not relations:
        return counted(entities, "item")
    counts = counted(entities, "entity", "entities"), counted(relations, "relation"), counted(known, "known triple")
    return ", ".join(counts)


def announce(out: Path, catalogue: "Catalogue", as_json: bool, **more: int) -> None:
    entities, relations, known = catalogue.entities.count, catalogue.relations.count, len(catalogue.known)
    settings = asdict(catalogue.settings)
    if as_json:
        sizes = {"entities": entities, "relations": relations, "known_triples": known, "tags": len(catalogue.tags)}
        print_json({"path": str(out), "version": catalogue.version, **settings, **sizes, **more})
        return
    contents = describe_contents(entities, relations, known)
    contents += f", {counted(len(catalogue.tags), 'tag')}" if catalogue.tags else ""
    say(f"Wrote {out}: {contents}; {describe_scoring(**settings)}; version {catalogue.version}")
