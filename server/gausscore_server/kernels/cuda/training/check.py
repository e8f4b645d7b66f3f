"""A check of a GPU's training kernels against the CPU's, since a wrong kernel would silently train a poor model."""

import itertools
from collections.abc import Callable, Generator
from typing import TypeVar

import numpy as np

from gausscore.errors import FailedPrecondition
from gausscore_server.kernels.arithmetic import KINDS, KL, LIKELIHOOD
from gausscore_server.kernels.cpu.training.parameters import CpuParameters
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.trainable import NO_ID, Batch, Ids, Objective, Optimiser, Parameters, Rates, Totals

Result = TypeVar("Result")

_ROWS = {"entities": 200, "relations": 3}
_DIMENSION, _QUERIES, _SHARING, _OWN = 70, 310, 290, 3  # none is a whole number of tiles
# With an epsilon this large, a step's size depends on its gradient's size, and not only on its sign.
_OPTIMISER = Optimiser(Rates(0.1, 0.2, 0.01), Rates(0.05, 0.03, 0.0), 0.8, 0.9, 1.0, 0.1, 2.0)
_RANKS = [Totals._fields.index(name) for name in ("reciprocal_rank", "hits_1", "hits_3", "hits_10")]

CASES = [(kind, *case) for kind, case in itertools.product((KL, LIKELIHOOD), ((False, 16, 1500), (True, 1, 40)))]
"""The similarity, whether the loss is BPR, the group size, and the shared negatives. Together they run every binary."""


def check_step(make: Callable[[int, int, int], Parameters], name: str, case: tuple[int, bool, int, int]) -> None:
    """Raise unless a small step on the device `name`, whose `Backend.parameters` is `make`, agrees with the CPU's."""
    (totals, rows), (expected_totals, expected_rows) = _step(make, *case), _step(CpuParameters, *case)
    slack = np.full(len(totals), 1e-3)
    slack[_RANKS] = 1  # rounding may reorder a near tie
    if not (np.allclose(totals, expected_totals, 1e-3, slack) and np.allclose(rows, expected_rows, 0, 1e-3)):
        raise FailedPrecondition(
            f"a trial step with the similarity {KINDS[case[0]]} gave different results on {name} and on the CPU, so "
            "training on this GPU cannot be trusted; train on a server with --device cpu, and please report the "
            "GPU's model and the versions of its driver, torch and Triton"
        )


def _step(
    make: Callable[[int, int, int], Parameters], kind: int, bpr: bool, group: int, shared: int
) -> tuple[Totals, Floats]:
    """The totals of a step on made-up rows, and all the rows after it."""
    random, (entities, relations) = np.random.default_rng(0), _ROWS.values()

    def ids(low: int, high: int, *shape: int) -> Ids:
        return random.integers(low, high, shape, np.int32)

    parameters = make(entities, relations, _DIMENSION)
    for table, count in _ROWS.items():
        mean, variance = random.random((2, count, _DIMENSION), np.float32)
        parameters.write(table, 0, mean, variance + 0.5)
    batch = Batch(
        anchors=ids(0, entities, _QUERIES),
        relations=ids(0, relations, _QUERIES),
        signs=(2 * ids(0, 2, _QUERIES) - 1).astype(np.float32),
        listed=np.hstack([ids(0, entities, _QUERIES, 1), ids(NO_ID, entities, _QUERIES, _OWN)]),
        shared=ids(NO_ID, entities, -(-_QUERIES // _SHARING), shared),
        sharing=_SHARING,
    )
    objective = Objective(kind, -0.5, 1.0, group, bpr, 1.0 if bpr else 2.0, negligible=0.0, pull=0.1)
    totals = _finish(parameters.differentiate(batch, objective))
    _finish(parameters.update(_OPTIMISER))
    return totals, np.concatenate([parameters.read(table, range(count)) for table, count in _ROWS.items()], axis=1)


def _finish(steps: Generator[None, None, Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
