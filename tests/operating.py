"""What the tests of a running service share: a small model, every RPC by hand, probes, and waiting."""

import json
import resource
import time
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import grpc
import numpy as np
import psutil
import typer
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gausscore import Gaussian, v1
from gausscore.v1.methods import Method
from gausscore_server.cli.app import build
from gausscore_server.models.file import save_model
from gausscore_server.models.model import Settings

ROOT = Path(__file__).parents[1]
TWO_CORES = {"LOKY_MAX_CPU_COUNT": "2"}  # for a server whose memory is capped: each thread has a stack
METHODS = {
    method.name: method
    for module in iter_modules(v1.__path__)
    if module.name.endswith("_pb2")
    for service in import_module(f"gausscore.v1.{module.name}").DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def serve_options():
    return typer.main.get_command(build(["serve"])).commands["serve"].params


def table(count, dimension=4, seed=0):
    random = np.random.default_rng(seed)
    return Gaussian(random.random((count, dimension), np.float32), random.random((count, dimension), np.float32) + 0.1)


def contents(count=20, dimension=4, seed=0):
    """The arguments of `put_model`."""
    return {"entities": table(count, dimension, seed), "relations": table(2, dimension, seed + 1), "similarity": "kl"}


def write_model(path, **more):
    given = contents()
    tensors = {
        f"{noun}_{part}": getattr(given[name], part)
        for noun, name in (("entity", "entities"), ("relation", "relations"))
        for part in ("mean", "variance")
    }
    return save_model(path, Settings("kl", True, 1.0, False), tensors, **more).version


def request_class(name):
    return message_factory.GetMessageClass(METHODS[name].input_type)


def call(channel, name, messages, **options):
    """Send serialised messages to any RPC. Returns its status's name, its details, and its trailers and replies."""
    method = METHODS[name]
    path = f"/{method.containing_service.full_name}/{name}"
    replies = channel.stream_stream(path)(iter(messages), timeout=30, **options)
    try:
        received = list(replies)
    except grpc.RpcError:
        received = []
    parse = message_factory.GetMessageClass(method.output_type).FromString
    assert Method.of(method).streams_out or len(received) <= 1
    return replies.code().name, replies.details(), dict(replies.trailing_metadata() or ()), list(map(parse, received))


def cap_memory(server, size):
    """Let a server allocate no more than this many bytes beyond what it has."""
    limit = psutil.Process(server.process.pid).memory_info().data + size
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit, limit))


def probe(target, service=""):
    """Whether the health service says SERVING."""
    with grpc.insecure_channel(target) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def logged(server, message):
    """The lines of a server's log that have this message."""
    return [line for line in map(json.loads, list(server.log)) if line["message"] == message]


def eventually(condition, seconds=30):
    """The first true value of a function."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
