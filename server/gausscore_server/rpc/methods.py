"""Which function handles each method of the proto."""

from typing import Any

from gausscore.v1 import model_service_pb2
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.rpc import stream
from gausscore_server.rpc.handlers import evaluate, models, tensors, uploads
from gausscore_server.rpc.routing import Handler, Router

MODEL_SERVICE = model_service_pb2.DESCRIPTOR.services_by_name["ModelService"]
_MODELS: dict[str, Handler] = {
    "PutModel": uploads.put_model,
    "UpdateModel": uploads.update_model,
    "DeleteModel": models.delete_model,
    "GetModel": models.get_model,
    "ListModels": models.list_models,
    "GetEmbeddings": models.get_embeddings,
    "ReadModel": models.read_model,
}
_QUERIES: dict[str, Handler] = {**dict(stream.CALLS.values()), "Evaluate": evaluate.run_evaluation}


def add_services(server: Any, router: Router, telemetry: Telemetry) -> list[str]:
    """Add gausscore's services to a server, and return their names."""
    streams = stream.Streams(router, {name: telemetry.method(name) for name in stream.SERVICE.methods_by_name})
    services = [router.service(MODEL_SERVICE, _MODELS), router.service(stream.SERVICE, _QUERIES, Stream=streams.serve)]
    services.append(router.service(tensors.SERVICE, tensors.HANDLERS))
    server.add_generic_rpc_handlers(services)
    return [service.service_name() for service in services]
