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
    a = b = count = size = 0
    while a < len(a_codes) or b < len(b_codes):
        in_a = b == len(b_codes) or (a < len(a_codes) and a_codes[a] <= b_codes[b])
        in_b = a == len(a_codes) or (b < len(b_codes) and b_codes[b] <= a_codes[a])
        codes[count], offsets[count] = a_codes[a] if in_a else b_codes[b], size
        i, j = a_offsets[a], b_offsets[b]
        a, b, count = a + in_a, b + in_b, count + 1
        while i < a_offsets[a] or j < b_offsets[b]:
            from_a = j == b_offsets[b] or (i < a_offsets[a] and a_ids[i] <= b_ids[j])
            from_b = i == a_offsets[a] or (j < b_offsets[b] and b_ids[j] <= a_ids[i])
            ids[size] = a_ids[i] if from_a else b_ids[j]
            i, j, size = i + from_a, j + from_b, size + 1
    offsets[count] = size
    return count
