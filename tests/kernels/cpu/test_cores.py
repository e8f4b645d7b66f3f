"""One call shared among threads."""

import threading

import pytest

from gausscore_server.kernels.cpu import cores

pytestmark = pytest.mark.skipif(cores.count() < 2, reason="needs two cores")


def test_another_threads_error_reaches_the_caller_and_that_thread_goes_on_serving():
    for _ in range(2):
        begun = threading.Event()

        def work(thread, begun=begun):
            if thread:
                begun.set()
                raise ValueError("from the other thread")
            begun.wait()

        with pytest.raises(ValueError, match="from the other thread"):
            cores.share(work, 2)


def test_a_call_does_not_wait_for_threads_that_are_busy_and_they_never_run_it_later():
    busy, release, calls = threading.Barrier(cores.count() + 1), threading.Event(), []
    holder = threading.Thread(target=cores.share, args=(lambda _: (busy.wait(), release.wait()), cores.count()))
    holder.start()
    busy.wait()
    cores.share(calls.append, 2)
    release.set()
    holder.join()
    cores.share(lambda _, together=threading.Barrier(cores.count()): together.wait(), cores.count())  # noqa: B008
    assert calls == [0]
