"""A batch of Gaussians as callers hold it."""

from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument


class Gaussian:
    """Gaussians with diagonal covariance: means of shape (..., d), and their spread, given in exactly one form.

    Each may be a NumPy array, a torch tensor on any device, or a list. The spread broadcasts against
    the means, and one value a row makes spherical Gaussians. Nothing is copied or converted here.
    """

    __slots__ = ("mean", "spread", "spread_name")

    def __init__(self, mean: Any, variance: Any = None, *, log_variance: Any = None, std: Any = None) -> None:
        forms = {"variance": variance, "log_variance": log_variance, "std": std}
        given = [name for name, value in forms.items() if value is not None]
        if len(given) != 1:
            raise InvalidArgument(
                f"a Gaussian needs exactly one of variance, log_variance and std; it got {len(given)}"
            )
        self.mean = mean
        self.spread_name = given[0]
        self.spread: Any = forms[given[0]]

    @property
    def variance(self) -> Any:
        """The spread as variances, whichever form it came in."""
        if self.spread_name == "variance":
            return self.spread
        is_torch = hasattr(self.spread, "exp")
        if self.spread_name == "std":
            return self.spread.square() if is_torch else np.square(self.spread)
        return self.spread.exp() if is_torch else np.exp(self.spread)

    def __repr__(self) -> str:
        return f"Gaussian(mean={self.mean!r}, {self.spread_name}={self.spread!r})"
