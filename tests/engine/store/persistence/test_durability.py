"""The models folder under kills, full and read-only disks, and names that are paths."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import gausscore
from gausscore_server import embedded
from gausscore_server.engine.store.persistence import journal_folding
from tests import faults
from tests.folders import file_version
from tests.operating import call, contents, eventually, request_class, table, write_model
from tests.servers import COMMAND, Server


def after_restart(folder):
    """The version of each model that a new server finds."""
    with embedded(folder, device="cpu") as client:
        models = client.models()
    assert not models.problems
    assert [path.name for path in folder.glob(".*")] == [".gausscore"]
    return {model.name: model.version for model in models}


def test_sigkill_keeps_what_was_acknowledged_and_nothing_of_what_was_not(tmp_path):
    (folder := tmp_path / "models").mkdir()
    server = Server(folder, command=faults.COMMAND, env={"FAULTS": str(tmp_path)})
    with (
        server,
        server.client() as client,
        grpc.insecure_channel(server.target) as channel,
        ThreadPoolExecutor() as pool,
    ):
        models = {name: client.put_model(name, **contents()) for name in ("arriving", "written", "sealed", "deleted")}
        client.put_model("temporary", temporary=True, **contents())
        client.delete_model(models.pop("deleted").name)
        assert {model.storage for model in models.values()} == {"disk"}

        def update_and_wait_for_its_fold():
            models["written"] = models["written"].update(entities=([3], table(1, seed=9)))
            server.process.wait()
            client.models()

        # Two uploads and a fold, each stopped at another stage.
        def half_an_upload():
            size = 4 << 21
            mean = {"dtype": "DATA_TYPE_FLOAT32", "shape": [1 << 15, 64], "range": {"length": size}}
            entities = {"mean": mean, "variance": mean | {"range": {"offset": size, "length": size}}}
            model = {"settings": {"similarity": "SIMILARITY_KL"}, "entities": entities}
            yield request_class("PutModel")(name="arriving", contents=model, payload={"size": 2 * size})
            yield from [request_class("PutModel")(payload={"chunk": bytes(1 << 20)})] * 8
            server.process.wait()

        changes = []
        try:
            changes.append(pool.submit(call, channel, "PutModel", (m.SerializeToString() for m in half_an_upload())))
            eventually(lambda: any(path.stat().st_size > 1 << 21 for path in folder.glob(".*")))
            for stage, change in [
                ("publish", lambda: client.put_model("sealed", **contents(seed=5))),
                ("seal", update_and_wait_for_its_fold),
            ]:
                (tmp_path / stage).touch()
                changes.append(pool.submit(change))
                eventually((tmp_path / f"{stage}-held").exists)
        finally:
            server.process.kill()
        assert changes[0].result()[0] == "UNAVAILABLE"
        assert all(isinstance(change.exception(), gausscore.Unavailable) for change in changes[1:])
    assert len(list(folder.glob(".*.partial"))) == 3
    assert after_restart(folder) == {name: model.version for name, model in models.items()}


def test_without_a_folder_the_reply_says_that_a_model_is_in_memory(client):
    assert client.put_model("fleeting", **contents()).storage == "memory"
    client.delete_model("fleeting")


def on_own_mount(folder, mount):
    """A server that alone sees a mount over its folder."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{mount}; exec "$@"', str(folder)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    return Server(folder, command=[*prefix, *COMMAND])


def test_a_full_disk_is_a_clear_error_and_costs_neither_the_old_version_nor_space(tmp_path):
    with on_own_mount(tmp_path, 'mount -t tmpfs -o size=1m tmpfs "$0"') as server, server.client() as client:
        old = client.put_model("m", **contents(1200, 64))  # 0.6 MB, so that a second copy does not fit
        for change in (
            lambda: client.put_model("m", **contents(50_000, 64)),
            lambda: client.put_model("m", **contents(1200, 64, seed=1)),
            lambda: old.update(entities=(range(1200), table(1200, 64, seed=1))),
        ):
            with pytest.raises(gausscore.ResourceExhausted, match="models folder: No space left on device"):
                change()
        assert client.model("m").info().version == old.version
        assert client.put_model("small", **contents(600, 64)).storage == "disk"


def test_a_read_only_folder_serves_and_takes_only_temporary_models(tmp_path):
    version = write_model(tmp_path / "m.safetensors")
    with on_own_mount(tmp_path, 'mount --bind -o ro "$0" "$0"') as server, server.client() as client:
        for change in (
            lambda: client.put_model("m", **contents(seed=1)),
            lambda: client.model("m").update(entities=([0], table(1))),
            lambda: client.delete_model("m"),
        ):
            with pytest.raises(gausscore.FailedPrecondition, match="models folder: Read-only file system"):
                change()
        assert client.model("m").info().version == version
        assert client.put_model("trial", temporary=True, **contents()).storage == "temporary"


def test_a_replica_on_a_read_only_mount_follows_updates_and_folds_without_loading(tmp_path, monkeypatch):
    write_model(path := tmp_path / "m.safetensors")
    monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 0)
    with on_own_mount(tmp_path, 'mount --bind -o ro "$0" "$0"') as server, server.client() as replica:
        with embedded(tmp_path, device="cpu") as writer:
            for seed in range(1, 4):
                version = writer.model("m").update(entities=([0], table(1, seed=seed))).version
                eventually(lambda version=version: file_version(path) == replica.model("m").info().version == version)
            assert server.metric("gausscore_model_loads_total") == 1
            writer.delete_model("m")
            eventually(lambda: "m" in replica.models().kept and not replica.models())
        assert not [line for line in server.log if '"level": "info"' not in line]


def test_a_name_cannot_leave_the_models_folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    outside = write_model(tmp_path / "outside.safetensors")
    good = ["a b", "-rf", "a..b", "é" * 64, "%2e%2e%2fx", "a.safetensors", "*", "．．／x", '"{x}"']
    bad = [
        "../outside",
        str(tmp_path / "outside"),
        "a/b",
        "..\\outside",
        "..",
        ".",
        ".hidden",
        "",
        "a\0",
        "a\nb",
        "é" * 65,
    ]
    with embedded(folder, device="cpu") as client:
        for name in bad:
            with pytest.raises(gausscore.InvalidArgument, match="cannot name a model"):
                client.put_model(name, **contents(seed=1))
            with pytest.raises(gausscore.NotFound):
                client.delete_model(name)
        versions = {name: client.put_model(name, **contents()).version for name in good}
    assert after_restart(folder) == versions
    assert after_restart(tmp_path) == {"outside": outside}
    assert {path.name for path in folder.glob("[!.]*")} == {f"{name}.safetensors" for name in good}
