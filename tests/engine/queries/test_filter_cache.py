"""Which masks the cache of filters keeps, and that a patched mask is the one that would be made afresh."""

import asyncio
from types import SimpleNamespace

import pytest
from pyroaring import FrozenBitMap

from gausscore_server.engine.queries.filters import FilterCache
from gausscore_server.models.filters import Filter

EVEN, LOW = FrozenBitMap(range(0, 100, 2)), FrozenBitMap(range(10))


class Ticket:
    def reserve_working(self, size):
        pass

    async def offload(self, work, size):
        await asyncio.sleep(0)
        return work()


def mask_of(cache, count, where, where_not=(), **tags):
    model = SimpleNamespace(catalogue=SimpleNamespace(tags=tags, entities=SimpleNamespace(count=count)))
    return cache.mask(Ticket(), "shop", model, Filter.of(where, where_not))


def test_calls_share_a_mask_until_one_of_its_own_tags_changes():
    async def masks(cache):
        first, second = await asyncio.gather(*(mask_of(cache, 100, [["a"]], a=EVEN, b=LOW) for _ in range(2)))
        assert first is second is await mask_of(cache, 100, [["a", "a"]], a=EVEN, b=FrozenBitMap([1]))
        assert first is not await mask_of(cache, 100, [["a"]], a=LOW)

    asyncio.run(masks(FilterCache()))


@pytest.mark.parametrize("at_once", [7, 1000])
def test_a_mask_follows_its_tags_and_a_table_that_grows_or_shrinks(at_once, monkeypatch):
    monkeypatch.setattr("gausscore_server.models.id_sets.BLOCK_IDS", at_once)
    cache = FilterCache()
    for count, tag in [(100, LOW), (100, EVEN), (170, EVEN), (20, LOW), (100, FrozenBitMap())]:
        mask = asyncio.run(mask_of(cache, count, [], ["a"], a=tag))
        expected = [i for i in range(count) if i not in tag]
        assert (mask.among(range(count)).tolist(), mask.size, mask.count) == (expected, len(expected), count)


def test_the_masks_used_least_lately_go_when_the_cache_is_full():
    async def masks(cache):
        kept, dropped = [await mask_of(cache, 100, [[name]], a=EVEN, b=LOW) for name in "ab"]
        for number in range(50):
            await mask_of(cache, 100, [[f"t{number}"]], **{f"t{number}": LOW})
            assert await mask_of(cache, 100, [["a"]], a=EVEN) is kept
            assert cache.nbytes <= 20_000
        assert await mask_of(cache, 100, [["b"]], b=LOW) is not dropped

    asyncio.run(masks(FilterCache(20_000)))
