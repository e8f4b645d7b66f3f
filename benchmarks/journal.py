"""What the journal costs: updates during a fold, a replica's lag, loading a long journal, and a rollback.

The argument is the number of rows.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.live import DIMENSION, changer
from benchmarks.measure import duration, heading, row, verdict
from benchmarks.tables import random_gaussians
from gausscore_server import embedded
from tests.callers import calling, eventually
from tests.folders import file_version
from tests.servers import Server

ROWS, UNFOLDED = 300_000, 1500


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def through_a_fold(model, replica, count, path):
    """Change rows, one call after another, until the file has been folded, and watch the replica follow."""
    first, made, taken, change = file_version(path), {}, [], changer(model, count)

    def look():
        time.sleep(0.02)
        return replica.info().version, time.perf_counter()

    with calling(look) as seen:
        while len(taken) % 100 or file_version(path) == first:
            taken.append(seconds(change, len(taken)))
            made[version := model.info().version] = time.perf_counter()
        eventually(lambda: seen[-1][0] == version)
    order, times = {each: place for place, each in enumerate(made)}, [*made.values(), np.inf]
    lag = max(when - times[order.get(each, -1) + 1] for each, when in seen)
    row(f"The median of {len(taken):,} updates of one row", duration(np.median(taken)), "")
    row("The slowest of them, with a fold among them", duration(max(taken)), "")
    row("The longest that a replica lacked one of them", duration(lag), verdict("within a second", lag <= 1))


def load(path):
    with embedded(files={"shop": path}, device="cpu"):
        pass


def main(count=ROWS):
    heading(f"The journal of a model of {count:,} × {DIMENSION}, with labels", "Work", "Time", "Target")
    labels = [f"item/{i}" for i in range(count)]
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        client.put_model("shop", entities=random_gaussians(count, DIMENSION), similarity="kl", entity_labels=labels)
        path, model = Path(folder, "shop.safetensors"), client.model("shop")
        load(path)
        row("Loading the file", duration(seconds(load, path)), "")
        with Server(folder) as second, second.client() as replica:
            through_a_fold(model, replica.model("shop"), count, path)
            assert second.metric("gausscore_model_loads_total") == 1
        row("The fold", duration(server.metric("gausscore_journal_fold_seconds_total")), "")
        eventually(lambda: not server.metric("gausscore_journal_bytes"), 600)
        change = changer(model, count)
        for number in range(UNFOLDED):
            change(number)
        row(f"Loading it with {UNFOLDED:,} updates in its journal", duration(seconds(load, path)), "")
        row("Deleting it, which keeps it", duration(seconds(client.delete_model, "shop")), "")
        row("Rolling that back", duration(seconds(client.rollback, "shop")), "")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
