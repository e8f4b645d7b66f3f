"""Labels on their way into and out of tensors, and the LookUp method.

Millions of labels never become Python strings all at once. That would take several times their size in memory, and
hold up every other call meanwhile.
"""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import query_service_pb2 as pb
from gausscore.v1 import tensor_pb2
from gausscore.v1.codec import FEW_STRINGS, STRING_TAG, Array, Buffer, Packer, layout, parse_strings, raw_bytes, unpack
from gausscore_server.kernels.cpu.labels import find_strings, write_strings
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.labels import Bytes, Labels
from gausscore_server.models.texts import SPAN, Texts
from gausscore_server.rpc.exchange import Exchange

_FRAME_BYTES = 6  # the most that protobuf puts before a string
_MOST_SUGGESTED = 1 << 20  # a look-up asks for suggestions on purpose, so it may search this many labels


async def look_up(exchange: Exchange, request: pb.LookUpRequest) -> pb.LookUpResponse:
    model = exchange.model(request.model)
    vocabularies = model.catalogue.entities, model.catalogue.relations
    labels = await exchange.decode(request, lambda: read_keys(request.labels, exchange.buffer, "labels"))
    if labels.size and labels.dtype != object:
        raise InvalidArgument(f"labels holds {labels.dtype}; it must hold text", "labels")
    if request.suggest and labels.size != 1:
        raise InvalidArgument(f"labels has {labels.size} values; with suggest it must have one", "labels")
    exchange.ticket.reserve_result(16 * labels.size)

    def answer() -> pb.LookUpResponse:
        response = pb.LookUpResponse(version=model.version)
        for vocabulary, ids, near in zip(
            vocabularies,
            (response.entities, response.relations),
            (response.near_entities, response.near_relations),
            strict=True,
        ):
            exchange.packer.put(ids, vocabulary.find_labels(labels))
            if request.suggest:
                near.extend(vocabulary.suggest(labels.reshape(-1)[0]))
        return response

    return await exchange.offload(answer, exchange.size + _MOST_SUGGESTED * request.suggest)


def read_keys(tensor: tensor_pb2.Tensor, buffer: Buffer, field: str) -> Array:
    """Ids or labels. Labels that came as bytes stay so, in a `Texts`, which a vocabulary takes like an array."""
    if tensor.dtype != tensor_pb2.DATA_TYPE_STRING or tensor.strings or tensor.ints or tensor.floats:
        return unpack(tensor, buffer, field)
    shape, data = layout(tensor, field)[1], np.frombuffer(raw_bytes(tensor, buffer, field), np.uint8)
    spans = np.empty((min(math.prod(shape), len(data) // 2), 2), np.int64)
    if find_strings(data, STRING_TAG, spans) != (math.prod(shape), len(data)):
        count = sum(1 for _ in decode_texts(data, field))
        raise InvalidArgument(f"{field} has {count} values, but shape {shape} takes {math.prod(shape)}", field)
    return cast(Array, Texts(data, spans.view(SPAN).reshape(shape)))


def read_labels(tensor: tensor_pb2.Tensor, buffer: Buffer, field: str) -> Labels:
    """The labels of a table, with their index."""
    dtype, shape = layout(tensor, field)
    if dtype.kind != "O" or len(shape) != 1:
        raise InvalidArgument(f"{field} must be a list of text, not {dtype} of shape {shape}", field)
    if not tensor.HasField("range"):
        return Labels.of(unpack(tensor, None, field), field)
    labels = Labels.of(decode_texts(np.frombuffer(raw_bytes(tensor, buffer, field), np.uint8), field), field)
    if len(labels) != shape[0]:
        raise InvalidArgument(f"{field} has {len(labels)} values, but its shape takes {shape[0]}", field)
    return labels


def decode_texts(data: Bytes, field: str) -> Iterator[str]:
    """The strings in a tensor's bytes. Protobuf decodes and checks them, a few thousand at a time."""
    spans = np.empty((FEW_STRINGS, 2), np.int64)
    while len(data):
        count, end = find_strings(data, STRING_TAG, spans)
        if not count:
            raise InvalidArgument(f"{field} does not hold a Tensor with UTF-8 strings", field)
        yield from parse_strings(data[:end], field).strings[:]
        data = data[end:]


def written_bytes(labels: Labels, ids: Ints) -> int:
    """The most that `put_labels` writes for these ids."""
    return labels.text_bytes(ids) + _FRAME_BYTES * len(ids)


def put_labels(packer: Packer, tensor: tensor_pb2.Tensor, labels: Labels, ids: Ints | None = None) -> None:
    """Fill `tensor` with the labels of a vector of ids, or with all of them."""
    ids = np.arange(len(labels)) if ids is None else ids
    if len(ids) <= FEW_STRINGS:
        packer.put(tensor, labels.texts(ids))
        return
    message = np.empty(written_bytes(labels, ids), np.uint8)
    base, added = labels.base[:2], labels.added[:2]
    length = write_strings(*base, *added, np.ascontiguousarray(ids, np.int64), STRING_TAG, message)
    packer.put_serialised_strings(tensor, ids.shape, message[:length])
