"""With no model to look labels up in, triple files give their own entities and relations."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from gausscore import InvalidArgument
from gausscore_server.formats.tabular.graph import read_graph

ROWS = [["New York", "is in", "USA"], ["007", "near", "Paris, Texas"], ["USA", "near", "007"]]
RING = [[f"e{i}", "next", f"e{(i + 1) % 30}"] for i in range(30)]


@pytest.fixture
def read(write, reader_for):
    """Gives the graph, and each file's triples spelled with its labels."""

    def read(*contents, name="{}.txt", **layout):
        reader = reader_for(**layout)
        graph = read_graph(reader, [write(content, name.format(i)) for i, content in enumerate(contents)])
        read.notes = "\n".join(reader.notes)
        entities, relations = graph.entity_labels or range(graph.entities), graph.relation_labels or range(99)
        return graph, [[[entities[h], relations[r], entities[t]] for h, r, t in ids] for ids in graph.triples]

    return read


def tabs(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def test_files_share_labels_that_are_numbered_as_they_first_appear(read):
    graph, files = read(tabs(ROWS[:2]), "", tabs([["near", "is in", "USA"]]))
    assert (graph.entities, graph.entity_labels) == (5, ["New York", "USA", "007", "Paris, Texas", "near"])
    assert (graph.relations, graph.relation_labels) == (2, ["is in", "near"])
    assert files == [ROWS[:2], [], [["near", "is in", "USA"]]]


@pytest.mark.parametrize(
    "content",
    [
        pd.DataFrame(ROWS, columns=["head", "relation", "tail"]).to_csv(),
        pd.DataFrame(ROWS, columns=list("spo"))[list("ops")].to_csv(sep="\t", index=False, quoting=1),
        pd.DataFrame(ROWS, columns=list("hrt")).to_parquet(),
        "My graph, as of Monday, in full\n" + pd.DataFrame(ROWS, columns=list("hrt")).to_csv(index=False),
        "# Exported\nMy graph\n" + tabs(ROWS).replace("\t", " ; "),
        "".join(f"<{head}> <{relation}> <{tail}> .\n" for head, relation, tail in ROWS),
    ],
    ids=range(6),
)
def test_the_shape_of_the_rows_decides_how_to_read_them(read, content):
    assert read(content)[1] == [ROWS]


def test_quotes_that_no_csv_writer_would_write_are_part_of_labels(read):
    assert read('"Weird Al" Y\tsang\t"Heroes"\n')[1] == [[['"Weird Al" Y', "sang", '"Heroes"']]]


def test_a_first_line_that_shares_no_word_with_the_rest_is_a_header(read):
    header = "von\tArt\tnach\n"
    assert read(header + tabs(RING), header + tabs(RING[:2]), tabs(RING[5:6]))[1] == [RING, RING[:2], RING[5:6]]
    assert "0.txt: took line 1, ('von', 'Art', 'nach'), for a header" in read.notes
    assert len(read(header + tabs(RING[:3]))[1][0]) == 4
    assert "for a triple; if it is a header, pass --skip-lines 1" in read.notes
    assert read(header + tabs(RING[:3]), skip_lines=1)[1] == [RING[:3]]


def test_two_spellings_of_an_accent_are_one_label(read):
    graph, _ = read(f"São Paulo\tin\tBrazil\nSantos\tnear\t{unicodedata.normalize('NFD', 'São Paulo')}\n")
    assert graph.entity_labels == ["São Paulo", "Brazil", "Santos"]
    assert "composed and decomposed spellings of 1 label" in read.notes


def test_labels_that_differ_only_in_case_stay_apart_with_a_note(read):
    assert read("Oslo in Norway\nBergen in NORWAY\n")[0].entities == 4
    assert "kept 1 label apart from a nearly equal one, such as 'NORWAY' and 'Norway'" in read.notes


def test_numbers_in_text_are_labels_unless_an_option_or_the_format_makes_them_ids(read, tmp_path, reader_for):
    assert read("4 1 02\n")[0].entity_labels == ["4", "02"]
    numbers = pd.DataFrame([[4, 1, 2]], columns=list("hrt")).to_parquet()
    for graph, files in (read("4 1 02\n", ids=True), read("1\n4 2 1\n", name="train2id.txt"), read(numbers)):
        assert (graph.entities, graph.relations, graph.entity_labels, files) == (5, 2, None, [[[4, 1, 2]]])
    assert read(numbers, ids=False)[0].entity_labels == ["4", "2"]
    np.save(tmp_path / "ids.npy", [[4, 1, 2]])
    assert read_graph(reader_for(), [tmp_path / "ids.npy"]).triples[0].tolist() == [[4, 1, 2]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (['a\tsang\t"Heroes"\n'], """line 1: this may be .*'Heroes'.* or .*'"Heroes"'.* --quotes or --no-quotes"""),
        (["Paris, Texas;near;Lyon, France\n"], "line 1: this may be .* or .* --delimiter"),
        (["1\n0 1 2\n"], "line 2: this may be .* in OpenKE's order"),
        (["a\tr\na\tr\tb\n"], "line 1: .* has 2 tab-separated cells"),
        (["a\tr\tb\t1\na\tr\tc\t-1\n"], "line 1: .* has 4 tab-separated cells"),
        ([pd.DataFrame([[4, 1, 2]], columns=list("hrt")).to_parquet(), "a r b"], "0.txt holds ids, but .* labels"),
    ],
    ids=range(6),
)
def test_what_only_a_model_could_decide_is_refused(read, contents, message):
    with pytest.raises(InvalidArgument, match=message):
        read(*contents)
