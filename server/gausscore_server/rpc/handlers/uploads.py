"""PutModel and UpdateModel. An upload's tables go to the device block by block, as their chunks arrive."""

from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import codec, scoring_pb2, tensor_pb2
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1.messages import enum_name
from gausscore_server.engine.store.store import Upload
from gausscore_server.models.building import NO_TRIPLES, Builder, Column
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Catalogue, Model, Settings
from gausscore_server.ops.gaussians import Array, spread_shape
from gausscore_server.rpc.exchange import Exchange, PayloadReader
from gausscore_server.rpc.handlers.fields import read_gaussians, read_optional, spread_name
from gausscore_server.rpc.handlers.labels import decode_labels
from gausscore_server.rpc.handlers.models import describe

_CATALOGUE: tuple[Any, ...] = ("entity_labels", "relation_labels", "known")


async def put_model(exchange: Exchange, request: pb.PutModelRequest) -> pb.PutModelResponse:
    contents, store = request.contents, exchange.engine.store
    like = exchange.model(request.like).catalogue if request.HasField("like") else None
    columns = _read_columns(contents)
    others = {name: getattr(contents, name) for name in _CATALOGUE if contents.HasField(name)}
    tensors: dict[Column | str, tensor_pb2.Tensor] = {**columns, **others}  # type: ignore[dict-item]
    for key, tensor in tensors.items():
        if tensor.HasField("range"):
            field = key if isinstance(key, str) else key.field
            codec.check_range(tensor, request.payload.size, field)
            codec.check_length(tensor.range.length, *codec.layout(tensor, field), field)
    exchange.ticket.reserve_request(sum(tensor.range.length for tensor in others.values()))
    builder = Builder(_read_settings(contents.settings), list(columns))
    reader = PayloadReader(exchange.wire, request.payload.size)
    extras: dict[str, Any] = {}

    async with store.upload(request.name, builder, request.temporary) as upload:
        for key, tensor in sorted(tensors.items(), key=lambda item: item[1].range.offset):
            if isinstance(key, Column):
                await _add_column(exchange, upload, key, tensor, reader)
            elif key == "known":
                extras[key] = await _read_whole(exchange, tensor, key, reader)
            else:
                extras[key] = await _read_labels(exchange, tensor, key, reader)
        resident = await store.commit(request.name, upload, request.temporary, lambda: _finish(upload, extras, like))
    return pb.PutModelResponse(model=describe(exchange.engine, resident))


async def update_model(exchange: Exchange, request: pb.UpdateModelRequest) -> pb.UpdateModelResponse:
    buffer = exchange.buffer

    def read() -> tuple[dict[str, Any], Array]:
        given = {name: getattr(request, name) for name in ("entities", "relations") if request.HasField(name)}
        known = read_optional(request, "known", buffer)
        if not given and known is None:
            raise InvalidArgument("an update needs entities, relations or known triples")
        rows = {
            name: (codec.unpack(each.keys, buffer, f"{name}.keys"), read_gaussians(each.gaussians, buffer, name))
            for name, each in given.items()
        }
        return rows, NO_TRIPLES if known is None else known

    rows, known = await exchange.offload(read)
    resident = await exchange.engine.store.update(request.model.name, request.model.version, rows, known, request.add)
    return pb.UpdateModelResponse(model=describe(exchange.engine, resident))


def _read_settings(message: pb.ModelSettings) -> Settings:
    return Settings(
        enum_name(scoring_pb2.Similarity, message.similarity, "similarity"),
        message.exact or not message.HasField("exact"),
        message.scale if message.HasField("scale") else 1.0,
        message.inverse_relations,
    )


def _read_columns(contents: pb.ModelContents) -> dict[Column, tensor_pb2.Tensor]:
    columns: dict[Column, tensor_pb2.Tensor] = {}
    for table in ("entities", "relations") if contents.HasField("relations") else ("entities",):
        gaussians = getattr(contents, table)
        name = spread_name(gaussians, table)
        mean = Column(table, "mean", *codec.layout(gaussians.mean, f"{table}.mean"))
        dtype, shape = codec.layout(spread := getattr(gaussians, name), f"{table}.{name}")
        if len(mean.shape) == 2:  # any other is refused with the means
            shape = (mean.shape[0], *(spread_shape(mean.shape, shape, f"{table}.{name}")[-1:] or [1]))
        columns |= {mean: gaussians.mean, Column(table, name, dtype, shape): spread}
    return columns


async def _read_whole(exchange: Exchange, tensor: tensor_pb2.Tensor, field: str, reader: PayloadReader) -> Array:
    if not tensor.HasField("range"):
        return await exchange.offload(lambda: codec.unpack(tensor, None, field))
    data = await reader.read(tensor.range.offset, tensor.range.length)
    return await exchange.offload(lambda: codec.from_bytes(data, *codec.layout(tensor, field), field), len(data))


async def _read_labels(exchange: Exchange, tensor: tensor_pb2.Tensor, field: str, reader: PayloadReader) -> Labels:
    dtype, shape = codec.layout(tensor, field)
    if dtype.kind != "O" or len(shape) != 1:
        raise InvalidArgument(f"{field} must be a list of text, not {dtype} of shape {shape}", field)
    if not tensor.HasField("range"):
        return await exchange.offload(lambda: Labels.of(codec.unpack(tensor, None, field), field))
    data = await reader.read(tensor.range.offset, tensor.range.length)
    return await exchange.offload(lambda: decode_labels(data, shape[0], field), len(data))


async def _add_column(
    exchange: Exchange, upload: Upload, column: Column, tensor: tensor_pb2.Tensor, reader: PayloadReader
) -> None:
    count, width = column.shape
    row_bytes = width * column.dtype.itemsize
    if tensor.range.length == count * row_bytes:
        for rows in upload.builder.blocks(column):
            data = await reader.read(tensor.range.offset + rows.start * row_bytes, len(rows) * row_bytes)
            await upload.add(column, rows, data.view(column.dtype).reshape(len(rows), width))
    else:  # it came within the first message, or is one row that stands for all
        whole = await _read_whole(exchange, tensor, column.field, reader)
        whole = np.broadcast_to(whole.reshape(-1, width), column.shape)
        for rows in upload.builder.blocks(column):
            await upload.add(column, rows, whole[rows.start : rows.stop])


def _finish(upload: Upload, extras: dict[str, Any], like: Catalogue | None) -> Model:
    entity_labels, relation_labels = extras.get("entity_labels"), extras.get("relation_labels")
    if like is None:
        return upload.finish(entity_labels, relation_labels, extras.get("known", NO_TRIPLES))
    entities, relations = upload.builder.counts
    if (entities, relations) != (like.entities.count, like.relations.count):
        raise InvalidArgument(
            f"the model has {entities:,} entities and {relations:,} relations,"
            f" and the one that it is `like` has {like.entities.count:,} and {like.relations.count:,}",
            "like",
        )
    known = extras.get("known", like.known)
    return upload.finish(entity_labels or like.entities.labels, relation_labels or like.relations.labels, known)
