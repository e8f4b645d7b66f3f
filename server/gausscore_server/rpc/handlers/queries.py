"""Score, ScoreCandidates and TopK."""

from dataclasses import replace
from functools import partial

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import query_service_pb2 as pb
from gausscore.v1.codec import Array, Buffer, unpack
from gausscore.v1.messages import checked_recall, whole_number
from gausscore_server.engine.queries import scoring
from gausscore_server.engine.queries.search import Search
from gausscore_server.engine.queries.skipping import TopK, top_k_of_known
from gausscore_server.engine.queries.top_k import top_k
from gausscore_server.kernels.cpu.packing import fill_offsets
from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.kernels.masks import Mask
from gausscore_server.models.filters import MAX_FILTER_TAGS, Filter
from gausscore_server.models.model import Model
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.handlers.fields import read_gaussians, read_selection
from gausscore_server.rpc.handlers.labels import put_labels, read_keys, written_bytes

Filtered = pb.TopKRequest | pb.EvaluateItemsRequest
_PARTS = {field: field.name for field in pb.Queries.DESCRIPTOR.fields}
_LABEL_BYTES = 24  # what measuring an answer's label takes; its text is reserved once its length is known


async def score(exchange: Exchange, request: pb.ScoreRequest) -> pb.ScoreResponse:
    model = exchange.model(request.model)

    def read() -> tuple[QueryBatch, Ints]:
        batch = _read_batch(model, request.queries, exchange.buffer)
        field = f"{batch.side}s"
        return batch, batch.answers.resolve(read_keys(request.answers, exchange.buffer, field), field)

    scores = await scoring.score(exchange.ticket, *await exchange.decode(request, read))
    response = pb.ScoreResponse(version=model.version)
    await exchange.offload(lambda: exchange.packer.put(response.scores, scores), scores.size)
    return response


async def score_candidates(exchange: Exchange, request: pb.ScoreCandidatesRequest) -> pb.ScoreCandidatesResponse:
    model = exchange.model(request.model)

    def read() -> tuple[QueryBatch, Lists | Ints]:
        batch = read_vector(model, request.queries, exchange.buffer)
        return batch, read_lists(batch, request.candidates, exchange.buffer, "candidates")

    scores, lengths = await scoring.score_candidates(exchange.ticket, *await exchange.decode(request, read))

    def write() -> pb.ScoreCandidatesResponse:
        response = pb.ScoreCandidatesResponse(version=model.version)
        exchange.packer.put(response.lengths, lengths)
        exchange.packer.put(response.scores, scores)
        return response

    return await exchange.offload(write, scores.size + lengths.size)


async def find_top_k(exchange: Exchange, request: pb.TopKRequest) -> pb.TopKResponse:
    model, buffer, check_ids = exchange.model(request.model), exchange.buffer, not request.skip_unknown

    def read() -> Search:
        batch = read_vector(model, request.queries, buffer, check_ids)
        candidates, exclude = (
            read_lists(batch, getattr(request, name), buffer, name, check_ids) if request.HasField(name) else None
            for name in ("candidates", "exclude")
        )
        return Search(batch, whole_number(request.k, "k"), candidates, exclude, not request.include_known)

    search = await exchange.decode(request, read)
    if request.where or request.where_not:
        search = replace(search, allowed=await read_allowed(exchange, request, search.batch))
    labels = None if request.omit_labels else search.batch.answers.labels
    find: TopK = top_k
    if request.HasField("recall"):
        find = partial(exchange.engine.recall.top_k, checked_recall(request.recall))
    if not check_ids:
        find = partial(top_k_of_known, find)
    scores, ids, lengths = await find(exchange.ticket, search, _LABEL_BYTES if labels else 0)
    text_bytes = await exchange.offload(lambda: written_bytes(labels, ids), ids.size) if labels else 0
    exchange.ticket.reserve_result(text_bytes)

    def write() -> pb.TopKResponse:
        response, packer = pb.TopKResponse(version=model.version), exchange.packer
        packer.put(response.lengths, lengths)
        packer.put(response.ids, ids)
        packer.put(response.scores, scores)
        if labels:
            put_labels(packer, response.labels, labels, ids)
        return response

    return await exchange.offload(write, ids.size + lengths.size + text_bytes)


async def read_allowed(exchange: Exchange, request: Filtered, batch: QueryBatch) -> Mask | None:
    """The entities that pass a request's `where` and `where_not`; None if it has neither."""
    if not (request.where or request.where_not):
        return None
    wanted = await exchange.offload(lambda: _read_filter(request, batch))
    return await exchange.engine.filters.mask(exchange.ticket, request.model.name, batch.model, wanted)


def _read_filter(request: Filtered, batch: QueryBatch) -> Filter:
    field, where = "where" if request.where else "where_not", request.where
    if batch.side == "relation":
        raise InvalidArgument(f"{field} chooses among entities by their tags, but this query asks for relations", field)
    named = len(request.where_not) + sum(max(1, len(group.tags)) for group in where[: MAX_FILTER_TAGS + 1])
    if named > MAX_FILTER_TAGS:
        raise InvalidArgument(f"where and where_not may name at most {MAX_FILTER_TAGS:,} tags together", field)
    return Filter.of((group.tags for group in where), request.where_not)


def _read_batch(model: Model, message: pb.Queries, buffer: Buffer, check_ids: bool = True) -> QueryBatch:
    named: dict[str, Array | Gaussians] = {}
    for descriptor, value in message.ListFields():
        name = _PARTS[descriptor]
        if name != "relations" and value.HasField("gaussians"):
            named[name] = read_gaussians(value.gaussians, buffer, name)
        else:
            named[name] = read_keys(value if name == "relations" else value.keys, buffer, name)
    return QueryBatch.ask(model, check_ids, **named)


def read_vector(model: Model, message: pb.Queries, buffer: Buffer, check_ids: bool = True) -> QueryBatch:
    batch = _read_batch(model, message, buffer, check_ids)
    if len(batch.shape) > 1:
        raise InvalidArgument(f"the queries have shape {batch.shape}; this call takes one query or a vector of them")
    return QueryBatch.join([batch])


def read_lists(
    batch: QueryBatch, message: pb.KeyLists, buffer: Buffer, field: str, check_ids: bool = True
) -> Lists | Ints:
    keys = read_selection(message.keys, buffer, field).reshape(-1)
    to_ids = batch.answers.resolve if check_ids else batch.answers.find
    if not message.HasField("lengths"):
        return to_ids(keys, field)
    lengths = unpack(message.lengths, buffer, f"{field}.lengths").reshape(-1)
    if len(lengths) != len(batch):
        problem = f"{field} has {len(lengths)} lists for {len(batch)} queries; it needs one for each"
        raise InvalidArgument(problem, field)
    offsets = np.empty(len(lengths) + 1, np.int64)
    if lengths.dtype.kind not in "iu" or not fill_offsets(lengths.astype(np.int64, copy=False), len(keys), offsets):
        problem = f"{field}.lengths must be whole numbers from 0 that add up to its {len(keys)} keys"
        raise InvalidArgument(problem, field)
    try:
        return Lists(offsets, to_ids(keys, field))
    except InvalidArgument as error:
        if not error.index:
            raise
        query = int(offsets.searchsorted(error.index[0], "right")) - 1
        place = query, error.index[0] - int(offsets[query])
        raise batch.answers.unknown(keys[error.index], field, place) from None
