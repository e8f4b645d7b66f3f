"""Random writes to one model beside a plain NumPy copy, while its server is killed and its journal is torn."""

import collections
import contextlib
import copy
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import gausscore
from gausscore_server import embedded
from tests.callers import eventually
from tests.copies import Copy
from tests.folders import newest_journal
from tests.graphs import Graph
from tests.servers import Server
from tests.shards.ranks import Ranks

HASTY = [sys.executable, str(Path(__file__).with_name("hasty.py"))]
NAME = "m"
WRITES = {"update": 20, "put": 2, "publish_file": 1, "delete": 1, "rollback": 3}


@dataclass(frozen=True)
class Version:
    """A plain copy, and the version that it gets when it is uploaded whole to another server."""

    plain: Copy
    id: str


class Machine:
    """`state` is the current version and the kept one. `pending` is what the write in flight would make of them."""

    def __init__(self, folder, random, replica):
        self.folder, self.random, self.replica, self.counts = folder, random, replica, collections.Counter()
        self.state = self.pending = (None, None)

    def write(self, client):
        current, kept = self.state
        allowed = {"update": current, "delete": current, "rollback": kept}
        weights = np.array([weight * bool(allowed.get(kind, True)) for kind, weight in WRITES.items()])
        kind = str(self.random.choice(list(WRITES), p=weights / weights.sum()))
        replaces = (current.id if current else "") if self.random.random() < 0.5 else None
        getattr(self, kind)(client, current, kept, replaces)
        self.state = self.pending
        self.counts[kind] += 1

    def update(self, client, current, kept, replaces):
        plain = copy.deepcopy(current.plain)
        change = plain.change(self.random)
        self.pending = self._version(plain), kept
        assert client.model(NAME).update(**change, replaces=replaces).version == self.pending[0].id

    def put(self, client, current, kept, replaces):
        self.pending = (new := self._new_version()), current or kept
        assert new.plain.graph.put(client, NAME, replaces=replaces).version == new.id

    def publish_file(self, client, current, kept, _):
        self.state = self.pending = (new := self._new_version()), current or kept
        new.plain.graph.save(self.folder / f"{NAME}.safetensors")
        with pytest.raises(gausscore.FailedPrecondition, match=f"is at version {new.id}"):
            client.rollback(NAME, replaces="0")

    def delete(self, client, current, _, replaces):
        self.pending = None, current
        client.delete_model(NAME, replaces=replaces)

    def rollback(self, client, current, kept, replaces):
        self.pending = kept, current
        assert client.rollback(NAME, replaces=replaces).version == kept.id

    def check(self, client):
        assert _found(client) == _ids(self.state)
        if current := self.state[0]:
            current.plain.check(client.model(NAME))
            current.plain.check_answers(client.model(NAME))

    def check_replica(self):
        eventually(lambda: _served(self.replica.models()) == _ids(self.state)[0])
        if current := self.state[0]:
            current.plain.check_answers(self.replica.model(NAME))

    def recover(self, client):
        """After a kill, all that was acknowledged is there, and the write in flight is there whole or not at all."""
        possible = [self.state, self.pending]
        if not self.state[0]:  # a rollback of a delete may not have got as far as forgetting what it restored
            possible.append((self.pending[0], self.state[1]))
        found = _found(client)
        assert found in list(map(_ids, possible))
        self.state = self.pending = next(each for each in possible if _ids(each) == found)

    def tear_journal(self):
        """Add what a power cut can leave of a record: its first part, zeros, or its full length with wrong bytes."""
        with contextlib.suppress(ValueError), newest_journal(self.folder, NAME).open("ab") as journal:
            record = (200).to_bytes(8, "little") + self.random.bytes(232)
            journal.write([record[: self.random.integers(1, 240)], bytes(4096), record][self.random.integers(3)])
            self.counts["torn journal"] += 1

    def _new_version(self):
        seed, labelled = self.random.integers(2**31), self.random.random() < 0.5
        return self._version(Copy(Graph.random(seed, entities=20, known=60, labelled=labelled)))

    def _version(self, plain):
        tags = {name: plain.graph.keys(sorted(ids)) for name, ids in plain.tags.items()}
        whole = plain.graph.put(self.replica, "whole", tags=tags, removed=sorted(plain.removed), temporary=True)
        return Version(plain, whole.version)


def _ids(state):
    return tuple(each and each.id for each in state)


def _served(models):
    return next((each.version for each in models if each.name == NAME), None)


def _found(client):
    models = client.models()
    assert not models.problems
    return _served(models), models.kept[NAME].version if NAME in models.kept else None


def _kill(server):
    for rank in server.pids() if isinstance(server, Ranks) else ():
        with contextlib.suppress(ProcessLookupError):
            server.signal(rank, signal.SIGKILL)
    server.process.kill()


def run(folder, seed, kills, writes=30, shards=1):
    """Returns how often each thing happened. The seed fixes the writes, and the clock where each kill lands."""
    random = np.random.default_rng(seed)
    with embedded(folder, device="cpu") as replica:
        machine = Machine(folder, random, replica)
        for life in range(kills + 1):
            server = Server(folder, command=HASTY) if shards == 1 else Ranks(shards, folder, command=HASTY)
            with server, server.client() as client:
                machine.recover(client)
                for step in range(writes):
                    machine.check(client)
                    if step % 10 == 0:
                        machine.check_replica()
                    machine.write(client)
                machine.counts["fold"] += int(server.metric("gausscore_journal_folds_total", outcome="ok"))
                if life < kills:
                    _write_until_killed(machine, client, server)
                    machine.tear_journal()
        machine.check_replica()
    with embedded(folder, device="cpu") as restarted:
        machine.check(restarted)
    return dict(machine.counts)


def _write_until_killed(machine, client, server):
    (timer := threading.Timer(machine.random.uniform(0, 0.3), _kill, [server])).start()
    with contextlib.suppress(gausscore.Unavailable):
        while True:
            machine.write(client)
    timer.join()
    server.process.wait()
    machine.counts["kill"] += 1
