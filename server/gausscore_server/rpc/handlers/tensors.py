"""Similarity, PairSimilarity, Loss, Metrics and TrainStep."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from gausscore.errors import InvalidArgument
from gausscore.v1 import scoring_pb2, tensor_pb2
from gausscore.v1 import tensor_service_pb2 as pb
from gausscore.v1.codec import Array, Packer, unpack
from gausscore.v1.messages import enum_name, put_metrics, write_metrics
from gausscore_server.engine.queries import tensors
from gausscore_server.ops.gaussians import locate
from gausscore_server.ops.gradients import Gradients
from gausscore_server.ops.losses import Objective
from gausscore_server.ops.matrix import Matrix
from gausscore_server.ops.operands import Comparison, Operand, first_not_finite, working_type
from gausscore_server.ops.ranks import check_ks
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import complete
from gausscore_server.ops.training import Batch
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.handlers.fields import spread_name

Response = TypeVar("Response", pb.SimilarityResponse, pb.PairSimilarityResponse)


async def similarity(exchange: Exchange, request: pb.SimilarityRequest) -> pb.SimilarityResponse:
    return await _compare(exchange, request, ("head", "relation", "tail"), pb.SimilarityResponse())


async def pair_similarity(exchange: Exchange, request: pb.PairSimilarityRequest) -> pb.PairSimilarityResponse:
    return await _compare(exchange, request, ("query", "item"), pb.PairSimilarityResponse())


async def loss(exchange: Exchange, request: pb.LossRequest) -> pb.LossResponse:
    objective = _read_objective(request, "kind")
    matrix = await _read_matrix(exchange, request)
    found = await tensors.take_loss(exchange.ticket, matrix, objective, request.gradient, request.per_row)
    response = pb.LossResponse(value=found.mean)
    if found.rows is not None:
        exchange.packer.put(response.row_values, found.rows)
    if found.gradient is not None:
        exchange.packer.put(response.gradient, found.gradient)
    return response


async def metrics(exchange: Exchange, request: pb.MetricsRequest) -> pb.MetricsResponse:
    ks, ties = _read_ranking(request)
    matrix = await _read_matrix(exchange, request, is_graded=True)
    found = await tensors.measure(exchange.ticket, matrix, ks, ties, request.per_row, request.row_metrics)
    return put_metrics(exchange.packer, pb.MetricsResponse(), found)


async def train_step(exchange: Exchange, request: pb.TrainStepRequest) -> pb.TrainStepResponse:
    scoring, objective, (ks, ties) = _read_scoring(request), _read_objective(request, "loss"), _read_ranking(request)
    optional: tuple[Any, ...] = ("relation", "head_negatives", "tail_negatives")
    fields = ["head", "tail", *filter(request.HasField, optional)]
    operands = await _read_operands(exchange, request, fields)
    ids = await _read_numbers(exchange, {"item_ids": request.item_ids} if request.HasField("item_ids") else {})
    batch = Batch.of(scoring, operands, request.in_batch, ids.get("item_ids"))
    step = await tensors.train_step(exchange.ticket, exchange.engine.device, batch, objective, ks, ties, request.frozen)
    response = pb.TrainStepResponse(loss=step.loss, metrics=write_metrics(step.metrics))
    _write_gradients(step.gradients, response, exchange.packer)
    return response


async def _compare(exchange: Exchange, request: Any, fields: Sequence[str], response: Response) -> Response:
    scoring, ticket, backend = _read_scoring(request), exchange.ticket, exchange.engine.device
    operands = await _read_operands(exchange, request, fields)
    comparison = Comparison.of(scoring, list(operands.values()))
    if request.HasField("backward"):
        weights = await _read_weights(exchange, request.backward, comparison)
        found = await tensors.differentiate(ticket, backend, comparison, weights, request.backward.frozen)
        _write_gradients(found, response, exchange.packer)
    else:
        exchange.packer.put(response.scores, await tensors.score(ticket, backend, comparison))
    return response


def _read_scoring(request: Any) -> Scoring:
    kind = enum_name(scoring_pb2.Similarity, request.kind, "kind")
    return Scoring(kind, request.exact or not request.HasField("exact"))


def _read_objective(request: Any, field: str) -> Objective:
    kind = enum_name(pb.LossKind, getattr(request, field), field)
    return Objective(kind, request.temperature) if request.HasField("temperature") else Objective(kind)


def _read_ranking(request: Any) -> tuple[list[int], str]:
    return check_ks(request.ks), enum_name(scoring_pb2.Ties, request.ties, "ties", "realistic")


async def _read_numbers(exchange: Exchange, given: Mapping[str, tensor_pb2.Tensor]) -> dict[str, Array]:
    """The values of tensors, by field. Those sent as bytes are not copied."""
    for field, tensor in given.items():
        if tensor.strings or tensor.dtype == tensor_pb2.DATA_TYPE_STRING:
            raise InvalidArgument(f"{field} must hold numbers, not text", field)
    listed = sum(8 * (len(tensor.floats) + len(tensor.ints)) for tensor in given.values())
    exchange.ticket.reserve_working(listed)
    return await exchange.offload(lambda: {name: unpack(given[name], exchange.buffer, name) for name in given}, listed)


async def _read_matrix(exchange: Exchange, request: Any, is_graded: bool = False) -> Matrix:
    labels = {"labels": request.labels} if request.HasField("labels") else {}
    arrays = await _read_numbers(exchange, {"scores": request.scores, **labels})
    return Matrix(arrays["scores"], arrays.get("labels"), is_graded=is_graded)


async def _read_operands(exchange: Exchange, request: Any, fields: Sequence[str]) -> dict[str, Operand]:
    """The Gaussians of these fields, all in one type."""
    forms = {field: spread_name(getattr(request, field), field) for field in fields}
    arrays = await _read_numbers(
        exchange,
        {f"{name}.{part}": getattr(getattr(request, name), part) for name in fields for part in ("mean", forms[name])},
    )
    dtype = working_type(*arrays.values())
    given = {name: (arrays[f"{name}.mean"], arrays[f"{name}.{form}"], form, dtype) for name, form in forms.items()}
    exchange.ticket.reserve_working(sum(Operand.converted_bytes(*each) for each in given.values()))
    return await exchange.offload(lambda: {name: Operand.checked(name, *each) for name, each in given.items()})


async def _read_weights(exchange: Exchange, message: pb.Backward, comparison: Comparison) -> Array:
    [weights] = (await _read_numbers(exchange, {"weights": message.weights})).values()
    if weights.shape != comparison.shape and (comparison.shape or weights.shape != (1,)):  # a list has an axis
        problem = f"weights has shape {weights.shape}; it must be the scores' {comparison.shape}"
        raise InvalidArgument(problem, "weights")
    if (index := await exchange.offload(lambda: complete(first_not_finite(weights)), weights.nbytes)) is not None:
        raise InvalidArgument(
            f"{locate('weights', index)} is {weights[index]}; weights must be finite", "weights", index
        )
    return weights.reshape(comparison.grid)


def _write_gradients(gradients: Gradients, response: Any, packer: Packer) -> None:
    for (field, part), values in gradients.items():
        packer.put(getattr(response.gradients[field], part), values)
