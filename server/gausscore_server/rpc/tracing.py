"""OpenTelemetry traces: a span for each call, under its caller's. The library is imported only by `start`.

The stock gRPC instrumentation would copy error messages, which quote callers' values, into spans, and would
see a stream of many calls as one.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from gausscore._extras import install_advice
from gausscore.errors import InvalidArgument
from gausscore.v1.methods import METHODS
from gausscore_server.engine.telemetry import Tracer

# OpenTelemetry's conventions mark a server's span as failed for these statuses alone. The rest are the caller's doing.
_SERVER_ERRORS = {"UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"}


def start(endpoint: str) -> tuple[Tracer, Callable[[], object]]:
    """Two functions: one records a span for an OTLP collector, and one flushes them. The OTEL_* variables apply."""
    try:
        from opentelemetry import propagate, trace
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ModuleNotFoundError as error:
        raise InvalidArgument(f"--otlp-endpoint needs {install_advice('tracing', error.name)}") from None

    resource = Resource.create({SERVICE_NAME: "gausscore"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    tracer = provider.get_tracer("gausscore")

    def record_span(facts: Mapping[str, Any], headers: Mapping[str, Any]) -> str:
        end, status, method = time.time_ns(), facts["status"], METHODS[facts["method"]].path.lstrip("/")
        attributes = {f"gausscore.{name}": value for name, value in facts.items()}
        attributes |= {"rpc.system.name": "grpc", "rpc.method": method, "rpc.status_code": status}
        start = end - int(facts["seconds"] * 1e9)
        span = tracer.start_span(
            method, propagate.extract(headers), trace.SpanKind.SERVER, attributes, start_time=start
        )
        if status in _SERVER_ERRORS:
            span.set_attribute("error.type", status)
            span.set_status(trace.StatusCode.ERROR)
        span.end(end)
        return trace.format_trace_id(span.get_span_context().trace_id)

    return record_span, provider.shutdown
