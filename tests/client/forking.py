"""A job that forks while its threads have calls in flight. It prints what it saw, as JSON.

python -m tests.client.forking [TARGET]
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading

import gausscore
from gausscore import _leases
from tests.callers import eventually
from tests.operating import contents

FORKS = 8


def mine(model, triples):
    return model.hard_negatives(triples)


def child(client, model, streamed, expected, number):
    """Exits with 0 if all is as in the parent: by turns abruptly, and by unwinding every `with` block."""
    signal.alarm(60)
    right = model.score(0, 0, 1) == expected == streamed.score(0, 0, 1) and model.evaluate([[0, 0, 1]]).both.mrr > 0
    if number % 4:
        client.close()
        os._exit(not right)
    sys.exit(not right)


def asyncio_in_child(target):
    """The name of the error that a forked child's AsyncClient raises, if any."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        signal.alarm(60)
        try:
            asyncio.run(gausscore.AsyncClient(target).models())
        except gausscore.Error as error:
            os.write(writer, type(error).__name__.encode())
        os._exit(0)
    os.close(writer)
    return os.waitpid(pid, 0)[1], os.read(reader, 100).decode()


def job(client):
    model = client.put_model("forking", **contents(), temporary=True)
    expected, failures, stop = model.score(0, 0, 1), [], threading.Event()

    def repeat(call):
        while not stop.is_set():
            try:
                call()
            except gausscore.Error as error:
                failures.append(str(error))

    with model.stream() as streamed:
        calls = lambda: model.score(0, 0, 1), lambda: streamed.score(0, 0, 1), lambda: model.evaluate([[0, 0, 1]])
        threads = [threading.Thread(target=repeat, args=(call,)) for call in calls]
        for thread in threads:
            thread.start()
        statuses = []
        for number in range(FORKS):
            statuses.append(os.waitpid(os.fork() or child(client, model, streamed, expected, number), 0)[1])
        stop.set()
        for thread in threads:
            thread.join()
    in_child = asyncio_in_child(client.target)
    (lease,) = client._leases._renewers[os.getpid()]._leases.values()
    renewed = lease.renewed
    eventually(lambda: lease.renewed > renewed)  # the children closed their clients, and the parent still renews
    with gausscore.Client(client.target) as newcomer:
        served = bool(newcomer.model("forking").score(0, 0, 1) == expected)
    return {"statuses": statuses, "failures": failures, "served": served, "asyncio": in_child}


if __name__ == "__main__":
    _leases._RENEWALS = 600
    with contextlib.ExitStack() as stack:
        if sys.argv[1:]:
            client = stack.enter_context(gausscore.Client(sys.argv[1]))
        else:
            from gausscore_server import embedded

            client = stack.enter_context(embedded(device="cpu"))
        seen = job(client)
    print(json.dumps({**seen, "target": client.target}))
