"""Similarity, PairSimilarity, Loss, Metrics and TrainStep."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import scoring_pb2
from gausscore.v1 import tensor_service_pb2 as pb
from gausscore.v1.codec import Array, Buffer, Packer, unpack
from gausscore.v1.messages import enum_name, write_metrics
from gausscore_server.engine.queries import tensors
from gausscore_server.ops.gaussians import check_numbers, refuse
from gausscore_server.ops.gradients import Gradients
from gausscore_server.ops.losses import Objective
from gausscore_server.ops.matrix import Matrix
from gausscore_server.ops.operands import Comparison, Operand, working_type
from gausscore_server.ops.ranks import check_ks
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.training import Batch
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.handlers.fields import read_optional, spread_name

Response = TypeVar("Response", pb.SimilarityResponse, pb.PairSimilarityResponse)


async def similarity(exchange: Exchange, request: pb.SimilarityRequest) -> pb.SimilarityResponse:
    return await _compare(exchange, request, ("head", "relation", "tail"), pb.SimilarityResponse())


async def pair_similarity(exchange: Exchange, request: pb.PairSimilarityRequest) -> pb.PairSimilarityResponse:
    return await _compare(exchange, request, ("query", "item"), pb.PairSimilarityResponse())


async def loss(exchange: Exchange, request: pb.LossRequest) -> pb.LossResponse:
    objective = _read_objective(request, "kind")
    matrix = await exchange.offload(lambda: _read_matrix(request, exchange.buffer))
    found = await tensors.take_loss(exchange.ticket, matrix, objective, request.gradient, request.per_row)
    response = pb.LossResponse(value=found.mean)
    if found.rows is not None:
        exchange.packer.put(response.row_values, found.rows)
    if found.gradient is not None:
        exchange.packer.put(response.gradient, found.gradient)
    return response


async def metrics(exchange: Exchange, request: pb.MetricsRequest) -> pb.MetricsResponse:
    ks, ties = _read_ranking(request)
    matrix = await exchange.offload(lambda: _read_matrix(request, exchange.buffer))
    found = await tensors.measure(exchange.ticket, matrix, ks, ties, request.per_row)
    response = pb.MetricsResponse(metrics=write_metrics(found))
    if found.ranks is not None and found.candidates is not None:
        exchange.packer.put(response.ranks, found.ranks)
        exchange.packer.put(response.candidates, found.candidates)
    return response


async def train_step(exchange: Exchange, request: pb.TrainStepRequest) -> pb.TrainStepResponse:
    scoring, objective, (ks, ties) = _read_scoring(request), _read_objective(request, "loss"), _read_ranking(request)
    optional: tuple[Any, ...] = ("relation", "head_negatives", "tail_negatives")
    fields = ["head", "tail", *filter(request.HasField, optional)]
    operands = await exchange.offload(lambda: _read_operands(request, fields, exchange.buffer))
    batch = Batch.of(scoring, operands, objective, ks, ties)
    step = await tensors.train_step(exchange.ticket, exchange.engine.device, batch, request.frozen)
    response = pb.TrainStepResponse(loss=step.loss, metrics=write_metrics(step.metrics))
    _write_gradients(step.gradients, response, exchange.packer)
    return response


async def _compare(exchange: Exchange, request: Any, fields: Sequence[str], response: Response) -> Response:
    scoring, ticket, backend = _read_scoring(request), exchange.ticket, exchange.engine.device
    operands = await exchange.offload(lambda: _read_operands(request, fields, exchange.buffer))
    comparison = Comparison.of(scoring, list(operands.values()))
    if request.HasField("backward"):
        weights = await exchange.offload(lambda: _read_weights(request.backward, comparison, exchange.buffer))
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


def _read_matrix(request: Any, buffer: Buffer) -> Matrix:
    return Matrix(unpack(request.scores, buffer, "scores"), read_optional(request, "labels", buffer))


def _read_operands(request: Any, fields: Sequence[str], buffer: Buffer) -> dict[str, Operand]:
    """The Gaussians of these fields, all in one type."""
    forms = {field: spread_name(getattr(request, field), field) for field in fields}
    arrays = {
        field: [unpack(getattr(getattr(request, field), part), buffer, f"{field}.{part}") for part in ("mean", form)]
        for field, form in forms.items()
    }
    dtype = working_type(*(array for pair in arrays.values() for array in pair))
    return {
        field: Operand.checked(field, mean, spread, forms[field], dtype) for field, (mean, spread) in arrays.items()
    }


def _read_weights(message: pb.Backward, comparison: Comparison, buffer: Buffer) -> Array:
    weights = unpack(message.weights, buffer, "weights")
    check_numbers(weights, "weights")
    if weights.shape != comparison.shape and (comparison.shape or weights.shape != (1,)):  # a list has an axis
        problem = f"weights has shape {weights.shape}; it must be the scores' {comparison.shape}"
        raise InvalidArgument(problem, "weights")
    refuse(weights, ~np.isfinite(weights), "weights", "weights must be finite")
    return weights.reshape(comparison.grid)


def _write_gradients(gradients: Gradients, response: Any, packer: Packer) -> None:
    for (field, part), values in gradients.items():
        packer.put(getattr(response.gradients[field], part), values)
