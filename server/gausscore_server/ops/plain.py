"""Scores and gradients by the formulas as they are written: in NumPy on a CPU, and in torch on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gausscore_server.kernels import arithmetic
from gausscore_server.ops.gaussians import Array, Gaussians, sum_to
from gausscore_server.ops.similarities import SIMILARITIES, Scoring, difference
from gausscore_server.ops.steps import Steps


@dataclass(frozen=True)
class Plain:
    """An array library, the functions that move an array to its device and back, and its terms in a slice."""

    xp: Any
    upload: Callable[[Array], Any]
    download: Callable[[Any], Array]
    slice_terms: int
    out_of_memory: type[Exception] = MemoryError

    def score(self, scoring: Scoring, operands: Sequence[Gaussians]) -> Array:
        return self._run(lambda: [scoring.plain(self.xp, *self._pair(operands))])[0]

    def differentiate(self, kind: int, operands: Sequence[Gaussians], weights: Array) -> list[Sequence[Array]]:
        """The gradients of the weighted sum of the divergences, by each operand's means and variances."""
        names = {"sqrt": self.xp.sqrt, "fma": lambda a, b, c: a * b + c}
        derivatives = arithmetic.bind(lambda function: function, names).derivatives

        def gradients() -> list[Any]:
            (query, item), weight = self._pair(operands), self.upload(weights)[..., None]
            found = derivatives(kind, query.mean - item.mean, query.variance, item.variance)
            by_x, by_query, by_item = (weight * each for each in found)
            # x grows with the mean of the query or the head, and falls with those of the other operands.
            roles = zip(operands, (2, -2, -2), (by_query, by_item, by_query), strict=False)
            return [
                gradient
                for (mean, _), sign, by_variance in roles
                for gradient in (sign * sum_to(by_x, mean.shape), sum_to(by_variance, mean.shape))
            ]

        found = self._run(gradients)
        return list(zip(found[::2], found[1::2], strict=True))

    def cells_a_slice(self, dimension: int, _: float) -> int:
        return self.slice_terms // 2 // dimension

    def _pair(self, operands: Sequence[Gaussians]) -> tuple[Gaussians, Gaussians]:
        first, item, *tail = (Gaussians(*map(self.upload, each)) for each in operands)
        return difference(first, *tail) if tail else first, item

    def _run(self, work: Callable[[], list[Any]]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return [self.download(each) for each in work()]
        except self.out_of_memory as error:
            raise MemoryError(str(error)) from None


NUMPY = Plain(np, np.asarray, np.asarray, 1 << 17)


def on_gpu(name: str) -> Steps[Plain]:
    """Torch on a back end's device. Each formula is run once, because CUDA loads a kernel on its first use."""
    import torch

    device = torch.device(name if torch.cuda.is_available() else "cpu")  # the latter in Triton's interpreter
    plain = Plain(
        torch,
        lambda values: torch.tensor(values, device=device),
        lambda tensor: tensor.numpy(force=True),
        1 << (15 if device.type == "cpu" else 22),
        torch.OutOfMemoryError,
    )
    for ones in np.ones((2, 2), np.float32), np.ones((2, 2)):
        for similarity in SIMILARITIES:
            yield
            operands = [Gaussians(ones, ones), Gaussians(ones[:1], ones[:1])]
            plain.score(Scoring(similarity), operands)
            plain.differentiate(arithmetic.KINDS.index(similarity), operands, ones[0])
    return plain
