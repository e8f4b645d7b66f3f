"""A server's peak memory beyond its model, from the start of the process to the end of an evaluation."""

import re
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.measure import heading, row, verdict
from gausscore import Gaussian
from tests.servers import Server

ENTITIES, RELATIONS, DIMENSION, TRIPLES = 5_000_000, 10, 64, 8
TARGET = 512e6


def table(random, count, dimension=DIMENSION):
    """Distinct rows that overlap in one vector, and so take no memory here."""
    vectors = random.normal(size=count + dimension - 1), random.uniform(0.1, 2, count + dimension - 1)
    return Gaussian(*(sliding_window_view(vector.astype(np.float32), dimension) for vector in vectors))


def resident(pid, field="VmRSS"):
    """The memory that a process has resident, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024


def peak(pid):
    """The most that it has had."""
    return resident(pid, "VmHWM")


def measure(source, server, model, test):
    size = model.info().bytes  # before any screen, which would count as part of the model
    model.evaluate(test)
    beyond = peak(server.process.pid) - size
    row(source, f"{size / 1e6:,.0f} MB", f"{beyond / 1e6:,.0f} MB", verdict(f"{TARGET / 1e6:g} MB", beyond < TARGET))


def main():
    random = np.random.default_rng(0)
    tables = {"entities": table(random, ENTITIES), "relations": table(random, RELATIONS)}
    test = random.integers([ENTITIES, RELATIONS, ENTITIES], size=(TRIPLES, 3))
    heading(f"Memory: {ENTITIES:,} entities, d = {DIMENSION}", "Source", "Model", "Peak beyond it", "Target")
    for suffix, labels in (("", None), (", with labels", [f"entity/{i:08}" for i in range(ENTITIES)])):
        with tempfile.TemporaryDirectory() as folder:
            with Server(folder) as server, server.client() as client:
                model = client.put_model("large", **tables, similarity="kl", entity_labels=labels)
                measure(f"An upload{suffix}", server, model, test)
            with Server(folder) as server, server.client() as client:
                measure(f"A file{suffix}", server, client.model("large"), test)


if __name__ == "__main__":
    main()
