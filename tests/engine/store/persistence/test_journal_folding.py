"""Which server folds a journal and when, and what an update may assume about the one before it."""

import shutil
import threading

import numpy as np
import pytest

from gausscore import DeadlineExceeded, FailedPrecondition, Gaussian
from gausscore_server import embedded
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.persistence import journal_folding
from gausscore_server.engine.store.persistence.journal_folding import JournalFolding
from tests.callers import eventually
from tests.folders import file_version
from tests.graphs import Graph


def change(client, value):
    return client.model("m").update(entities=([0], Gaussian(np.full((1, 5), float(value)), 1.0))).version


@pytest.fixture
def path(tmp_path):
    Graph.random().save(path := tmp_path / "m.safetensors")
    return path


@pytest.mark.parametrize("moment", ["later", "at shutdown"])
def test_a_server_folds_the_updates_of_one_that_was_killed(path, monkeypatch, moment):
    async def nothing(_):
        pass

    with embedded(path.parent, device="cpu") as survivor:
        with monkeypatch.context() as patch:
            patch.setattr(journal_folding, "_PAUSE_SECONDS", 1e9)
            patch.setattr(JournalFolding, "fold_all", nothing)
            with embedded(path.parent, device="cpu") as killed:
                version = change(killed, 1)
        eventually(lambda: survivor.model("m").info().version == version)
        if moment == "later":
            monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 0)
            monkeypatch.setattr(journal_folding, "_OTHERS_SECONDS", 0)
            eventually(lambda: file_version(path) == version)
    assert file_version(path) == version


def test_updates_have_not_paused_while_another_server_makes_them(path, monkeypatch):
    """The clock moves a second with each update, and the first server looks at least once in between."""
    clock, looks, is_due = [0.0], [], JournalFolding._is_due

    def look(self, name, stored):
        looks.append((name in self._files.to_fold, stored.model.version, is_due(self, name, stored)))
        return False

    monkeypatch.setattr(journal_folding, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(JournalFolding, "_is_due", look)
    with embedded(path.parent, device="cpu") as first, embedded(path.parent, device="cpu") as second:
        for client in (first, second, second, second):
            version = change(client, clock[0])
            eventually(lambda version=version: sum(each[:2] == (True, version) for each in looks) >= 3)
            eventually(lambda version=version: first.model("m").info().version == version)
            clock[0] += 0.9
        assert not any(due for *_, due in looks)
        clock[0] += 2
        eventually(lambda: looks[-1][2])


def test_a_fold_does_not_begin_if_it_would_fill_the_disk(path, monkeypatch, caplog):
    before, usage = file_version(path), shutil.disk_usage(path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=path.stat().st_size - 1))
    monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 0)
    with embedded(path.parent, device="cpu") as client:
        change(client, 1)
        eventually(lambda: any("free bytes" in getattr(record, "reason", "") for record in caplog.records))
        version = change(client, 2)
        assert file_version(path) == before
        monkeypatch.undo()
    assert file_version(path) == version


def test_an_update_builds_on_a_file_that_was_published_during_the_one_before(path, monkeypatch):
    theirs, append = Graph.random(1).save(other := path.with_name(".theirs")), Journal.append
    with embedded(path.parent, device="cpu") as client:
        change(client, 1)
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "append", lambda *given: (append(*given), other.replace(path))[0])
            change(client, 2)
        version = change(client, 3)
        assert Graph.random(1).put(client, "m").version == theirs
        assert change(client, 3) == version


def test_names_that_differ_in_case_share_no_file(tmp_path, monkeypatch):
    with embedded(tmp_path, device="cpu") as client:
        versions = {name: Graph.random(seed).put(client, name).version for seed, name in enumerate(["shop", "Shop"])}
        assert {info.name: info.version for info in client.models()} == versions
        client.delete_model("Shop")
        monkeypatch.setattr(Folder, "file", lambda self, name: self.path / f"{name.lower()}.safetensors")
        for write in (lambda: Graph.random(2).put(client, "SHOP"), lambda: client.delete_model("SHOP")):
            with pytest.raises(FailedPrecondition, match=r"ignores case.*'shop'"):
                write()
        monkeypatch.undo()
    assert file_version(tmp_path / "shop.safetensors") == versions["shop"]


@pytest.mark.parametrize("is_written", [False, True])
def test_expired_updates_wait_their_turn_and_leave_no_rows_behind(path, monkeypatch, is_written):
    """The first expires while it syncs, when its row is already in the log that all versions share."""
    graph, append, began, go_on, appending = Graph.random(), Journal.append, threading.Event(), threading.Event(), []

    def slow(*given):
        appending.append(given)
        began.set()
        go_on.wait(60)
        if not is_written:
            raise OSError(28, "No space left on device")
        return append(*given)

    def update(row, value, **options):
        return client.model("m").update(entities=([row], Gaussian(np.full((1, 5), value), 1.0)), **options)

    with embedded(path.parent, device="cpu") as client:
        update(0, 1.0)
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "append", slow)
            while not began.is_set():
                with pytest.raises(DeadlineExceeded):
                    update(1, 2.0, timeout=0.1)
            for row in (2, 3):
                with pytest.raises(DeadlineExceeded):
                    update(row, 3.0, timeout=0.05)
            assert len(appending) == 1
        go_on.set()
        model = update(4, 4.0)
        # An update that has expired may still take effect, but only whole.
        means = model.read().entities.mean
        landed = {row: 3.0 for row in (2, 3) if means[row, 0] == 3}
        for row, value in ({0: 1.0, 4: 4.0} | ({1: 2.0} if is_written else {}) | landed).items():
            graph.entities.mean[row], graph.entities.spread[row] = value, 1
        graph.served(model, graph.triples(6), "tail")
        assert model.version == graph.put(client, "same").version
