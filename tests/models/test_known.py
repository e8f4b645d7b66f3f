"""The index of known triples, against Python's sets."""

import numpy as np
import pytest

from gausscore_server.models import known
from gausscore_server.models.known import COLUMNS, NO_KNOWN, split
from gausscore_server.ops.steps import complete


def _triples(seed, count, stride=1):
    return np.random.default_rng(seed).integers([9, 4, 9], size=(count, 3)) * [stride, 1, stride]


@pytest.mark.parametrize("stride", [1, 2**31 // 9])  # the ids of the second do not fit in one integer
@pytest.mark.parametrize("counts", [(0, 0), (0, 1), (60, 0), (60, 1), (1, 60), (200, 200)])
def test_triples_added_in_two_parts_are_indexed_as_their_union(monkeypatch, counts, stride):
    monkeypatch.setattr(known, "_BLOCK_TRIPLES", 7)
    first, second = (_triples(seed, count, stride) for seed, count in enumerate(counts))
    index = complete(complete(NO_KNOWN.adding(first.astype(np.int32))).adding(second))
    expected = sorted({*map(tuple, first.tolist()), *map(tuple, second.tolist())})
    assert [tuple(row) for block in index.blocks() for row in block.tolist()] == expected
    asked = _triples(5, 50, stride)
    for side, (a, b, answer) in COLUMNS.items():
        found = index.answers[side].of(split(asked, side)[0])
        assert [ids.tolist() for ids in np.split(found.ids, found.offsets[1:-1])] == [
            sorted(each[answer] for each in expected if (each[a], each[b]) == (query[a], query[b])) for query in asked
        ]


def test_a_relation_s_type_counts_each_triple_of_the_model_and_of_the_caller_once():
    own = np.array([[0, 0, 1], [0, 1, 1], [0, 2, 1], [0, 3, 1], [0, 3, 2]])
    extra = np.array([[0, 0, 1], [0, 0, 1], [0, 1, 2], [2, 2, 1], [3, 3, 1], [3, 3, 2], [5, 4, 6]])
    index = complete(complete(NO_KNOWN.adding(own[:4])).adding(own[2:]))
    assert complete(index.relation_types(extra, np.arange(5))) == ["1-1", "1-N", "N-1", "N-N", "1-1"]
    assert complete(index.relation_types(extra[:0], np.array([3, 1]))) == ["1-N", "1-1"]
