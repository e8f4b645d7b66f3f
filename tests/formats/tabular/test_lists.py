"""Files of candidates and negatives."""

import io

import numpy as np
import pandas as pd
import pytest

from gausscore import InvalidArgument
from gausscore_server.formats.tabular.lists import read_candidates, read_negatives, read_relation_candidates
from gausscore_server.formats.tabular.triples import read_triples


@pytest.fixture
def reader(reader_for):
    return reader_for(["Lima", "Peru", "Oslo", "Lima, Peru"], ["in", "near"])


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "Lima, Peru\nOslo\n",
        'Entity\r\n"Lima, Peru"\r\n\r\nOslo \r\n',
        '# Towns\nid,name,\n7,"Lima, Peru",\n9,Oslo,\n',
        pd.DataFrame({"town": ["Lima, Peru", "Oslo"]}).to_parquet(),
        npy(np.array([3, 2], np.uint8)),
    ],
    ids=range(5),
)
def test_candidates_come_one_a_row(reader, write, content):
    assert read_candidates(reader, write(content)).tolist() == [3, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Olso\nLima\n", "line 1: the key is 'Olso', which is no entity"),
        ("Oslo\tLima\n", "line 1: 2 of its 2 columns hold keys"),
        ("\n", "is empty"),
        (npy(np.array([0, 1, 1, 0], np.uint8)), "holds a mask"),
        (npy(np.array([False, True, True, False])), "for a mask, save numpy.flatnonzero"),
    ],
    ids=range(5),
)
def test_doubtful_candidates_are_refused(reader, write, content, message):
    with pytest.raises(InvalidArgument, match=message):
        read_candidates(reader, write(content))


@pytest.mark.parametrize(
    "content",
    [
        "Oslo Lima\nBergen Rome\nLima Peru\n",
        "first,second\nOslo,Lima\nOslo,Oslo\nLima,Peru\n",
        pd.DataFrame({"negatives": [["Oslo", "Lima"], ["Oslo", "Oslo"], ["Lima", "Peru"]]}).to_parquet(),
        npy([[2, 0], [99, 99], [0, 1]]),
    ],
    ids=range(4),
)
def test_negatives_follow_the_test_triples_that_are_not_skipped(reader, write, content):
    test = read_triples(reader, write("Lima in Peru\nOslo in Norway\nOslo near Oslo\n"), skip_unknown=True)
    assert read_negatives(reader, write(content, "negatives"), test).tolist() == [[2, 0], [0, 1]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "in tail Peru\nnear head Oslo\nin head Lima\nin head Oslo\nnear tail Lima\n"),
        ("named.csv", "Entity,Side,Relation\nPeru,Tail,in\nOslo,head,near\nLima,head,in\nOslo,head,in\nLima,tail,near"),
        ("type_constrain.txt", "2\n0\t2\t0\t2\n0\t1\t1\n1\t1\t2\n1\t1\t0\n"),
    ],
)
def test_each_relations_candidates_are_grouped_by_side(reader, write, name, content):
    sets = read_relation_candidates(reader, write(content, name))
    lists = {side: {relation: ids.tolist() for relation, ids in each.items()} for side, each in sets.items()}
    assert lists == {"head": {0: [0, 2], 1: [2]}, "tail": {0: [1], 1: [0]}}


def test_a_wrong_side_or_count_is_refused_with_its_line(reader, write):
    with pytest.raises(InvalidArgument, match="line 2: the side is 'left'"):
        read_relation_candidates(reader, write("in tail Peru\nin left Peru\n"))
    with pytest.raises(InvalidArgument, match="line 3: each relation needs two lines"):
        read_relation_candidates(reader, write("1\n0 1 2\n0 2 1\n", "type_constrain.txt"))
