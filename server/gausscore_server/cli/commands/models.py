"""`gausscore models`: what a server holds."""

from dataclasses import asdict
from datetime import datetime

from rich.filesize import decimal

from gausscore import Client, KeptVersion, ModelInfo
from gausscore_server.cli.connection import Remote
from gausscore_server.cli.describing import describe_scoring
from gausscore_server.cli.output import AsJson, print_json, print_table, say

_COLUMNS = ["Name", "Version", "Scoring", ">Entities", ">Relations", ">Dim", ">Known", ">Size", "Device", "Storage"]


def models(*, as_json: AsJson = False, remote: Remote) -> None:
    """List a server's models, the versions that it keeps for rollback, and the files that it refused."""
    with Client(**remote.client_arguments()) as client:
        held = client.models()
    if as_json:
        kept = {name: asdict(each) for name, each in held.kept.items()}
        print_json({"models": [asdict(info) for info in held], "kept": kept, "refused": held.problems})
        return
    if held:
        print_table(_COLUMNS, map(_row, held))
    else:
        say(f"The server at {client.target} holds no models.")
    if held.kept:
        say()
        print_table(
            ["Kept for rollback", "Version", ">On disk", "Since"], map(_kept_row, held.kept, held.kept.values())
        )
    for name, problem in held.problems.items():
        say(f"Refused {name}: {problem}")


def _row(info: ModelInfo) -> list[str]:
    scoring = describe_scoring(info.similarity, info.exact, info.scale, info.inverse_relations)
    counts = (f"{count:,}" for count in (info.entities, info.relations, info.dimension, info.known_triples))
    return [info.name, info.version, scoring, *counts, decimal(info.bytes), info.device, info.storage]


def _kept_row(name: str, kept: KeptVersion) -> list[str]:
    since = datetime.fromtimestamp(kept.since).astimezone()
    return [name, kept.version, decimal(kept.bytes), f"{since:%Y-%m-%d %H:%M:%S %Z}"]
