"""Triple files as people have them are read exactly, or refused with the line and the remedy."""

import bz2
import csv
import gzip
import io
import lzma
import os
import threading
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gausscore import InvalidArgument
from gausscore_server.formats.tabular import source
from gausscore_server.formats.tabular.triples import read_triples

TRIPLES = [["007", "is_a", "NA"], ["Zürich", "near", "7"]]
PLAIN = "007\tis_a\tNA\nZürich\tnear\t7\n".encode()
ENTITIES = ["007", "7", "NA", "Zürich", "New York", "Paris, Texas", '"Weird Al" Y', '"Heroes"', "a;b"]
RELATIONS = ["is_a", "near"]
TOWNS = {"entities": ["Lima", "Peru", "Oslo"], "relations": ["in"]}


@pytest.fixture
def read(write, reader_for):
    """Gives the triples as the model's labels, or as ids; `read.notes` and `read.lines` then describe that file."""

    def read(content, name="test.txt", entities=ENTITIES, relations=RELATIONS, skip_unknown=False, **layout):
        reader = reader_for(entities, relations, **layout)
        keys = read_triples(reader, write(content, name), skip_unknown)
        read.notes, read.lines = "\n".join(reader.notes), keys.cells.lines.tolist()
        if isinstance(entities, int):
            return keys.ids.tolist()
        return [[entities[head], relations[relation], entities[tail]] for head, relation, tail in keys.ids]

    return read


def parquet(rows, columns):
    return pd.DataFrame(rows, columns=columns, index=range(5, 5 + 2 * len(rows), 2)).to_parquet(index=True)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zipped(*contents):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for i, content in enumerate(contents):
            archive.writestr(f"{i}.txt", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("007,is_a,NA\rZürich,near,7", {}),
        ("007|is_a|NA\nZürich|near|7", {}),
        ("\ufeff007;is_a;NA;\r\n;;;\r\nZürich;near;7;\r\n", {}),
        ("\n  007   is_a NA \n \nZürich\tnear\t7\n\n", {}),
        ("007, is_a, NA\nZürich , near , 7\n", {}),
        ('"007","is_a","NA"\n"","",""\n"Zürich", "near", "7"\n', {}),
        ("Subject\tPredicate\tObject\n007\tis_a\tNA\nZürich\tnear\t7\n", {}),
        (",tail_label,head_label,relation,weight\n0,NA,007,is_a,1.5\n1,7,Zürich,near,\n", {}),
        ("head_id,head,relation,tail,source\n0,007,is_a,NA,7\n3,Zürich,near,7,7\n", {}),
        ("head,relation,tail,label\n007,is_a,NA,a spy\nZürich,near,7,a town\n", {}),
        ("007 NA is_a\nZürich 7 near\n", {"columns": "htr"}),
        ("is_a 007 NA .\nnear Zürich 7 .\n", {"columns": "relation, head, tail, -"}),
        (PLAIN.decode().encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(PLAIN), {"name": "test.tsv.gz"}),
        (bz2.compress(PLAIN), {"name": "test.tsv.bz2"}),
        (lzma.compress(PLAIN), {"name": "test.tsv.xz"}),
        (pa.compress(PLAIN, "zstd", asbytes=True), {"name": "test.tsv.zst"}),
        (pa.compress(PLAIN, "lz4", asbytes=True), {"name": "test.tsv.lz4"}),
        (zipped(PLAIN), {"name": "test.zip"}),
        (parquet([row[::-1] for row in TRIPLES], ["object", "predicate", "subject"]), {"name": "test.parquet"}),
        (gzip.compress(parquet(TRIPLES, ["von", "Art", "nach"])), {"name": "unnamed"}),
        (npy(np.array([[0, 0, 2], [3, 1, 1]], np.uint16)), {"name": "test.npy"}),
        (gzip.compress(npy(np.array([[0, 3], [2, 1], [0, 1]]).T)), {"name": "test.npy.gz", "columns": "htr"}),
        ("# Made by hand\n<007> <is_a> <NA> .\n\n<Z\\u00FCrich>\t<near><7>. # a comment\n", {"name": "test.nt"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_every_format_and_layout_gives_the_same_triples(read, content, options):
    assert read(content, **options) == TRIPLES


def test_a_plain_file_needs_no_note(read):
    assert (read(PLAIN), read.notes) == (TRIPLES, "")
    assert (read('"007",is_a,NA\n', "test.csv"), read.notes) == (TRIPLES[:1], "")


def test_a_pipe_is_read_like_a_file(tmp_path, reader_for):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(PLAIN)], daemon=True).start()
    assert read_triples(reader_for(ENTITIES, RELATIONS), pipe).as_written().tolist() == TRIPLES


def test_rows_keep_their_line_numbers_across_blocks(read, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_CHARACTERS", 20)
    assert read("Title\n\n" + "7,near,NA\r\n\r\n" * 9 + '"Paris, Texas",near,7')[-1] == ["Paris, Texas", "near", "7"]
    assert read.lines == list(range(3, 22, 2))
    with pytest.raises(InvalidArgument, match="line 10: this is not utf-8"):
        read(b"7,near,NA\n" * 9 + b"\xff")


class TestAnExplicitOptionBeatsAGuess:
    @pytest.mark.parametrize("skip_lines", [0, 1])
    def test_columns_beat_a_header(self, read, skip_lines):
        content = "drug,relation,target,source\nLima,in,Peru,Oslo"
        assert read(content, **TOWNS, columns="hrt-", skip_lines=skip_lines) == [["Lima", "in", "Peru"]]
        assert "followed --columns hrt-, though its header suggests -rth" in read.notes

    def test_columns_meant_for_files_without_a_header_leave_one_with_a_header_readable(self, read):
        assert read("head,relation,tail\nLima,in,Peru\n", **TOWNS, columns="htr") == [["Lima", "in", "Peru"]]
        assert "followed its header" in read.notes

    def test_the_delimiter_and_quotes_hold_even_where_others_would_fit(self, read):
        with pytest.raises(InvalidArgument, match=r"line 1: .* has 1 tab-separated cell"):
            read("7,near,NA\n", delimiter="tab")
        with pytest.raises(InvalidArgument, match="""the head is '"7"'"""):
            read('"7",near,NA\n', quotes=False)

    def test_skip_lines_passes_any_text_but_never_a_triple(self, read):
        assert read("From Zürich,near,7\n007,is_a,NA\nZürich,near,7\n", skip_lines=3) == TRIPLES
        assert len(read('"Heroes"\tnear\t7\n7\tnear\tNA\n', skip_lines=1)) == 2

    def test_ids_are_ids_even_if_they_are_labels_too(self, read):
        numbers = {"entities": ["1", "0"], "relations": ["0"]}
        assert read("0 0 1", **numbers) == [["0", "0", "1"]]
        assert read("0 0 1", **numbers, ids=True) == [["1", "0", "0"]]


class TestWhatIsGuessedIsNoted:
    @pytest.mark.parametrize(
        "top",
        [
            "My test set,,\n,,\nhead,relation,tail\n",
            "sep=,\n\nh,r,t\n",
            "# Exported\n\nTest set\n",
            "\n\nvon,Art,nach\n",
            "# a, b, c\nPlaces near us\nvon,Art,nach\n",
        ],
    )
    def test_a_title_or_header_whatever_its_words(self, read, top):
        assert (read(f"{top}007,is_a,NA\n\nZürich,near,7\n"), read.lines) == (TRIPLES, [4, 6])
        assert "line 3" in read.notes

    @pytest.mark.parametrize(
        ("content", "note"),
        [
            ("7;near;NA", "read it as semicolon-separated"),
            ('"7"\tnear\tNA', "took quotes to enclose cells"),
            ('"Heroes"\tnear\tNA', "kept quotes as part of labels"),
            ("7\tnear \tNA", "dropped the spaces around cells, as in 'near '"),
            ("h\tr\tt\tweight\n7\tnear\tNA\t2", "ignored the column 'weight'"),
            ("7\tnear\tNA\t0.5", "ignored the column 4"),
            ('<7> <near> <NA> .\n<7> <near> "a . b"@en .', "left out 1 statement with a literal value"),
            (parquet([[1, 1, 2]], list("hrt")), "took its numbers for ids"),
        ],
        ids=lambda value: "" if isinstance(value, bytes) else None,
    )
    def test_dialects_and_whatever_is_ignored(self, read, content, note):
        assert [row[1:] for row in read(content)] == [["near", "NA"]]
        assert note in read.notes

    def test_skipped_rows(self, read):
        assert read("7\tnear\tNA\nNew Amsterdam\tnear\t7\n7\tfar\tNA", skip_unknown=True) == [["7", "near", "NA"]]
        assert "skipped 2 triples with an unknown label, the first on line 2" in read.notes


@pytest.mark.parametrize(
    ("content", "model", "both", "options"),
    [
        (
            '7\tnear\tNA\n"Heroes"\tnear\t7\n',
            {"entities": [*ENTITIES, "Heroes"]},
            r"""line 2: this may be \('Heroes', .* or \('"Heroes"', .* --quotes or --no-quotes""",
            [{"quotes": True}, {"quotes": False}],
        ),
        (
            "drug,relation,target,source\nLima,in,Peru,Oslo",
            TOWNS,
            "line 1: the head may be the column 'drug' or 'source'",
            [{"columns": "hrt-"}, {"columns": "-rth"}],
        ),
        (
            "target,relation,drug\nLima,in,Peru",
            TOWNS,
            "line 1: the tail may be column 3, as usual, or column 1",
            [{"columns": "hrt"}, {"columns": "trh"}],
        ),
        (
            "h,r,t,sign\nLima,in,Peru,1\nOslo,in,Peru,-1",
            TOWNS,
            "line 3: the -1 may mark this triple as false, or mean something else",
            [{"columns": "hrtl"}, {"columns": "hrt-"}],
        ),
        (
            "1\n0 1 0",
            {"entities": 2, "relations": 2},
            r"line 2: this may be \('0', '1', '0'\) or, in OpenKE's order, \('0', '0', '1'\)",
            [{"columns": "hrt"}, {"columns": "htr"}],
        ),
        (
            parquet([[0, 0, 1]], list("hrt")),
            {"entities": ["1", "0"], "relations": ["0"]},
            "row 1: 0 may be an id or the label '0'",
            [{"ids": True}, {"ids": False}],
        ),
    ],
    ids=range(6),
)
def test_two_readings_with_nothing_to_decide_are_an_error_that_names_both(read, content, model, both, options):
    with pytest.raises(InvalidArgument, match=both):
        read(content, **model)
    first, second = (read(content, **model, **each) for each in options)
    assert first != second


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("head\trelation\ttail\tlabel\nLima\tin\tPeru\t1\nOslo\tin\tPeru\t-1\n", {}),
        ("von,Art,nach,label\nLima,in,Peru,TRUE\nOslo,in,Peru,False\n", {}),
        ("\nLima in Peru 1\nOslo in Peru 0\n", {"columns": "head,relation,tail,label"}),
        (parquet([[True, "Lima", "in", "Peru"], [False, "Oslo", "in", "Peru"]], list("yhrt")), {}),
    ],
    ids=range(4),
)
def test_triples_marked_as_false_are_left_out_and_counted(read, content, options):
    assert read(content, **TOWNS, **options) == [["Lima", "in", "Peru"]]
    assert "left out 1 triple marked as false" in read.notes


@pytest.mark.parametrize("options", [{"columns": "htr"}, {"name": "test2id.txt"}, {}])
@pytest.mark.parametrize("model", [TOWNS, {"entities": 3, "relations": 1}])
def test_openkes_files_are_read_as_they_come(read, model, options):
    expected = [["Lima", "in", "Peru"], ["Oslo", "in", "Peru"]] if model is TOWNS else [[0, 0, 1], [2, 0, 1]]
    assert read("2\n0 1 0\n2 1 0\n", **model, **options) == expected
    assert "took line 1 for the number of triples" in read.notes


@pytest.mark.parametrize(
    ("line", "row"),
    [
        ("New York\tnear\tParis, Texas", ["New York", "near", "Paris, Texas"]),
        ('New York,near,"Paris, Texas"', ["New York", "near", "Paris, Texas"]),
        ('"New York" near "Paris, Texas"', ["New York", "near", "Paris, Texas"]),
        ("Paris, Texas;near;Paris, Texas", ["Paris, Texas", "near", "Paris, Texas"]),
        ('"Weird Al" Y\tnear\t"Heroes"', ['"Weird Al" Y', "near", '"Heroes"']),
        ('"Heroes"\tnear\ta;b', ['"Heroes"', "near", "a;b"]),
        ('"""Heroes"""\tnear\t7', ['"Heroes"', "near", "7"]),
    ],
)
def test_the_models_labels_decide_what_punctuation_means(read, line, row):
    assert read(line) == [row]


def test_labels_keep_the_spaces_and_brackets_that_the_model_has(read):
    assert read(" a\tr\ta", entities=["a", " a"], relations=["r"]) == [[" a", "r", "a"]]
    assert read("<a> <r> _:b .", entities=["<a>", "_:b"], relations=["<r>"]) == [["<a>", "<r>", "_:b"]]


def test_a_quoted_label_far_down_a_file_decides_its_quoting(read):
    assert read("7\tnear\tNA\n" * 2000 + '"Heroes"\tnear\tNA\n')[-1][0] == '"Heroes"'


def test_a_first_row_of_the_models_labels_is_no_header(read):
    assert len(read("head\trelation\ttail\n", entities=["head", "tail"], relations=["relation"])) == 1


def test_ids_may_be_written_as_pandas_and_numpy_write_floats(read):
    np.savetxt(text := io.StringIO(), [[10, 2, 6]])
    assert read(f"0E+00 01 5.0\n{text.getvalue()}", entities=11, relations=3) == [[0, 1, 5], [10, 2, 6]]


IDS = {"entities": 3, "relations": 1}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("7\tnear\tNA\n\n7\tnear\n", {}, "line 3: .* has 2 tab-separated cells, not 3"),
        ("7\tnear\n7\tnear\tNA\n", {}, "line 1: .* has 2 tab-separated cells, not 3"),
        ("x,y\nz,w\n", {}, "line 1: .* has 2 comma-separated cells, not 3"),
        ("7,near,NA,007\n", {}, "line 1: .* has 4 comma-separated cells, not 3; see --columns"),
        ("7,near,NA,1\n7,near,7,0\n", {}, "line 2: the 0 may mark this triple as false"),
        ("7,near,NA\n7,,NA\n", {}, "line 2: cell 2 is empty"),
        ("x,near,y\n7,near,NA\n", {}, "line 1: the head is 'x', which is no entity"),
        ("x,y,z\nu,v,w\n7,near,NA\n", {}, "line 2: the head is 'u', which is no entity"),
        ('7,near,NA\n"7,near,NA\n7,near,NA\n7",near,NA\n', {"quotes": True}, "line 2: .* quote that does not close"),
        ("head,subject,relation,tail\n7,7,near,NA\n", {}, "line 1: several columns .* 'head' or 'subject'"),
        ("h,r,t,label\n7,near,NA,0\n7,near,NA,2\n", {}, "line 3: '2' marks the triple as neither true"),
        ("7,near,NA\nZürich,near,7\n".encode("cp1252"), {}, "line 2: this is not utf-8 text; .* --encoding"),
        (gzip.compress(b"7,near,NA\n")[:-6], {"name": "cut.gz"}, "cannot read .*cut.gz"),
        (zipped(b"", b""), {"name": "book.xlsx"}, "cannot read .*book.xlsx: it is a workbook"),
        (parquet(TRIPLES, list("hrt"))[:-9], {"name": "cut.parquet"}, "cannot read .*cut.parquet"),
        (parquet([*TRIPLES, ["7", None, "7"]], list("hrt")), {}, "row 3: cell 2 is empty"),
        (npy(np.zeros((3, 5), int)), {}, r"has shape \(3, 5\), not \(n, 3\); save its transpose"),
        (npy(np.zeros((1, 3))), {}, "holds float64"),
        (npy(np.array([[0, 0, 1], [0, 0, -1]])), {}, "row 2: the tail is -1; the model's entity ids run from 0 to 8"),
        ("<7> <near> <NA> .\n<7> <near> <NA>\n", {}, "line 2: .* is not a statement of N-Triples"),
        ("7,near,NA\n", {"columns": "hrr"}, "--columns is 'hrr'"),
        ("7,near,NA\n", {"encoding": "zip"}, "no text encoding"),
        ("0 0 1\n1 0 2.5\n", IDS, "line 2: '2.5' is no integer id"),
        ("0 0 1\n1 0 1.000\n", IDS, "line 2: '1.000' is no integer id"),
        (f"0 0 1\n1 0 {2**64}\n", IDS, "line 2: the tail is 18446744073709551616; the model's entity ids run"),
        ("3\n0 1 0\n1 2 0\n", IDS, "line 1: this says that 3 triples follow, but 2 do"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_doubtful_row_is_refused_with_its_line(read, content, options, message):
    with pytest.raises(InvalidArgument, match=message):
        read(content, **options)


def test_a_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 1000)
    with pytest.raises(InvalidArgument, match="over the limit of 1,000 bytes"):
        read(gzip.compress(b"7,near,NA\n" * 101), name="big.gz")


LABEL = st.text("ab0é,;| \"'#", min_size=1, max_size=5).filter(lambda text: text == text.strip() and text.strip(",;| "))


@given(
    rows=st.lists(st.lists(LABEL, min_size=3, max_size=3), min_size=1, max_size=6),
    delimiter=st.sampled_from("\t,;| "),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_is_read_back(read, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    labels = sorted({label for row in rows for label in row})
    assert read(text.getvalue(), entities=labels, relations=labels) == rows


def test_a_parquet_file_takes_a_few_look_ups_and_not_one_for_each_cell(reader_for, tmp_path):
    entities = [f"entity {i}" for i in range(200)]
    pd.DataFrame({"a": entities, "b": entities[::-1], "c": "in"}).to_parquet(tmp_path / "test")
    reader, batches = reader_for(entities, ["in"], columns="htr"), []
    search = reader.lookup.search
    reader.lookup.search = lambda labels: batches.append(labels) or search(labels)
    assert read_triples(reader, tmp_path / "test").ids.tolist() == [[i, 0, 199 - i] for i in range(200)]
    assert len(batches) <= 3
