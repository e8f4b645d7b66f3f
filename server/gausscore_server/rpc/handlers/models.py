"""The calls that describe, read back and delete models."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1 import scoring_pb2
from gausscore.v1.messages import enum_code
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.scheduling.admission import INLINE_BYTES
from gausscore_server.engine.scheduling.workers import Lane
from gausscore_server.engine.store.registry import Resident
from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats, Table
from gausscore_server.models import id_sets
from gausscore_server.models.model import Settings, relation_rows
from gausscore_server.ops.steps import parts
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.handlers.labels import put_labels, read_keys
from gausscore_server.rpc.handlers.tags import put_tags

_DESCRIPTION_BYTES = 1024  # describing a model takes about as long as decoding this much of a request
_TAG_BYTES = 128  # likewise for describing one tag
_VALUES_AT_ONCE = 1 << 18


def describe(engine: Engine, resident: Resident) -> pb.ModelInfo:
    model, catalogue = resident.model, resident.model.catalogue
    return pb.ModelInfo(
        name=resident.name,
        version=model.version,
        settings=_write_settings(catalogue.settings),
        entities=catalogue.entities.count,
        removed=len(catalogue.entities.removed),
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


def _describe_fully(engine: Engine, resident: Resident) -> pb.ModelInfo:
    """With the size of each tag. The reply to a change leaves those out, as there may be many thousands."""
    info = describe(engine, resident)
    for name, members in resident.model.catalogue.tags.items():
        info.tags[name] = len(members)
    return info


def _describing_bytes(resident: Resident) -> int:
    return _DESCRIPTION_BYTES + _TAG_BYTES * len(resident.model.catalogue.tags)


def _write_settings(settings: Settings) -> pb.ModelSettings:
    similarity = enum_code(scoring_pb2.Similarity, settings.similarity, "similarity")
    return pb.ModelSettings(**{**vars(settings), "similarity": similarity})


async def get_model(exchange: Exchange, request: pb.GetModelRequest) -> pb.GetModelResponse:
    resident = exchange.engine.registry.get(request.model.name, request.model.version)

    def write() -> pb.GetModelResponse:
        return pb.GetModelResponse(model=_describe_fully(exchange.engine, resident))

    return await exchange.offload(write, _describing_bytes(resident))


async def list_models(exchange: Exchange, _: pb.ListModelsRequest) -> pb.ListModelsResponse:
    registry = exchange.engine.registry
    residents = [registry.residents[name] for name in sorted(registry.residents)]
    problems = {_as_unicode(name): reason for name, reason in registry.problems.items()}
    kept = {_as_unicode(name): pb.KeptVersion(**vars(each)) for name, each in registry.kept.items()}

    def write() -> pb.ListModelsResponse:
        models = [_describe_fully(exchange.engine, each) for each in residents]
        return pb.ListModelsResponse(models=models, problems=problems, kept=kept)

    return await exchange.offload(write, sum(map(_describing_bytes, residents)))


def _as_unicode(name: str) -> str:
    """A file's name need not be valid Unicode."""
    return name.encode(errors="replace").decode()


async def rollback_model(exchange: Exchange, request: pb.RollbackModelRequest) -> pb.RollbackModelResponse:
    replaces = request.replaces if request.HasField("replaces") else None
    return pb.RollbackModelResponse(
        model=describe(exchange.engine, await exchange.engine.store.rollback(request.name, replaces))
    )


async def delete_model(exchange: Exchange, request: pb.DeleteModelRequest) -> pb.DeleteModelResponse:
    await exchange.engine.store.delete(request.model.name, request.model.version)
    return pb.DeleteModelResponse()


async def get_embeddings(exchange: Exchange, request: pb.GetEmbeddingsRequest) -> pb.GetEmbeddingsResponse:
    model, name = exchange.model(request.model), request.WhichOneof("keys")
    if name is None or name not in model.tables:
        raise InvalidArgument(f"the request needs the keys of {' or '.join(model.tables)}", "keys")
    vocabulary = getattr(model.catalogue, name)
    ids = await exchange.decode(
        request, lambda: vocabulary.resolve(read_keys(getattr(request, name), exchange.buffer, name), name)
    )
    settings, response = model.catalogue.settings, pb.GetEmbeddingsResponse(version=model.version)
    count = ids.size * (settings.rows_per_relation if name == "relations" else 1)
    exchange.ticket.reserve_result(size := 8 * count * model.dimension)
    exchange.ticket.reserve_working(8 * count)

    def write() -> None:
        rows = relation_rows(settings, ids) if name == "relations" else ids
        for part, values in model.gather(name, rows.ravel())._asdict().items():
            exchange.packer.put(getattr(response.gaussians, part), values.reshape(*rows.shape, model.dimension))

    if size <= INLINE_BYTES and not exchange.engine.backend.is_host:
        await exchange.engine.workers.run(write, Lane.SHORT)  # however few the rows, fetching them means waiting
    else:
        await exchange.offload(write, size)
    return response


async def read_model(exchange: Exchange, request: pb.ReadModelRequest) -> pb.ReadModelResponse:
    """Tables, known triples and tags are read a block at a time as they are sent, so only the labels are held."""
    model, packer = exchange.model(request.model), exchange.packer
    catalogue, response = model.catalogue, pb.ReadModelResponse(version=model.version)
    contents, known = response.contents, catalogue.known
    contents.settings.CopyFrom(_write_settings(catalogue.settings))
    for vocabulary in (catalogue.entities, catalogue.relations):
        if labels := vocabulary.labels:
            exchange.ticket.reserve_result(labels.nbytes)
            tensor = getattr(contents, f"{vocabulary.noun}_labels")
            await exchange.offload(partial(put_labels, packer, tensor, labels), labels.nbytes)
    if known:
        packer.put_blocks(contents.known, np.int64, (len(known), 3), known.blocks())
    if tags := catalogue.tags:
        await exchange.offload(partial(put_tags, packer, contents.tags.add(), tags), _TAG_BYTES * len(tags))
    if removed := catalogue.entities.removed:
        packer.put_blocks(contents.removed, np.int64, (len(removed),), id_sets.id_blocks(removed))
    for name, table in model.tables.items():
        for part, tensor in ((MEAN, getattr(contents, name).mean), (VARIANCE, getattr(contents, name).variance)):
            packer.put_blocks(tensor, np.float32, table.shape, _read_blocks(table, part))
    return response


def _read_blocks(table: Table, part: int) -> Iterator[Floats]:
    count, dimension = table.shape
    for rows in parts(count, _VALUES_AT_ONCE // dimension):
        yield table.gather(np.arange(rows.start, rows.stop))[part]
