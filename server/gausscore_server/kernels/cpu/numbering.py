"""Giving ids to labels in the order in which they first appear. Labels are spans of bytes, as in `labels`."""

from numba import int32, int64, uint8

from gausscore_server.kernels.cpu.labels import Bytes, Slots, are_equal, first_slot
from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import kernel, reads, writes


@kernel(reads(uint8), reads(int64, 2), writes(int32), writes(int64, 2), int64, writes(int64))
def number_spans(data: Bytes, spans: Ints, slots: Slots, distinct: Ints, count: int, ids: Ints) -> int:
    """Each span's place among the `count` spans of `distinct`, to which new texts are added. Returns the new count.

    `slots` is the hash index of `distinct`. It starts as −1s, and must always have a free slot.
    """
    for i in range(len(spans)):
        text = data[spans[i, 0] : spans[i, 1]]
        slot = first_slot(slots, text)
        while slots[slot] >= 0 and not are_equal(data[distinct[slots[slot], 0] : distinct[slots[slot], 1]], text):
            slot = slot + 1 if slot + 1 < len(slots) else 0
        if slots[slot] < 0:
            slots[slot], distinct[count, 0], distinct[count, 1] = count, spans[i, 0], spans[i, 1]
            count += 1
        ids[i] = slots[slot]
    return count
