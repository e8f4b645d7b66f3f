"""The command line's entry point. A failure is one line on standard error, and exit status 1."""

import sys

import typer

from gausscore.errors import Error
from gausscore_server.cli import serve

app = typer.Typer(
    help="Score and evaluate Gaussian embeddings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)


@app.callback()
def main() -> None:
    pass


def run() -> None:
    try:
        app(prog_name="gausscore")
    except Error as error:
        sys.exit(f"error: {error}")
