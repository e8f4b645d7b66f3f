"""Several writers on one models folder: two servers, and publishers that take no lock."""

import errno
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gausscore import DeadlineExceeded, FailedPrecondition, Gaussian
from gausscore_server import embedded
from gausscore_server.engine.store.disk import swap
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.disk.lock import FileLock
from gausscore_server.engine.store.disk.status import identity_of
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.engine.store.persistence import follower, journal_folding
from gausscore_server.models import rewriting
from tests.callers import eventually
from tests.folders import file_version
from tests.graphs import Graph

ONES = Gaussian(np.ones((1, 5)), 1.0)


@pytest.fixture(scope="module")
def second(strict, folder):
    """A second writable server on the folder of `strict`, in this process."""
    with embedded(folder, device="cpu") as client:
        yield client


@pytest.fixture
def unwatched(second, monkeypatch):
    """That server, with polls that notice nothing."""
    monkeypatch.setattr(Folder, "changes", lambda *_: [])
    return second


def _once_before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def first(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, first)


def test_two_servers_that_update_one_model_keep_each_other_s_rows(strict, second):
    Graph.random(entities=20).put(strict, "shared")

    def update(client, rows):
        return [client.model("shared").update(entities=([row], ONES)).version for row in rows]

    with ThreadPoolExecutor(2) as pool:
        first, last = pool.map(update, (strict, second), (range(10), range(10, 20)))
    assert len({*first, *last}) == 20
    for client in (strict, second):
        eventually(lambda client=client: (client.model("shared").embeddings(entities=range(20)).mean == 1).all())


@pytest.mark.parametrize(
    ("owner", "step"), [(Journal, "append"), (rewriting, "blocks"), (swap, "replace_if"), (swap, "_rename")]
)
def test_a_file_published_during_an_update_or_its_fold_wins(second, folder, monkeypatch, owner, step):
    model, path = Graph.random(0).put(second, name := f"raced-{step}"), folder / f"{name}.safetensors"
    version = Graph.random(1, entities=13).save(folder / ".theirs")
    monkeypatch.setattr(journal_folding, "_PAUSE_SECONDS", 0)
    _once_before(monkeypatch, owner, step, lambda: (folder / ".theirs").replace(path))
    updated = model.update(entities=([0], ONES))
    eventually(lambda: second.model(name).info().version == version and not list(folder.glob(f".{name}*")))
    assert file_version(path) == version
    assert second.rollback(name).version == updated.version


@pytest.mark.parametrize("pinned", [False, True])
def test_an_update_goes_to_a_file_that_was_just_published(unwatched, folder, pinned):
    model, theirs = Graph.random(0).put(unwatched, "raced"), Graph.random(1, entities=13)
    version = theirs.save(folder / "raced.safetensors")
    if pinned:
        with pytest.raises(FailedPrecondition, match=f"is at version {version}"):
            model.update(entities=([0], ONES))
    else:
        unwatched.model("raced").update(entities=([0], ONES))
        theirs.entities.mean[0] = 1
    assert np.array_equal(unwatched.model("raced").read().entities.mean, theirs.entities.mean)


@pytest.mark.parametrize("when", ["before", "during", "refused"])
def test_deleting_an_old_version_leaves_a_newer_file(unwatched, folder, monkeypatch, when):
    old, path = Graph.random(0).put(unwatched, "kept"), folder / "kept.safetensors"
    Graph.random(1).save(theirs := folder / ".theirs")
    theirs.write_bytes(newer := theirs.read_bytes()[: -9 if when == "refused" else None])
    if when == "during":
        _once_before(monkeypatch, swap, "_hide", lambda: theirs.replace(path))
    else:
        theirs.replace(path)
    with pytest.raises(FailedPrecondition, match="not a whole" if when == "refused" else "is at version"):
        unwatched.delete_model("kept", old.version)
    assert path.read_bytes() == newer
    unwatched.delete_model("kept")
    assert not path.exists()


def test_a_change_waits_for_another_writer_s_lock_and_queries_do_not(second, folder):
    graph, lock = Graph.random(), FileLock(folder / "locked.safetensors")
    model = graph.put(second, "locked")
    assert lock.try_acquire()
    with pytest.raises(DeadlineExceeded):
        model.update(entities=([0], ONES), timeout=0.1)
    graph.check(model.score(0, 0, 1), 0, 0, 1)
    lock.release()
    assert second.model("locked").update(entities=([1], ONES)).version != model.version


@pytest.mark.parametrize("step", ["_settle", "_restore"])
def test_a_file_that_a_killed_writer_had_displaced_is_put_back_and_served(second, folder, monkeypatch, step):
    Graph.random(0).save(path := folder / f"{step}.safetensors")
    expected, lock = identity_of(path.stat()), FileLock(path)
    version = Graph.random(1).save(theirs := folder / ".theirs")
    Graph.random(2).save(ours := folder / ".ours")
    eventually(lock.try_acquire)
    with monkeypatch.context() as patch:
        if step == "_restore":
            patch.setattr(swap, "_renameat2", None)
        patch.setattr(swap, step, lambda *_: sys.exit())
        _once_before(patch, swap, "_rename", lambda: theirs.replace(path))
        with pytest.raises(SystemExit):
            swap.replace_if(path, expected, ours)
    lock.release()
    eventually(lambda: version in [info.version for info in second.models() if info.name == step])
    eventually(lambda: not list(folder.glob(f".{step}*")))


def test_a_killed_writer_s_upload_cannot_land_after_a_later_update(unwatched, folder, monkeypatch):
    model, path = Graph.random(0).put(unwatched, "late"), folder / "late.safetensors"
    Graph.random(1).save(theirs := folder / ".theirs")
    model.update(entities=([0], ONES))
    eventually((lock := FileLock(path)).try_acquire)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(swap, "_rename", lambda *_: sys.exit())
        swap.replace_if(path, identity_of(path.stat()), theirs)
    lock.pause()
    updated = unwatched.model("late").update(entities=([1], ONES))
    assert updated.version == Graph.random(1).put(unwatched, "same").update(entities=([1], ONES)).version


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO])
def test_a_file_that_could_not_be_read_says_why_and_is_tried_again(second, folder, monkeypatch, code):
    name, failing, real_open = f"flaky-{code}", [True], Path.open

    def flaky_open(path, *arguments, **options):
        if failing and path.name == f"{name}.safetensors":
            raise OSError(code, "a passing fault")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(follower, "_FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(Path, "open", flaky_open)
    version = Graph.random().save(folder / f"{name}.safetensors")
    assert "cannot read it: a passing fault" in eventually(lambda: second.models().problems.get(name))
    failing.clear()
    eventually(lambda: name not in second.models().problems)
    assert second.model(name).info().version == version
