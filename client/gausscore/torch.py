"""The similarities, the losses and the training step as differentiable torch functions that a server computes.

Each takes a blocking `Client` first, and the options of the client's method of the same name. Results have the
device and the dtype of the inputs. They can be differentiated once, not twice.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from gausscore._client import Client, as_blocking
from gausscore._tensors import Gradient
from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.metrics import Metrics

__all__ = ["Step", "loss", "pair_similarity", "similarity", "train_step"]

_Backward = Callable[[torch.Tensor], Sequence[Any]]


class Step(NamedTuple):
    """A batch's loss, ready for `backward()`, and its metrics."""

    loss: torch.Tensor
    metrics: Metrics


def similarity(client: Client, head: Gaussian, relation: Gaussian, tail: Gaussian, **options: Any) -> torch.Tensor:
    """The scores of triples. The backward pass is a second call, which sends the Gaussians again."""
    scores = as_blocking(client).similarity(head, relation, tail, **options)
    given = {"head": head, "relation": relation, "tail": tail}
    return _attach_scores(scores, client.similarity_gradients, given, **options)


def pair_similarity(client: Client, query: Gaussian, item: Gaussian, **options: Any) -> torch.Tensor:
    """The scores of pairs, likewise."""
    scores = as_blocking(client).pair_similarity(query, item, **options)
    return _attach_scores(scores, client.pair_similarity_gradients, {"query": query, "item": item}, **options)


def loss(client: Client, scores: torch.Tensor, labels: Any = None, **options: Any) -> torch.Tensor:
    """The loss of (B, 1 + K) scores. Its gradient comes with it, so the backward pass makes no call."""
    _check_temperature(options)
    found = as_blocking(client).loss(scores, labels, gradient=_is_learnt(scores), **options)
    return _attach(found.value, [scores], lambda upstream: [_scaled(found.gradient, upstream[..., None])])


def train_step(
    client: Client,
    head: Gaussian,
    relation: Gaussian | None,
    tail: Gaussian,
    *,
    head_negatives: Gaussian | None = None,
    tail_negatives: Gaussian | None = None,
    **options: Any,
) -> Step:
    """A batch's loss and metrics in one call, which also brings the gradients for the backward pass.

    With `in_batch=True` the other rows' tails are the negatives, and `item_ids` masks repeats of a row's own.
    """
    _check_temperature(options)
    negatives = {"head_negatives": head_negatives, "tail_negatives": tail_negatives}
    given: dict[str, Any] = {"head": head, "relation": relation, "tail": tail, **negatives}
    parts = _parts(given)
    step = as_blocking(client).train_step(**given, frozen=_frozen(parts), **options)

    def backward(upstream: torch.Tensor) -> list[Any]:
        return [_scaled(gradient, upstream) for gradient in _in_order(step.gradients, parts)]

    return Step(_attach(step.loss, list(parts.values()), backward), step.metrics)


class _Remote(torch.autograd.Function):
    """A value that is already computed, as a function of `inputs` with a given backward pass."""

    @staticmethod
    def forward(context: Any, value: Any, backward: _Backward, *inputs: Any) -> torch.Tensor:
        tensors = [each for each in inputs if isinstance(each, torch.Tensor) and each.is_floating_point()]
        context.remote_backward = backward
        context.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in inputs))
        if not (leading := [each for each in tensors if each.ndim] or tensors):
            return torch.as_tensor(value)
        dtype = reduce(torch.promote_types, (each.dtype for each in leading))
        return torch.as_tensor(value, dtype=dtype, device=leading[0].device)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> Any:
        inputs = context.saved_tensors  # raises if one has since been changed in place
        gradients = (
            None if gradient is None else torch.as_tensor(gradient, dtype=given.dtype, device=given.device)
            for given, gradient in zip(inputs, context.remote_backward(upstream), strict=True)
        )
        return None, None, *gradients


def _attach(value: Any, inputs: Sequence[Any], backward: _Backward) -> torch.Tensor:
    return _Remote.apply(value, backward, *inputs)  # type: ignore[no-untyped-call, no-any-return]


def _attach_scores(
    scores: Any, call: Callable[..., Any], given: Mapping[str, Gaussian], **options: Any
) -> torch.Tensor:
    parts = _parts(given)
    frozen = _frozen(parts)
    options.pop("exact", None)  # the constant term has no gradient

    def backward(upstream: torch.Tensor) -> list[Any]:
        return _in_order(call(**given, weights=upstream, frozen=frozen, **options), parts)

    return _attach(scores, list(parts.values()), backward)


def _check_temperature(options: Mapping[str, Any]) -> None:
    if _is_learnt(options.get("temperature")):
        raise InvalidArgument("temperature gets no gradient; to learn it, divide the scores by it", "temperature")


def _parts(given: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    return {
        (name, part): getattr(gaussian, part)
        for name, gaussian in given.items()
        if isinstance(gaussian, Gaussian)
        for part in Gradient._fields
    }


def _frozen(parts: Mapping[tuple[str, str], Any]) -> list[str]:
    return [".".join(key) for key, value in parts.items() if not _is_learnt(value)]


def _in_order(gradients: Mapping[str, Gradient], parts: Mapping[tuple[str, str], Any]) -> list[Any]:
    return [getattr(gradients.get(name), part, None) for name, part in parts]


def _scaled(gradient: Any, upstream: torch.Tensor) -> torch.Tensor | None:
    return None if gradient is None else torch.as_tensor(gradient, device=upstream.device) * upstream


def _is_learnt(value: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(value, torch.Tensor) and value.requires_grad
