"""One holder at a time, whoever made the lock's file."""

import os
import stat

import pytest

from gausscore_server.engine.store.disk.lock import FileLock


@pytest.fixture
def locks(tmp_path):
    return FileLock(tmp_path / "m"), FileLock(tmp_path / "m")


def test_a_paused_lock_resumes_only_if_nobody_has_held_it_since(locks, tmp_path):
    first, second = locks
    assert first.try_acquire() and not second.try_acquire()
    first.pause()
    assert first.resume() and not second.try_acquire()
    first.pause()
    assert second.try_acquire() and not first.resume()
    second.pause()  # which leaves its file as a killed holder would
    assert not first.resume()
    first.release()
    assert second.resume()
    second.release()
    assert not list(tmp_path.iterdir())


def test_a_lock_whose_file_belongs_to_another_user_is_waited_for_and_then_taken(locks, monkeypatch):
    def as_another_user(path, flags, mode):
        if flags == os.O_WRONLY:
            raise PermissionError(13, "Permission denied")
        return real_open(path, flags, mode)

    (first, second), real_open = locks, os.open
    assert first.try_acquire()
    monkeypatch.setattr(os, "open", as_another_user)
    assert not second.try_acquire()
    first.pause()
    assert second.try_acquire()


def test_those_who_may_replace_models_may_write_to_the_lock_s_file(locks, tmp_path):
    tmp_path.chmod(0o775)
    assert locks[0].try_acquire()
    assert (tmp_path / ".m.lock").stat().st_mode & stat.S_IWGRP
