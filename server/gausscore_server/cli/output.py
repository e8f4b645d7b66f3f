"""Printing: results go to standard output, notes and progress to standard error, and users' text is escaped."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from gausscore_server.formats.plurals import counted as counted

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def printable(text: str) -> str:
    """Text on one line, with control characters spelled out so that a terminal cannot execute them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    typer.echo(printable(text))


def note(text: str) -> None:
    typer.echo(f"note: {printable(text)}", err=True)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table that is never cut to fit. A column whose name starts with ">" is aligned to the right.

    Rich's own tables would take a second for every few thousand rows.
    """
    lines = [[name.removeprefix(">") for name in columns], *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]

    def padded(text: str, name: str, width: int) -> str:
        space = " " * (width - cell_len(text))
        return space + text if name.startswith(">") else text + space

    header, *body = ("  ".join(map(padded, line, columns, widths)) for line in lines)
    rule = "─" if (sys.stdout.encoding or "utf").lower().startswith("utf") else "-"
    typer.secho(header, bold=True)
    typer.echo("\n".join([rule * cell_len(header), *body]))


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Show a temporary progress bar, on a terminal only. It pulses until the caller reports (done, total)."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(activity), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
