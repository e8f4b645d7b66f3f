"""Labels: reading triple files against pandas, and evaluating by label against by id.

`python -m benchmarks.files 1 3` reads only the files of one and of three million triples.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import xxhash

from benchmarks import wn18rr
from benchmarks.measure import duration, has_wn18rr, heading, in_turns, row, verdict
from benchmarks.memory import peak, table
from gausscore import Client
from gausscore_server.cli.reading import model_lookup
from gausscore_server.formats.tabular.graph import read_graph
from gausscore_server.formats.tabular.reader import Layout, Reader
from gausscore_server.formats.tabular.triples import read_triples
from tests.servers import Server

ENTITIES, RELATIONS = 200_000, 500
MILLIONS = [1, 3, 10]


def labels():
    entities = [f"http://example.org/entity/Q{i}" for i in range(ENTITIES)]
    return entities, [f"http://example.org/P{i}" for i in range(RELATIONS)]


def write_triples(path, count):
    """Write random triples by label, at 90 bytes a line, and return a hash of their ids."""
    ids = np.random.default_rng(0).integers([ENTITIES, RELATIONS, ENTITIES], size=(count, 3))
    entities, relations = map(pa.array, labels())
    columns = {
        "head": entities.take(ids[:, 0]),
        "relation": relations.take(ids[:, 1]),
        "tail": entities.take(ids[:, 2]),
    }
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.table(columns), path)
    else:
        delimiter, quoting = (",", "all_valid") if path.suffix == ".csv" else ("\t", "none")
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
        pyarrow.csv.write_csv(pa.table(columns), path, options)
    return xxhash.xxh64_hexdigest(ids)


def with_pandas(path, engine, indexes):
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
    else:
        separator = "," if path.suffix == ".csv" else "\t"
        frame = pd.read_csv(path, sep=separator, header=None, dtype=str, keep_default_na=False, engine=engine)
    columns = (frame[name].factorize() for name in frame)  # far quicker than looking every cell up
    return np.stack(
        [index.get_indexer(names)[codes] for index, (codes, names) in zip(indexes, columns, strict=True)], 1
    )


def read_here(way, path, target):
    """Read a file twice, and print the shorter time, the first run's peak memory and a hash of the ids."""
    with Client(target) as client:
        model = client.model("graph")
        info, (entities, relations) = model.info(), map(pd.Index, labels())
        work = {
            "gausscore": lambda: read_triples(Reader(Layout(), model_lookup(model, info)), path).ids,
            "no model": lambda: read_graph(Reader(Layout()), [path]).triples[0],
        }.get(way, lambda: with_pandas(path, way, (entities, relations, entities)))
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before, runs = psutil.Process().memory_info().rss, []
        for _ in range(2):
            start = time.perf_counter()
            digest = xxhash.xxh64_hexdigest(work())
            runs.append((time.perf_counter() - start, peak(os.getpid()) - before))
    print(json.dumps([min(runs)[0], runs[0][1], digest]))


def read_apart(way, path, server):
    """`read_here` in a new process, whose allocator holds nothing from earlier runs."""
    command = [sys.executable, "-m", "benchmarks.files", "read", way, path, server.target]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def reading(server, client, millions):
    random, (entities, relations) = np.random.default_rng(0), labels()
    tables = {"entities": table(random, ENTITIES, 4), "relations": table(random, RELATIONS, 4)}
    client.put_model("graph", **tables, similarity="kl", entity_labels=entities, relation_labels=relations)
    columns = "File", "gausscore", "A million", "Peak memory", "pandas, reading and indexing", "Result", "Target"
    heading(f"Triples by label, from a file to ids: {ENTITIES:,} entities", *columns)
    for count, suffix in [*((count, ".tsv") for count in millions), *[(1, ".csv"), (1, ".parquet")] * (1 in millions)]:
        with tempfile.TemporaryDirectory() as folder:
            expected = write_triples(path := Path(folder) / f"triples{suffix}", count * 1_000_000)
            size, (seconds, memory, digest) = path.stat().st_size, read_apart("gausscore", path, server)
            assert digest == expected
            cells = [duration(seconds), duration(seconds / count), f"{memory / 1e6:,.0f} MB, {memory / size:.1f}x"]
            if count == 1:
                peer, _, digest = min(read_apart(engine, path, server) for engine in ("c", "pyarrow"))
                assert digest == expected
                goal = verdict("1x, in 5x the file's size", peer >= seconds and memory <= 5 * size)
                cells += [duration(peer), f"{peer / seconds:.3g}x", goal if suffix == ".tsv" else ""]
            name = f"{count}M triples, {size / 1e6:,.0f} MB of {'quoted ' * (suffix == '.csv')}{suffix}"
            row(name, *cells, *[""] * (6 - len(cells)))
            if (count, suffix) == (1, ".tsv"):
                seconds, memory, _ = read_apart("no model", path, server)
                row(
                    "… with no model",
                    duration(seconds),
                    "",
                    f"{memory / 1e6:,.0f} MB, {memory / size:.1f}x",
                    "",
                    "",
                    "",
                )


def evaluating(client):
    handle = wn18rr.put(client, entity_labels=wn18rr.labels("entities"), relation_labels=wn18rr.labels("relations"))
    splits = "test", "train", "valid"
    ids, lists = [wn18rr.triples(split) for split in splits], [wn18rr.labelled(split) for split in splits]
    forms = {
        "arrays": (ids, [np.array(each, object) for each in lists]),
        "lists": ([each.tolist() for each in ids], lists),
        "data frames": ([pd.DataFrame(each) for each in ids], [pd.DataFrame(each) for each in lists]),
    }
    heading("Evaluating WN18RR through gRPC", "Triples as", "By label", "By id", "Result", "Target")
    for name, both in forms.items():
        ways = [lambda parts=parts: handle.evaluate(parts[0], known=parts[1:]) for parts in both]
        assert np.array_equal(*(way().both.ranks for way in ways))
        by_id, by_label = in_turns(ways, 5)
        ratio = by_label / by_id
        row(name, duration(by_label), duration(by_id), f"{ratio:.3g}x the time", verdict("1.15x", ratio <= 1.15))


def main(millions):
    with Server() as server, server.client() as client:
        reading(server, client, millions)
        if has_wn18rr("evaluating by label"):
            evaluating(client)


if __name__ == "__main__":
    if sys.argv[1:2] == ["read"]:
        read_here(sys.argv[2], Path(sys.argv[3]), sys.argv[4])
    else:
        main(list(map(int, sys.argv[1:])) or MILLIONS)
