"""The calls behind `Model.classify`, described once for both clients: they gather the features of triples.

A score that was trained against other answers to its query says little by itself. So a triple is also described by
how its score compares with those of the best answers, both as a tail and as a head.
"""

import asyncio
import functools
import importlib.util
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import numpy as np

from gausscore._extras import install_advice
from gausscore._inputs import as_triples
from gausscore._options import as_timeout
from gausscore.classification import Classification
from gausscore.errors import DeadlineExceeded, FailedPrecondition, InvalidArgument
from gausscore.v1.codec import Array

T = TypeVar("T")
_Calls = Generator[Any, Any, T]  # yields what a method of the model returns, and is sent the result of that call

_PLACES = np.array([1, 10, 100])  # of the answers that a triple's score is compared with
_BATCH = 1 << 12
_SETS = ("valid", "valid_false", "test", "test_false")


class Classifying:
    """One call of `classify`, with its four `sets` of triples."""

    def __init__(
        self, model: Any, sets: list[Any], on_progress: Callable[[int, int], object] | None, timeout: float | None
    ) -> None:
        if importlib.util.find_spec("sklearn") is None:
            raise FailedPrecondition(f"classify needs {install_advice('statistics', 'sklearn')}")
        self._model, self._on_progress, self._version = model, on_progress, ""
        self._deadline = None if (seconds := as_timeout(timeout)) is None else time.monotonic() + seconds
        self._sets = {name: _checked(triples, name) for name, triples in zip(_SETS, sets, strict=True)}
        if len({triples.dtype == object for triples in self._sets.values()}) > 1:
            raise InvalidArgument(f"{', '.join(_SETS)} must all have labels, or all have ids")

    def run(self) -> Classification:
        calls, result = self._calls(), None
        try:
            while True:
                result = calls.send(result)
        except StopIteration as stop:
            return self._finish(stop.value)

    async def run_async(self) -> Classification:
        calls = self._calls()
        resume: Callable[[], Any] = calls.__next__
        try:
            while True:
                pending = resume()
                try:
                    resume = functools.partial(calls.send, await pending)
                except InvalidArgument as error:
                    resume = functools.partial(calls.throw, error)
        except StopIteration as stop:
            return await asyncio.to_thread(self._finish, stop.value)

    def _calls(self) -> _Calls[list[Array]]:
        """The (n, 8) features of each set."""
        for name, triples in self._sets.items():  # so that an unknown key fails at once, with its place in its set
            try:
                yield from self._call("score", triples)
            except InvalidArgument as error:
                raise InvalidArgument(f"in {name}, {error}", name) from None
        features, done, total = [], 0, sum(map(len, self._sets.values()))
        for triples in self._sets.values():
            batches = []
            for start in range(0, len(triples), _BATCH):
                heads, relations, tails = triples[start : start + _BATCH].T
                as_tail = yield from self._features(tails, heads=heads, relations=relations)
                as_head = yield from self._features(heads, tails=tails, relations=relations)
                batches.append(np.hstack([as_tail, as_head]))
                if self._on_progress:
                    self._on_progress(done := done + len(heads), total)
            features.append(np.vstack(batches))
        return features

    def _features(self, targets: Array, **queries: Array) -> _Calls[Array]:
        """(n, 4). Known answers stay among the best, so nothing depends on which triples the model was told of."""
        scores = yield from self._call("score_candidates", **queries, candidates=targets[:, None])
        best = yield from self._call("top_k", **queries, k=int(_PLACES[-1]), exclude_known=False, labels=False)
        own, others = np.array(scores, np.float64), np.array(best.scores)
        return np.hstack([own, own - others.take(_PLACES - 1, axis=1, mode="clip")])

    def _call(self, method: str, *arguments: Any, **options: Any) -> _Calls[Any]:
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        if timeout is not None and timeout <= 0:
            raise DeadlineExceeded("classify did not finish within its timeout")
        result = yield getattr(self._model, method)(*arguments, **options, timeout=timeout)
        self._version = self._version or result.version
        if result.version != self._version:
            raise FailedPrecondition("the model changed during classify, and a fit holds for one version; try again")
        return result

    def _finish(self, features: list[Array]) -> Classification:
        from gausscore._calibration import Split, fit_and_test

        sets = list(self._sets.values())
        valid, test = (
            Split(np.vstack(pair), np.repeat([True, False], list(map(len, pair))), np.vstack(rows))
            for pair, rows in ((sets[:2], features[:2]), (sets[2:], features[2:]))
        )
        return fit_and_test(valid, test, self._version)


def _checked(given: Any, name: str) -> Array:
    triples = as_triples(given, name)
    if triples.ndim != 2 or triples.shape[1] != 3 or not len(triples):
        raise InvalidArgument(f"{name} has shape {triples.shape}; it must be (n, 3), with one triple or more", name)
    return triples
