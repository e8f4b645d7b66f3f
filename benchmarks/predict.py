"""`gausscore predict --queries`: its time and its peak memory, for a short file of queries and for a million.

The model is small, so that reading and writing are a large part of the work.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measure import duration, heading, row
from benchmarks.memory import peak, table
from tests.servers import Server

ENTITIES, RELATIONS, DIMENSION, K = 1000, 20, 16, 10
RUNS = [(200_000, "parquet"), (1_000_000, "parquet"), (1_000_000, "csv")]


def run(*arguments):
    """A command's seconds and its peak memory."""
    start, most = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "gausscore", *map(str, arguments)], stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with contextlib.suppress(TypeError):  # it has just ended
                most = peak(job.pid)
            time.sleep(0.02)
    assert job.returncode == 0
    return time.perf_counter() - start, most


def check(path, model, queries):
    """The file has every query's answers, and the last query's are the server's."""
    read = pyarrow.parquet.read_table if path.suffix == ".parquet" else pyarrow.csv.read_csv
    answers, last = read(path), queries.slice(len(queries) - 1).to_pydict()
    best = model.top_k(heads=last["head"], relations=last["relation"], k=K)
    assert len(answers) == K * len(queries) and answers["label"][-K:].to_pylist() == best.labels[0].tolist()


def main():
    random = np.random.default_rng(0)
    entities, relations = [f"entity/{i}" for i in range(ENTITIES)], [f"relation/{i}" for i in range(RELATIONS)]
    title = f"The top {K} for a file of queries: {ENTITIES:,} entities, d = {DIMENSION}"
    heading(title, "Queries", "Output", "Time", "Queries a second", "The command's peak memory")
    with tempfile.TemporaryDirectory() as folder, Server() as server, server.client() as client:
        tables = {"entities": table(random, ENTITIES, DIMENSION), "relations": table(random, RELATIONS, DIMENSION)}
        model = client.put_model("kg", **tables, similarity="kl", entity_labels=entities, relation_labels=relations)
        for count, kind in RUNS:
            source, output = Path(folder, "queries.csv"), Path(folder, f"answers-{count}.{kind}")
            named = {"head": entities, "relation": relations}
            queries = pa.table(
                {role: pa.array(keys).take(random.integers(len(keys), size=count)) for role, keys in named.items()}
            )
            pyarrow.csv.write_csv(queries, source)
            seconds, most = run(
                "predict", "kg", "--server", server.target, "--queries", source, "--output", output, "-k", K
            )
            check(output, model, queries)
            written = f"{output.stat().st_size / 1e6:,.0f} MB of {kind}"
            row(f"{count:,}", written, duration(seconds), f"{count / seconds:,.0f}", f"{most / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
