"""A label file names every row, in order, or is refused: one line too many would shift them all."""

import pytest

from gausscore import InvalidArgument
from gausscore_server.cli.label_files import read_labels

LABELS = ["007", "Paris, Texas", '"Al" Y']


@pytest.fixture
def read(tmp_path):
    def read(name, text, count=3):
        (tmp_path / name).write_bytes(text.encode())
        return read_labels(tmp_path / name, count, "utf-8-sig")

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.txt", '007\nParis, Texas\n"Al" Y'),
        ("windows.txt", '\ufeff007 \r\n\r\nParis, Texas\r\n"Al" Y\r\n\r\n'),
        ("titled.txt", 'Exported on Monday\n\nEntity label\n007\nParis, Texas\n"Al" Y\n'),
        ("sheet.csv", 'label,\n007,\n,\n"Paris, Texas",\n"""Al"" Y",\n'),
        ("entities.dict", '2\t"Al" Y\n0\t007\n1\tParis, Texas\n'),
        ("entity2id.txt", '3\nParis, Texas\t1\n007\t0\n"Al" Y\t2\n'),
        ("entity_to_id.tsv", 'id\tlabel\n0\t007\n1\tParis, Texas\n2\t"""Al"" Y"\n'),
        ("map.csv", 'name;id\n007;0\nParis, Texas;1\n"""Al"" Y";2\n'),
    ],
)
def test_every_layout_gives_the_same_labels(read, name, text):
    assert read(name, text) == LABELS


@pytest.mark.parametrize(
    ("text", "doubt"),
    [("entity\nb\nc", "for the first label"), ('"a"\n"b"\n"c"', "kept the quotes"), ("a 0\nb 1\nc 2", "whole lines")],
)
def test_lines_that_may_mean_something_else_are_labels_with_a_note(read, capsys, text, doubt):
    assert read("labels.txt", text) == text.split("\n")
    assert doubt in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("short.txt", "a\n\nc\n", "has 2 labels for 3 ids; .*line 2 is blank"),
        ("long.txt", "a\nb\nc\nd\n", "has 4 labels for 3 ids"),
        ("twice.txt", "a\nb\n\na\n", "line 4: 'a' is also on line 1"),
        ("from_one.tsv", "1\ta\n2\tb\n3\tc\n", "line 1: .* is not one label"),
        ("from_one.csv", "1,a\n2,b\n3,c\n", "neither holds the ids 0 to 2"),
        ("numbers.tsv", "0\t1\n1\t2\n2\t0\n", "either column could hold the ids"),
        ("hollow.csv", "id,label\n0,\n1,\n2,\n", "line 2: .* an id and a label"),
        ("wide.csv", "0,a,x\n1,b,y\n2,c,z\n", "line 1: .* an id and a label"),
    ],
)
def test_a_doubtful_file_is_refused(read, name, text, message):
    with pytest.raises(InvalidArgument, match=message):
        read(name, text)
