"""Conditional writes, kept versions and rollback."""

import asyncio
import os
import shutil
import stat

import numpy as np
import pytest

from gausscore import AsyncClient, FailedPrecondition, Gaussian, InvalidArgument, NotFound
from gausscore_server import embedded
from gausscore_server.engine.store.disk import swap
from tests.callers import eventually
from tests.commands import gausscore
from tests.graphs import Graph

ONES = Gaussian(np.ones((1, 5)), 1.0)


def kept(client):
    return {name: each.version for name, each in client.models().kept.items()}


@pytest.fixture(params=["client", "strict"], ids=["memory", "disk"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_write_with_replaces_needs_that_version(either):
    with pytest.raises(FailedPrecondition, match="does not exist"):
        Graph.random(0).put(either, "guarded", replaces="0" * 24)
    first, model = Graph.random(0).put(either, "guarded", replaces="").version, either.model("guarded")
    second = model.update(entities=([0], ONES), replaces=first).version
    for stale in (
        lambda: Graph.random(1).put(either, "guarded", replaces=""),
        lambda: Graph.random(1).put(either, "guarded", replaces=first),
        lambda: model.update(entities=([1], ONES), replaces=first),
        lambda: either.delete_model("guarded", replaces=first),
    ):
        with pytest.raises(FailedPrecondition, match=f"is at version {second}"):
            stale()
    either.delete_model("guarded", replaces=Graph.random(1).put(either, "guarded", replaces=second).version)


def test_a_trainer_publishes_with_replaces(client):
    with client.trainer([[0, 0, 1], [1, 0, 2]], dimension=2) as trainer:
        version = trainer.publish("trained-once", replaces="").version
        with pytest.raises(FailedPrecondition, match=f"is at version {version}"):
            trainer.publish("trained-once", replaces="")
        client.delete_model(trainer.publish("trained-once", replaces=version).name)


def test_replaces_must_be_a_version(client):
    for call in (
        lambda: Graph.random().put(client, replaces=False),
        lambda: client.rollback("m", replaces=client.model("m")),
        lambda: client.delete_model("m", replaces=""),
        lambda: client.delete_model("m", "a", replaces="b"),
        lambda: client.model("m").update(entities=([0], ONES), replaces=""),
    ):
        with pytest.raises(InvalidArgument, match="replaces"):
            call()


@pytest.mark.parametrize("exists", [False, True])
def test_a_conditional_upload_loses_to_a_file_that_comes_at_the_last_instant(tmp_path, monkeypatch, exists):
    theirs, rename = Graph.random(1).save(other := tmp_path / ".theirs"), swap._rename

    def overtaken(*arguments):
        if other.exists():
            other.replace(tmp_path / "m.safetensors")
        return rename(*arguments)

    with embedded(tmp_path, device="cpu") as client:
        replaces = Graph.random(0).put(client, "m").version if exists else ""
        monkeypatch.setattr(swap, "_rename", overtaken)
        with pytest.raises(FailedPrecondition, match=f"is at version {theirs}"):
            Graph.random(2).put(client, "m", replaces=replaces)


def test_a_rollback_restores_the_updates_and_can_be_undone(strict, strict_server):
    graph = Graph.random(0)
    good = graph.put(strict, "undo").update(entities=([0], ONES)).version
    graph.entities.mean[0] = graph.entities.spread[0] = 1
    with pytest.raises(FailedPrecondition, match="no earlier version"):
        strict.rollback("undo")
    with pytest.raises(NotFound):
        strict.rollback("unod")
    for _ in range(2):  # an upload that is sent twice must not displace the good version for good
        bad = Graph.random(1).put(strict, "undo").version
    assert kept(strict)["undo"] == good
    assert strict_server.metric("gausscore_kept_bytes") >= strict.models().kept["undo"].bytes > 0
    with pytest.raises(FailedPrecondition, match=f"is at version {bad}"):
        strict.rollback("undo", replaces=good)
    graph.served(strict.rollback("undo", replaces=bad), graph.triples(6), "tail")

    async def undo():
        async with AsyncClient(strict.target) as client:
            return (await client.rollback("undo")).version

    assert asyncio.run(undo()) == bad
    strict.delete_model("undo")
    assert bad in gausscore("models", "--server", strict.target).out
    assert gausscore("models", "--server", strict.target, "--json").json["kept"]["undo"]["version"] == bad
    assert f"back to version {bad}" in gausscore("rollback", "undo", "--server", strict.target, "--replaces", "").out
    assert "undo" not in kept(strict)


def test_a_server_without_a_folder_says_why_it_cannot_roll_back(client):
    with pytest.raises(FailedPrecondition, match="only a server with a models folder"):
        client.rollback("m")


def _rename_over(path, other):
    other.replace(path)


def _write_junk(path, _):
    path.write_text("junk")


def _remove(path, _):
    path.unlink()


def _copy_over(path, other):
    shutil.copyfile(other, path)


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("displace", [_rename_over, _copy_over, _write_junk, _remove])
def test_a_version_is_kept_however_its_file_is_displaced(tmp_path, monkeypatch, displace, has_links):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    Graph.random(0).save(path := tmp_path / "m.safetensors")
    Graph.random(1).save(other := tmp_path / ".other")
    with embedded(tmp_path, device="cpu") as client:
        version = client.model("m").update(entities=([0], ONES), remove=[3]).version
        displace(path, other)
        eventually(lambda: kept(client) == {"m": version})
        assert client.rollback("m").version == version
        assert not client.models().problems
    with embedded(files={"m": path}, device="cpu") as client:
        assert client.model("m").info().version == version


def test_kept_versions_stay_within_their_limit_and_the_oldest_go_first(tmp_path):
    def disk():
        return sum({path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*.safetensors")}.values())

    with embedded(tmp_path, device="cpu", max_kept_bytes=100_000) as client:
        for name, entities in (("b", 1000), ("a", 1000), ("c", 1000), ("large", 3000)):  # 40 bytes each
            graph = Graph.random(entities=entities)
            graph.entities = Gaussian(graph.entities.mean.astype("f4"), graph.entities.spread.astype("f4"))
            graph.put(client, name)
            client.delete_model(name)
        assert kept(client).keys() == {"a", "c"}
        assert 80_000 < disk() <= 100_000
    with embedded(tmp_path, device="cpu", max_kept_bytes=0) as client:
        assert not kept(client)
    assert not list((tmp_path / ".gausscore").iterdir())


def test_a_deleted_model_s_updates_do_not_come_back_with_its_file(tmp_path):
    first, path = Graph.random().save(saved := tmp_path / ".saved"), tmp_path / "m.safetensors"
    os.link(saved, path)
    with embedded(tmp_path, device="cpu") as client:
        client.model("m").update(entities=([0], ONES))
        client.delete_model("m")
        os.link(saved, path)
        assert eventually(client.models)[0].version == first


@pytest.mark.parametrize(("mode", "is_shared"), [(0o755, False), (0o775, True), (0o1777, False)])
def test_those_who_may_replace_models_may_write_their_history(tmp_path, mode, is_shared):
    tmp_path.chmod(mode)
    umask = os.umask(0o022)
    try:
        with embedded(tmp_path, device="cpu") as client:
            Graph.random().put(client, "m")
    finally:
        os.umask(umask)
    for path in (".gausscore", ".gausscore/m", ".gausscore/m/1.journal"):
        assert bool((tmp_path / path).stat().st_mode & stat.S_IWGRP) == is_shared
