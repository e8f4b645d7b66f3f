"""Seeded fuzzing: whatever is done to a file, every reader gives a sound result or an error that names the file."""

import bz2
import gzip
import io
import os
import random
import zipfile

import numpy as np
import pandas as pd
import pytest

from gausscore import InvalidArgument
from gausscore_server.formats.tabular.graph import read_graph
from gausscore_server.formats.tabular.label_maps import read_labels
from gausscore_server.formats.tabular.lists import read_candidates, read_negatives, read_relation_candidates
from gausscore_server.formats.tabular.queries import read_queries
from gausscore_server.formats.tabular.reader import Layout, Reader
from gausscore_server.formats.tabular.triples import read_triples

ROUNDS = int(os.environ.get("GAUSSCORE_FUZZ_ROUNDS", 100))
LABELS = ["a", "b", "r", "a b", "a,b", '"q"', "é", "1", "head"]
MARKS = [*(mark.encode() for mark in '\t,;| "\n\r\0\x0b\x85\u2028\ufeff²٣-#<>.'), b"head", b"9" * 30, b"\xff", b'""']
TOPS = [[], [], [], [["h", "r", "t"]], [["Title"], ["id", "t", "h", "r", "label"]], [["2"]], [["id", "label"]]]


def some_file(draw):
    width, keys = draw.choice([1, 2, 3, 3, 3, 4]), draw.choice([LABELS, LABELS, ["0", "1", "2", "-1"]])
    rows = [draw.choices(keys, k=width) for _ in range(draw.randrange(5))]
    kind, file = draw.choice(["text"] * 6 + ["nt", "parquet", "npy"]), io.BytesIO()
    if kind == "parquet":
        frame = pd.DataFrame(rows, columns=draw.sample(["h", "r", "t", "label", "id"], width))
        (pd.DataFrame({"lists": rows}) if draw.random() < 0.2 else frame).to_parquet(file, compression=None)
    elif kind == "npy":
        np.save(file, np.arange(len(rows) * width).reshape(-1, width) % 3)
    elif kind == "nt":
        file.write("".join(" ".join(f"<{cell}>" for cell in row) + " .\n" for row in rows).encode())
    else:
        file.write("\n".join(map(draw.choice("\t,;| ").join, draw.choice(TOPS) + rows)).encode())
    data = damage(draw, file.getvalue())
    return damage(draw, draw.choice([gzip.compress, bz2.compress, zipped])(data)) if draw.random() < 0.1 else data


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("member"), data)
    return file.getvalue()


def damage(draw, data):
    for _ in range(draw.randrange(3)):
        at = draw.randint(0, len(data))
        data = data[:at] + draw.choice(MARKS) + data[at + draw.randrange(2) :]
    return data


def check_triples(reader, path):
    keys = read_triples(reader, path, skip_unknown=True)
    return keys.ids.shape == (len(keys.cells) - len(keys.skipped), 3) and keys.ids.min(initial=0) >= 0


def check_graph(reader, path):
    graph = read_graph(reader, [path, path])
    return all((ids < [graph.entities, graph.relations, graph.entities]).all() for ids in graph.triples)


def check_labels(reader, path):
    return len(set(read_labels(reader, path, 2))) == 2


def check_candidates(reader, path):
    return read_candidates(reader, path).min() >= 0


def check_relation_candidates(reader, path):
    return set(read_relation_candidates(reader, path)) <= {"head", "tail", "both"}


def check_queries(reader, path):
    ((roles, keys),) = read_queries(reader, path)
    return len(roles) == keys.ids.shape[1] == 2


def check_negatives(reader, path):
    np.save(test := path.with_name("test.npy"), np.zeros((2, 3), int))
    triples = read_triples(Reader(Layout()), test)
    return len(read_negatives(reader, path, triples)) == 2


@pytest.mark.parametrize("check", [check for name, check in globals().items() if name.startswith("check_")])
def test_a_damaged_file_is_read_or_named_in_an_error(write, reader_for, check):
    for seed in range(ROUNDS):
        draw = random.Random(f"{check.__name__} {seed}")
        path = write(some_file(draw), draw.choice(["file.txt", "file.csv", "train2id.txt", "type_constrain.txt"]))
        model = (
            () if check in (check_graph, check_labels) else draw.choice([(LABELS, LABELS), (LABELS, LABELS), (3, 3)])
        )
        columns, skip_lines = draw.choice([None, None, None, "htr", "-hrt", "hrtl"]), draw.choice([0, 0, 1])
        reader = reader_for(*model, columns=columns, skip_lines=skip_lines, ids=draw.choice([None] * 4 + [True, False]))
        try:
            assert check(reader, path), seed
        except InvalidArgument as error:
            assert path.name in str(error) or str(error).startswith("--columns"), seed
