"""What a request's tensors will take in memory, worked out from its first message before any of them is decoded."""

import itertools
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from gausscore.errors import InvalidArgument
from gausscore.v1 import tensor_pb2 as pb

_LISTED_LABEL_BYTES = 88  # a Python string less its text, a pointer to it, and its id
_LABEL_BYTES = 32  # a label that stays in its bytes: where it starts and stops, and its id twice
_LISTED_BYTES = 24  # a number in a list: in the parsed message, in an array, and converted
# For each byte of a tensor, the bytes of the int64 ids or the float32 values that it becomes.
_GROWTH = {
    pb.DATA_TYPE_UINT8: 8.0,
    pb.DATA_TYPE_INT32: 2.0,
    pb.DATA_TYPE_INT64: 0.0,
    pb.DATA_TYPE_FLOAT16: 4.0,
    pb.DATA_TYPE_BFLOAT16: 4.0,
    pb.DATA_TYPE_STRING: 1.0,
}


def _tensors_of(message: Any) -> Iterator[pb.Tensor]:
    """Every tensor within a message."""
    if isinstance(message, pb.Tensor):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors_of(each)


def check_footprint(request: Any) -> int:
    """The memory of a request's keys as ids and of its Gaussians in float32, beyond the bytes that were sent.

    Tensors that share bytes of the payload are refused, as they could decode to far more than was sent.
    """
    size, ranges = 0.0, []
    for tensor in _tensors_of(request):
        size += _decoded_bytes(tensor)
        if length := tensor.range.length:
            ranges.append((tensor.range.offset, length))
    if any(start + length > following for (start, length), (following, _) in itertools.pairwise(sorted(ranges))):
        raise InvalidArgument("the payload ranges of two tensors overlap", "payload")
    return int(size)


def _decoded_bytes(tensor: pb.Tensor) -> float:
    sent = tensor.range.length or tensor.ByteSize()
    size = sent * _GROWTH.get(tensor.dtype, 1.0) + _LISTED_BYTES * (len(tensor.ints) + len(tensor.floats))
    if tensor.dtype == pb.DATA_TYPE_STRING or tensor.strings:
        count = 1
        for length in tensor.shape:
            count = min(count * max(length, 0), sent // 2)  # a label takes at least two bytes on the wire
        size += (_LISTED_LABEL_BYTES * len(tensor.strings) + 2 * sent) if tensor.strings else _LABEL_BYTES * count
    return size
