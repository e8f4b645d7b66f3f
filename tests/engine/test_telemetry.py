from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from gausscore import InvalidArgument
from tests.graphs import Graph


def test_a_ready_server_says_so_and_describes_its_services(server):
    with grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel:
        health, reflection = health_pb2_grpc.HealthStub(channel), ProtoReflectionDescriptorDatabase(channel)
        for service in ("", "liveness", "gausscore.v1.QueryService"):
            reply = health.Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        assert {"gausscore.v1.QueryService", "gausscore.v1.ModelService"} <= set(reflection.get_services())
        file = reflection.FindFileContainingSymbol("gausscore.v1.QueryService")
        assert "TopK" in [method.name for method in file.service[0].method]


def test_calls_are_counted_and_timed_by_method_on_a_stream_too(server, client):
    model = Graph.random().put(client)

    def read():
        samples = [each for each in server.scrape() if each.labels.get("method") == "TopK" and "le" not in each.labels]
        return Counter(
            {each.labels.get("status", each.name.removeprefix("gausscore_")): each.value for each in samples}
        )

    before = read()
    with model.stream() as stream:
        stream.top_k(heads=[0, 1], relations=0)
        with pytest.raises(InvalidArgument):
            stream.top_k(heads=-1, relations=0)
    model.top_k(heads=0, relations=0)
    expected = {
        "OK": 2,
        "INVALID_ARGUMENT": 1,
        "call_duration_seconds_count": 3,
        "queue_duration_seconds_count": 2,
        "compute_duration_seconds_count": 2,
        "batch_calls_sum": 2,
        "pairs_scored_total": 36,
    }
    assert expected.items() <= (read() - before).items()
    bounds = [float(s.labels["le"]) for s in server.scrape() if s.name == "gausscore_call_duration_seconds_bucket"]
    assert min(bounds) == 1e-4
    assert sorted(set(bounds))[-2] >= 120


def test_a_models_series_end_with_it_and_a_temporary_one_has_none(server, client):
    name = 'quoted "name"'
    model = Graph.random().put(client, name)
    Graph.random().put(client, "passing", temporary=True)
    assert server.metric("gausscore_model_info", model=name, version=model.version) == 1
    assert server.metric("gausscore_model_bytes", model=name) == 15 * 5 * 8
    assert server.metric("gausscore_device_memory_bytes", device="cpu", state="used") > 0
    client.delete_model(name)
    assert not {name, "passing"} & {sample.labels.get("model") for sample in server.scrape()}
    client.delete_model("passing")
