"""Merging two indexes, each a sorted list of ids for each of its sorted query codes."""

from numba import int64

from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import kernel, reads, writes


@kernel(*[reads(int64)] * 6, *[writes(int64)] * 3)
def merge_indexes(
    a_codes: Ints,
    a_offsets: Ints,
    a_ids: Ints,
    b_codes: Ints,
    b_offsets: Ints,
    b_ids: Ints,
    codes: Ints,
    offsets: Ints,
    ids: Ints,
) -> int:
    """Write the union of indexes a and b, and return how many codes it has. The outputs must have space for both."""
    a = count = size = 0
    for b in range(len(b_codes) + 1):
        # Usually b is small, so most of the work is copying the runs of a that lie between b's codes.
        start, shift = a_offsets[a], size - a_offsets[a]
        while a < len(a_codes) and (b == len(b_codes) or a_codes[a] < b_codes[b]):
            codes[count], offsets[count] = a_codes[a], a_offsets[a] + shift
            a, count = a + 1, count + 1
        for i in range(start, a_offsets[a]):
            ids[i + shift] = a_ids[i]
        offsets[count] = size = a_offsets[a] + shift
        if b == len(b_codes):
            break
        codes[count], i, j = b_codes[b], a_offsets[a], b_offsets[b]
        a, count = a + (a < len(a_codes) and a_codes[a] == b_codes[b]), count + 1
        while i < a_offsets[a] or j < b_offsets[b + 1]:
            from_a = j == b_offsets[b + 1] or (i < a_offsets[a] and a_ids[i] <= b_ids[j])
            from_b = i == a_offsets[a] or (j < b_offsets[b + 1] and b_ids[j] <= a_ids[i])
            ids[size] = a_ids[i] if from_a else b_ids[j]
            i, j, size = i + from_a, j + from_b, size + 1
    return count
