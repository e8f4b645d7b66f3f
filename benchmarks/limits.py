"""For each RPC, the costliest requests that the limits admit: their peak memory, and how long they delay a small query.

Each case is a family of requests with a size n. The size starts near the limits and shrinks until the server accepts
it. Every request gets a new server, so that memory which an earlier one freed cannot hide its peak.
"""

# ruff: noqa: C408

import contextlib
import http.client
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gausscore
from benchmarks import accounting
from benchmarks.measure import duration, heading, row, verdict
from benchmarks.memory import peak, table
from gausscore import Gaussian
from gausscore.v1.methods import METHODS
from gausscore_server.models.filters import MAX_FILTER_TAGS
from gausscore_server.models.tags import MAX_TAGS
from tests import clustered
from tests.operating import logged
from tests.servers import Server

QUEUE_BYTES = 1 << 30  # what the server takes by default in the 4 GiB pod of deploy/kubernetes
SETTINGS = "--max-queue-bytes", QUEUE_BYTES, "--http-port", 0
FACTOR, CONSTANT, DELAY = 1.5, 128e6, 0.05
SECONDS = 8  # a request that would run longer is cut off, by which time its memory has peaked
ROWS, HUB, RELATIONS = 1_000_000, 900_000, 30_000


def same(value, *shape, dtype=np.int64):
    """An array that takes no memory in this process."""
    return np.broadcast_to(np.array(value, dtype), shape)


def unit(*shape, dtype=np.float32, spread="variance"):
    return Gaussian(same(1, *shape, dtype=dtype), **{spread: same(1, *shape, dtype=dtype)})


def shuffled(rows, columns):
    return np.broadcast_to(np.random.default_rng(0).permutation(columns).astype(np.float32), (rows, columns))


def triples(count, relations=RELATIONS):
    return np.random.default_rng(count).integers([ROWS, relations, ROWS], size=(count, 3), dtype=np.int32)


def labels(count):
    return np.char.mod("e%d", np.arange(count)).astype(object)


def write_models(folder):
    """A tiny graph, a large labelled one with a hub and many relations, one of the largest dimension, and items."""
    random = np.random.default_rng(0)
    hub = np.column_stack([np.zeros((HUB, 2), np.int32), np.arange(HUB)])
    with Server(folder) as server, server.client() as client:
        for name, rows, relations, dimension, more in (
            ("tiny", 1000, 5, 16, {}),
            ("large", ROWS, RELATIONS, 16, {"known": [hub, triples(2_000_000)], "entity_labels": labels(ROWS)}),
            ("wide", 1000, 5, 16_384, {}),
        ):
            tables = {"entities": table(random, rows, dimension), "relations": table(random, relations, dimension)}
            client.put_model(name, **tables, similarity="kl", **more)
        client.put_model("items", entities=table(random, ROWS, 16), similarity="kl")


def on(model, method, arguments):
    """A case that calls a method of a model. `arguments(n)` gives its keyword arguments."""
    return lambda client, n: (getattr(client.model(model), method), arguments(n))


def alone(method, arguments):
    return lambda client, n: (getattr(client, method), arguments(n))


def deleted(name):
    def case(client, _):
        client.delete_model(name)
        return client.rollback, {"name": name}

    return case


def training(method, arguments, **settings):
    """A case that calls a method of a trainer, which starts from the large model."""

    def case(client, n):
        trainer = client.trainer(triples(2_000_000), start=client.model("large"), **settings)
        return getattr(trainer, method), arguments(n)

    return case


def over_http(path, body):
    """A case that posts `body(n)` as JSON."""

    def post(address, data, timeout):
        with contextlib.closing(http.client.HTTPConnection(address, timeout=10 * timeout)) as connection:
            connection.request("POST", path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
        if response.status != 200:
            raise gausscore.InvalidArgument(json.loads(reply)["message"])

    def case(client, n):
        address = logged(client.server, "listening for HTTP")[0]["http_address"]
        return post, {"address": address, "data": json.dumps(body(n), separators=(",", ":"))}

    return case


def approximate(is_built):
    """A case that searches a table by its clusters, or that makes the server build them and waits until it has."""

    def case(client, n):
        model = client.put_model("towers", entities=clustered.items(ROWS), similarity="kl")

        def build(timeout=None):
            clustered.until_approximate(
                client.server, lambda seed: model.top_k(items=clustered.queries(16, seed), recall=0.99)
            )

        if not is_built:
            return build, {}
        build()
        return model.top_k, {"items": clustered.queries(n, 0), "recall": 0.99}

    return case


def tags(count, members):
    ids = np.random.default_rng(0).integers(ROWS, size=(count, members), dtype=np.int32)
    return {f"tag {i}": each for i, each in enumerate(ids)}


def tagged(method, arguments):
    """A case that calls a method of the large model, once that has as many tags as a model can."""

    def case(client, n):
        return getattr(client.model("large").update(tag=tags(MAX_TAGS, 20)), method), arguments(n)

    return case


def any_of(count):
    return [[f"tag {i}" for i in range(count)]]


def filtered(arguments, members):
    """A case that asks for the best of the large model, once that has as many tags as a filter can name."""

    def case(client, n):
        return client.model("large").update(tag=tags(MAX_FILTER_TAGS, members)).top_k, arguments(n)

    return case


def query(n=None):
    return {"heads": 0 if n is None else same(0, n, dtype=np.int32), "relations": 0}


def half(*shape):
    return unit(*shape, dtype=np.float16, spread="log_variance")


ITEMS = {"name": "new", "similarity": "kl"}
# The RPC, what makes the request costly, the first size to try, and the case.
CASES = [
    ("Score", "a broadcast of three axes", 16_000, on("tiny", "score", lambda n: dict(
        heads=same(0, n, 1, 1), relations=same(0, 1, 100, 200), tails=same(0, 1, 1, 200)))),
    ("Score", "triples one by one, as int32", 50_000_000, on("tiny", "score", lambda n: dict(
        **query(n), tails=same(0, n, dtype=np.int32)))),
    ("Score", "labels", 12_000_000, on("large", "score", lambda n: dict(**query(), tails=same("e7", n, dtype=object)))),
    ("Score", "new float16 heads, d = 16,384", 10_000, on("wide", "score", lambda n: dict(
        heads=half(n, 16_384), relations=0, tails=0))),
    ("ScoreCandidates", "one list for many queries", 300_000, on("tiny", "score_candidates", lambda n: dict(
        **query(n), candidates=range(1000)))),
    ("ScoreCandidates", "one long list", 100_000_000, on("tiny", "score_candidates", lambda n: dict(
        **query(), candidates=same(0, 1, n, dtype=np.int32)))),
    ("TopK", "every entity, with labels", 16, on("large", "top_k", lambda n: dict(
        **query(n), k=ROWS, exclude_known=False))),
    ("TopK", "a hub, with an exclusion", 10_000, on("large", "top_k", lambda n: dict(**query(n), exclude=[1]))),
    ("TopK", "one long exclusion list", 100_000_000, on("large", "top_k", lambda n: dict(
        **query(), exclude=np.arange(n, dtype=np.int32)[None] % ROWS))),
    ("TopK", "one long candidate list", 100_000_000, on("large", "top_k", lambda n: dict(
        **query(), candidates=np.arange(n, dtype=np.int32)[None] % ROWS))),
    ("TopK", "a filter of the most tags, all large", MAX_FILTER_TAGS, filtered(lambda n: dict(
        **query(), where=any_of(n)), 20_000)),
    ("TopK", "a filter that keeps half, for many queries", 100_000, filtered(lambda n: dict(
        **query(n), where_not=any_of(MAX_FILTER_TAGS)[0]), 700)),
    ("TopK", "a filter on a model with the most tags", 1, tagged("top_k", lambda n: dict(
        **query(), where=any_of(MAX_FILTER_TAGS)))),
    ("TopK", "recall=0.99, while the clusters are built", 1, approximate(is_built=False)),
    ("TopK", "recall=0.99, for many queries", 1_000_000, approximate(is_built=True)),
    ("EvaluateItems", "one long relevant list", 1 << 19, on("items", "evaluate_items", lambda n: dict(
        queries=[0], relevant=np.arange(n)[None], ties="expected"))),
    ("EvaluateItems", "one long exclusion list", 100_000_000, on("items", "evaluate_items", lambda n: dict(
        queries=[0], relevant=[[0]], exclude=1 + np.arange(n, dtype=np.int32)[None] % (ROWS - 1)))),
    ("EvaluateItems", "many queries, 100 ks", 20_000_000, on("items", "evaluate_items", lambda n: dict(
        queries=same(0, n, dtype=np.int32), relevant=same(1, n, 1, dtype=np.int32), ks=range(1, 101)))),
    ("Stream", "many queries, as every large query travels", 30_000_000, on("tiny", "top_k", lambda n: dict(
        **query(n), k=1))),
    ("Evaluate", "many triples", 6_000_000, on("tiny", "evaluate", lambda n: dict(
        triples=triples(n) % 5, tail_negatives=same(9, n, 1, dtype=np.int32)))),
    ("Evaluate", "100 ks and a bootstrap", 400_000, on("tiny", "evaluate", lambda n: dict(
        triples=triples(n) % 5, ks=range(1, 101), bootstrap=100_000))),
    ("Evaluate", "known triples, all relevant", 12_000_000, on("large", "evaluate", lambda n: dict(
        triples=[[0, 0, 1]], known=triples(n) * np.int32([0, 0, 1]), by_relation=True))),
    ("Evaluate", "by relation", RELATIONS, on("large", "evaluate", lambda n: dict(
        triples=np.arange(n)[:, None] * [0, 1, 0], candidates=[1, 2], by_relation=True))),
    ("Evaluate", "one triple's negatives", 100_000_000, on("large", "evaluate", lambda n: dict(
        triples=[[0, 0, 1]], tail_negatives=same(HUB, 1, n, dtype=np.int32)))),
    ("LookUp", "unknown labels with accents", 12_000_000, on("large", "look_up", lambda n: dict(
        labels=same("é7", n, dtype=object)))),
    ("LookUp", "one long label, with suggestions", 100_000_000, on("large", "look_up", lambda n: dict(
        labels=["é" * n], suggest=True))),
    ("PutModel", "float16 tables", 8_000_000, alone("put_model", lambda n: dict(**ITEMS, entities=half(n, 16)))),
    ("PutModel", "labels", 10_000_000, alone("put_model", lambda n: dict(
        **ITEMS, entities=unit(n, 1), entity_labels=labels(n)))),
    ("PutModel", "known triples", 20_000_000, alone("put_model", lambda n: dict(
        **ITEMS, entities=unit(ROWS, 1), relations=unit(RELATIONS, 1), known=triples(n)))),
    ("UpdateModel", "float16 rows", ROWS, on("large", "update", lambda n: dict(entities=(range(n), half(n, 16))))),
    ("UpdateModel", "known triples", 20_000_000, on("large", "update", lambda n: dict(known=triples(n)))),
    ("UpdateModel", "new labels", 2_000_000, on("large", "update", lambda n: dict(
        entities=("new " + labels(n), half(n, 16)), add=True))),
    ("UpdateModel", "removing most entities", ROWS - 1, on("large", "update", lambda n: dict(remove=range(n)))),
    ("UpdateModel", "the most tags", MAX_TAGS, on("large", "update", lambda n: dict(tag=tags(n, 20)))),
    ("UpdateModel", "one long tag", 50_000_000, on("large", "update", lambda n: dict(tag=tags(1, n)))),
    ("UpdateModel", "a removal from the most tags", 100_000, tagged("update", lambda n: dict(remove=range(n)))),
    ("DeleteModel", "the large model", 1, alone("delete_model", lambda n: dict(name="large"))),
    ("RollbackModel", "the large model", 1, deleted("large")),
    ("GetModel", "the large model", 1, on("large", "info", lambda n: {})),
    ("GetModel", "the most tags", 1, tagged("info", lambda n: {})),
    ("ListModels", "all models", 1, alone("models", lambda n: {})),
    ("GetEmbeddings", "many rows", 10_000_000, on("large", "embeddings", lambda n: dict(entities=same(0, n)))),
    ("ReadModel", "labels and known triples", 1, on("large", "read", lambda n: {})),
    ("ReadModel", "the most tags", 1, tagged("read", lambda n: {})),
    ("Similarity", "a broadcast", 18_000, alone("similarity", lambda n: dict(
        head=unit(n, 1, 1, 4), relation=unit(1, 100, 200, 4), tail=unit(1, 1, 200, 4)))),
    ("Similarity", "float16 rows, with gradients", 4_000_000, alone("similarity_gradients", lambda n: dict(
        head=half(n, 16), relation=half(n, 16), tail=half(n, 16), weights=same(1, n, dtype=np.float16)))),
    ("PairSimilarity", "one variance for all rows", 12_000_000, alone("pair_similarity", lambda n: dict(
        query=unit(16), item=Gaussian(same(1, n, 16, dtype=np.uint8), 1.0)))),
    ("PairSimilarity", "the largest dimension", 200, alone("pair_similarity", lambda n: dict(
        query=half(n, 1, 1 << 18), item=half(1, n, 1 << 18)))),
    ("PairSimilarity", "float64 gradients", 20_000, alone("pair_similarity_gradients", lambda n: dict(
        query=unit(n, 1, 128, dtype=np.float64), item=unit(1, n, 128), weights=same(1, n, n, dtype=np.uint8)))),
    ("Loss", "one long row, with its gradient", 200_000_000, alone("loss", lambda n: dict(
        scores=same(1, 1, n, dtype=np.float16), gradient=True))),
    ("Metrics", "short rows, 100 ks", 60_000_000, alone("metrics", lambda n: dict(
        scores=same(1, n, 2, dtype=np.uint8), ks=range(1, 101), per_row=True))),
    ("Metrics", "graded, every cell a positive", 100_000, alone("metrics", lambda n: dict(
        scores=shuffled(n, 1000), labels=shuffled(n, 1000) + np.float32(0.5), per_row=True))),
    ("Metrics", "graded, one long row of positives", 30_000_000, alone("metrics", lambda n: dict(
        scores=shuffled(1, n), labels=same(2, 1, n, dtype=np.uint8)))),
    ("Metrics", "one long row of ties", 200_000_000, alone("metrics", lambda n: dict(
        scores=same(1, 1, n, dtype=np.uint8), ties="expected"))),
    ("TrainStep", "shared negatives", 16_000, alone("train_step", lambda n: dict(
        head=unit(n, 4), relation=unit(n, 4), tail=unit(n, 4), tail_negatives=unit(1, n, 4)))),
    ("TrainStep", "the most negatives of a row, in float64", 64, alone("train_step", lambda n: dict(
        head=unit(n, 1, dtype=np.float64), relation=None, tail=unit(n, 1), tail_negatives=unit(1, 1 << 21, 1),
        ties="expected"))),
    ("TrainStep", "in-batch negatives", 2_000_000, alone("train_step", lambda n: dict(
        head=unit(n, 16), relation=None, tail=unit(n, 16), in_batch=True, item_ids=same(1, n)))),
    ("CreateTrainer", "int64 ids", 20_000_000, alone("trainer", lambda n: dict(
        triples=triples(n).astype(np.int64), dimension=16))),
    ("CreateTrainer", "labels, all distinct", 2_000_000, alone("trainer", lambda n: dict(
        triples=labels(3 * n).reshape(n, 3), dimension=1))),
    ("GetTrainer", "a large trainer", 1, training("info", lambda n: {})),
    ("TrainEpoch", "against all entities", 1, training("epoch", lambda n: {}, negatives="all")),
    ("TrainBatch", "a large batch", 1 << 17, training("step", lambda n: dict(batch=triples(n)))),
    ("TrainBatch", "each triple's own negatives", 20_000, training("step", lambda n: dict(
        batch=triples(1000), tail_negatives=same(1, 1000, n, dtype=np.int32)))),
    ("SnapshotTrainer", "the first, which indexes the triples", 1, training("snapshot", lambda n: {})),
    ("DeleteTrainer", "a large trainer", 1, training("close", lambda n: {})),
    ("Score", "over HTTP, the most lists and numbers", 99_000, over_http("/v1/score", lambda n: dict(
        model="tiny", queries=query(), answers=[[999] * 10] * n))),
    ("ScoreCandidates", "over HTTP, the most queries", 520_000, over_http("/v1/score_candidates", lambda n: dict(
        model="tiny", queries=dict(heads=[0] * n, relations=0), candidates=[]))),
    ("LookUp", "over HTTP, the most labels", 260_000, over_http("/v1/look_up", lambda n: dict(
        model="large", labels=["é"] * n))),
    ("TopK", "over HTTP, the most answers", 180_000, over_http("/v1/top_k", lambda n: dict(
        model="large", queries=query(), k=n, include_known=True))),
    ("Evaluate", "over HTTP, by relation", 10_000, over_http("/v1/evaluate", lambda n: dict(
        model="large", triples=[[0, r, 0] for r in range(n)], candidates=dict(entities=[1, 2]), by_relation=True))),
]  # fmt: skip


def probe(target, connection):
    """Send small queries until told to stop, and report the longest time that one took."""
    model, longest = gausscore.Client(target).model("tiny"), 0.0
    model.top_k(**query())
    connection.send("ready")
    while not connection.poll(0.005):
        start = time.perf_counter()
        model.top_k(**query())
        longest = max(longest, time.perf_counter() - start)
    connection.send(longest)


@contextlib.contextmanager
def probing(server):
    """Another caller, in a process of its own. The list that this gives holds its longest wait afterwards."""
    context, longest = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe()
    context.Process(target=probe, args=(server.target, theirs), daemon=True).start()
    ours.recv()
    try:
        yield longest
    finally:
        ours.send("stop")
        longest.append(ours.recv())


def measure(folder, size, case):
    """The size that the server accepted, the memory that it reserved and that it took, and the probe's longest wait."""
    reserved = np.memmap(Path(folder, "reserved"), np.int64, "w+", shape=1)
    options = {"command": accounting.COMMAND, "env": {"RESERVED": reserved.filename}}
    while True:
        with Server(folder, *SETTINGS, **options) as server, server.client() as client:
            client.server = server
            call, arguments = case(client, size)
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # the peak starts again from here
            idle, reserved[0] = peak(server.process.pid), 0
            try:
                with probing(server) as longest, contextlib.suppress(gausscore.DeadlineExceeded):
                    call(**arguments, timeout=SECONDS)
                return size, reserved[0], peak(server.process.pid) - idle, longest[0]
            except gausscore.InvalidArgument as error:
                if "the limit of" not in str(error):
                    raise
                size = int(size * 0.7)


def main(chosen):
    if missing := METHODS.keys() - {method for method, *_ in CASES}:
        sys.exit(f"there is no case for {', '.join(sorted(missing))}")
    columns = "RPC", "Request", "n", "Reserved", "Peak memory", "Longest small query", "Targets"
    heading(f"The costliest requests under --max-queue-bytes {QUEUE_BYTES:,}", *columns)
    with tempfile.TemporaryDirectory() as models:
        write_models(models)
        for method, what, size, case in CASES:
            if chosen and not any(word in f"{method} {what}" for word in chosen):
                continue
            with tempfile.TemporaryDirectory() as folder:
                for file in Path(models).glob("*.safetensors"):
                    Path(folder, file.name).hardlink_to(file)
                size, held, most, longest = measure(folder, size, case)
            targets = verdict("memory", most <= FACTOR * held + CONSTANT), verdict("delay", longest <= DELAY)
            figures = f"{held / 1e6:,.0f} MB", f"{most / 1e6:,.0f} MB", duration(longest)
            row(method, what, f"{size:,}", *figures, ", ".join(targets))


if __name__ == "__main__":
    main(sys.argv[1:])
