"""Screened scans beside the direct kernel, with identical answers checked. `exact` has the evaluation beside PyKEEN."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks import trained, wn18rr
from benchmarks.measure import DOCS, compare, has_wn18rr, heading, in_turns
from benchmarks.tables import Scan, random_model
from gausscore import Gaussian
from gausscore_server.index.table import SCREEN, indexable
from gausscore_server.ops.steps import complete


def with_screen(scan):
    """The scan's table as a server holds it, once enough queries have come for its screen to be built."""
    table = indexable(scan.table)
    complete(table.build_index(SCREEN, scan.prepare()))
    return table


def both_ways(scan, table, count, call, rounds):
    """The best times, direct and screened."""
    ways = [getattr(scan.first(count, each), call) for each in (scan.table, table)]
    assert np.array_equal(*(way() for way in ways))
    return in_turns(ways, rounds)


def beside_direct(name, scan, cases):
    table = with_screen(scan)
    for count, call, target in cases:
        direct, ours = both_ways(scan, table, count, call, 4 if count > 16 else 15)
        work = f"{call.replace('_', ' ').capitalize()}, {count:,} × {table.shape[0]:,} × {table.shape[1]}, {name}"
        compare(work, ours, "direct", direct, target)
    return table


def plot(scan, table):
    counts, figure = np.array([1, 2, 4, 8, 16, 32, 64, 128, 256]), Figure(figsize=(7, 4), layout="constrained")
    seconds = np.array([both_ways(scan, table, count, "top_10", 3) for count in counts])
    axes = figure.add_subplot(xscale="log", xlabel="queries in a batch", ylabel="G terms a second")
    axes.plot(counts, counts[:, None] * np.prod(table.shape) / seconds / 1e9, "o-", label=["direct", "screened"])
    axes.set_xticks(counts, counts, minor=False)
    axes.set(ylim=0, title="Top 10 of 1,000,000 × 64 under KL, on the CPU")
    axes.minorticks_off()
    axes.legend()
    figure.savefig(DOCS / "scans.svg", metadata={"Date": None})


def scan_of(similarity, model, device="cpu"):
    entities, relations, triples = model
    return Scan(similarity, entities, relations, 1024, device, triples)


def hostile():
    """Variances over eight decades, in no pattern, leave the intervals too wide to settle anything."""
    entities, relations = random_model(300_000, 64)
    variance = 10 ** np.random.default_rng(0).uniform(-4, 4, entities.mean.shape).astype(np.float32)
    return Gaussian(entities.mean, variance), relations, None


if __name__ == "__main__":
    heading("Screened")
    usual = [(256, "top_10", 2), (1, "top_10", 2), (256, "ranks", None)]
    made_up = scan_of("kl", trained.synthetic("kl", 1_000_000, 64))
    plot(made_up, beside_direct("made-up graph, kl", made_up, usual))
    if has_wn18rr("the models of WN18RR"):
        for name, similarity, model in (
            ("PyKEEN", "kl", [wn18rr.gaussians(noun) for noun in ("entity", "relation")]),
            ("gausscore", "kl", trained.on_wn18rr("kl")),
            ("gausscore", "expected_likelihood", trained.on_wn18rr("expected_likelihood")),
        ):
            large = trained.enlarged(*model, wn18rr.triples("test"), copies=25)
            beside_direct(f"WN18RR by {name}, {similarity}", scan_of(similarity, large), usual)
    beside_direct(
        "made to defeat the screen", scan_of("expected_likelihood", hostile()), [(*case[:2], 0.91) for case in usual]
    )
