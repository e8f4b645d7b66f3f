"""The direct kernels beside PyKEEN, the fused peers and the memory's bandwidth."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from benchmarks import peers, wn18rr
from benchmarks.measure import best_of, compare, duration, has_wn18rr, heading, in_turns, rounded, row, verdict
from benchmarks.tables import Scan, random_model
from gausscore import Gaussian
from gausscore_server.kernels.cpu import cores
from tests.servers import Server

_COLUMNS = ("entities", "relations", "entities")


def evaluation(device, targets, most=None):
    """With the direct kernel alone, with the screen, and by label. `most` keeps only so many of the entities."""
    labels, entities = (
        {name: np.array(wn18rr.labels(name)) for name in ("entities", "relations")},
        wn18rr.gaussians("entity"),
    )
    tables = Gaussian(entities.mean[:most], entities.variance[:most]), wn18rr.gaussians("relation")
    splits = [wn18rr.triples(split) for split in ("test", "train", "valid")]
    test, *known = splits = [each[each.max(1) < len(tables[0].mean)] for each in splits]
    named = [
        np.stack([labels[name][ids] for name, ids in zip(_COLUMNS, each.T, strict=True)], 1).tolist() for each in splits
    ]
    model, filters = peers.kg2e(*tables).to(peers.place(device)), [torch.as_tensor(each) for each in known]
    peer, mrr, name_of_peer = peers.pykeen_evaluation(model, torch.as_tensor(test), filters)
    with Server("--device", device) as server, server.client() as client:
        given = {"entity_labels": labels["entities"][:most], "relation_labels": labels["relations"]}
        handle = client.put_model("wn18rr", entities=tables[0], relations=tables[1], similarity="kl", **given)
        everyone = np.arange(len(tables[0].mean))  # a set of candidates keeps the screen out of it
        ways = {
            "direct kernel alone": lambda: handle.evaluate(test, known=known, candidates=everyone),
            "with the screen": lambda: handle.evaluate(test, known=known),
            "with the screen, by label": lambda: handle.evaluate(named[0], known=named[1:]),
        }
        for (name, work), target in zip(ways.items(), targets, strict=True):
            ours, report = best_of(work, 1 if most else 5)
            assert abs(report.both.mrr - mrr) < 2e-4
            compare(f"Filtered evaluation of WN18RR through gRPC, {name}", ours, name_of_peer, peer, target)


def assert_close_ranks(scan, counts):
    assert np.abs(scan.ranks() - counts).max() <= 2 + scan.table.shape[0] // 10_000  # rounding reorders near ties


def ranks(similarity, device, queries, rows, dimension, target, rounds=15):
    scan = Scan(similarity, *random_model(rows, dimension), queries, device)
    contenders = {"torch.compile": peers.compiled_ranks(scan)}
    if importlib.util.find_spec("pykeops") and peers.place(device) == device:
        contenders["PyKeOps"] = peers.keops_ranks(scan)
    for work in contenders.values():
        assert_close_ranks(scan, work())
    ours, *theirs = in_turns([scan.ranks, *contenders.values()], rounds)
    times = dict(zip(contenders, theirs, strict=True))
    fastest = min(times, key=times.get)
    rate = f"{rounded(queries * rows * dimension / ours / 1e9)} G terms/s"
    work = f"Ranks, {queries:,} × {rows:,} × {dimension}, {similarity} ({rate})"
    compare(work, ours, fastest, times[fastest], target)
    return scan, work, ours


def arithmetic():
    """A term of KL takes three of the instructions of which a matrix product's multiply-add takes one."""
    square, scan = torch.ones(2048, 2048), Scan("kl", *random_model(15_000, 128), 256)
    times = in_turns([scan.ranks, lambda: square @ square], 9)
    ours, limit = np.array([256 * 15_000 * 128, 2048**3 / 3]) / times / 1e9
    peer = f"a third of a matrix product's rate, {limit:.3g} G/s"
    row("Ranks, 256 × 15,000 × 128, kl", f"{ours:.3g} G terms/s", peer, f"{ours / limit:.0%}", "")


def bandwidth(device, rows, dimension, share, rounds=30):
    scan = Scan("kl", *random_model(rows, dimension), 1, device)
    size, values = 8 * rows * dimension, torch.ones(2 * rows * dimension, device=peers.place(device))
    with ThreadPoolExecutor() as pool:
        ways = [lambda: values.sum().item(), lambda: values.max().item()]
        if device == "cpu":
            parts = np.array_split(values.numpy().view(np.int32), cores.count())
            ways.append(lambda: list(pool.map(np.max, parts)))
        ours, *theirs = in_turns([scan.top_10, *ways], rounds)
    read = size / min(theirs)
    row(
        f"Top 10, 1 × {rows:,} × {dimension}",
        f"{duration(ours)}, {rounded(size / ours / 1e9)} GB/s",
        f"reading memory, {rounded(read / 1e9)} GB/s",
        f"{size / ours / read:.0%}",
        verdict(f"{share:.0%}", size / ours >= share * read),
    )


if __name__ == "__main__":
    heading("Exact kernels")
    bandwidth("cpu", 1_000_000, 64, 0.7)
    arithmetic()
    for similarity in ("kl", "expected_likelihood"):
        ranks(similarity, "cpu", 64, 15_000, 128, 6)
    if has_wn18rr("the evaluation"):
        evaluation("cpu", (20, 40, None))
