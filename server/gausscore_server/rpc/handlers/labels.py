"""An upload's labels, from the bytes of their tensor to their index, a few thousand at a time.

Decoded all at once, millions of labels would take several times their size and stop every other call meanwhile.
"""

from collections.abc import Iterator

import numpy as np
from numba import uint8

from gausscore.errors import InvalidArgument
from gausscore.v1.codec import parse_strings
from gausscore_server.kernels.jit import kernel, reads
from gausscore_server.models.labels import Bytes, Labels

_RUN_BYTES = 1 << 16


def decode_labels(data: Bytes, count: int, field: str) -> Labels:
    labels = Labels.of(_texts(data, field), field)
    if len(labels) != count:
        raise InvalidArgument(f"{field} has {len(labels)} values, but its shape takes {count}", field)
    return labels


def _texts(data: Bytes, field: str) -> Iterator[str]:
    while len(data):
        run, data = np.split(data, [_first_run(data)])
        yield from parse_strings(run, field).strings[:]


@kernel(reads(uint8))
def _first_run(data: Bytes) -> int:
    """Where to cut between two strings, each a tag, a varint length and text. Protobuf checks what lies before."""
    at = 0
    while at < _RUN_BYTES:
        length = 0
        for shift in range(0, 35, 7):
            at += 1
            if at >= len(data):
                return len(data)
            length += (np.int64(data[at]) & 127) << shift  # type: ignore[assignment]
            if data[at] < 128:
                break
        at += 1 + length
    return min(at, len(data))
