"""A call's lists on their way in and out. NumPy would take many passes, and those are much of a small call's time."""

import numpy as np
from numba import int32, int64
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import kernel, reads, writes
from gausscore_server.kernels.keys import LAST_ID, NONE


@kernel(reads(int64), int64, writes(int64))
def fill_offsets(lengths: Ints, total: int, offsets: Ints) -> bool:
    """Write where each list starts and where the last ends. False if a length is negative or their sum not `total`."""
    offsets[0] = 0
    for i in range(len(lengths)):
        if not 0 <= lengths[i] <= total - offsets[i]:
            return False
        offsets[i + 1] = offsets[i] + lengths[i]
    return bool(offsets[-1] == total)


@kernel(reads(int64, 2), writes(int64), writes(int64))
def list_best_first(top: Ints, offsets: Ints, listed: Ints) -> int:
    """List each row's packed keys, which are in rising order, best first and without NONE. Returns their number."""
    count = offsets[0] = 0
    for row in range(len(top)):
        for key in top[row, ::-1]:
            if key != NONE:
                listed[count] = key
                count += 1
        offsets[row + 1] = count
    return count


@kernel(reads(int64), int64, writes(int32), writes(int64))
def unpack_answers(keys: Ints, stride: int, score_bits: NDArray[np.int32], ids: Ints) -> None:
    """`keys.unpack`, where an answer's row is its id times `stride`."""
    for i, key in enumerate(keys):
        row = LAST_ID - (key & LAST_ID)
        score_bits[i], ids[i] = (key >> 32) ^ ((key >> 63) & 0x7FFFFFFF), row if stride == 1 else row // stride
