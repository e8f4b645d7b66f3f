"""`top_k(recall=...)` through gRPC, beside FAISS in the caller's process. Name parts to run only those.

The server is measured on queries that it has not seen. FAISS gets the settings that prove best on those very queries.
"""

import itertools
import sys
import time
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from benchmarks import faiss_indexes, trained
from benchmarks.measure import DOCS, best_of, compare, duration, heading, row, verdict
from benchmarks.tables import item_vectors, query_vectors, random_gaussians, towers
from gausscore import Gaussian
from tests.clustered import counted
from tests.servers import Server

ROWS, BATCH, MEASURED, TARGETS = 1_000_000, 200, 1000, (0.9, 0.95, 0.99, 0.999)


def some(queries, which):
    """Some of the queries, which are the keyword arguments of `top_k`."""
    return {
        name: Gaussian(given.mean[which], given.variance[which]) if isinstance(given, Gaussian) else given[which]
        for name, given in queries.items()
    }


def share_found(found, exact):
    return np.mean([np.isin(true, ids).mean() for ids, true in zip(found, exact, strict=True)])


def measured(search, queries, exact):
    """A search's recall, and its mean time for a batch, where each batch counts with its best of three."""
    batches = [some(queries, slice(first, first + BATCH)) for first in range(0, len(exact), BATCH)]
    times, found = zip(*(best_of(partial(search, batch), 3, warm=False) for batch in batches), strict=True)
    return share_found(itertools.chain(*found), exact), np.mean(times)


def served(server, draw, **contents):
    """A model whose clusters are built and calibrated on the queries `draw(count, seed)`, and the time of the build."""
    client = server.client(timeout=None)
    client.put_model("model", **contents)
    model = client.model("model")
    for recall in (None, 0.99):  # the screen, and then the clusters
        size = model.info().bytes
        model.top_k(**draw(8, 0), recall=recall)
        start = time.perf_counter()
        while model.info().bytes == size:
            time.sleep(0.02)
    seconds = time.perf_counter() - start
    let_it_check(server, model, draw, 1000)
    return model, seconds


def let_it_check(server, model, draw, count):
    goal, seeds = counted(server, "checked") + count, itertools.count(10_000)
    while counted(server, "checked") < goal:
        model.top_k(**draw(BATCH, next(seeds)), recall=0.99)
        time.sleep(0.02)


def at(model, recall):
    return lambda queries: model.top_k(**queries, recall=recall).ids


def lone(model, name, queries, exact, allowance):
    times, found = np.empty((2, len(exact))), []
    for q in range(len(exact)):
        one = some(queries, slice(q, q + 1))
        times[0, q], ids = best_of(partial(at(model, 0.99), one), 1, warm=False)
        times[1, q] = best_of(partial(model.score_candidates, **one, candidates=[1, 2, 3]), 1, warm=False)[0]
        found += ids
    ours, floor = np.median(times, axis=1)
    target = verdict(f"{duration(allowance)} more", ours - floor <= allowance)
    work = f"One query's median, {name}, recall {share_found(found, exact):.3f}"
    row(work, duration(ours), f"three candidates, {duration(floor)}", f"{duration(ours - floor)} more", target)


def beside_faiss(name, model, build_seconds, queries, peers):
    exact = model.top_k(**queries).ids
    curves = {"gausscore": [measured(at(model, recall), queries, exact) for recall in (*TARGETS, None)]}
    lone(model, name, queries, exact, 0.001)
    (recall, ours), rivals = curves["gausscore"][TARGETS.index(0.99)], []
    for peer in peers:
        curves[peer.name] = points = [measured(search, queries, exact) for search in peer.searches]
        if reaching := [seconds for found, seconds in points if found >= 0.99]:
            rivals.append((min(reaching), peer.name, peer.build_seconds))
        else:
            row(f"{BATCH} queries, {name}", "", f"{peer.name} reaches {max(points)[0]:.3f} at most", "", "")
    for place, (seconds, peer, peer_build) in enumerate(sorted(rivals)):
        compare(f"{BATCH} queries, {name}, recall {recall:.3f}", ours, peer, seconds, None if place else 2)
        compare(f"Building the index, {name}", build_seconds, peer, peer_build, None if place else 5)
    compare(f"{BATCH} queries, {name}", ours, "our exact search", curves["gausscore"][-1][1])
    return curves


def tower_queries(count, seed, **options):
    return {"items": towers(count, 2 + seed, **options)}


def on_towers(server):
    items = towers(ROWS, seed=1)
    model, seconds = served(server, tower_queries, entities=items, similarity="kl")
    scale, vectors = items.variance[:10_000].mean(0) ** -0.5, item_vectors("kl", items)

    def to_points(queries, widening=0.1):
        """A query's best items are wider than it is. Allowing for that cuts the candidates that FAISS needs by five."""
        return np.hstack([queries["items"].mean * scale, np.log(queries["items"].variance + widening) * 0.5**0.5])

    def rescore(queries, ids):
        return faiss_indexes.by_products(vectors, query_vectors("kl", queries["items"]), ids)

    peers = faiss_indexes.peers(to_points({"items": items}, 0), to_points, rescore)
    return beside_faiss("towers", model, seconds, tower_queries(MEASURED, 1), peers)


def on_a_trained_model(server):
    entities, relations, _ = trained.synthetic("kl", ROWS, 64)
    triples, scale = trained.graph(ROWS, 2 * ROWS), (1 / relations.variance).mean(0) ** 0.5

    def draw(count, seed):
        heads, by, _ = triples[np.random.default_rng(seed).integers(len(triples), size=count)].T
        return {"heads": heads, "relations": by}

    def to_points(queries):
        return (entities.mean[queries["heads"]] - relations.mean[queries["relations"]]) * scale

    def rescore(queries, ids):
        heads, by = queries["heads"][:, None], queries["relations"][:, None]
        gap, variance = entities.mean[heads] - relations.mean[by] - entities.mean[ids], entities.variance[ids]
        variance += entities.variance[heads]
        return (np.log(variance) - (gap * gap + variance) / relations.variance[by]).sum(-1)

    model, seconds = served(server, draw, entities=entities, relations=relations, similarity="kl")
    peers = faiss_indexes.peers(entities.mean * scale, to_points, rescore)
    return beside_faiss("a trained graph model", model, seconds, draw(MEASURED, 1), peers)


def peers(server):
    heading(f"Top 10 of {ROWS:,} × 64 under KL, with recall=0.99")
    results = {"Made-up towers": on_towers(server), "A trained graph model": on_a_trained_model(server)}
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 2, sharey=True), results.items(), strict=True):
        for name, points in curves.items():
            best = sorted(one for one in points if not any(r >= one[0] and s < one[1] for r, s in points))
            recalls, seconds = np.transpose(best)
            axes.plot(np.maximum(1 - recalls, 1e-4), BATCH / seconds, "o-", label=name)
        axes.set(title=title, xscale="log", yscale="log", xlabel="recall of the top 10", xlim=(0.3, 7e-5))
        axes.set_xticks([1e-1, 1e-2, 1e-3, 1e-4], ["0.9", "0.99", "0.999", "1"])
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"queries a second, in batches of {BATCH}")
    figure.axes[0].legend()
    figure.savefig(DOCS / "recall.svg", metadata={"Date": None})


def large(server):
    heading(f"Top 10 of {10 * ROWS:,} × 64 towers under KL, with recall=0.99")
    model, seconds = served(server, tower_queries, entities=towers(10 * ROWS, seed=1), similarity="kl")
    queries = tower_queries(MEASURED, 1)
    exact_seconds, exact = best_of(partial(at(model, None), queries), 1, warm=False)
    recall, ours = measured(at(model, 0.99), queries, exact)
    lone(model, "towers", queries, exact, 0.004)
    compare(f"{BATCH} queries, recall {recall:.3f}", ours, "our exact search", exact_seconds * BATCH / MEASURED)
    row("Building the index", duration(seconds), "", "", "")


def shifts(server):
    columns = "Recall at once", "Once 300 are checked", f"Time of {BATCH}", "Exact"
    heading("With recall=0.99, after the queries change", "Queries", *columns)

    def wider(count, seed):
        queries = towers(count, 2 + seed)
        return {"items": Gaussian(queries.mean, 4 * queries.variance)}

    def unclustered(count, seed):
        return {"items": random_gaussians(count, 64, 1 + seed)}

    items = towers(ROWS, seed=1)
    for name, table, before, after in (
        ("Far from the topics' centres", items, tower_queries, partial(tower_queries, looseness=2)),
        ("With four times the variance", items, tower_queries, wider),
        ("Random", items, tower_queries, unclustered),
        ("Random, on a random table", random_gaussians(ROWS, 64), unclustered, unclustered),
    ):
        model, queries = served(server, before, entities=table, similarity="kl")[0], after(MEASURED, 1)
        exact_seconds, exact = best_of(partial(at(model, None), queries), 1, warm=False)
        at_once = share_found(at(model, 0.99)(queries), exact)
        let_it_check(server, model, after, 300)
        later, seconds = measured(at(model, 0.99), queries, exact)
        row(name, f"{at_once:.3f}", f"{later:.3f}", duration(seconds), duration(exact_seconds * BATCH / MEASURED))


PARTS = {part.__name__: part for part in (peers, large, shifts)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with Server("--max-request-bytes", 8 << 30) as running:
            PARTS[name](running)
