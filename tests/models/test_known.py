"""The index of known triples, against Python's sets."""

import numpy as np
import pytest

from gausscore_server.models import answers, known
from gausscore_server.models.answers import COLUMNS, split
from gausscore_server.models.known import NO_KNOWN
from gausscore_server.ops.steps import complete


def _triples(seed, count, stride=1):
    return np.random.default_rng(seed).integers([9, 4, 9], size=(count, 3)) * [stride, 1, stride]


def _use_small_blocks(monkeypatch):
    for module, name in ((known, "BLOCK_TRIPLES"), (answers, "BLOCK_TRIPLES"), (answers, "_WRITTEN_TRIPLES")):
        monkeypatch.setattr(module, name, 7)


@pytest.mark.parametrize("stride", [1, 2**31 // 9])  # the ids of the second do not fit in one integer
@pytest.mark.parametrize("counts", [(0, 0), (0, 1), (60, 0), (60, 1), (1, 60), (200, 200)])
def test_triples_added_in_two_parts_are_indexed_as_their_union(monkeypatch, counts, stride):
    _use_small_blocks(monkeypatch)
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


@pytest.mark.parametrize("seed", range(3))
def test_triples_that_come_and_go_leave_the_index_of_those_that_remain(monkeypatch, seed):
    _use_small_blocks(monkeypatch)
    random, shape = np.random.default_rng(seed), [20, 3, 20]
    index = complete(NO_KNOWN.adding(start := random.integers(shape, size=(500, 3))))
    expected, asked = {*map(tuple, start.tolist())}, np.indices(shape).reshape(3, -1).T
    for _ in range(30):
        earlier, before = index, sorted(expected)
        if random.random() < 0.7:
            index = complete(index.adding(more := random.integers(shape, size=(random.integers(30), 3))))
            expected |= {*map(tuple, more.tolist())}
        else:
            index = complete(index.without(gone := np.unique(random.integers(20, size=random.integers(3)))))
            expected = {each for each in expected if each[0] not in gone and each[2] not in gone}
        fresh = complete(NO_KNOWN.adding(np.array(sorted(expected))))
        assert listed(index) == sorted(expected)
        assert listed(earlier) == before
        assert (index.digest, index.counts.tolist()) == (fresh.digest, fresh.counts.tolist())
        for side in COLUMNS:
            (codes, ids), own, plain = split(asked, side), index.answers[side], fresh.answers[side]
            assert all(map(np.array_equal, own.of(codes), plain.of(codes)))
            assert np.array_equal(own.lengths(codes), plain.lengths(codes))
            assert own.contains(codes, ids.copy()[:, None])[:, 0].tolist() == [
                tuple(each) in expected for each in asked.tolist()
            ]


def test_a_relation_s_type_counts_each_triple_of_the_model_and_of_the_caller_once():
    own = np.array([[0, 0, 1], [0, 1, 1], [0, 2, 1], [0, 3, 1], [0, 3, 2]])
    extra = np.array([[0, 0, 1], [0, 0, 1], [0, 1, 2], [2, 2, 1], [3, 3, 1], [3, 3, 2], [5, 4, 6]])
    index = complete(complete(NO_KNOWN.adding(own[:4])).adding(own[2:]))
    assert complete(index.relation_types(extra, np.arange(5))) == ["1-1", "1-N", "N-1", "N-N", "1-1"]
    assert complete(index.relation_types(extra[:0], np.array([3, 1]))) == ["1-N", "1-1"]


def listed(known):
    return [tuple(triple) for block in known.blocks() for triple in block.tolist()]
