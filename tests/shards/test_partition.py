"""A rank's share, against dealing the pages out one by one."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gausscore_server.kernels import keys
from gausscore_server.models.pages import PAGE_ROWS
from gausscore_server.ops.lists import from_lengths
from gausscore_server.shards.partition import Partition

COUNT = 7 * PAGE_ROWS + 5
EDGES = [page * PAGE_ROWS + step for page in range(1, 8) for step in (-1, 0, 1)]
IDS = st.sampled_from(EDGES) | st.integers(0, COUNT - 1)
SHARES = st.sampled_from([Partition(rank, size) for size in (2, 3, 9) for rank in range(size)])


def dealt(share):
    pages = [range(start, min(start + PAGE_ROWS, COUNT)) for start in range(0, COUNT, PAGE_ROWS)]
    return [row for page in pages[share.rank :: share.size] for row in page]


@given(SHARES, IDS, IDS, st.lists(IDS))
def test_a_share_finds_its_own_rows_in_a_run_and_in_a_list(share, start, stop, ids):
    own = dealt(share)
    assert share.before(COUNT) == len(own)
    for rows in (range(*sorted((start, stop))), np.array(ids, np.int64)):
        wanted = np.array(rows, np.int64)[np.isin(rows, own)].tolist()
        assert [own[row] for row in share.local(rows)] == [rows[place] for place in share.places(rows)] == wanted
        assert share.table_ids(np.array(share.local(rows), np.int64)).tolist() == wanted


@given(SHARES, st.lists(st.lists(IDS), min_size=1))
def test_each_querys_list_keeps_the_shares_rows(share, lists):
    own = dealt(share)
    joined = from_lengths(np.array([*map(len, lists)]), np.array([row for each in lists for row in each], np.int64))
    local = share.local_lists(joined)
    found = [[own[row] for row in local.take(slice(i, i + 1)).ids] for i in range(len(lists))]
    assert found == [[row for row in each if row in own] for each in lists]


@given(SHARES, IDS, st.sampled_from([-1.5, 0.0, 2.0]))
def test_a_row_that_ties_with_a_floor_passes_it_only_with_a_lower_id(share, floor_id, score):
    own, bits = np.array(dealt(share), np.int64), np.array([score], np.float32).view(np.int32).astype(np.int64)
    local = keys.pack(bits, np.arange(len(own)))
    assert np.array_equal(local > share.local_floors(keys.pack(bits, floor_id)), own < floor_id)
    assert np.array_equal(share.table_keys(local), keys.pack(bits, own))


@given(SHARES)
def test_an_empty_place_stays_empty(share):
    empty = np.array([keys.NONE])
    assert share.local_floors(empty) == share.table_keys(empty) == keys.NONE
