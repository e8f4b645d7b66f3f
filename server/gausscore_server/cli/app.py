"""The command line's entry point. A failure is one line on standard error, and exit status 1."""

import importlib
import io
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from gausscore.__main__ import version
from gausscore.errors import Error
from gausscore_server.cli.options import expand_groups
from gausscore_server.cli.output import printable

_INTERRUPTED = 130  # the status that Typer exits with after Ctrl-C
COMMANDS = (
    "serve",
    "demo",
    "train",
    "evaluate",
    "compare",
    "classify",
    "predict",
    "models",
    "rollback",
    "health",
    "bench",
    "import",
)


def build(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """The command line with these commands. Each is the function of its own name, in the module of that name."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, callback=_options)
    for name in names:
        if name == "serve":
            serve = _module(name)
            app.command(cls=serve.Command)(expand_groups(serve.serve, serve.limit_option))
        elif name == "import":
            importers = typer.Typer(help="Make a model file from a trained model.", no_args_is_help=True)
            importers.command("pykeen")(_module("import_pykeen").import_pykeen)
            importers.command("tables")(expand_groups(_module("import_tables").import_tables))
            app.add_typer(importers, name=name)
        else:
            app.command()(expand_groups(getattr(_module(name), name)))
    return app


def _module(name: str) -> Any:
    return importlib.import_module(f"gausscore_server.cli.commands.{name}")


def _print_version(asked: bool) -> None:
    if asked:
        print(version())
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Train, score and evaluate Gaussian embeddings."""


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a label that the terminal's encoding lacks
    asked = [name for name in sys.argv[1:2] if name in COMMANDS]
    try:
        build(asked or COMMANDS)(prog_name="gausscore")  # a command starts sooner without the others' imports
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
