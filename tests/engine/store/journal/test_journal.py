"""Updates in a journal: who sees them, when they are folded, and what damage and other people's files do to them."""

import contextlib
import os
import shutil
import subprocess

import numpy as np
import pytest

from gausscore import FailedPrecondition, Gaussian, InvalidArgument
from gausscore_server import embedded
from gausscore_server.engine.store.disk import swap
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.journal import replay
from gausscore_server.engine.store.journal.history import History
from gausscore_server.engine.store.journal.history_writer import HistoryWriter
from gausscore_server.engine.store.journal.records import Base, DamagedJournal, Journal
from gausscore_server.engine.store.persistence import journal_folding
from gausscore_server.models.tensor_file import TensorWriter
from tests.callers import eventually
from tests.commands import gausscore
from tests.folders import file_version, newest_journal
from tests.graphs import Graph


def row(value):
    return Gaussian(np.full((1, 5), float(value)), 1.0)


def served(client):
    return {info.name: info.version for info in client.models()}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    return folder


@pytest.fixture
def versions(folder, no_folds):
    """The versions of a model "m": in its file, and after each of the three updates in its journal."""
    with embedded(folder, device="cpu") as client:
        first = Graph.random().put(client, "m").version
        return [first, *(client.model("m").update(entities=([i], row(i))).version for i in range(3))]


@pytest.fixture
def journal(tmp_path):
    """A journal of three records, its bytes, and its size before each record."""
    with (path := tmp_path / "1.journal").open("wb") as file:
        Journal.write(file, Base("0" * 24, "file", 0, 0, "", 1), None)
    journal, offset, earlier = Journal.open(path), 0, []
    for i in range(3):
        earlier.append(path.read_bytes())
        offset = journal.append(offset, b"change %d" % i, str(i) * 24)
    return journal, earlier


def test_a_record_torn_at_any_byte_is_ignored_and_then_written_over(journal):
    journal, earlier = journal
    before, last = earlier[2], journal.path.read_bytes()[len(earlier[2]) :]
    for torn in [last[:size] + rest for size in range(len(last)) for rest in (b"", b"\xff" * 100)]:
        journal.path.write_bytes(before + torn)
        assert [record.change for record in journal.records(0)] == [b"change 0", b"change 1"]
    journal.append(list(journal.records(0))[-1].end, b"new", "9" * 24)
    assert [record.change for record in journal.records(0)] == [b"change 0", b"change 1", b"new"]
    assert journal.last_version() == "9" * 24


def test_no_changed_or_missing_byte_loses_an_acknowledged_record_silently(journal):
    path = journal[0].path
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with contextlib.suppress(DamagedJournal):
                assert [record.change for record in Journal.open(path).records(0)] == [
                    b"change %d" % i for i in range(3)
                ]


def test_an_update_syncs_once_and_leaves_the_file_alone(folder, versions, monkeypatch):
    with embedded(folder, device="cpu") as client:
        syncs, fsync = [], os.fsync
        monkeypatch.setattr(os, "fsync", lambda file: syncs.append(fsync(file)))
        client.model("m").update(entities=([5], row(5)))
        assert len(syncs) == 1
    assert file_version(folder / "m.safetensors") == versions[0]


def test_an_update_syncs_the_file_that_it_follows_if_someone_else_published_that(folder, monkeypatch):
    Graph.random().save(saved := folder / ".saved")
    path, synced, fsync = shutil.copy(saved, folder / "m.safetensors"), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino) or fsync(file))
    with embedded(folder, device="cpu") as client:
        client.model("m").update(entities=([0], row(0)))
        assert path.stat().st_ino in synced


def test_every_reader_of_a_folder_sees_its_updates(folder, versions, tmp_path):
    (tmp_path / "link.safetensors").symlink_to(folder / "m.safetensors")
    files = {"file": folder / "m.safetensors", "link": tmp_path / "link.safetensors"}
    with embedded(folder, files=files, device="cpu") as client:
        assert served(client) == dict.fromkeys(["m", *files], versions[-1])
    (tmp_path / "test.txt").write_text("0\t0\t1\n")
    report = gausscore("evaluate", files["file"], "--test", tmp_path / "test.txt", "--device", "cpu", "--json")
    assert versions[-1] in report.out


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_a_copy_of_the_folder_has_the_updates_and_takes_more(folder, versions, tmp_path, copy):
    path = shutil.copytree(folder, tmp_path / "backup", copy_function=copy) / "m.safetensors"
    with embedded(path.parent, device="cpu") as client:
        newest = client.model("m").update(entities=([7], row(7)), replaces=versions[-1]).version
    with embedded(path.parent, device="cpu") as client:
        assert served(client) == {"m": newest}
        shutil.copy(path, path.with_name(".new")).replace(path)
        eventually(lambda: served(client) == {"m": versions[0]})


@pytest.mark.parametrize("move", [os.replace, shutil.copyfile])
@pytest.mark.parametrize("is_running", [False, True])
def test_a_published_file_wins_even_if_it_is_the_journal_s_own_base(folder, versions, is_running, move):
    def publish():
        move(shutil.copy2(folder / "m.safetensors", folder / ".new"), folder / "m.safetensors")

    if not is_running:
        publish()
    with embedded(folder, device="cpu") as client:
        if is_running:
            publish()
        eventually(lambda: served(client) == {"m": versions[0]})
        assert client.rollback("m").version == versions[-1]


@pytest.mark.parametrize(("at", "intact"), [(-40, 2), (40, 0)], ids=["last record", "header"])
def test_a_damaged_journal_is_reported_until_the_model_is_published_again(folder, versions, at, intact):
    data = bytearray((path := newest_journal(folder, "m")).read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    with pytest.raises(FailedPrecondition, match="is damaged"), embedded(files={"m": folder / "m.safetensors"}):
        pass
    with embedded(folder, device="cpu") as client:
        assert served(client) == {"m": versions[intact]}
        assert f"{path.name}' is damaged" in client.models().problems["m"]
        with pytest.raises(FailedPrecondition, match="is damaged"):
            client.model("m").update(entities=([0], row(9)))
        assert path.read_bytes() == data
        client.put_model("m", **vars(client.model("m").read())).update(entities=([0], row(9)))
        assert not client.models().problems


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, path.stat().st_size - 50)])
def test_a_running_server_keeps_the_updates_that_its_journal_loses(folder, versions, harm):
    with embedded(folder, device="cpu") as client:
        harm(newest_journal(folder, "m"))
        assert "its journal" in eventually(lambda: client.models().problems.get("m"))
        assert served(client) == {"m": versions[-1]}


def test_an_update_whose_sync_fails_is_not_there_later(folder, versions, monkeypatch):
    def fail(_):
        raise OSError(5, "Input/output error")

    with embedded(folder, device="cpu") as client:
        with monkeypatch.context() as patch, pytest.raises(FailedPrecondition, match="Input/output error"):
            patch.setattr(os, "fsync", fail)
            client.model("m").update(entities=([0], row(9)))
        with pytest.raises(InvalidArgument):
            client.model("m").update(entities=([0], row(1e30)))
    with embedded(folder, device="cpu") as client:
        assert served(client) == {"m": versions[-1]}


@pytest.mark.parametrize("setting", ["_PAUSE_SECONDS", "_LARGE_BYTES", None], ids=["pause", "large", "shutdown"])
def test_a_journal_is_folded_into_the_file(folder, monkeypatch, setting):
    monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 1e9)
    with embedded(folder, device="cpu") as client:
        version = Graph.random().put(client, "m").update(entities=([0], row(1)), tag={"sale": [1]}).version
        if setting:
            monkeypatch.setattr(journal_folding, setting, 0)
            eventually(lambda: file_version(folder / "m.safetensors") == version)
        assert not client.models().kept
    assert file_version(folder / "m.safetensors") == version


def test_updates_go_on_during_a_fold_and_a_replica_follows_without_loading(folder, monkeypatch):
    Graph.random().save(folder / "m.safetensors")
    seal, later = TensorWriter.seal, []

    def update_and_seal(*arguments):
        if len(later) < 3:
            later.append(writer.model("m").update(entities=([1], row(len(later)))).version)
        seal(*arguments)

    with embedded(folder, device="cpu") as replica, embedded(folder, device="cpu") as writer:
        monkeypatch.setattr(replay, "loaded_model", None)
        monkeypatch.setattr(TensorWriter, "seal", update_and_seal)
        monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 0)
        writer.model("m").update(entities=([0], row(9)))
        eventually(lambda: len(later) == 3 and file_version(folder / "m.safetensors") == later[-1])
        last = writer.model("m").update(entities=([2], row(2))).version
        eventually(lambda: served(replica) == {"m": last})
        assert not replica.models().problems


def test_a_reader_finds_the_old_version_or_the_new_between_any_two_steps(folder, monkeypatch):
    history, seen = History(folder / "m.safetensors"), []

    def looking(original):
        def call(*arguments, **options):
            if (view := history.look()).file:
                seen.append(view.current[0].last_version() if view.current else view.version)
            return original(*arguments, **options)

        return call

    with embedded(folder, device="cpu") as client:
        made = [Graph.random().put(client, "m").version]
        for owner, name in [(os, each) for each in ("rename", "replace", "unlink", "link")] + [(swap, "_rename")]:
            monkeypatch.setattr(owner, name, looking(getattr(owner, name)))
        monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 0)
        made.append(client.model("m").update(entities=([0], row(0))).version)
        eventually(lambda: file_version(history.file) == made[-1])
        monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 1e9)
        made.append(client.model("m").update(entities=([1], row(1))).version)
        made += [Graph.random(1).put(client, "m").version, client.rollback("m").version]
    assert [version for version, before in zip(seen, [None, *seen], strict=False) if version != before] == made[1:]


@pytest.mark.parametrize("is_published", [False, True])
def test_a_rollback_that_was_killed_happened_whole_or_not_at_all(folder, versions, is_published):
    with embedded(folder, device="cpu") as client:
        uploaded = Graph.random(1).put(client, "m").version
    history = HistoryWriter(folder / "m.safetensors")
    journal, _ = history.kept(view := history.look())
    with history.copy_of_file(journal) as file:
        history.prepare(file.stat(), journal.base.version, journal, 0)
        assert not is_published or Folder(folder).replace("m", file, view.file)
    with embedded(folder, device="cpu") as client:
        found = served(client)["m"], client.models().kept["m"].version
        assert found == ((versions[-1], uploaded) if is_published else (uploaded, versions[-1]))
        client.model("m").update(entities=([0], row(9)))


# A file system may give a restored file the inode that it had before. The last of these makes sure that it does.
RESTORES = [
    "cp -a backup/. models",
    "tar -C backup -c . | tar -C models -x",
    "cp -a backup/. models; for f in $(cd backup; find . -name '*tensors'); do rm models/$f; ln same models/$f; done",
]


@pytest.mark.parametrize("restore", RESTORES, ids=["cp", "tar", "the same inode"])
@pytest.mark.parametrize("since", ["update", "fold", "upload"])
def test_a_backup_that_is_restored_over_the_folder_has_its_updates(folder, versions, monkeypatch, restore, since):
    subprocess.run(["cp", "-a", "models", "backup"], cwd=folder.parent, check=True)
    (folder.parent / "same").hardlink_to(folder / "m.safetensors")
    if since == "fold":
        monkeypatch.undo()
    with embedded(folder, device="cpu") as client:
        if since == "upload":
            Graph.random(1).put(client, "m")
        client.model("m").update(entities=([7], row(7)))
    subprocess.run(["sh", "-c", restore], cwd=folder.parent, check=True)
    with embedded(folder, device="cpu") as client:
        newest = client.model("m").update(entities=([8], row(8)), replaces=versions[-1]).version
    with embedded(folder, device="cpu") as client:
        assert (served(client), client.models().problems) == ({"m": newest}, {})


def test_an_update_may_have_no_rows(client):
    model, none = Graph.random().put(client, "no-rows"), ([], Gaussian(np.empty((0, 5)), 1.0))
    assert model.update(entities=none, remove=[], tag={}).version == model.version
    assert model.update(entities=none, tag={"sale": [1]}).info().tags == {"sale": 1}
    client.delete_model("no-rows")
