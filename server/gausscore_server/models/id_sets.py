"""Sets of ids as Roaring bitmaps, whose memory follows their members, and their conversion from and to arrays.

The library holds the GIL, so a large array goes in or comes out a block at a time.
"""

import array
import asyncio
import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap, FrozenBitMap

from gausscore_server.kernels.cpu.digests import digest_pairs
from gausscore_server.kernels.interface import Ints
from gausscore_server.ops import lists
from gausscore_server.ops.steps import parts

NO_IDS = FrozenBitMap()
BLOCK_IDS = 1 << 17
_FEW = 32
_FREED_AT_ONCE = 256


class NamedSets(dict[str, FrozenBitMap]):
    """Sets by name, which are freed a few at a time.

    Thousands of sparse bitmaps are millions of small allocations. Freeing them in one go would hold up every call.
    """

    def __del__(self) -> None:
        if len(self) > _FREED_AT_ONCE:
            sets = list(self.values())
            self.clear()
            _free(sets)


def _free(sets: list[FrozenBitMap]) -> None:
    while sets:
        del sets[-_FREED_AT_ONCE:]
        with contextlib.suppress(RuntimeError):  # on a worker thread there is no event loop to give way to
            asyncio.get_running_loop().call_soon(_free, sets)
            return


def to_set(ids: Ints) -> FrozenBitMap:
    """The set of a vector of ids, none of them negative."""
    members = BitMap()
    for part in parts(len(ids), BLOCK_IDS):
        members.update(array.array("I", np.sort(ids[part].astype(np.uint32)).tobytes()))
    return FrozenBitMap(members)


def id_blocks(members: FrozenBitMap) -> Iterator[Ints]:
    """The members in order, a block at a time."""
    for part in parts(len(members), BLOCK_IDS):
        some = members if len(members) <= BLOCK_IDS else members[part]
        yield np.frombuffer(some.to_array(), np.uint32).astype(np.int64)


def to_ids(members: FrozenBitMap) -> Ints:
    return np.concatenate(list(id_blocks(members))) if members else np.empty(0, np.int64)


def contains(members: FrozenBitMap, ids: Ints) -> NDArray[np.bool_]:
    """Which of some ids, of any shape and any value, are members."""
    flat = ids.reshape(-1)
    if len(flat) <= _FEW:
        return np.array([0 <= each < 2**32 and each in members for each in flat.tolist()], bool).reshape(ids.shape)
    found = [lists.contains(to_ids(members & to_set(flat[part])), flat[part]) for part in parts(len(flat), BLOCK_IDS)]
    return np.concatenate(found).reshape(ids.shape)


def digest_members(owner: int, members: FrozenBitMap) -> int:
    """The digest of the pairs of `owner` and each member."""
    digest = 0
    for ids in id_blocks(members):
        digest ^= digest_pairs(owner, ids)
    return digest
