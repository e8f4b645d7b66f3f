"""What a call's work on the device costs, and from that how it is run.

An *online* call is batched with others like it and gets a turn in every round of the scheduler. A *brief* one may even
run on the event loop. Anything else is a *long* job, which takes turns with the other long jobs.
"""

from typing import NamedTuple

from gausscore_server.kernels.interface import Table
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import PAIR_TERMS, PREPARE_TERMS, READ_TERMS, row_width
from gausscore_server.ops.scan import pairs_per_slice

ONLINE_IDS = 1 << 16
"""The most ids in the lists of an online search, and in its answers."""
_SEARCH_QUERIES = _SEARCH_SLICES = 64  # more would use up the online queue, and delay the single queries in it
_BRIEF_TERMS = 16_000_000  # a millisecond or two on a CPU, however few cores share the work
_PAIR_QUERY_TERMS = 100  # preparing a query that no screen will read
_ANSWER_PAIRS = 4  # selecting an answer costs as much as scoring this many pairs
_SCATTERED, _BITS_A_ROW = 3, 256  # the cost of a scattered row, and the bits that are passed over in a row's time


class Cost(NamedTuple):
    slices: float
    """What the call adds to a batch."""
    is_online: bool
    is_brief: bool


def is_online(slices: float) -> bool:
    """Whether work that shares nothing with other calls is small enough to run among the online calls."""
    return slices <= 1


def is_brief(slices: float) -> bool:
    """Whether such work may run on the event loop. Its estimate is rough, so this leaves a wide margin."""
    return slices <= 1 / 8


def of_pairs(table: Table, queries: int, pairs: int) -> Cost:
    """The cost of preparing queries and scoring scattered pairs."""
    terms = (queries * _PAIR_QUERY_TERMS + pairs * PAIR_TERMS) * row_width(table)
    slices = terms / table.slice_terms
    return Cost(slices, is_online(slices) and pairs <= pairs_per_slice(table), terms <= _BRIEF_TERMS)


def masked_rows(allowed: Mask) -> int:
    """How many rows a scan could cover in the time that it takes for a mask, whose rows are scattered."""
    return _SCATTERED * allowed.size + allowed.count // _BITS_A_ROW


def of_search(table: Table, queries: int, rows: int, listed: int, answers: int) -> Cost:
    """The cost of a top-k among `rows` for each query, with `listed` ids in its candidate and exclusion lists.

    A single query is online however large the table is, because a batch of those shares one pass over the table.
    """
    width = row_width(table)
    terms = (queries * (rows + PREPARE_TERMS) + (listed + _ANSWER_PAIRS * answers) * PAIR_TERMS) * width
    slices = terms / table.slice_terms
    is_small = queries == 1 or (queries <= _SEARCH_QUERIES and slices <= _SEARCH_SLICES)
    with_reading = terms + READ_TERMS * rows * width
    return Cost(slices, is_small and max(listed, answers) <= ONLINE_IDS, with_reading <= _BRIEF_TERMS)
