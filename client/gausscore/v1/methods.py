"""The table of methods: what the proto declares about each RPC, read once for the client and the server."""

from dataclasses import dataclass
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodDescriptorProto

from gausscore.v1 import methods_pb2, model_service_pb2, query_service_pb2, tensor_service_pb2, training_service_pb2

_FILES = (model_service_pb2, query_service_pb2, tensor_service_pb2, training_service_pb2)
_STREAM_CALLS = query_service_pb2.StreamRequest.DESCRIPTOR.oneofs_by_name["call"].fields
_STREAM_FIELDS = {field.message_type: field.name for field in _STREAM_CALLS}


@dataclass(frozen=True, eq=False)
class Method:
    """One RPC. If it declares no rules, it needs the admin role and is not retried."""

    name: str
    service: str
    request_class: Any
    response_class: Any
    streams_in: bool
    streams_out: bool
    needs_admin: bool
    retry: bool
    reads_in_blocks: bool
    writes_in_blocks: bool
    stream_field: str | None
    """Its field in the messages of `Stream`, if its calls can travel there."""

    @staticmethod
    def of(descriptor: MethodDescriptor) -> "Method":
        proto = MethodDescriptorProto()
        descriptor.CopyToProto(proto)
        rules = proto.options.Extensions[methods_pb2.rules]
        return Method(
            name=descriptor.name,
            service=descriptor.containing_service.full_name,
            request_class=message_factory.GetMessageClass(descriptor.input_type),
            response_class=message_factory.GetMessageClass(descriptor.output_type),
            streams_in=proto.client_streaming,
            streams_out=proto.server_streaming,
            needs_admin=rules.role != methods_pb2.ROLE_QUERY,
            retry=rules.retry,
            reads_in_blocks=rules.payload == methods_pb2.PAYLOAD_HANDLING_READ_IN_BLOCKS,
            writes_in_blocks=rules.payload == methods_pb2.PAYLOAD_HANDLING_WRITTEN_IN_BLOCKS,
            stream_field=_STREAM_FIELDS.get(descriptor.input_type),
        )

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"

    @property
    def cardinality(self) -> str:
        """gRPC's name for this kind of method, such as "stream_unary"."""
        return "_".join("stream" if streams else "unary" for streams in (self.streams_in, self.streams_out))


METHODS = {
    method.name: Method.of(method)
    for file in _FILES
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
"""Every method by its name, which is unique across the services."""
