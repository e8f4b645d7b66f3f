"""Packed keys: a score and an id in one int64, so that a higher packed key is a better answer.

The high half is the score's bits, made to order as integers; the low half is LAST_ID − id, so that
the lower id wins a tie. Top-k lists from any tiles, threads or shards then merge by comparing integers.
"""

import numpy as np

from gausscore_server.kernels.interface import Floats, Ints

NONE = -(2**63)
"""Below every packed key: an empty place in a list."""
LAST_ID = 2**31 - 1


def pack(bits: Ints, ids: Ints) -> Ints:
    """Packed keys from scores' int32 bits, widened to int64. NumPy, Numba and Triton all run it."""
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32) | (0x7FFFFFFF - ids)


def of(scores: Floats, ids: Ints) -> Ints:
    """Packed keys from arrays of scores and ids."""
    return pack(scores.view(np.int32).astype(np.int64), ids)


def unpack(keys: Ints) -> tuple[Floats, Ints]:
    """The scores and ids of packed keys."""
    ordered = (keys >> 32).astype(np.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).view(np.float32), LAST_ID - (keys & LAST_ID)
