"""The `gausscore` command, run through its real entry point in the test's own process."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

from gausscore_server.cli import app


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that a failure ends with."""
        *notes, last = self.err.splitlines()
        assert self.status == 1 and last.startswith("error: "), self
        assert all(line.startswith("note: ") for line in notes), self
        return last


def gausscore(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["gausscore", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            app.run()
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):  # as the interpreter treats it
        return Outcome(1, out.getvalue(), f"{err.getvalue()}{status}\n")
    return Outcome(status or 0, out.getvalue(), err.getvalue())
