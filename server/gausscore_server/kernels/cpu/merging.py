"""Merging two indexes, each a sorted list of ids for each of its sorted query codes.

A merge keeps the pairs of a code and an id that are in exactly one of the two. So one merge both adds and removes.
"""

from numba import int64

from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

_AFTER_ALL = 2**63 - 1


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
    """Write the merge of indexes a and b, and return how many codes it has. The outputs must have space for both.

    A code of b that is left with no ids is dropped.
    """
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
        a += a < len(a_codes) and a_codes[a] == b_codes[b]
        while i < a_offsets[a] or j < b_offsets[b + 1]:
            from_a = j == b_offsets[b + 1] or (i < a_offsets[a] and a_ids[i] <= b_ids[j])
            from_b = i == a_offsets[a] or (j < b_offsets[b + 1] and b_ids[j] <= a_ids[i])
            ids[size] = a_ids[i] if from_a else b_ids[j]
            i, j, size = i + from_a, j + from_b, size + (from_a != from_b)
        count += size > offsets[count]
    return count


@inline
def _write_triple(triples: Ints, row: int, code: int, answer: int) -> None:
    triples[row, 0], triples[row, 1], triples[row, 2] = code >> 32, code & 0xFFFFFFFF, answer


@kernel(*[reads(int64)] * 6, writes(int64), writes(int64, 2))
def merge_triples(
    a_codes: Ints, a_offsets: Ints, a_ids: Ints, b_codes: Ints, b_offsets: Ints, b_ids: Ints, place: Ints, triples: Ints
) -> None:
    """Fill (n, 3) `triples` with the next n of the merge of a and b, which have no empty lists.

    `place` starts as four zeros, and remembers from one call to the next how far both have been read.
    """
    a, i, b, j, row = place[0], place[1], place[2], place[3], 0
    while row < len(triples):
        code, answer = (b_codes[b], b_ids[j]) if j < len(b_ids) else (_AFTER_ALL, 0)
        while row < len(triples) and i < len(a_ids) and (a_codes[a], a_ids[i]) < (code, answer):
            _write_triple(triples, row, a_codes[a], a_ids[i])
            row, i, a = row + 1, i + 1, a + (i + 1 == a_offsets[a + 1])
        if row == len(triples) or j == len(b_ids):
            break
        if i < len(a_ids) and a_codes[a] == code and a_ids[i] == answer:
            i, a = i + 1, a + (i + 1 == a_offsets[a + 1])
        else:
            _write_triple(triples, row, code, answer)
            row += 1
        j, b = j + 1, b + (j + 1 == b_offsets[b + 1])
    place[0], place[1], place[2], place[3] = a, i, b, j
