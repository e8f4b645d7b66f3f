"""Protobuf in, protobuf out: the gRPC services, their errors and their access rules."""
