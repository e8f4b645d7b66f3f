"""A conditional change to a file, with another's file published and the process killed at every possible moment."""

import contextlib
import errno
import itertools
import os

import pytest

from gausscore_server.engine.store.disk import swap
from gausscore_server.engine.store.disk.status import identity_of


class Killed(BaseException):
    pass


class Disturbances:
    """Counts the calls that change the folder. Before some of them it publishes a file, or stops all further calls."""

    def __init__(self, patch, path, system, publish_at, kill_at):
        self.calls, self.published = 0, []
        self._path, self._publish_at, self._kill_at = path, publish_at, kill_at
        if system != "exchange":
            patch.setattr(swap, "_renameat2", None)
        else:
            patch.setattr(swap, "_renameat2", self._disturbed(swap._renameat2))
        for name in ("rename", "link", "unlink"):
            patch.setattr(os, name, self._disturbed(getattr(os, name)))

    def _disturbed(self, call):
        def disturbed(*arguments, **options):
            self.calls += 1
            if self.calls > self._kill_at:
                raise Killed
            if self.calls in self._publish_at:
                self.published.append(text := "theirs" * self.calls)
                (theirs := self._path.with_name("theirs")).write_text(text)
                theirs.replace(self._path)
            return call(*arguments, **options)

        return disturbed


@pytest.mark.parametrize("system", ["exchange", "links"])
@pytest.mark.parametrize("change", ["replace", "remove"])
def test_the_newest_published_file_survives_any_interleaving_and_any_crash(tmp_path, system, change):
    if system == "exchange" and not swap._renameat2:
        pytest.skip("this system cannot exchange files")
    path, ours = tmp_path / "m", tmp_path / "ours"
    schedules = [
        (publish_at, kill_at)
        for kill_at in [*range(7), 99]
        for count in range(3)
        for publish_at in itertools.combinations(range(1, min(kill_at, 6) + 1), count)
    ]
    for publish_at, kill_at in schedules:
        path.write_text("old")
        ours.write_text("ours")
        expected, done = identity_of(path.stat()), None
        with pytest.MonkeyPatch.context() as patch:
            others = Disturbances(patch, path, system, publish_at, kill_at)
            with contextlib.suppress(Killed):
                done = swap.replace_if(path, expected, ours) if change == "replace" else swap.remove_if(path, expected)
        if done is None:
            swap.recover(path)
        found, changed = path.read_text() if path.exists() else None, "ours" if change == "replace" else None
        if others.published:
            assert found == others.published[-1]
        else:
            assert found in ("old", changed) if done is None else (done, found) == (True, changed)
        assert not list(tmp_path.glob(".*"))


def test_a_file_system_without_exchange_or_hard_links_still_takes_changes(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(swap, "_renameat2", None)
    monkeypatch.setattr(os, "link", refuse)
    (path := tmp_path / "m").write_text("old")
    (ours := tmp_path / "ours").write_text("ours")
    assert swap.replace_if(path, identity_of(path.stat()), ours)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("m", "ours")]


def test_a_change_that_failed_is_not_finished_later(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    (path := tmp_path / "m").write_text("old")
    (ours := tmp_path / "ours").write_text("ours")
    with monkeypatch.context() as patch:
        patch.setattr(swap, "_rename", fail)
        with pytest.raises(OSError, match="Input/output"):
            swap.replace_if(path, identity_of(path.stat()), ours)
    swap.recover(path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("m", "old")]
