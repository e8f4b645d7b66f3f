"""The calls that describe, read back and delete models."""

import asyncio
from collections.abc import Iterator

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1 import scoring_pb2
from gausscore.v1.codec import unpack
from gausscore.v1.messages import enum_code
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.store.registry import Resident
from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats, Table
from gausscore_server.models.building import blocks
from gausscore_server.models.model import Settings, relation_rows
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.shards.table import ShardedTable

_TRIPLE_BYTES = 24


def describe(engine: Engine, resident: Resident) -> pb.ModelInfo:
    model, catalogue = resident.model, resident.model.catalogue
    return pb.ModelInfo(
        name=resident.name,
        version=model.version,
        settings=_write_settings(catalogue.settings),
        entities=catalogue.entities.count,
        relations=catalogue.relations.count,
        dimension=model.dimension,
        known_triples=len(catalogue.known),
        has_entity_labels=bool(catalogue.entities.labels),
        has_relation_labels=bool(catalogue.relations.labels),
        bytes=model.nbytes,
        device=engine.backend.name,
        storage=enum_code(pb.Storage, resident.storage, "storage"),
        lease_seconds=engine.limits.lease_seconds if resident.storage == "temporary" else 0,
    )


def _write_settings(settings: Settings) -> pb.ModelSettings:
    similarity = enum_code(scoring_pb2.Similarity, settings.similarity, "similarity")
    return pb.ModelSettings(**{**vars(settings), "similarity": similarity})


async def get_model(exchange: Exchange, request: pb.GetModelRequest) -> pb.GetModelResponse:
    resident = exchange.engine.registry.get(request.model.name, request.model.version)
    return pb.GetModelResponse(model=describe(exchange.engine, resident))


async def list_models(exchange: Exchange, _: pb.ListModelsRequest) -> pb.ListModelsResponse:
    registry = exchange.engine.registry
    models = [describe(exchange.engine, registry.residents[name]) for name in sorted(registry.residents)]
    # A file's name need not be valid Unicode.
    problems = {name.encode(errors="replace").decode(): reason for name, reason in registry.problems.items()}
    return pb.ListModelsResponse(models=models, problems=problems)


async def delete_model(exchange: Exchange, request: pb.DeleteModelRequest) -> pb.DeleteModelResponse:
    await exchange.engine.store.delete(request.model.name, request.model.version)
    return pb.DeleteModelResponse()


async def get_embeddings(exchange: Exchange, request: pb.GetEmbeddingsRequest) -> pb.GetEmbeddingsResponse:
    model, name = exchange.model(request.model), request.WhichOneof("keys")
    if name is None or name not in model.tables:
        raise InvalidArgument(f"the request needs the keys of {' or '.join(model.tables)}", "keys")
    vocabulary = getattr(model.catalogue, name)
    rows = await exchange.offload(
        lambda: vocabulary.resolve(unpack(getattr(request, name), exchange.buffer, name), name)
    )
    if name == "relations":
        rows = relation_rows(model.catalogue.settings, rows)
    exchange.ticket.reserve_result(size := 8 * rows.size * model.dimension)
    response = pb.GetEmbeddingsResponse(version=model.version)

    def write() -> None:
        for part, values in model.gather(name, rows.ravel())._asdict().items():
            exchange.packer.put(getattr(response.gaussians, part), values.reshape(*rows.shape, model.dimension))

    waits = isinstance(model.tables[name], ShardedTable)  # for other ranks, however few the rows
    await (asyncio.to_thread(write) if waits else exchange.offload(write, size))
    return response


async def read_model(exchange: Exchange, request: pb.ReadModelRequest) -> pb.ReadModelResponse:
    model, packer = exchange.model(request.model), exchange.packer
    catalogue, response = model.catalogue, pb.ReadModelResponse(version=model.version)
    vocabularies = [each for each in (catalogue.entities, catalogue.relations) if each.labels]
    size = _TRIPLE_BYTES * len(catalogue.known) + sum(each.labels.nbytes for each in vocabularies if each.labels)
    exchange.ticket.reserve_result(size)

    def write() -> None:
        contents = response.contents
        contents.settings.CopyFrom(_write_settings(catalogue.settings))
        for each in vocabularies:
            packer.put(getattr(contents, f"{each.noun}_labels"), np.array(each.names(np.arange(each.count)), object))
        if catalogue.known:
            packer.put(contents.known, catalogue.known.triples())
        for name, table in model.tables.items():
            packer.put_lazily(getattr(contents, name).mean, table.shape, _read_blocks(table, MEAN))
            packer.put_lazily(getattr(contents, name).variance, table.shape, _read_blocks(table, VARIANCE))

    await exchange.offload(write, size)
    return response


def _read_blocks(table: Table, part: int) -> Iterator[Floats]:
    return (table.gather(np.arange(rows.start, rows.stop))[part] for rows in blocks(*table.shape))
