"""The command line's entry point. A failure is one line on standard error, and exit status 1."""

import io
import sys
from typing import Annotated

import typer

from gausscore.__main__ import version
from gausscore.errors import Error
from gausscore_server.cli.commands import (
    bench,
    classify,
    compare,
    demo,
    evaluate,
    health,
    import_pykeen,
    import_tables,
    models,
    predict,
    rollback,
    serve,
    train,
)
from gausscore_server.cli.options import expand_groups
from gausscore_server.cli.output import printable

_INTERRUPTED = 130  # the status that Typer exits with after Ctrl-C

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=serve.Command)(expand_groups(serve.serve, serve.limit_option))
for command in (
    demo.demo,
    train.train,
    evaluate.evaluate,
    compare.compare,
    classify.classify,
    predict.predict,
    models.models,
    rollback.rollback,
    health.health,
    bench.bench,
):
    app.command()(expand_groups(command))

importers = typer.Typer(help="Make a model file from a trained model.", no_args_is_help=True)
importers.command("pykeen")(import_pykeen.import_pykeen)
importers.command("tables")(expand_groups(import_tables.import_tables))
app.add_typer(importers, name="import")


def _print_version(asked: bool) -> None:
    if asked:
        print(version())
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Train, score and evaluate Gaussian embeddings."""


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a label that the terminal's encoding lacks
    try:
        app(prog_name="gausscore")
    except Error as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    except MemoryError:
        problem = "out of memory"
    except SystemExit as stop:
        if stop.code != _INTERRUPTED:
            raise
        problem = "interrupted"
    sys.exit(f"error: {printable(problem)}")
