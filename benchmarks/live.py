"""A live catalogue through gRPC: filters by tag, durable changes, and queries while rows change.

Arguments name the numbers of rows to try. The default's largest table needs about 12 GB of memory.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gausscore
from benchmarks.measure import duration, heading, row, verdict
from benchmarks.memory import resident
from benchmarks.tables import random_gaussians
from tests.servers import Server

SIZES, DIMENSION, TRIPLES, RELATIONS = (100_000, 5_000_000), 64, 3_000_000, 16
TAGS, TAGGED_ROWS = 10_000, 10_000_000
RATE, SECONDS, ROUNDS = 100, 1.5, 3
QUERIES = random_gaussians(200, DIMENSION, seed=2)


def ask(model, number, count=1, **options):
    some = (number + np.arange(count)) % len(QUERIES.mean)
    heads = gausscore.Gaussian(QUERIES.mean[some], QUERIES.variance[some])
    return model.top_k(heads=heads, relations=some % RELATIONS, k=10, **options)


def times(work, seconds=SECONDS):
    """The time of each call of `work(number)`, one after another for so long."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        work(len(marks))
        marks.append(time.perf_counter())
    return np.diff(marks)


def ratio_row(work, ours, baseline_name, baseline, most):
    goal = verdict(f"at most {most:g}x", ours <= most * baseline)
    row(work, duration(ours), f"{baseline_name}, {duration(baseline)}", f"{ours / baseline:.2f}x its time", goal)


def filters(model, tags):
    for name, ids in tags.items():
        found, listed = ask(model, 0, where=[name]), ask(model, 0, candidates=ids)
        assert np.array_equal(found.ids, listed.ids) and np.array_equal(found.scores, listed.scores)
    for count, queries in ((1, "one query"), (32, "32 queries")):
        medians = dict.fromkeys((None, *tags), np.inf)
        for _ in range(ROUNDS):
            for name, least in medians.items():
                taken = times(lambda number, name=name, count=count: ask(model, number, count, where=name), SECONDS / 4)
                medians[name] = min(least, np.median(taken))
        for name, most in (("80%", 1.1), ("1%", 0.5)):
            ratio_row(
                f"Top 10 with a tag that keeps {name}, {queries}", medians[name], "no filter", medians[None], most
            )


def changer(model, count, size=1):
    """A function that gives `size` random rows new values."""
    rows, random = random_gaussians(1000, DIMENSION, seed=os.getpid()), np.random.default_rng()

    def change(number):
        at, ids = (number + np.arange(size)) % 1000, random.choice(count, size, replace=False)
        values = gausscore.Gaussian(rows.mean[at], rows.variance[at])
        model.update(entities=([f"item/{i}" for i in ids], values))

    return change


def durable_change(model, count, folder):
    """Changes and bare appends take turns, as a disk's speed drifts."""
    change = changer(model, count)
    with (folder / ".probe").open("wb", buffering=0) as file:
        ways = change, lambda _: (file.write(bytes(1024)), os.fsync(file.fileno()))
        both = times(lambda number: ways[number % 2](number), 2 * SECONDS)
    fsync, taken = np.median(both[::2]), np.median(both[1::2])
    goal = verdict("5 ms beyond it", taken <= fsync + 0.005)
    row("A durable change of one row", duration(taken), f"one fsync, {duration(fsync)}", "", goal)


def keep_changing(target, count, size, is_on, done):
    """In a process of its own: change RATE rows a second, `size` in each call, whenever `is_on` is set.

    With a `size` of 0 it only asks for the model's description RATE times a second, which shows what any call costs.
    """
    with gausscore.Client(target) as client:
        model = client.model("shop")
        change, size = (changer(model, count, size), size) if size else (lambda _: model.info(), 1)
        change(0)
        done.value = 1
        while is_on.wait():
            due = time.perf_counter()
            while is_on.is_set():
                change(done.value)
                done.value, due = done.value + size, due + size / RATE
                time.sleep(max(0, due - time.perf_counter()))


def queries_amid_changes(model, count, size, target):
    context, quiet, busy = multiprocessing.get_context("spawn"), [], []
    is_on, done = context.Event(), context.Value("q", 0)
    writer = context.Process(target=keep_changing, args=(target, count, size, is_on, done), daemon=True)
    writer.start()
    while not done.value:
        assert writer.is_alive()
        time.sleep(0.05)
    for _ in range(ROUNDS):
        quiet += [*times(lambda number: ask(model, number))]
        is_on.set()
        busy += [*times(lambda number: ask(model, number))]
        is_on.clear()
    writer.terminate()
    rate = f"{done.value / sum(busy):.0f}"
    others = f"{rate} rows change a second, {size} a call" if size else f"{rate} calls a second change nothing"
    for name, measure in (("median", np.median), ("mean", np.mean)):
        work = f"Top 10 while {others}, {name}"
        ratio_row(work, measure(busy), "no changes", measure(quiet), 1.2)


def put_shop(client, count):
    """Returns a handle that follows the newest version, once that has its screen; and the tags."""
    random = np.random.default_rng(0)
    tags = {name: np.flatnonzero(random.random(count) < share) for name, share in (("80%", 0.8), ("1%", 0.01))}
    client.put_model(
        "shop",
        entities=random_gaussians(count, DIMENSION),
        relations=random_gaussians(RELATIONS, DIMENSION, seed=1),
        similarity="kl",
        entity_labels=[f"item/{i}" for i in range(count)],
        known=random.integers([count, RELATIONS, count], size=(TRIPLES, 3)),
        tags=tags,
    )
    model = client.model("shop")
    without_screen = model.info().bytes
    ask(model, 0, 8)
    while model.info().bytes == without_screen:
        time.sleep(0.1)
    return model, tags


def many_tags():
    """What tags add to a server's resident memory. Their members are scattered, which is the costliest case."""
    random = np.random.default_rng(0)
    heading(f"{TAGS:,} tags on {TAGGED_ROWS:,} rows, d = 1", "Members", "Memory", "For each", "As bit masks", "Target")
    with Server() as server, server.client(timeout=None) as client:
        client.put_model("shop", entities=random_gaussians(TAGGED_ROWS, 1), similarity="kl")
        before = resident(server.process.pid)
        for members in (100, 1000):
            for first in range(0, TAGS, 1000):
                ids = random.integers(TAGGED_ROWS, size=(1000, members))
                client.model("shop").update(tag={f"tag {first + i}": each for i, each in enumerate(ids)})
            total, memory = sum(client.model("shop").info().tags.values()), resident(server.process.pid) - before
            masks = TAGS * TAGGED_ROWS / 8
            goal = verdict("100 bytes for each", memory <= 100 * total)
            row(f"{total:,}", f"{memory / 1e6:,.0f} MB", f"{memory / total:.0f} bytes", f"{masks / 1e6:,.0f} MB", goal)


def main(sizes):
    for count in sizes:
        with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client(timeout=None) as client:
            model, tags = put_shop(client, count)
            heading(f"A live catalogue of {count:,} labelled rows, d = {DIMENSION}, with {TRIPLES:,} known triples")
            filters(model, tags)
            durable_change(model, count, Path(folder))
            for size in (0, 1, 10):
                queries_amid_changes(model, count, size, server.target)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
    if not sys.argv[1:]:
        many_tags()
