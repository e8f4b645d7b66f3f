"""Kernels over the rows of a matrix of scores, in float32 or float64, with the rows shared among the cores."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.jit import kernel, reads, writes
from gausscore_server.kernels.scan import Pace

Array: TypeAlias = NDArray[Any]
_THREAD_CELLS = 1 << 18  # the least work that repays waking a thread
_RUN_CELLS = 1 << 15  # what a thread claims at a time


def row_kernel(arguments: Callable[[Any], tuple[Any, ...]]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile `function(counter, run, scores, marks, columns, *arguments(real))`. Callers leave out the first two.

    A row's positives are its `marks` of 1, or its entry in `columns`, or column 0 if both are empty.
    """

    def compile_both(function: Callable[..., None]) -> Callable[..., None]:
        first, labels = (writes(numba.int64), numba.int64), (reads(numba.uint8, 2), reads(numba.int64))
        kernels = {
            np.dtype(real.name): kernel(*first, reads(real, 2), *labels, *arguments(real))(function)
            for real in (numba.float32, numba.float64)
        }

        def run_on_all_cores(scores: Array, *rest: Any, pace: Pace) -> None:
            counter, run = np.zeros(1, np.int64), max(1, _RUN_CELLS // scores.shape[1])
            threads = max(1, min(cores.count(), scores.size // _THREAD_CELLS))
            cores.share(lambda _: kernels[scores.dtype](counter, run, scores, *rest), threads, pace)

        return run_on_all_cores

    return compile_both
