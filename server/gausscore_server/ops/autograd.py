"""The plain formula in torch, on the server's device. Importing this takes seconds, and it changes no torch setting."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from gausscore_server.ops.comparing import Plain, formula
from gausscore_server.ops.gaussians import Array, Gaussians
from gausscore_server.ops.gradients import Differentiator
from gausscore_server.ops.similarities import SIMILARITIES, Scoring


@cache
def on(name: str) -> tuple[Plain, Differentiator]:
    """Scores and gradients on a back end's device, each run once, as torch loads more on first use."""
    device = torch.device(name if name != "cpu" and torch.cuda.is_available() else "cpu")  # the latter if interpreted

    def load(operands: Sequence[Gaussians], gradient: bool) -> list[Gaussians]:
        return [
            Gaussians(*(torch.tensor(part, device=device, requires_grad=gradient) for part in each))
            for each in operands
        ]

    def score(scoring: Scoring, operands: Sequence[Gaussians]) -> Array:
        with _computing():
            scores: Array = formula(torch, scoring, load(operands, False)).numpy(force=True)
            return scores

    def differentiate(scoring: Scoring, operands: Sequence[Gaussians], weights: Array) -> list[Gaussians]:
        with _computing():
            leaves = load(operands, True)
            (formula(torch, scoring, leaves) * torch.tensor(weights, device=device)).sum().backward()
            return [Gaussians(*(part.grad.numpy(force=True) for part in leaf)) for leaf in leaves]

    ones = np.ones((2, 2))
    for similarity in SIMILARITIES:
        differentiate(Scoring(similarity), [Gaussians(ones, ones)] * 2, ones[0])
    # Up to 2¹⁵ numbers torch keeps most operations on one thread; its others would spin against the event loop.
    terms = 1 << (15 if device.type == "cpu" else 22)
    return Plain(score, terms), Differentiator(differentiate, lambda dimension, _: terms // dimension)


@contextmanager
def _computing() -> Iterator[None]:
    # Autograd has one thread for each GPU. In an embedded server the caller's own backward pass may hold it,
    # waiting for this very call. The switch is local to the calling thread.
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None
