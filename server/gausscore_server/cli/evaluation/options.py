"""The options that `evaluate` and `compare` share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gausscore.errors import InvalidArgument, quote

UNFILTERED = "only the test triples filter these ranks; pass the training and validation triples as --known"

Test = Annotated[Path, typer.Option(help="The triples to rank; for a table of items, rows of query and item.")]
Known = Annotated[list[Path] | None, typer.Option(help="More true triples to filter by, or seen items; repeatable.")]
Raw = Annotated[bool, typer.Option("--raw", help="Keep other true answers among the candidates.")]
Side = Annotated[
    Literal["both", "head", "tail", "relation"],
    typer.Option(metavar="SIDE", help="What to rank: both ends, head, tail or relation."),
]
Ties = Annotated[
    Literal["realistic", "optimistic", "pessimistic", "expected"],
    typer.Option(metavar="POLICY", help="Among equal scores: realistic, optimistic, pessimistic or expected."),
]
Ks = Annotated[str, typer.Option(metavar="K,K,…", help="The cut-offs of the metrics at k.")]
Confidence = Annotated[float, typer.Option(help="The intervals' coverage.")]


def parse_ks(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and len(part) < 19 and int(part) for part in parts):
        raise InvalidArgument(f"--ks is {quote(text)}; it must be whole numbers from 1 up, as in 1,3,10")
    return list(map(int, parts))
