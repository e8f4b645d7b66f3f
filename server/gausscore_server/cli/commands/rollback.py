"""`gausscore rollback`: serve a model's kept version again."""

from dataclasses import asdict
from typing import Annotated

import typer

from gausscore import Client
from gausscore_server.cli.connection import Remote
from gausscore_server.cli.output import AsJson, print_json, say


def rollback(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of a model on the server.")],
    *,
    replaces: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Only if this is the current version; '' if it is deleted.")
    ] = None,
    as_json: AsJson = False,
    remote: Remote,
) -> None:
    """Restore the version of a model that an upload, a new file or a delete displaced."""
    with Client(**remote.client_arguments()) as client:
        model = client.rollback(name, replaces=replaces)
        kept = client.models().kept.get(name)
    if as_json:
        print_json({"name": name, "version": model.version, "kept": kept and asdict(kept)})
        return
    say(f"Rolled {name} back to version {model.version}.")
    if kept:
        say(f"Version {kept.version} is kept, and the next rollback restores it.")
