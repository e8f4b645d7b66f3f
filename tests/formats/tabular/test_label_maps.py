"""A label file names every row, in order, or is refused: one line too many would shift them all."""

import pandas as pd
import pytest

from gausscore import InvalidArgument
from gausscore_server.formats.tabular.label_maps import read_labels

LABELS = ["007", "Paris, Texas", '"Al" Y']


@pytest.fixture
def read(write, reader_for):
    def read(name, content, **layout):
        reader = reader_for(**layout)
        labels = read_labels(reader, write(content, name), 3)
        read.notes = "\n".join(reader.notes)
        return labels

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", '007\nParis, Texas\n"Al" Y'),
        ("windows.txt", '\ufeff007 \r\n\r\nParis, Texas\r\n"Al" Y\r\n\r\n'),
        ("titled.txt", 'Exported on Monday\n\nEntity label\n007\nParis, Texas\n"Al" Y\n'),
        ("commented.txt", '# Exported on Monday\n007\nParis, Texas\n"Al" Y\n'),
        ("sheet.csv", 'label,\n007,\n,\n"Paris, Texas",\n"""Al"" Y",\n'),
        ("entities.dict", '2\t"Al" Y\n0\t007\n1\tParis, Texas\n'),
        ("quoted.tsv", '"0"\t"007"\n"1"\t"Paris, Texas"\n"2"\t"""Al"" Y"\n'),
        ("entity2id.txt", '3\nParis, Texas\t1\n007\t0\n"Al" Y\t2\n'),
        ("entity_to_id.tsv", 'id\tlabel\n0\t007\n1\tParis, Texas\n2\t"""Al"" Y"\n'),
        ("map.csv", 'name;id\n007;0\nParis, Texas;1\n"""Al"" Y";2\n'),
        ("foreign.csv", 'Nummer;Bezeichnung\n0;007\n1;Paris, Texas\n2;"""Al"" Y"\n'),
        ("pipes.txt", '2|"Al" Y\n0|007\n1|Paris, Texas'),
        ("typed.tsv", '2\t"Al" Y\tperson\n0\t007\tperson\n1\tParis, Texas\n'),
        ("pandas.csv", ',entity_id,type,name\n0,2,a,"""Al"" Y"\n1,0,b,007\n2,1,c,"Paris, Texas"\n'),
        ("no_ids.csv", 'name,type\n007,a\n"Paris, Texas",b\n"""Al"" Y",c\n'),
        ("map.parquet", pd.DataFrame({"label": LABELS[::-1], "id": [2, 1, 0], "tags": [[1]] * 3}).to_parquet()),
        ("list.parquet", pd.DataFrame({"town": LABELS}).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_every_layout_gives_the_same_labels(read, name, content):
    assert read(name, content) == LABELS


def test_further_columns_are_ignored_with_a_note(read):
    assert read("typed.txt", "2|Oslo|city\n0|Lima|city\n1|Peru|country") == ["Lima", "Peru", "Oslo"]
    assert "took column 2 for the labels, and ignored column 3" in read.notes


def test_spaces_separate_ids_below_openkes_count(read):
    assert read("entity2id.txt", "3\nb 1\na 0\nc 2") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "doubt"),
    [("entity\nb\nc", "for the first label"), ('"a"\n"b"\n"c"', "kept the quotes"), ("a 0\nb 1\nc 2", "whole lines")],
)
def test_lines_that_may_mean_something_else_are_labels_with_a_note(read, text, doubt):
    assert read("labels.txt", text) == text.split("\n")
    assert doubt in read.notes


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("short.txt", "a\n\nc\n", "has 2 labels for 3 ids; .*line 2 is blank"),
        ("long.txt", "a\nb\nc\nd\n", "has 4 labels for 3 ids"),
        ("long.tsv", "3\td\n0\ta\n1\tb\n2\tc\n", "has 4 labels for 3 ids"),
        ("twice.txt", "a\nb\n\na\n", "line 4: 'a' is also on line 1"),
        ("twice.csv", "id,label,text\n0,a,x\n1,b,y\n2,a,z\n", "line 4: 'a' is also on line 2"),
        ("from_one.tsv", "1\ta\n2\tb\n3\tc\n", "line 1: this is not one label"),
        ("from_one.csv", "id,name\n1,a\n2,b\n3,c\n", "none of its 2 columns holds the ids 0 to 2"),
        ("from_one.txt", "2|b\n1|a\n3|c\n", "none of its 2 columns holds the ids 0 to 2"),
        ("numbers.tsv", "0\t1\n1\t2\n2\t0\n", "either column could hold the ids"),
        ("hollow.csv", "id,label\n0,\n1,\n2,\n", "line 2: the label is empty"),
        ("ragged.txt", "0,a\n1,b,c\n2,d\n", "line 2: .* has 3 comma-separated cells, not 2; put quotes"),
        ("wide.csv", "0,a,x\n1,b,y\n2,c,z\n", "the labels may be in column 2 or column 3"),
    ],
)
def test_a_doubtful_file_is_refused(read, name, text, message):
    with pytest.raises(InvalidArgument, match=message):
        read(name, text)
