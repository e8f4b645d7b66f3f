"""A batch of Gaussians, in whichever kind of array the caller has."""

from typing import Any

import numpy as np

from gausscore._dataframes import aligned, library_of, to_numpy
from gausscore.errors import InvalidArgument


class Gaussian:
    """Gaussians with diagonal covariance: means of shape (..., d), and their spread, given in exactly one form.

    Each may be a NumPy array, a torch tensor on any device, a list, or a data frame or column from pandas, Polars or
    Arrow. The spread broadcasts against the means, and one value a row makes spherical Gaussians. Nothing is copied
    or converted here, except that a pandas spread is put in the order of the means' index.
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
        self.spread: Any = aligned(forms[given[0]], mean)

    @property
    def variance(self) -> Any:
        """The spread as variances, whichever form it came in."""
        if self.spread_name == "variance":
            return self.spread
        spread = self.spread
        if library_of(spread) and (spread := to_numpy(spread, self.spread_name)).dtype == object:
            spread = np.array(spread.tolist())  # a column of vectors
        is_torch = hasattr(spread, "exp")
        if self.spread_name == "std":
            return spread.square() if is_torch else np.square(spread)
        return spread.exp() if is_torch else np.exp(spread)

    def __repr__(self) -> str:
        return f"Gaussian(mean={self.mean!r}, {self.spread_name}={self.spread!r})"
