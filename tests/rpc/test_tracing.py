"""Traces, as a collector receives them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import gausscore
from tests import faults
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


def attributes(span):
    return {each.key: each.value.string_value for each in span.attributes}


def test_each_call_is_a_span_under_its_callers_with_its_status_and_without_its_values(collector, tmp_path):
    endpoint, spans = collector
    server = Server("--otlp-endpoint", endpoint, command=faults.COMMAND, env={"FAULTS": str(tmp_path)})
    with server, server.client() as client:
        with client.put_model("m", **contents()).stream() as model:
            for tail in (1, 2):
                model.score(0, 0, tail)
        with grpc.insecure_channel(server.target) as channel:
            headers = [("traceparent", f"00-{TRACE}-{PARENT}-01"), ("x-request-id", "job-7")]
            request = request_class("GetModel")(model={"name": "private-name"})
            assert "private-name" in call(channel, "GetModel", [request.SerializeToString()], metadata=headers)[1]
        (tmp_path / "bug").touch()
        with pytest.raises(gausscore.Internal):
            client.model("m").top_k(heads=[0], relations=[0], k=1)
    assert [span.name for span in spans].count("gausscore.v1.QueryService/Score") == 2
    by_method = {span.name.rpartition("/")[2]: span for span in spans}
    assert set(by_method) == {"GetModel", "PutModel", "Score", "Stream", "TopK"}
    for name, status, error in [("Score", "OK", None), ("GetModel", "NOT_FOUND", None), ("TopK", *["INTERNAL"] * 2)]:
        span, found = by_method[name], attributes(by_method[name])
        assert (found["rpc.system.name"], found["rpc.method"], found["rpc.status_code"]) == ("grpc", span.name, status)
        assert (found.get("error.type"), span.status.code == span.status.STATUS_CODE_ERROR) == (error, bool(error))
        assert "rpc.system" not in found
    missing = by_method["GetModel"]
    assert (missing.trace_id.hex(), missing.parent_span_id.hex()) == (TRACE, PARENT)
    assert attributes(missing)["gausscore.request_id"] == "job-7"
    assert [line["trace_id"] for line in logged(server, "call ended") if line["method"] == "GetModel"] == [TRACE]
    assert "private-name" not in str(spans)


def test_without_an_endpoint_opentelemetry_is_never_imported():
    script = "import sys, gausscore_server.process.serving; print('opentelemetry' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
