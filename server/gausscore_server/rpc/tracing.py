"""OpenTelemetry traces: a span for each call, under its caller's. Until `start`, none of the library is imported.

The stock gRPC instrumentation would copy error messages, which quote callers' values, into spans, and would
see a stream of many calls as one.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from gausscore.errors import InvalidArgument

Recorder: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, Any]], str]
"""Records an ended call, from its facts and its headers, and returns the id of its trace."""

record: Recorder | None = None


def start(endpoint: str) -> Callable[[], object]:
    """Send spans to an OTLP collector, and return what flushes them. The standard OTEL_* variables apply."""
    global record
    try:
        from opentelemetry import propagate, trace
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ModuleNotFoundError:
        raise InvalidArgument('--otlp-endpoint needs the tracing extra: pip install ".[tracing]"') from None

    resource = Resource.create({SERVICE_NAME: "gausscore"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    tracer = provider.get_tracer("gausscore")

    def record_span(facts: Mapping[str, Any], headers: Mapping[str, Any]) -> str:
        end = time.time_ns()
        attributes = {f"gausscore.{name}": value for name, value in facts.items()}
        attributes |= {"rpc.system": "grpc", "rpc.method": facts["method"]}
        start = end - int(facts["seconds"] * 1e9)
        span = tracer.start_span(
            facts["method"], propagate.extract(headers), trace.SpanKind.SERVER, attributes, start_time=start
        )
        if facts["status"] != "OK":
            span.set_status(trace.StatusCode.ERROR, facts["status"])
        span.end(end)
        return trace.format_trace_id(span.get_span_context().trace_id)

    record = record_span
    return provider.shutdown
