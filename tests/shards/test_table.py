"""What a rank is sent for a scan, and how long it keeps that, in a group of one rank."""

import gc
import weakref

import numpy as np

from gausscore_server.kernels.arithmetic import WEIGHTED
from gausscore_server.kernels.cpu.backend import CpuBackend, CpuTable
from gausscore_server.kernels.interface import MEAN, VARIANCE
from gausscore_server.kernels.masks import Mask
from gausscore_server.shards.group import RankGroup
from gausscore_server.shards.rank_info import RankInfo
from gausscore_server.shards.shard import HEARTBEAT, Shard
from gausscore_server.shards.table import ShardedTable
from tests.kernels.test_masks import assert_scans, mask_of
from tests.kernels.test_tables import Case


def test_a_rank_opens_a_scan_once_for_all_its_slices_and_frees_it_when_it_is_dropped(monkeypatch):
    case, scans, open_scan = Case(WEIGHTED, 3, 40, 2), [], CpuTable.open
    group = RankGroup(Shard(CpuBackend(), RankInfo(0, 1, 0, 1)), {})
    table = ShardedTable(group, (40, 2))
    table.write(MEAN, range(40), case.mean)
    table.write(VARIANCE, range(40), case.variance)

    def noted(*arguments):
        scans.append(weakref.ref(opened := open_scan(*arguments)))
        return opened

    scan = table.open(case.queries)
    monkeypatch.setattr(CpuTable, "open", noted)
    case.assert_close(np.hstack([scan.score_all(range(first, first + 10)) for first in range(0, 40, 10)]))
    assert len(scans) == 1
    del scan
    gc.collect()
    group.ask(HEARTBEAT, Shard.heartbeat, {0: ()})
    assert scans[0]() is None


def test_a_rank_gets_a_mask_once_for_all_scans_and_frees_it_when_it_is_dropped(monkeypatch):
    case, masks, of_words = Case(WEIGHTED, 3, 40, 2), [], Mask.of_words
    group, flags = RankGroup(Shard(CpuBackend(), RankInfo(0, 1, 0, 1)), {}), np.arange(40) % 3 > 0
    table, allowed = ShardedTable(group, (40, 2)), mask_of(flags)
    table.write(MEAN, range(40), case.mean)
    table.write(VARIANCE, range(40), case.variance)

    def noted(*arguments):
        masks.append(weakref.ref(received := of_words(*arguments)))
        return received

    monkeypatch.setattr(Mask, "of_words", noted)
    for rows in (range(40), range(7, 33)):
        assert_scans(table.open(case.queries), table.open(case.queries).score_all(range(40)), rows, flags, allowed)
    assert len(masks) == 1
    del allowed
    gc.collect()
    group.ask(HEARTBEAT, Shard.heartbeat, {0: ()})
    assert masks[0]() is None
