"""Servers with a folder, with short waits, or within reach of a test's own hand."""

import threading

import pytest

from gausscore_server import embedded
from gausscore_server.engine.scheduling import cost
from gausscore_server.kernels.cpu.backend import CpuTable
from tests.servers import Server


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def strict_server(folder):
    """A server of `folder` that is quick to give up on a caller."""
    with Server(folder, "--stall-seconds", 1, "--lease-seconds", 1, "--max-model-bytes", 40_000_000) as running:
        yield running


@pytest.fixture(scope="session")
def strict(strict_server):
    with strict_server.client() as connected:
        yield connected


class Gate:
    """While shut, it stops an embedded server's compute thread at its next row lookup. `passed` lists the lookups."""

    def __init__(self):
        self.open, self.reached, self.passed = threading.Event(), threading.Event(), []
        self.open.set()

    def shut(self):
        self.open.clear()
        self.reached.clear()
        self.passed.clear()


def before_lookups(monkeypatch, note):
    """Call `note(table, ids)` before each lookup of rows, whether NumPy gathers them or a kernel does."""
    gather = CpuTable.gather
    monkeypatch.setattr(CpuTable, "gather", lambda table, ids: note(table, ids) or gather(table, ids))
    for name in ("prepare", "score_pairs"):

        def noted(table, queries, *more, kernel=getattr(CpuTable, name)):  # noqa: B008
            for part in (queries.first, queries.second):
                note(part.table, part.rows)
            return kernel(table, queries, *more)

        monkeypatch.setattr(CpuTable, name, noted)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()

    def gated(table, ids):
        if threading.current_thread().name == "gausscore-compute":
            gate.reached.set()
            gate.open.wait(30)
            gate.passed.append((table.shape[0], ids.tolist()))

    before_lookups(monkeypatch, gated)
    monkeypatch.setattr(cost, "_BRIEF_TERMS", -1)  # every call goes to that thread
    yield gate
    gate.open.set()


@pytest.fixture(scope="module")
def inside():
    """A client of a server in this process."""
    with embedded(device="cpu", stall_seconds=1) as connected:
        yield connected
