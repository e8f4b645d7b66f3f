"""PutModel and UpdateModel. An upload's tables go to the device block by block, as their chunks arrive."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import codec, scoring_pb2
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1.messages import enum_name
from gausscore.v1.tensor_pb2 import DATA_TYPE_STRING, Tensor
from gausscore_server.engine.store.drafts import Draft
from gausscore_server.models import id_sets
from gausscore_server.models.building import Builder, Column, label_bytes
from gausscore_server.models.labels import Bytes
from gausscore_server.models.model import Catalogue, Model, Settings
from gausscore_server.models.tags import check_names, tag_bytes
from gausscore_server.models.triple_keys import TRIPLE_BYTES, TripleKeys
from gausscore_server.models.updating import Update
from gausscore_server.ops.gaussians import Array, spread_shape
from gausscore_server.ops.steps import Steps
from gausscore_server.rpc.exchange import Exchange, PayloadReader
from gausscore_server.rpc.footprint import check_footprint
from gausscore_server.rpc.handlers.fields import read_gaussians, spread_name
from gausscore_server.rpc.handlers.labels import read_keys, read_labels
from gausscore_server.rpc.handlers.models import describe
from gausscore_server.rpc.handlers.tags import read_tags, tag_tensors

_MOST_KNOWN_PARTS = 1024
_SPAN_BYTES = 16  # where a label starts and stops in its tensor


async def put_model(exchange: Exchange, request: pb.PutModelRequest) -> pb.PutModelResponse:
    contents, store = request.contents, exchange.engine.store
    like = exchange.model(request.like).catalogue if request.HasField("like") else None
    labels = {name: getattr(contents, name) for name in ("entity_labels", "relation_labels") if contents.HasField(name)}
    known = _known_fields(contents.known if contents.HasField("known") else None, request.more_known)
    sets = tag_tensors(contents.tags, "tags") | ({"removed": contents.removed} if contents.HasField("removed") else {})
    builder, tensors = await exchange.offload(lambda: _plan_upload(request, labels, known, sets))
    exchange.ticket.check_request(sum(tensor.range.length for tensor in (labels | known | sets).values()))
    _check_like(builder, like)
    builder.removed = like.entities.removed if like else id_sets.NO_IDS
    reader = PayloadReader(exchange.wire, request.payload.size)
    received: dict[str, Bytes] = {}

    def read(tensor: Tensor, field: str, decode: Callable[..., Any] = read_keys) -> Any:
        if (data := received.pop(field, None)) is not None:  # it holds this tensor alone, and not the whole payload
            tensor.range.offset = 0
        return decode(tensor, data, field)

    def finish(draft: Draft) -> Steps[Model]:
        indexed = {name: read(tensor, name, read_labels) for name, tensor in labels.items()}
        triples = [TripleKeys(field, read(tensor, field)) for field, tensor in known.items()]
        entities, relations = indexed.get("entity_labels"), indexed.get("relation_labels")
        tags = read_tags(contents.tags, "tags", read)
        if like is None:
            return (yield from draft.finish(entities, relations, triples, tags))
        entities, relations = entities or like.entities.labels, relations or like.relations.labels
        return (yield from draft.finish(entities, relations, triples or like.known, tags or like.tags))

    def remove() -> None:
        builder.remove(read(contents.removed, "removed"))

    async with store.draft(request.name, builder, request.temporary) as draft:
        for part, tensor in sorted(tensors.items(), key=_arrival):
            if isinstance(part, Column):
                await _add_column(exchange, draft, part, tensor, reader)
            elif tensor.HasField("range"):
                exchange.ticket.reserve_request(tensor.range.length)
                received[part] = await reader.read(tensor.range.offset, tensor.range.length)
            if part == "removed":
                await exchange.offload(remove, 8 * _sent_bytes(tensor))
        resident = await store.commit(draft, finish(draft), request.replaces if request.HasField("replaces") else None)
    return pb.PutModelResponse(model=describe(exchange.engine, resident))


async def update_model(exchange: Exchange, request: pb.UpdateModelRequest) -> pb.UpdateModelResponse:
    given = {name: getattr(request, name) for name in ("entities", "relations") if request.HasField(name)}
    known = _known_fields(request.known if request.HasField("known") else None, request.more_known)
    changes_tags = request.tag or request.untag or request.HasField("delete_tags")
    if not (given or known or changes_tags or request.HasField("remove")):
        raise InvalidArgument("an update needs entities, relations, known triples, entities to remove, or tags")
    buffer = exchange.buffer

    def keys(tensor: Tensor, field: str) -> Array:
        return read_keys(tensor, buffer, field) if tensor.ByteSize() else np.empty(0, np.int64)

    def read() -> Update:
        rows = {
            name: (read_keys(each.keys, buffer, f"{name}.keys"), read_gaussians(each.gaussians, buffer, name))
            for name, each in given.items()
        }
        triples = [TripleKeys(field, read_keys(tensor, buffer, field)) for field, tensor in known.items()]
        return Update(
            rows,
            triples,
            request.add,
            sum(_sent_bytes(each.keys) for each in given.values()),
            keys(request.remove, "remove"),
            read_tags(request.tag, "tag", keys),
            read_tags(request.untag, "untag", keys),
            check_names(keys(request.delete_tags, "delete_tags"), "delete_tags"),
        )

    update = await exchange.decode(request, read)
    resident = await exchange.engine.store.update(request.model.name, request.model.version, update)
    return pb.UpdateModelResponse(model=describe(exchange.engine, resident))


def _plan_upload(
    request: pb.PutModelRequest, labels: dict[str, Tensor], known: dict[str, Tensor], sets: dict[str, Tensor]
) -> tuple[Builder, dict[Column | str, Tensor]]:
    """Check all that an upload declares, before any memory is claimed for it. Returns its builder and its tensors."""
    columns = _read_columns(request.contents)
    tensors: dict[Column | str, Tensor] = {**columns, **labels, **known, **sets}  # type: ignore[dict-item]
    for part, tensor in tensors.items():
        if tensor.HasField("range"):
            field = part if isinstance(part, str) else part.field
            codec.check_range(tensor, request.payload.size, field)
            codec.check_length(tensor.range.length, *codec.layout(tensor, field), field)
    check_footprint(request)
    order = [part if isinstance(part, str) else part.table for part, _ in sorted(tensors.items(), key=_arrival)]
    if "removed" in order[order.index("entities") :]:
        raise InvalidArgument("in the payload, removed must come before the entities", "removed")
    size = sum(label_bytes(_sent_bytes(tensor), _value_count(tensor, field)) for field, tensor in labels.items())
    for field, tensor in known.items():
        is_text = tensor.dtype == DATA_TYPE_STRING
        size += (TRIPLE_BYTES // 3 + _SPAN_BYTES * is_text) * _value_count(tensor, field)
    for field, tensor in sets.items():
        count = _value_count(tensor, field)
        size += _SPAN_BYTES * count if tensor.dtype == DATA_TYPE_STRING or field == "removed" else 0
    for each in request.contents.tags:
        size += tag_bytes(_value_count(each.names, "tags"), _value_count(each.keys, "tags"))
    return Builder(_read_settings(request.contents.settings), list(columns), size), tensors


def _arrival(item: tuple[Column | str, Tensor]) -> float:
    """The order in which tensors are taken in. Tables in the request itself wait until `removed` has come."""
    part, tensor = item
    return tensor.range.offset if tensor.HasField("range") else math.inf if isinstance(part, Column) else -1


def _known_fields(first: Tensor | None, more: Sequence[Tensor]) -> dict[str, Tensor]:
    """Each tensor of known triples, under the name that an error would give it."""
    if len(more) >= _MOST_KNOWN_PARTS:
        raise InvalidArgument(f"known triples can come in at most {_MOST_KNOWN_PARTS} parts; join some", "known")
    tensors = [*([] if first is None else [first]), *more]
    return {f"known[{i}]" if len(tensors) > 1 else "known": tensor for i, tensor in enumerate(tensors)}


def _value_count(tensor: Tensor, field: str) -> int:
    """How many values a tensor declares, up to as many as its bytes could hold."""
    return min(math.prod(codec.layout(tensor, field)[1]), _sent_bytes(tensor))


def _sent_bytes(tensor: Tensor) -> int:
    return tensor.range.length or tensor.ByteSize()


def _read_settings(message: pb.ModelSettings) -> Settings:
    return Settings(
        enum_name(scoring_pb2.Similarity, message.similarity, "similarity"),
        message.exact or not message.HasField("exact"),
        message.scale if message.HasField("scale") else 1.0,
        message.inverse_relations,
    )


def _read_columns(contents: pb.ModelContents) -> dict[Column, Tensor]:
    columns: dict[Column, Tensor] = {}
    for table in ("entities", "relations") if contents.HasField("relations") else ("entities",):
        gaussians = getattr(contents, table)
        name = spread_name(gaussians, table)
        mean = Column(table, "mean", *codec.layout(gaussians.mean, f"{table}.mean"))
        dtype, shape = codec.layout(spread := getattr(gaussians, name), f"{table}.{name}")
        if len(mean.shape) == 2:  # any other is refused with the means
            shape = (mean.shape[0], *(spread_shape(mean.shape, shape, f"{table}.{name}")[-1:] or [1]))
        columns |= {mean: gaussians.mean, Column(table, name, dtype, shape): spread}
    return columns


async def _add_column(exchange: Exchange, draft: Draft, column: Column, tensor: Tensor, reader: PayloadReader) -> None:
    count, width = column.shape
    row_bytes = width * column.dtype.itemsize
    if tensor.range.length == count * row_bytes:
        for rows in draft.builder.blocks(column):
            data = await reader.read(tensor.range.offset + rows.start * row_bytes, len(rows) * row_bytes)
            await draft.add(column, rows, data.view(column.dtype).reshape(len(rows), width))
        return
    if tensor.HasField("range"):  # it is one row that stands for all
        whole = (await reader.read(tensor.range.offset, tensor.range.length)).view(column.dtype)
    else:
        whole = await exchange.decode(tensor, lambda: codec.unpack(tensor, None, column.field))
    whole = np.broadcast_to(whole.reshape(-1, width), column.shape)
    for rows in draft.builder.blocks(column):
        await draft.add(column, rows, whole[rows.start : rows.stop])


def _check_like(builder: Builder, like: Catalogue | None) -> None:
    entities, relations = builder.counts
    if like and (entities, relations) != (like.entities.count, like.relations.count):
        raise InvalidArgument(
            f"the model has {entities:,} entities and {relations:,} relations,"
            f" and the one that it is `like` has {like.entities.count:,} and {like.relations.count:,}",
            "like",
        )
