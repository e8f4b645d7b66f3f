"""The calls on a caller's own tensors, described once for both clients."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gausscore._calls import Call, operation
from gausscore._inputs import as_keys, as_numbers
from gausscore._options import as_frozen, as_ks, as_real
from gausscore._replies import read_array
from gausscore._requests import broadcast_size, put_gaussian
from gausscore.gaussian import Gaussian
from gausscore.metrics import Metrics
from gausscore.v1 import scoring_pb2
from gausscore.v1 import tensor_service_pb2 as pb
from gausscore.v1.codec import Array, Buffer, Packer
from gausscore.v1.messages import enum_code, read_metrics
from gausscore.v1.methods import METHODS

_SHORT_SCORES = 1 << 20  # a call for more scores than this is a long one, however small its request


@dataclass(frozen=True)
class Loss:
    """A loss: a float, or an array with a value for each row. `gradient`, if asked for, has the scores' shape."""

    value: Any
    gradient: Array | None


class Gradient(NamedTuple):
    """A gradient with respect to a `Gaussian`, in the shapes and the form that it has. A frozen part is None."""

    mean: Array | None
    spread: Array | None


@dataclass(frozen=True)
class TrainStep:
    """A batch's mean loss, its metrics, and the loss's gradients by argument: `gradients["head"].mean`."""

    loss: float
    metrics: Metrics
    gradients: dict[str, Gradient]


class TensorCalls:
    """Results are NumPy arrays: float64 if any input is float64 or a list, and float32 otherwise."""

    @operation
    def similarity(
        self,
        head: Gaussian,
        relation: Gaussian,
        tail: Gaussian,
        *,
        kind: str = "kl",
        exact: bool = True,
        timeout: float | None = None,
    ) -> Call[Array]:
        """The "kl" or "expected_likelihood" scores of triples, which broadcast over all axes but the last."""
        request = pb.SimilarityRequest(**_scoring(kind, exact))
        return _compare("Similarity", request, _read_scores, timeout, head=head, relation=relation, tail=tail)

    @operation
    def pair_similarity(
        self, query: Gaussian, item: Gaussian, *, kind: str = "kl", exact: bool = True, timeout: float | None = None
    ) -> Call[Array]:
        """The same for pairs, which may also be compared by "reverse_kl" or "wasserstein"."""
        request = pb.PairSimilarityRequest(**_scoring(kind, exact))
        return _compare("PairSimilarity", request, _read_scores, timeout, query=query, item=item)

    @operation
    def similarity_gradients(
        self,
        head: Gaussian,
        relation: Gaussian,
        tail: Gaussian,
        weights: Any,
        *,
        kind: str = "kl",
        frozen: Iterable[str] = (),
        timeout: float | None = None,
    ) -> Call[dict[str, Gradient]]:
        """The gradients of `(similarity(...) * weights).sum()`. `frozen` parts, such as "tail.spread", get none."""
        request = pb.SimilarityRequest(**_scoring(kind, True), backward=pb.Backward(frozen=as_frozen(frozen)))
        given = {"head": head, "relation": relation, "tail": tail}
        return _compare("Similarity", request, _read_gradients, timeout, weights, **given)

    @operation
    def pair_similarity_gradients(
        self,
        query: Gaussian,
        item: Gaussian,
        weights: Any,
        *,
        kind: str = "kl",
        frozen: Iterable[str] = (),
        timeout: float | None = None,
    ) -> Call[dict[str, Gradient]]:
        """The same for `pair_similarity`."""
        request = pb.PairSimilarityRequest(**_scoring(kind, True), backward=pb.Backward(frozen=as_frozen(frozen)))
        return _compare("PairSimilarity", request, _read_gradients, timeout, weights, query=query, item=item)

    @operation
    def loss(
        self,
        scores: Any,
        labels: Any = None,
        *,
        kind: str = "bpr",
        temperature: float = 1.0,
        per_row: bool = False,
        gradient: bool = False,
        timeout: float | None = None,
    ) -> Call[Loss]:
        """The "bpr" or "infonce" loss of (B, 1 + K) scores, whose positives are column 0 unless there are `labels`.

        `labels` is a vector with the column of each row's positive, or a matrix with a single 1 in each row.
        The loss is the mean over the rows or, with `per_row`, each row's own. Only InfoNCE has a `temperature`.
        """
        request = pb.LossRequest(
            kind=enum_code(pb.LossKind, kind, "kind"),
            temperature=as_real(temperature, "temperature"),
            per_row=bool(per_row),
            gradient=bool(gradient),
        )

        def read(response: pb.LossResponse, buffer: Buffer) -> Loss:
            value = read_array(response.row_values, buffer) if per_row else response.value
            return Loss(value, read_array(response.gradient, buffer) if gradient else None)

        return Call(METHODS["Loss"], request, read, _put_matrix(request, scores, labels), timeout)

    @operation
    def metrics(
        self,
        scores: Any,
        labels: Any = None,
        *,
        ks: Iterable[int] = (1, 3, 10),
        ties: str = "realistic",
        per_row: bool = False,
        timeout: float | None = None,
    ) -> Call[Metrics]:
        """The ranking metrics of (B, N) scores, whose positives are column 0 unless there are `labels`.

        `labels` is a vector with the column of each row's positive, or a matrix with a 1 or another grade above 0
        for each positive. With `per_row` the metrics also have each row's `ranks`, NaN where it has no positive, and
        `candidates`; and, if `labels` is a matrix, each row's value of every metric in `per_row`.
        """
        request = pb.MetricsRequest(**_ranking(ks, ties), per_row=bool(per_row))
        packer = _put_matrix(request, scores, labels)
        request.row_metrics = request.per_row and len(request.labels.shape) == 2
        return Call(METHODS["Metrics"], request, read_ranked_rows, packer, timeout)

    @operation
    def train_step(
        self,
        head: Gaussian,
        relation: Gaussian | None,
        tail: Gaussian,
        *,
        head_negatives: Gaussian | None = None,
        tail_negatives: Gaussian | None = None,
        in_batch: bool = False,
        item_ids: Any = None,
        kind: str = "kl",
        exact: bool = True,
        loss: str = "bpr",
        temperature: float = 1.0,
        ks: Iterable[int] = (1, 3, 10),
        ties: str = "realistic",
        frozen: Iterable[str] = (),
        timeout: float | None = None,
    ) -> Call[TrainStep]:
        """The loss, metrics and gradients of B true triples, each part (B, d), against their negatives.

        Negatives replace the head or the tail: (B, K, d) for each row's own, or (1, K, d) for all rows.
        With `in_batch`, the tails of the other rows are negatives too, except those that have the same id or
        label in `item_ids`, which has one for each row.
        With None for `relation`, heads are queries and tails their items, under a pair similarity.
        """
        request = pb.TrainStepRequest(
            **_scoring(kind, exact),
            **_ranking(ks, ties),
            loss=enum_code(pb.LossKind, loss, "loss"),
            temperature=as_real(temperature, "temperature"),
            frozen=as_frozen(frozen),
            in_batch=bool(in_batch),
        )
        optional = {"relation": relation, "head_negatives": head_negatives, "tail_negatives": tail_negatives}
        given = {"head": head, "tail": tail} | {name: each for name, each in optional.items() if each is not None}
        packer = Packer()
        shapes = {name: put_gaussian(packer, getattr(request, name), each, name)[:-1] for name, each in given.items()}
        if item_ids is not None:
            packer.put(request.item_ids, _as_item_ids(item_ids))
        rows = math.prod(shapes["head"])
        negatives = rows * bool(in_batch) + sum(math.prod(shape[1:]) for shape in shapes.values() if len(shape) > 1)

        def read(response: pb.TrainStepResponse, buffer: Buffer) -> TrainStep:
            return TrainStep(response.loss, read_metrics(response.metrics), _read_gradients(response, buffer))

        return Call(METHODS["TrainStep"], request, read, packer, timeout, rows * negatives > _SHORT_SCORES)


def read_ranked_rows(response: Any, buffer: Buffer) -> Metrics:
    """A response's metrics, with the values for each row if it has them."""
    found = read_metrics(response.metrics)
    if not response.HasField("ranks"):
        return found
    ranks, candidates = read_array(response.ranks, buffer), read_array(response.candidates, buffer)
    per_row = {name: read_array(response.per_row[name], buffer) for name in sorted(response.per_row)}
    return replace(found, ranks=ranks, candidates=candidates, per_row=per_row or None)


def _scoring(kind: str, exact: bool) -> dict[str, Any]:
    return {"kind": enum_code(scoring_pb2.Similarity, kind, "kind"), "exact": bool(exact)}


def _ranking(ks: Iterable[int], ties: str) -> dict[str, Any]:
    return {"ks": as_ks(ks), "ties": enum_code(scoring_pb2.Ties, ties, "ties")}


def _compare(
    method: str, request: Any, read: Any, timeout: float | None, weights: Any = None, **given: Gaussian
) -> Call[Any]:
    packer = Packer()
    shapes = [put_gaussian(packer, getattr(request, name), each, name)[:-1] for name, each in given.items()]
    if request.HasField("backward"):
        packer.put(request.backward.weights, as_numbers(weights, "weights"))
    return Call(METHODS[method], request, read, packer, timeout, broadcast_size(shapes) > _SHORT_SCORES)


def _put_matrix(request: Any, scores: Any, labels: Any) -> Packer:
    packer = Packer()
    packer.put(request.scores, as_numbers(scores, "scores"))
    if labels is not None:
        labels = as_numbers(labels, "labels")
        if labels.ndim == 2 and labels.dtype.kind in "if":
            # Marks and small whole grades need only a byte each. Bad ones go as they are, for the server to name.
            with np.errstate(invalid="ignore"):
                narrow = labels.astype(np.uint8)
            labels = narrow if np.array_equal(narrow, labels) else labels
        packer.put(request.labels, labels)
    return packer


def _as_item_ids(value: Any) -> Array:
    """Ids as they are, and labels as integers that are equal where the labels are."""
    keys = as_keys(value, "item_ids")
    return np.unique(keys, return_inverse=True)[1].reshape(keys.shape) if keys.dtype == object else keys


def _read_scores(response: Any, buffer: Buffer) -> Array:
    return read_array(response.scores, buffer)


def _read_gradients(response: Any, buffer: Buffer) -> dict[str, Gradient]:
    def part(message: Any, name: str) -> Array | None:
        return read_array(getattr(message, name), buffer) if message.HasField(name) else None

    gradients = sorted(response.gradients.items())
    return {name: Gradient(part(each, "mean"), part(each, "spread")) for name, each in gradients}
