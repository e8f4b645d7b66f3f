"""Triple files as people have them are read exactly, or refused with the line and the remedy."""

import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gausscore import InvalidArgument
from gausscore_server.cli import files
from gausscore_server.cli.key_files import Delimiter, KeyReader, Layout

TRIPLES = [["007", "is_a", "NA"], ["Zürich", "near", "7"]]
LABELS = {"007", "7", "NA", "Zürich", "is_a", "near", "New York", "Paris, Texas", '"Weird Al" Y', '"Heroes"', "a;b"}


@pytest.fixture
def read(tmp_path):
    def read(content, labels=LABELS, name="test.txt", **layout):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return KeyReader(Layout(**layout), labels and labels.__contains__).triples(path)

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("007\tis_a\tNA\nZürich\tnear\t7\n", {}),
        ("007,is_a,NA\rZürich,near,7", {}),
        ("\ufeff007;is_a;NA;\r\n;;;\r\nZürich;near;7;\r\n", {}),
        ("\n  007   is_a NA \n \nZürich\tnear\t7\n\n", {}),
        ("007, is_a, NA\nZürich , near , 7\n", {}),
        ('"007","is_a","NA"\n"Zürich","near","7"\n', {}),
        ("Subject\tPredicate\tObject\n007\tis_a\tNA\nZürich\tnear\t7\n", {}),
        (",tail_label,head_label,relation,weight\n0,NA,007,is_a,1.5\n1,7,Zürich,near,\n", {}),
        ("head,relation,tail\n007,is_a,NA\nZürich,near,7\n", {"columns": "htr"}),
        ("007 NA is_a\nZürich 7 near\n", {"columns": "htr"}),
        ("is_a 007 NA .\nnear Zürich 7 .\n", {"columns": "relation, head, tail, -"}),
        ("von,Art,nach\n007,is_a,NA\nZürich,near,7\n", {"skip_lines": 1}),
        ("007,is_a,NA\nZürich,near,7\n", {"skip_lines": 1}),
        (gzip.compress("007\tis_a\tNA\nZürich\tnear\t7\n".encode()), {"name": "test.tsv.gz"}),
        ("007\tis_a\tNA\r\nZürich\tnear\t7\r\n".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_every_layout_gives_the_same_triples(read, content, options):
    assert read(content, **options).keys.tolist() == TRIPLES


@pytest.mark.parametrize(
    "top", ["My test set,,\n,,\nhead,relation,tail\n", "sep=,\n\nh,r,t\n", "# Exported\n\nTest set\n"]
)
def test_a_title_is_passed_with_a_note(read, capsys, top):
    file = read(f"{top}007,is_a,NA\n\nZürich,near,7\n")
    assert (file.keys.tolist(), file.lines.tolist()) == (TRIPLES, [4, 6])
    assert "line 3" in capsys.readouterr().err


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
    assert read(line).keys.tolist() == [row]


def test_a_quoted_label_far_down_a_file_decides_its_quoting(read):
    file = read("7\tnear\tNA\n" * 2000 + '"Heroes"\tnear\tNA\n')
    assert (file.keys[-1, 0], file.lines[-1]) == ('"Heroes"', 2001)


def test_a_first_row_of_the_models_labels_is_no_header(read):
    assert len(read("head\trelation\ttail\n", {"head", "relation", "tail"}).keys) == 1


def test_a_row_with_two_true_readings_needs_an_option(read):
    both = {*LABELS, "Heroes"}
    with pytest.raises(InvalidArgument, match=r"line 2: this may be .* --quotes or --no-quotes"):
        read('7\tnear\tNA\n"Heroes"\tnear\t7\n', both)
    assert read('"Heroes"\tnear\t7\n', both, quotes=True).keys[0, 0] == "Heroes"
    assert read('"Heroes"\tnear\t7\n', both, quotes=False).keys[0, 0] == '"Heroes"'


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("7\tnear\tNA\n\n7\tnear\n", {}, "line 3: .* has 2 tab-separated cells, not 3"),
        ("7\tnear\n7\tnear\tNA\n", {}, "line 1: .* has 2 tab-separated cells, not 3"),
        ("x,y\nz,w\n", {}, "line 1: .* has 2 comma-separated cells, not 3"),
        ("7,near,NA,0.5\n", {}, "line 1: .* has 4 comma-separated cells, not 3; see --columns"),
        ("7,near,NA\n7,,NA\n", {}, "line 2: cell 2 is empty"),
        ("7,near,NA\n", {"delimiter": Delimiter.tab}, "line 1: .* has 1 tab-separated cell"),
        ('7,near,NA\n"7,near,NA\n7,near,NA\n7",near,NA\n', {"quotes": True}, "line 2: .* quote that does not close"),
        ("head_id,head,relation,tail\n1,7,near,NA\n", {}, "line 1: several columns .* --columns"),
        ("7,near,NA\nZürich,near,7\n".encode("cp1252"), {}, "line 2: this is not utf-8 text; .* --encoding"),
        (gzip.compress(b"7,near,NA\n")[:-6], {"name": "cut.gz"}, "cannot read .*cut.gz"),
        ("7,near,NA\n", {"columns": "hrr"}, "--columns is 'hrr'"),
        ("7,near,NA\n", {"encoding": "zip"}, "no text encoding"),
        ("0 0 1\n1 0 2.0\n", {"labels": None}, "line 2: '2.0' is no integer id"),
        (f"0 0 1\n1 0 {2**64}\n", {"labels": None}, "line 2: .* is no integer id"),
        ("2\n0 1 0\n1 2 0\n", {"labels": None}, "line 1: .* --skip-lines"),
    ],
)
def test_a_doubtful_row_is_refused_with_its_line(read, content, options, message):
    with pytest.raises(InvalidArgument, match=message):
        read(content, **options)


def test_ids_are_read_for_a_model_without_labels(read):
    assert read("2\n0 1 5\n10 02 6\n", None, columns="htr", skip_lines=1).keys.tolist() == [[0, 5, 1], [10, 6, 2]]


def test_a_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(InvalidArgument, match="over the limit of 1,000 bytes"):
        read(gzip.compress(b"7,near,NA\n" * 101), name="big.gz")


LABEL = st.text("ab0é,; \"'#", min_size=1, max_size=5).filter(lambda text: text == text.strip() and text.strip(",; "))


@given(
    rows=st.lists(st.lists(LABEL, min_size=3, max_size=3), min_size=1, max_size=6),
    delimiter=st.sampled_from("\t,; "),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_is_read_back(read, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read(text.getvalue(), {label for row in rows for label in row}).keys.tolist() == rows
