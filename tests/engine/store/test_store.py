import dataclasses
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

from gausscore import FailedPrecondition, Gaussian, InvalidArgument, NotFound
from gausscore_server import embedded
from gausscore_server.engine.store import registry
from tests import oracle
from tests.callers import calling, eventually
from tests.folders import file_version
from tests.graphs import Graph


def _version(client, name):
    return next((info.version for info in client.models() if info.name == name), None)


def _problem(client, name):
    return client.models().problems.get(name, "")


def test_a_version_is_a_hash_of_all_that_affects_answers_and_of_nothing_else(client, strict):
    graph = Graph.random(relations=4, known=5)
    changes = {
        "similarity": "expected_likelihood",
        "exact": False,
        "scale": -1.0,
        "entity_labels": list("abcdefghijkl"),
        "relation_labels": list("abcd"),
        "known": graph.known[1:],
        "entities": Gaussian(graph.entities.mean, np.nextafter(graph.entities.variance, 9)),
        "relations": oracle.rows(graph.relations, [1, 0, 2, 3]),
    }
    version = graph.put(client).version
    others = {dataclasses.replace(graph, **{name: value}).put(client).version for name, value in changes.items()}
    assert len(others - {version}) == len(changes)
    graph.known = np.tile(graph.known[::-1], (2, 1))
    graph.entities = Gaussian(graph.entities.mean.tolist(), graph.entities.variance.astype(np.float64))
    assert graph.put(strict, "same").version == version


def test_a_pinned_handle_gets_its_version_or_an_error_and_a_named_one_follows(client):
    old, following = Graph.random(0).put(client, "pinned"), client.model("pinned")
    new = (graph := Graph.random(1)).put(client, "pinned")
    assert following.top_k(heads=0, relations=0).version == following.score([0, 1], 0, 0)[:1].version == new.version
    graph.check(client.model("pinned", new.version).score(1, 0, 2), 1, 0, 2)
    for call in (old.info, lambda: old.update(known=[[0, 0, 0]]), lambda: client.delete_model("pinned", old.version)):
        with pytest.raises(FailedPrecondition, match=f"is at version {new.version}"):
            call()
    client.delete_model("pinned")
    with pytest.raises(NotFound, match="no model 'pinned'"):
        following.score(0, 0, 0)


def test_a_model_like_another_takes_its_labels_and_known_triples(client):
    first, second = Graph.random(0, known=9, labelled=True), Graph.random(1)
    model = second.put(client, "second", like=first.put(client))
    assert (
        model.version
        == dataclasses.replace(first, entities=second.entities, relations=second.relations).put(client).version
    )
    with pytest.raises(InvalidArgument, match="13 entities and 3 relations"):
        Graph.random(entities=13).put(client, like=model)


@pytest.mark.parametrize("inverse", [False, True])
def test_an_update_gives_the_version_of_the_whole_new_model(device_client, inverse):
    new = Graph.random(entities=1030, known=8, labelled=True, inverse_relations=inverse)
    rows = 2 if inverse else 1
    old = dataclasses.replace(
        new,
        entities=oracle.rows(new.entities, [9, *range(1, 1020)]),
        relations=oracle.rows(new.relations, [*range(rows)] * 2),
        entity_labels=new.entity_labels[:1020],
        relation_labels=new.relation_labels[:2],
        known=None,
    )
    changed = [*range(1020, 1025), 0, *range(1025, 1030)]
    updated = old.put(device_client).update(
        entities=(new.keys(changed), oracle.rows(new.entities, changed)),
        relations=(["r1", "r2"], oracle.rows(new.relations, slice(rows, None))),
        known=new.triple_keys(new.known),
        add=True,
    )
    new.check(updated.score([0, 1029], "r2", "é 1024"), [0, 1029], 2, 1024)
    assert updated.version == new.put(device_client, "whole").version


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "needs entities, relations, known"),
        ({"entities": ([3, 3], Gaussian(np.ones((2, 5)), 1.0))}, "given twice"),
        ({"entities": ([12], Gaussian(np.ones((1, 5)), 1.0))}, "ids run from 0 to 11"),
        ({"entities": ([13], Gaussian(np.ones((1, 5)), 1.0)), "add": True}, "ids run from 0 to 12"),
        ({"entities": ([1], Gaussian(np.ones((2, 5)), 1.0))}, r"its keys need \(1, 5\)"),
        ({"relations": ([1], Gaussian(np.ones((1, 5)), 0.0))}, "above zero"),
        ({"relations": ([1], Gaussian(np.full((1, 5), 1e30), 1.0))}, "float32's range"),
        ({"known": [[0, 3, 0]]}, r"known\[0, 1\] is 3"),
    ],
)
def test_a_bad_update_leaves_the_model_as_it_was(client, change, message):
    graph = Graph.random()
    model = graph.put(client)
    with pytest.raises(InvalidArgument, match=message):
        model.update(**change)
    graph.served(model, graph.triples(6), "tail")


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_an_updated_file_reloads_to_the_same_version(strict, folder, dtype):
    random, name = np.random.default_rng(0), f"durable-{dtype.__name__}"
    graph = Graph.random(entities=1500, known=4)
    graph.entities = Gaussian(graph.entities.mean.astype(dtype), random.uniform(1, 2, 1500).astype(dtype))
    model = graph.put(strict, name).update(entities=([1500, 3], oracle.gaussians(random, 2, 5)), add=True)
    model = model.update(known=[[1500, 0, 3]])
    assert (model.storage, model.info().entities, model.info().known_triples) == ("disk", 1501, 5)
    eventually(lambda: file_version(folder / f"{name}.safetensors") == model.version)
    os.link(folder / f"{name}.safetensors", folder / f"{name}-copy.safetensors")
    assert eventually(lambda: _version(strict, f"{name}-copy")) == model.version
    strict.delete_model(name)
    assert not (folder / f"{name}.safetensors").exists()


def test_a_temporary_model_is_never_on_disk_and_goes_when_its_lease_runs_out(tmp_path, monkeypatch):
    with embedded(tmp_path, device="cpu", lease_seconds=3600) as client:
        Graph.random().put(client, "lasting")
        model = Graph.random().put(client, "leased", temporary=True).update(known=[[0, 0, 1]])
        assert (model.info().storage, list(tmp_path.glob("*leased*"))) == ("temporary", [])
        with pytest.raises(FailedPrecondition, match="cannot replace the lasting model"):
            Graph.random().put(client, "lasting", temporary=True)
        monkeypatch.setattr(registry, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3601))
        eventually(lambda: [info.name for info in client.models()] == ["lasting"])


def test_each_use_of_a_temporary_model_renews_its_lease(monkeypatch):
    models, now = registry.Registry(), time.monotonic()
    monkeypatch.setattr(registry, "time", SimpleNamespace(monotonic=lambda: now))
    for name in ("used", "idle"):
        models.install(name, SimpleNamespace(version="v"), "temporary")
    for _ in range(3):
        now += 3000
        models.expire(3600)
        models.get("used")
    assert list(models.residents) == ["used"]


def test_no_call_fails_across_100_swaps_and_each_reply_is_of_the_version_it_names(strict, folder):
    graphs = [Graph.random(seed, entities=20 + seed) for seed in range(10)]
    versions = {graph.put(strict, "swapped").version: graph for graph in graphs}
    model = strict.model("swapped")

    def score(handle):
        scores = handle.score(1, 0, range(20))
        return scores.version, range(20), scores

    def search():
        best = model.top_k(heads=1, relations=0, k=20)
        return best.version, best.ids[0], best.scores[0]

    with model.stream() as stream, calling(lambda: score(model), lambda: score(stream), search) as replies:
        for swap in range(100):
            if swap % 40:
                graphs[swap % 10].put(strict, "swapped")
            else:
                version = graphs[swap % 10].save(folder / "swapped.safetensors")
                eventually(lambda version=version: model.info().version == version)
    assert {version for version, *_ in replies} == versions.keys()
    for version, graph in versions.items():
        ids, scores = zip(*(reply[1:] for reply in replies if reply[0] == version), strict=True)
        graph.check(np.array(scores), 1, 0, np.array(ids))


def test_a_bad_file_is_reported_and_the_old_version_goes_on(strict_server, strict, folder, tmp_path):
    old, new, path = Graph.random(0), Graph.random(1), folder / "watched.safetensors"
    model, version = old.put(strict, "watched"), new.save(tmp_path / "new")
    Graph.random(entities=5001, dimension=1000).save(tmp_path / "large")
    whole, failed = (
        (tmp_path / "new").read_bytes(),
        strict_server.metric("gausscore_model_loads_total", outcome="failed"),
    )
    faults = {
        "not a whole": whole[: len(whole) - 50],
        "damaged": whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:],
        "max-model-bytes": (tmp_path / "large").read_bytes(),
    }
    for reason, data in faults.items():
        path.write_bytes(data)
        eventually(lambda reason=reason: reason in _problem(strict, "watched"))
        old.check(model.score(1, 0, 2), 1, 0, 2)
    assert strict_server.metric("gausscore_model_loads_total", outcome="failed") >= failed + 3
    assert strict_server.metric("gausscore_model_file_problems") == 1
    with pytest.raises(FailedPrecondition, match="not the version being served"):
        model.update(known=[[0, 0, 1]])
    path.write_bytes(whole)
    eventually(lambda: _version(strict, "watched") == version)
    assert not _problem(strict, "watched")
    path.unlink()
    eventually(lambda: not _version(strict, "watched"))


def test_the_report_of_a_file_with_an_unusable_name_goes_with_the_file(strict, folder):
    path = folder / os.fsdecode(b"caf\xe9.safetensors")
    Graph.random().save(path)
    assert "cannot name a model" in eventually(lambda: _problem(strict, "caf?"))
    path.unlink()
    eventually(lambda: not _problem(strict, "caf?"))
