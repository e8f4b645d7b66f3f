"""The models folder at awkward moments, which an embedded server lets a test arrange."""

import threading

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from gausscore import Gaussian
from gausscore_server import embedded
from gausscore_server.engine.store.journal import replay
from gausscore_server.kernels.cpu.backend import CpuBackend
from gausscore_server.models import tensor_file
from tests.callers import eventually
from tests.graphs import Graph


def _versions(client):
    return {info.name: info.version for info in client.models()}


def test_a_file_refused_for_lack_of_memory_is_loaded_once_there_is_enough(tmp_path, monkeypatch):
    version, free = Graph.random(entities=5000).save(tmp_path / "waiting.safetensors"), 100_000
    monkeypatch.setattr("gausscore_server.engine.store.persistence.follower._FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(CpuBackend, "memory", lambda _: (0, free))
    with embedded(tmp_path, device="cpu") as client:
        assert "cpu has 100,000 free" in client.models().problems["waiting"]
        free = 10**9
        assert eventually(lambda: _versions(client)) == {"waiting": version}
        assert not client.models().problems


def test_a_refused_file_that_is_removed_is_no_longer_a_problem(tmp_path):
    with embedded(tmp_path, device="cpu") as client:
        version = Graph.random().put(client, "m", temporary=True).version
        (tmp_path / "m.safetensors").write_text("junk")
        eventually(lambda: client.models().problems)
        (tmp_path / "m.safetensors").unlink()
        eventually(lambda: not client.models().problems)
        assert _versions(client) == {"m": version}


def test_a_file_that_is_removed_while_it_loads_is_no_problem(tmp_path, monkeypatch, caplog):
    Graph.random().save(tmp_path / "m.safetensors")
    load = replay.loaded_model
    monkeypatch.setattr(replay, "loaded_model", lambda path, budget: path.unlink(True) or load(path, budget))
    with embedded(tmp_path, device="cpu") as client:
        assert not _versions(client)
    assert "refused" not in caplog.text


def test_a_query_is_answered_while_an_upload_waits_for_the_disk_to_create_its_file(tmp_path, monkeypatch):
    create, answers = tensor_file.TensorWriter.__init__, []

    def ask_and_create(*given):
        (asking := threading.Thread(target=lambda: answers.append(_versions(client)))).start()
        asking.join(60)
        assert answers
        create(*given)

    with embedded(tmp_path, device="cpu") as client:
        monkeypatch.setattr(tensor_file.TensorWriter, "__init__", ask_and_create)
        assert Graph.random().put(client, "m").storage == "disk"


def test_a_link_that_cannot_be_followed_is_refused_alone(tmp_path):
    version, link = Graph.random().save(tmp_path / "sound.safetensors"), tmp_path / "loop.safetensors"
    link.symlink_to(link)
    with embedded(tmp_path, device="cpu") as client:
        assert _versions(client) == {"sound": version}
        assert "symbolic links" in client.models().problems["loop"]


def test_a_file_that_replaces_an_upload_as_it_is_published_is_served(tmp_path, monkeypatch):
    version = Graph.random(1).save(other := tmp_path / ".other")
    with embedded(tmp_path, device="cpu") as client:
        monkeypatch.setattr(tensor_file, "sync_folder", lambda _: other.replace(tmp_path / "graph.safetensors"))
        assert Graph.random(0).put(client).version != version
        eventually(lambda: _versions(client) == {"graph": version})


def test_an_update_is_not_rounded_to_fit_a_file_of_integers(tmp_path):
    graph, path = Graph.random(), tmp_path / "graph.safetensors"
    graph.entities.mean[:] = np.arange(5)
    graph.save(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path) | {"entity_mean": graph.entities.mean.astype(np.int32)}, path, metadata)
    with embedded(tmp_path, device="cpu") as client:
        version = client.model("graph").update(entities=([3], Gaussian(np.full((1, 5), 0.5), 1.0))).version
    with embedded(tmp_path, device="cpu") as client:
        assert _versions(client) == {"graph": version}
