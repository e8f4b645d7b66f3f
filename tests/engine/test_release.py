"""Whatever ends a call or a model, nothing of it stays behind."""

import contextlib
import gc
import itertools
import weakref

import grpc
import numpy as np
import pytest

from gausscore import Error, Gaussian
from gausscore.v1 import codec
from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.cpu.backend import CpuTable
from tests.callers import by_hand, described, eventually
from tests.graphs import Graph

GRAPH = Graph.random(entities=3000, dimension=128, known=10, labelled=True)
WILD = Gaussian(np.full(128, 1e30), 1.0)
MANY = np.zeros(200_000, int)


@pytest.fixture
def held(monkeypatch):
    """Counts the tables and payloads made from now on that are alive, while only reference counts can free them."""
    references = []
    for kind, part in ((CpuTable, lambda table: table), (codec.Assembly, lambda assembly: assembly.buffer)):

        def noting(self, *args, init=kind.__init__, part=part):
            init(self, *args)
            references.append(weakref.ref(part(self)))

        monkeypatch.setattr(kind, "__init__", noting)
    gc.disable()
    yield lambda: sum(reference() is not None for reference in references)
    gc.enable()


def _on_stream(client, model):
    with model.stream() as stream:
        stream.top_k(heads=0, relations=0)
        stream.score(WILD, 0, 0)


def _bad_upload(client, _):
    mean = GRAPH.entities.mean.copy()
    mean[5, 5] = np.nan
    client.put_model("graph", entities=Gaussian(mean, GRAPH.entities.variance), similarity="kl")


USES = {
    "answered": lambda _, model: (model.top_k(heads=0, relations=0), model.evaluate([[0, 0, 1]], bootstrap=5)),
    "updated": lambda _, model: model.update(entities=([0], Gaussian(np.ones((1, 128)), 1.0))),
    "refused": lambda _, model: model.score(-1, 0, 0),
    "refused with a payload": lambda _, model: model.score(MANY - 1, 0, 0),
    "failed in its batch": lambda _, model: model.score(WILD, 0, 0),
    "failed on a stream": _on_stream,
    "failed evaluation": lambda _, model: model.evaluate(np.full((100_000, 3), 9)),
    "expired evaluation": lambda _, model: model.evaluate(GRAPH.triples(50_000 * cores.count()), timeout=0.2),
    "expired top-k": lambda _, model: model.top_k(heads=MANY, relations=0, k=50, timeout=0.2),
    "failed update": lambda _, model: model.update(entities=([0], WILD)),
    "failed upload": _bad_upload,
}


@pytest.mark.parametrize("use", USES)
def test_a_replaced_or_deleted_model_is_freed_without_the_garbage_collector(inside, held, use):
    for end in (lambda: GRAPH.put(inside), lambda: inside.delete_model("graph")):
        if not held():
            GRAPH.put(inside)
        with contextlib.nullcontext() if use in ("answered", "updated") else pytest.raises(Error):
            USES[use](inside, inside.model("graph"))
        end()
        eventually(lambda: held() == 2 * len(inside.models()), 5)


def _stopped_calls(client):
    """Calls whose caller stops: halfway through its payload, or before it reads a large response."""
    model = client.model("stalled")
    calls = {
        "upload": (described(client, "put_model", "stalled", **vars(GRAPH)), 2),
        "evaluation": (described(model, "evaluate", GRAPH.triples(100_000)), 2),
        "query": (described(model, "score", MANY, 0, 0).on_stream(), 2),
        "scores": (described(model, "score", MANY[:3000, None], 0, MANY[:1500]).on_stream(), None),
        "rows": (described(model, "embeddings", entities=MANY[:20_000]), None),
    }
    return [(call.method, itertools.islice(call.requests(), sent)) for call, sent in calls.values()]


@pytest.mark.parametrize("vanishes", [False, True])
def test_a_caller_that_stalls_or_vanishes_holds_nothing_for_long(strict_server, strict, folder, vanishes):
    model = Graph.random(entities=3000, dimension=128).put(strict, "stalled")

    def ended():
        return sum(each.value for each in strict_server.scrape() if each.labels.get("status", "OK") != "OK")

    before = ended()
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(by_hand(strict.target, *each)) for each in _stopped_calls(strict)]
        eventually(lambda: strict_server.metric("gausscore_calls_in_progress") + ended() - before >= 5)
        if vanishes:
            stack.close()
        eventually(lambda: not strict_server.metric("gausscore_calls_in_progress"))
        assert vanishes or [call.code() for call in calls[:3]] == [grpc.StatusCode.DEADLINE_EXCEEDED] * 3
    assert strict_server.metric("gausscore_queue_bytes") == strict_server.metric("gausscore_queue_depth") == 0
    assert not [line for line in strict_server.log if "traceback" in line.lower()]
    assert (model.info().version, list(folder.glob(".*.*"))) == (model.version, [])
