"""Callers that tests set to work: steady ones, and ones that stop in the middle of a call."""

import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from gausscore._calls import stub


def eventually(condition, seconds=30):
    """Wait until a condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return outcome


@contextlib.contextmanager
def calling(*calls):
    """Repeat each call on a thread of its own within the block, which gets their results so far. None may fail."""
    stop, results = threading.Event(), []

    def repeat(call):
        while not stop.is_set():
            results.append(call())

    with ThreadPoolExecutor(len(calls)) as pool:
        running = [pool.submit(repeat, call) for call in calls]
        try:
            yield results
        finally:
            stop.set()
            for each in running:
                each.result()


@contextlib.contextmanager
def by_hand(target, method, messages):
    """A streaming RPC that sends these messages, then nothing, and reads nothing unless the block does."""
    outbox = queue.SimpleQueue()
    for message in messages:
        outbox.put(message)
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]) as channel:
        start = stub(channel, method)
        try:
            yield getattr(start, "future", start)(iter(outbox.get, None))
        finally:
            outbox.put(None)


def described(owner, name, *args, **kwargs):
    """The call that a client's or a model's method would send."""
    operation = next(vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind))
    return operation.describe(owner, *args, **kwargs)
