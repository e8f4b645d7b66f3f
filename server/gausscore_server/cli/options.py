"""Options that several commands share are written once, as annotations or as the fields of a dataclass."""

import csv
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from gausscore.errors import InvalidArgument
from gausscore.v1.messages import checked_recall

SkipUnknown = Annotated[
    bool, typer.Option("--skip-unknown", help="Skip and count the rows that have a label which the model lacks.")
]
Recall = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        callback=lambda share: None if share is None else checked_recall(share),
        help="Let a server read part of a large table, to find this share of the best answers, such as 0.99.",
    ),
]


def expand_groups(
    command: Callable[..., None], as_option: Callable[[Any], Any] = lambda field: field
) -> Callable[..., None]:
    """Wrap `command` for Typer, replacing each parameter that is a dataclass with `as_option` of each field."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += map(as_option, inspect.signature(parameter.annotation).parameters.values())
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    signature = inspect.Signature([each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters])
    gather.__signature__ = signature  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in parameters}
    return gather


def panel(title: str) -> Callable[..., Any]:
    """A version of `typer.Option` that takes the help text first, and that --help lists under `title`."""
    return lambda meaning, *names, **more: typer.Option(*names, help=meaning, rich_help_panel=title, **more)


def tag_groups(options: list[str] | None) -> list[list[str]]:
    """Each option is a line of CSV, so a tag that has a comma goes in double quotes."""
    try:
        return [next(csv.reader([text], skipinitialspace=True, strict=True)) or [""] for text in options or []]
    except csv.Error as error:
        raise InvalidArgument(f"--where and --where-not take tags separated by commas, as in CSV: {error}") from None
