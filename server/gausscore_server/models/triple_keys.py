"""A model's new known triples, from the keys that a caller or a file gives to checked ids, a block at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gausscore_server.models.known import INDEXING_BYTES
from gausscore_server.models.tensor_file import Sliceable
from gausscore_server.models.vocabulary import Vocabulary, check_triple_shape, resolve_triples
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps, parts

_BLOCK_TRIPLES = 1 << 14
TRIPLE_BYTES = 12 + INDEXING_BYTES
"""The most memory that a triple takes on its way into an empty index, with its ids in int32."""


class TripleKeys(NamedTuple):
    """(n, 3) ids or labels, and the name that an error gives them."""

    field: str
    keys: Sliceable

    @property
    def rows(self) -> int:
        return math.prod(self.keys.shape) // 3


def triple_ids(given: Sequence[TripleKeys], entities: Vocabulary, relations: Vocabulary) -> Steps[Array]:
    """(n, 3) ids in int32 for the given triples, all of whose keys must be in the vocabularies."""
    ids: Array = np.empty((sum(each.rows for each in given), 3), np.int32)
    start = 0
    for each in given:
        if math.prod(each.keys.shape):
            check_triple_shape(each.keys.shape, each.field)
        for rows in parts(each.rows, _BLOCK_TRIPLES):
            yield
            block = resolve_triples(each.keys[rows], entities, relations, each.field, first_row=rows.start)[0]
            ids[start + rows.start : start + rows.stop] = block
        start += each.rows
    return ids
