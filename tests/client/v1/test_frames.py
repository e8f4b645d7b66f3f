"""Chunks framed by hand, against protobuf's own encoding."""

import pytest
from google.protobuf import message_factory

from gausscore.v1 import frames, model_service_pb2, query_service_pb2, tensor_service_pb2

STREAMED = {
    message_factory.GetMessageClass(message)
    for module in (model_service_pb2, query_service_pb2, tensor_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    for message in (method.input_type, method.output_type)
    if "payload" in message.fields_by_name
}


@pytest.mark.parametrize("length", [1, 125, 126, 128, 16_380, 16_384, 1 << 20, (1 << 21) - 5, 1 << 21])
def test_a_chunk_is_framed_as_protobuf_would_in_every_streamed_message(length):
    chunk = (bytes(range(251)) * (length // 251 + 1))[:length]
    message = frames.wrap(memoryview(chunk))
    assert {kind(payload={"chunk": chunk}).SerializeToString() for kind in STREAMED} == {message}
    assert frames.unwrap(message) == (chunk if 1 << 14 <= length < (1 << 21) - 4 else None)


def test_a_message_with_more_than_a_chunk_is_left_to_protobuf():
    message = frames.wrap(memoryview(bytes(1 << 20)))
    assert [frames.unwrap(other) for other in (b"", message[:-1], message + b"\x18\x01")] == [None] * 3
