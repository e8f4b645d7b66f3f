"""What a change to a model claims, and for how long."""

import asyncio
import threading
import tracemalloc

import numpy as np
import pytest

from gausscore import DeadlineExceeded, Gaussian, NotFound, ResourceExhausted
from gausscore_server import embedded, memory_limit
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.engine.store import budget, drafts
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.kernels.cpu.backend import CpuBackend
from gausscore_server.models.known import NO_KNOWN
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Settings
from gausscore_server.ops.steps import complete
from tests.callers import eventually
from tests.graphs import Graph


def test_open_claims_share_the_free_memory(monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory", lambda _: (0, 100 << 20))
    shared = MemoryBudget(CpuBackend(), Limits())
    with shared.claims() as claim:
        claim.take(30 << 20, "tables")
        claim.take_host(30 << 20, "labels")
        with pytest.raises(ResourceExhausted, match=f"has {40 << 20:,} free"), shared.claims() as other:
            other.take(41 << 20, "a screen")
    with shared.claims() as other:
        other.take(100 << 20, "a screen")


def test_known_triples_that_the_host_has_no_memory_for_are_refused(inside, monkeypatch):
    graph = Graph.random(entities=100)
    model, graph.known = graph.put(inside, "small"), graph.triples(100_000)
    monkeypatch.setattr(memory_limit, "memory", lambda: memory_limit.Memory(1 << 30, 4 << 20))
    for change in (lambda: graph.put(inside, "small"), lambda: model.update(known=graph.known)):
        with pytest.raises(ResourceExhausted, match="the host has"):
            change()
    assert model.info().known_triples == 0


@pytest.mark.parametrize("change", ["upload", "rows", "known", "remove"])
def test_a_change_takes_no_more_memory_than_it_reserved(inside, monkeypatch, change):
    graph, reserved = Graph.random(entities=20_000, dimension=16, known=150_000), []
    model, rows = graph.put(inside, "measured"), Gaussian(np.ones((20_000, 16), np.float16), 1)
    grant, reserve = MemoryBudget.grant, Ticket.reserve_working
    monkeypatch.setattr(MemoryBudget, "grant", lambda *a, **k: reserved.append(a[2]) or grant(*a, **k))
    monkeypatch.setattr(Ticket, "reserve_working", lambda *a: reserved.append(a[1]) or reserve(*a))
    changes = {
        "upload": lambda: graph.put(inside, "measured"),
        "rows": lambda: model.update(entities=(np.arange(20_000), rows)),
        "known": lambda: model.update(known=graph.triples(50_000, 5)),
        "remove": lambda: model.update(remove=np.arange(5000)),
    }
    tracemalloc.start()
    try:
        changes[change]()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2 << 20 < peak < sum(reserved) + (2 << 20)


def test_an_expired_update_stops_early_and_holds_its_lock_and_claim_until_then(inside, monkeypatch):
    model, apply = Graph.random().put(inside, "slow"), drafts.apply
    events, began, go_on, claims = [], threading.Event(), threading.Event(), []

    def endless(*_):
        monkeypatch.setattr(drafts, "apply", lambda *given: events.append("second") or apply(*given))
        try:
            began.set()
            go_on.wait(60)
            while True:
                yield
        finally:
            events.append("first stopped")

    init = budget.Claim.__init__
    monkeypatch.setattr(budget.Claim, "__init__", lambda self, owner: claims.append(owner) or init(self, owner))
    monkeypatch.setattr(drafts, "apply", endless)
    while not began.is_set():
        with pytest.raises(DeadlineExceeded):
            model.update(known=[[0, 0, 1]], timeout=0.1)
    with pytest.raises(DeadlineExceeded):
        model.update(known=[[0, 0, 2]], timeout=0.1)
    assert (events, len(claims[0]._claims)) == ([], 1)
    go_on.set()
    assert inside.model("slow").update(known=[[0, 0, 3]]).info().known_triples
    assert events[:2] == ["first stopped", "second"]
    eventually(lambda: not claims[0]._claims)


def test_tables_that_are_on_the_device_are_served_and_saved_without_a_copy(tmp_path):
    graph, backend = Graph.random(entities=1500, known=9, labelled=True), CpuBackend()
    parts = {"entities": graph.entities, "relations": graph.relations}
    tables = {name: backend.wrap(np.float32(each.mean), np.float32(each.variance)) for name, each in parts.items()}
    labels = Labels.of(graph.entity_labels, "entities"), Labels.of(graph.relation_labels, "relations")
    known = complete(NO_KNOWN.adding(graph.known))

    async def put():
        engine = Engine(backend, Limits(), tmp_path, Telemetry())
        async with engine.running():
            return await engine.store.put_tables("trained", Settings("kl"), tables, labels, known, temporary=False)

    model = asyncio.run(put()).model
    assert (model.tables["relations"], model.catalogue.known) == (tables["relations"], known)
    with embedded(tmp_path, device="cpu") as client:
        assert client.model("trained").info().version == model.version == graph.put(client).version


def test_a_missing_model_is_told_the_names_next_to_its_own(inside):
    for i in range(10, 30, 2):
        Graph.random().put(inside, f"run-{i}")
    with pytest.raises(NotFound, match="it holds 'run-18', 'run-20', 'run-22', 'run-24', 'run-26', …"):
        inside.model("Run-21").info()
