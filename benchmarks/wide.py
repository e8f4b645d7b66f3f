"""Every call and command on tiny, usual and large inputs that nothing was tuned to. It has no peer: it finds cliffs."""

import asyncio
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import gausscore
from benchmarks.measure import best_of, duration, heading, row
from benchmarks.tables import random_gaussians, random_model
from tests.servers import COMMAND, Server

random = np.random.default_rng(3)


class Both:
    """Times a call through the blocking client and the asyncio one."""

    def __init__(self, server):
        self.client, self._awaited, self._loop = (
            server.client(),
            gausscore.AsyncClient(server.target),
            asyncio.new_event_loop(),
        )

    def time(self, work, call, amount=0, unit="G terms/s", repeats=3):
        blocking = best_of(lambda: call(self.client), repeats)[0]
        awaited = best_of(lambda: self._loop.run_until_complete(call(self._awaited)), repeats, warm=False)[0]
        scale = {"G": 1e9, "M": 1e6, "k": 1e3}[unit[0]]
        row(work, duration(blocking), duration(awaited), f"{amount / blocking / scale:.3g} {unit}" if amount else "")

    def put(self, work, entities, dimension, relations=16, **more):
        """Upload the model "m", and return a function that gives its handle on a client."""
        tables = dict(zip(("entities", "relations"), random_model(entities, dimension, relations), strict=True))
        work = f"`put_model`, {entities:,} × {dimension}{work}"
        self.time(
            work,
            lambda client: client.put_model("m", similarity="kl", **tables, **more),
            8 * entities * dimension,
            "MB/s",
            1,
        )
        return lambda client: client.model("m")

    def close(self):
        self.client.close()
        self._loop.run_until_complete(self._awaited.close())


def triples(count, entities, relations):
    return random.integers([entities, relations, entities], size=(count, 3))


def dimensions(both):
    for entities, d, relations in (
        (100, 7, 1),
        (300_000, 7, 1),
        (400_000, 50, 1000),
        (100_000, 200, 16),
        (30_000, 1024, 16),
    ):
        m, test = both.put(f", relations: {relations:,}", entities, d, relations), triples(200, entities, relations)
        both.time("… `evaluate`, 200 triples", lambda c, m=m, test=test: m(c).evaluate(test), 400 * entities * d)
        both.time("… `top_k`, one query", lambda c, m=m: m(c).top_k(heads=[1], relations=[0]), entities * d, repeats=20)


def calls(both):
    n, d = 200_000, 100
    m, many = both.put("", n, d, 1000), triples(1_000_000, n, 1000)
    heads, relations, tails = many.T
    for count, k in ((1, 1), (1, 10_000), (200, 1), (200, 100), (200, 10_000)):
        both.time(
            f"`top_k`, a batch of {count}, k = {k:,}",
            lambda c, q=count, k=k: m(c).top_k(heads=heads[:q], relations=relations[:q], k=k),
            count * n * d,
        )
    lists, rows = tails.reshape(1000, 1000), random_gaussians(1000, d)
    for work, call, pairs in (
        (
            "`top_k` of 1,000 relations, 10,000 queries",
            lambda c: m(c).top_k(heads=heads[:10_000], tails=tails[:10_000]),
            10**7,
        ),
        (
            "`top_k` within 1,000 candidates each, 1,000 queries",
            lambda c: m(c).top_k(heads=heads[:1000], relations=0, candidates=lists),
            10**6,
        ),
        ("`hard_negatives`, 256 triples", lambda c: m(c).hard_negatives(many[:256]), 256 * n),
        ("`score`, one triple", lambda c: m(c).score(1, 2, 3), 0),
        ("`score`, 1,000,000 triples", lambda c: m(c).score(heads, relations, tails), 10**6),
        ("`score`, 100 queries × all entities", lambda c: m(c).score(heads[:100, None], 0, np.arange(n)), 100 * n),
        (
            "`score_candidates`, 1,000 queries × 1,000",
            lambda c: m(c).score_candidates(heads=heads[:1000], relations=0, candidates=lists),
            10**6,
        ),
        (
            "`evaluate`, 1,000 triples × 1,000 negatives",
            lambda c: m(c).evaluate(many[:1000], tail_negatives=lists),
            10**6,
        ),
        (
            "`evaluate`, 200 triples, 1,000,000 known, by relation, bootstrap",
            lambda c: m(c).evaluate(many[:200], known=many, by_relation=True, bootstrap=1000),
            400 * n,
        ),
    ):
        both.time(work, call, pairs * d)
    both.time("`embeddings`, 100,000 rows", lambda c: m(c).embeddings(entities=heads[:100_000]), 8e5 * d, "MB/s")
    both.time("`read`", lambda c: m(c).read(), 8 * n * d, "MB/s", 1)
    both.time("`update`, 1,000 rows", lambda c: m(c).update(entities=(np.arange(1000) * 199, rows)))
    both.time("`models`", lambda c: c.models(), repeats=20)


def hubs_and_labels(both):
    n, labels = 1_000_000, [f"http://example.org/entity/{i}" for i in range(1_000_000)]
    hub = np.stack([np.zeros(100_000, int), np.zeros(100_000, int), np.arange(100_000) * 10], axis=1)
    m = both.put(", a million labels, a hub of 100,000", n, 16, entity_labels=labels, known=hub)
    both.time("… `top_k` of the hub", lambda c: m(c).top_k(heads=[labels[0]], relations=[0]), n * 16)
    both.time("… `evaluate`, 200 of the hub's triples", lambda c: m(c).evaluate(hub[:200]), 400 * n * 16)
    both.time("… `score`, 100,000 labels", lambda c: m(c).score(labels[0], 0, labels[:100_000]), 100_000, "M labels/s")


def tensors(both):
    for rows, columns, d in ((1, 2, 7), (512, 65, 50), (4096, 65, 200)):
        h, r, t = random_gaussians(rows, d), random_gaussians(rows, d, 1), random_gaussians(columns, d, 2)
        h, r = (gausscore.Gaussian(each.mean[:, None], each.variance[:, None]) for each in (h, r))
        scores, size = both.client.similarity(h, r, t, kind="kl"), f"{rows:,} × {columns}"
        both.time(f"`similarity`, {size} × {d}", lambda c, h=h, r=r, t=t: c.similarity(h, r, t, kind="kl"))
        both.time(f"`pair_similarity`, {size} × {d}", lambda c, h=h, t=t: c.pair_similarity(h, t, kind="wasserstein"))
        both.time(f"`loss` with its gradient, {size}", lambda c, s=scores: c.loss(s, kind="infonce", gradient=True))
        both.time(f"`metrics`, {size}", lambda c, s=scores: c.metrics(s))


def commands(folder):
    def run(work, *arguments):
        row(
            work,
            duration(
                best_of(
                    lambda: subprocess.run([*COMMAND, *arguments], cwd=folder, check=True, capture_output=True),
                    2,
                    warm=False,
                )[0]
            ),
            "",
            "",
        )

    (folder / "in").mkdir()
    for n, known in ((1000, 1000), (1_000_000, 1_000_000)):
        entities, relations = random_model(n, 50)
        save_file(
            {
                f"{noun}_{part}": getattr(each, part)
                for noun, each in (("entity", entities), ("relation", relations))
                for part in ("mean", "variance")
            },
            folder / "in" / "tables.safetensors",
        )
        (folder / "entities").write_text("".join(f"e{i}\n" for i in range(n)))
        (folder / "relations").write_text("".join(f"r{i}\n" for i in range(16)))
        for name, count in (("test", 100), ("train", known)):
            (folder / name).write_text("".join(f"e{h}\tr{r}\te{t}\n" for h, r, t in triples(count, n, 16).tolist()))
        labels = ["--entities", "entities", "--relations", "relations"]
        run(
            f"`gausscore import tables`, {n:,} × 50 with labels",
            "import",
            "tables",
            "in/tables.safetensors",
            "m.safetensors",
            "--similarity",
            "kl",
            *labels,
        )
        run(
            f"… `gausscore evaluate`, 100 triples, {known:,} known",
            "evaluate",
            "m.safetensors",
            "--test",
            "test",
            "--known",
            "train",
        )
        run("… `gausscore predict`", "predict", "m.safetensors", "--head", "e1", "--relation", "r1")
        start = time.perf_counter()
        with Server(folder) as server:
            row("… `gausscore serve`, until ready", duration(time.perf_counter() - start), "", "")
            run(
                "… `gausscore predict --server`",
                "predict",
                "m",
                "--head",
                "e1",
                "--relation",
                "r1",
                "--server",
                server.target,
            )


if __name__ == "__main__":
    heading("Wide", "Work", "`Client`", "`AsyncClient`", "Rate")
    with Server() as running:
        clients = Both(running)
        for part in (dimensions, calls, hubs_and_labels, tensors):
            part(clients)
        clients.close()
    with tempfile.TemporaryDirectory() as temporary:
        commands(Path(temporary))
