"""How a benchmark times its work, and reports a figure beside its peer's."""

import os
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import MALLOC

for name in MALLOC:  # this process keeps them for its peers; the servers that it starts run as users run them
    os.environ.pop(name, None)

DOCS = Path(__file__).parents[1] / "docs"
WN18RR = Path(os.environ.get("GAUSSCORE_WN18RR", Path(__file__).parents[2] / "shared" / "data" / "wn18rr"))


def best_of(work, repeats=5, warm=True):
    """The shortest of several runs, in seconds, and the last run's result. Compilation falls in the warm-up."""
    if warm:
        work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def in_turns(ways, rounds):
    """Each way's shortest time. They take turns, so that the machine's moods fall on all.

    Each runs twice in a row, as the threads of one may still spin when the next begins.
    """
    times = [[best_of(way, 2, warm=False)[0] for way in ways] for _ in range(rounds)]
    return np.min(times, axis=0)


def rounded(value):
    """To three digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def row(*cells):
    """One line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title, *columns):
    print(f"\n## {title}\n")
    columns = columns or ("Work", "gausscore", "Peer", "Result", "Target")
    row(*columns)
    row(*["---"] * len(columns))


def verdict(target, met):
    return target if met else f"{target}: **missed**"


def compare(work, ours, peer_name, peer, target=None):
    """A row for two times in seconds, where gausscore should be `target` times as fast."""
    goal = verdict(f"{target:g}x", peer / ours >= target) if target else ""
    row(work, duration(ours), f"{peer_name}, {duration(peer)}", f"{peer / ours:.3g}x", goal)


def skip(what, reason):
    print(f"skipped {what}: {reason}", file=sys.stderr)


def has_wn18rr(what):
    if not WN18RR.is_dir():
        skip(what, "the WN18RR data is absent; GAUSSCORE_WN18RR names its folder")
    return WN18RR.is_dir()
