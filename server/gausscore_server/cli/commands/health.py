"""`gausscore health`: the probe that a container runs."""

from typing import Annotated

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gausscore.errors import Unavailable
from gausscore_server.cli.connection import DEFAULT_SERVER


def health(
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A server's --health-port or, without TLS, its --port.")
    ] = DEFAULT_SERVER,
    liveness: Annotated[bool, typer.Option("--liveness", help="Ask whether it is alive, ready or not.")] = False,
) -> None:
    """Exit 0 if a server is ready for calls."""
    service, state = ("liveness", "alive") if liveness else ("", "ready")
    with grpc.insecure_channel(server, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=5)
        except grpc.RpcError as error:
            raise Unavailable(f"no gausscore server answers at {server}: {error.details()}") from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise Unavailable(f"the server at {server} is not {state}")
    print(state)
