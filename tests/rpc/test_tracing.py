"""Traces, as a collector receives them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.operating import call, contents, logged, request_class
from tests.servers import Server

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def collector():
    """The endpoint of an OTLP collector, and the spans that it has received."""
    service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc")
    spans = []

    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans)
            return type(request)()  # which is empty, as the response is

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"http://127.0.0.1:{port}", spans
    server.stop(None)


def test_each_call_is_a_span_under_its_callers_without_its_values(collector):
    endpoint, spans = collector
    with Server("--otlp-endpoint", endpoint) as server, server.client() as client:
        with client.put_model("m", **contents()).stream() as model:
            for tail in (1, 2):
                model.score(0, 0, tail)
        with grpc.insecure_channel(server.target) as channel:
            headers = [("traceparent", f"00-{TRACE}-{PARENT}-01"), ("x-request-id", "job-7")]
            request = request_class("GetModel")(model={"name": "private-name"})
            assert "private-name" in call(channel, "GetModel", [request.SerializeToString()], metadata=headers)[1]
    assert sorted(span.name for span in spans) == ["GetModel", "PutModel", "Score", "Score", "Stream"]
    (failed,) = (span for span in spans if span.name == "GetModel")
    assert (failed.trace_id.hex(), failed.parent_span_id.hex(), failed.status.message) == (TRACE, PARENT, "NOT_FOUND")
    assert {each.key: each.value.string_value for each in failed.attributes}["gausscore.request_id"] == "job-7"
    assert [line["trace_id"] for line in logged(server, "call ended") if line["method"] == "GetModel"] == [TRACE]
    assert "private-name" not in str(spans)


def test_without_an_endpoint_opentelemetry_is_never_imported():
    script = "import sys, gausscore_server.process.serving; print('opentelemetry' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
