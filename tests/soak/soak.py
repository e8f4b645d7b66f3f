"""Two replicas on one folder are killed, frozen and restarted, and files published, while both clients call them."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gausscore import Gaussian
from tests.client.balancer import Balancer
from tests.graphs import Graph
from tests.ports import reserved_port
from tests.servers import Server
from tests.soak import tables

ROOT = Path(__file__).parents[2]
_PUBLISH_SECONDS = 0.7
_ENDING_SECONDS = 150  # for the callers, once the faults are over


class Cluster:
    """The servers, their folder and their balancer. Each public method but `publish` is a fault."""

    def __init__(self, folder, versions, stack):
        self.folder, self._versions, self._generations = folder, versions, itertools.count()
        self.publish()
        rows = tables.WORKERS * tables.ROWS_PER_WORKER + tables.CHUNKED_ROWS
        zeros = np.zeros((rows, tables.DIMENSION), np.float32)
        Graph(Gaussian(zeros, zeros + 1), tables.published(0)[1]).save(folder / "written.safetensors")
        self.servers = []
        stack.callback(lambda: [_kill(server) for server in self.servers])
        self._ports = [reserved_port(), reserved_port()]
        for port in self._ports:
            self.servers.append(Server(folder, "--port", port))
        self._balancer = stack.enter_context(Balancer(self._ports))
        self.targets = "ipv4:" + ",".join(server.target for server in self.servers), self._balancer.target

    def publish(self):
        """Rename a new file into the folder, having told the callers which tables its version has."""
        generation, hidden = next(self._generations), self.folder / ".next"
        version = Graph(*tables.published(generation), entity_labels=tables.LABELS).save(hidden)
        (self._versions / version).write_text(str(generation))
        hidden.replace(self.folder / "published.safetensors")

    def kill(self, number, _):
        _kill(self.servers[number])
        self._start(number)

    def drain(self, number, _):
        assert self.servers[number].stop() == 0, "".join(self.servers[number].log[-20:])
        self._start(number)

    def freeze(self, number, seconds):
        self.servers[number].process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.servers[number].process.send_signal(signal.SIGCONT)

    def cut_network(self, _, seconds):
        self._balancer.flowing.clear()
        time.sleep(seconds / 2)
        self._balancer.drop_connections()
        self._balancer.flowing.set()

    def _start(self, number):
        self.servers[number] = Server(self.folder, "--port", self._ports[number])


def soak(seconds, seed=0, python_path=None):
    """Run for about this long, and through each fault at least once. Returns the summary of each kind of client.

    The callers import first from `python_path`, which may hold another release of grpcio.
    """
    with contextlib.ExitStack() as stack:
        folder, versions = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        cluster = Cluster(folder, versions, stack)
        paths = [str(each) for each in (python_path, os.environ.get("PYTHONPATH")) if each]
        callers = {}
        for kind in ("Client", "AsyncClient"):
            callers[kind] = subprocess.Popen(
                [sys.executable, "-m", "tests.soak.caller", kind, str(seed), versions, *cluster.targets],
                cwd=ROOT,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.callback(callers[kind].kill)
        for caller in callers.values():
            caller.stdout.readline()
        with _repeating(cluster.publish):
            _disturb(cluster, callers.values(), seconds, random.Random(seed))
        summaries = {kind: _summary(kind, caller) for kind, caller in callers.items()}
        for server in cluster.servers:
            assert server.process.poll() is None, "".join(server.log[-20:])
            _kill(server)
        _check_writes(folder, summaries.values())
    return summaries


def _disturb(cluster, callers, seconds, chance):
    end, faults = time.monotonic() + seconds, [cluster.kill, cluster.drain, cluster.freeze, cluster.cut_network]
    longest = min(seconds / 4, 40)  # in a long soak, long enough for a call without a deadline to notice
    while True:
        for fault in chance.sample(faults, len(faults)):
            time.sleep(chance.uniform(0.2, 1))
            fault(chance.randrange(2), longest ** chance.uniform(0, 1))
            if any(caller.poll() is not None for caller in callers):
                return
        if time.monotonic() > end:
            return


def _summary(kind, caller):
    try:
        output, _ = caller.communicate(timeout=_ENDING_SECONDS)
    except subprocess.TimeoutExpired:
        caller.send_signal(signal.SIGUSR1)  # for the stacks of its threads
        time.sleep(1)
        raise AssertionError(f"a call of the {kind} never ended") from None
    assert caller.returncode == 0, f"the process of the {kind} ended with status {caller.returncode}"
    return json.loads(output)


def _check_writes(folder, summaries):
    """A new server on the folder has every change that was acknowledged."""
    with Server(folder) as server, server.client(timeout=None) as client:
        held = {info.name: info.version for info in client.models()}
        for summary in summaries:
            assert summary["kept"].items() <= held.items(), "an uploaded model was lost"
            assert not held.keys() & summary["deleted"], "a deleted model came back"
            found = client.model("written").embeddings(entities=summary["updated"])
            np.testing.assert_array_equal(found.mean, tables.marks(summary["updated"]), "an update was lost")


@contextlib.contextmanager
def _repeating(action):
    stop = threading.Event()

    def repeat():
        while not stop.wait(_PUBLISH_SECONDS):
            action()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            running.result()


def _kill(server):
    server.process.kill()
    server.process.wait()
