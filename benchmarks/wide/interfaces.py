"""One server, and the timing of some work through each interface that offers it."""

import asyncio
import contextlib
import http.client
import inspect
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import orjson

import gausscore
from benchmarks.measure import duration
from tests.servers import COMMAND, Server

INTERFACES = ["Client", "AsyncClient", "HTTP", "--server", "command"]
"""The last two are the command line: calling the server, and running by itself on files."""
_SECONDS, _MOST_RUNS = 0.25, 20  # quick work is repeated for this long, and its best time counts
_HTTP_BYTES = 4 << 20
_LOOP = asyncio.new_event_loop()


def wait(result):
    """The result of a call on either client."""
    return _LOOP.run_until_complete(result) if inspect.isawaitable(result) else result


class Cases(list):
    """A decorator that collects cases. Each is a function from `Inputs` to `Ways`, under the name of its work."""

    def __call__(self, work):
        return lambda case: self.append((work, case))


@dataclass(frozen=True)
class Ways:
    """The same work for each interface that offers it."""

    call: Callable | None = None
    """Takes either client."""
    http: tuple[str, dict] | None = None
    """A method and its body."""
    command: str | None = None
    """Its arguments, in which `@NAME` is a model: its name on the server, or else its file."""
    on_server: bool = True
    on_files: bool = True


class Interfaces(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "models").mkdir()
        self.server = self.enter_context(Server(folder / "models", "--http-port", 0))
        self.client = self.enter_context(self.server.client(timeout=None))
        self._awaited = gausscore.AsyncClient(self.server.target, timeout=None)
        self.callback(lambda: wait(self._awaited.close()))
        (line,) = (line for line in self.server.log if "http_address" in line)
        self._http_address = orjson.loads(line)["http_address"]

    def time(self, ways, interface):
        """A cell of the table; it is empty if the interface does not offer this work."""
        if interface in ("Client", "AsyncClient") and ways.call:
            client = self.client if interface == "Client" else self._awaited
            return _best_time(lambda: wait(ways.call(client)))
        if interface == "HTTP" and ways.http:
            return self._time_http(*ways.http)
        if interface == "--server" and ways.command and ways.on_server:
            return self._time_command([*ways.command.replace("@", "").split(), "--server", self.server.target])
        if interface == "command" and ways.command and ways.on_files:
            words = ways.command.split()
            return self._time_command([f"models/{word[1:]}.safetensors" if word[0] == "@" else word for word in words])
        return ""

    def _time_command(self, arguments):
        def run():
            if arguments[0] == "serve":  # it would not end by itself
                Server(self.folder / arguments[1]).stop()
                return
            ended = subprocess.run([*COMMAND, *arguments], cwd=self.folder, capture_output=True, text=True)
            assert ended.returncode == 0, ended.stderr

        return _best_time(run)

    def _time_http(self, method, body):
        """The time includes the caller's JSON, both ways. HTTP refuses large bodies and large results."""

        def post():
            connection.request("POST", f"/v1/{method}", _as_json(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, orjson.loads(response.read())

        with contextlib.closing(http.client.HTTPConnection(self._http_address)) as connection:
            if len(_as_json(body)) > _HTTP_BYTES or (answer := post())[0] == http.HTTPStatus.BAD_REQUEST:
                return "refused"
            assert answer[0] == http.HTTPStatus.OK, answer
            return _best_time(post)


def _as_json(body):
    def plain(value):
        return value.tolist() if isinstance(value, np.ndarray) else {"mean": value.mean, "variance": value.variance}

    return orjson.dumps(body, plain, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS)


def _best_time(work):
    times = []
    while sum(times) < _SECONDS and len(times) < _MOST_RUNS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return duration(min(times))
