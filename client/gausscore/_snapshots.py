"""A training job's weights, kept on a server as a temporary model, and uploaded again if the server loses it."""

import contextlib
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gausscore._client import Client, as_blocking
from gausscore._model import Model
from gausscore.errors import Cancelled, Error, FailedPrecondition, NotFound, Unavailable
from gausscore.gaussian import Gaussian

T = TypeVar("T")
LOST = (NotFound, Unavailable, Cancelled)
"""How calls fail around a server's restart."""
_LABELS_AND_KNOWN = ("entity_labels", "relation_labels", "known")
_PAUSE_SECONDS = 0.2


class RemoteSnapshot:
    """One model, under a name that no other job has, for use by one thread. It does not copy its arguments.

    It remembers the last whole upload and the updates since, to send again after a restart. Once the updates are larger
    than the upload, it reads the model back in place of both, so that only the server ever merges rows.
    """

    def __init__(self, client: Client, patience: float) -> None:
        self.client, self.patience = as_blocking(client), patience
        self.name = f"training-{uuid.uuid4().hex}"  # unlike `random`, it differs in jobs with the same seed
        self._contents: dict[str, Any] = {}  # the arguments of `put_model`
        self._updates: list[dict[str, Any]] = []
        self._updated_bytes = 0
        self._served: Model | None = None
        self._current = False  # whether the server took all that it was given
        client._transport.affinity.models.add(self.name)  # for handles that are copied before the first upload
        weakref.finalize(self, client._leases.drop, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSnapshot, (self.client, self.patience)

    def put(self, **given: Any) -> Model:
        """Replace the tables. The other arguments of `put_model` keep their values unless they are given."""
        self._current = False
        if any(update["add"] or update["known"] is not None for update in self._updates):
            self._read_back()
        contents = {**self._contents, **given}

        def upload() -> Model:
            like = self._served if self._served and _same_labels_and_known(contents, self._contents) else None
            omitted = dict.fromkeys(_LABELS_AND_KNOWN) if like else {}
            return self.client.put_model(self.name, **{**contents, **omitted}, like=like, temporary=True)

        self._served = self._with_patience(upload)
        self._contents, self._updates, self._updated_bytes, self._current = contents, [], 0, True
        return self._served

    def update(self, **change: Any) -> Model:
        """Apply all the arguments of `Model.update`."""
        if not self._current:
            raise FailedPrecondition(
                "there is no snapshot to change rows of, as none was submitted or the last one failed;"
                " submit the whole tables first"
            )
        self._current = False
        self._served = updated = self.use(lambda model: model.update(**change))
        self._updates.append(change)
        self._updated_bytes += _bytes(change)
        self._current = True
        if self._updated_bytes > _bytes(self._contents):
            self._read_back()
        return updated

    def use(self, work: Callable[[Model], T]) -> T:
        """Call `work` on the model's newest version, and again after a restart."""
        if not self._contents:
            raise FailedPrecondition("the server has taken no snapshot yet; submit the whole tables first")
        return self._with_patience(lambda: work(self._served or self._restore()))

    def close(self) -> None:
        """Delete the model. If the server cannot be told, the lease runs out."""
        self.client._leases.drop(self.name)
        if self._served:
            with contextlib.suppress(Error):
                self.client.delete_model(self.name)
        self._contents, self._updates, self._served, self._current = {}, [], None, False

    def _restore(self) -> Model:
        model = self.client.put_model(self.name, **self._contents, temporary=True)
        for update in self._updates:
            model = model.update(**update)
        self._served = model
        return model

    def _read_back(self) -> None:
        self._contents, self._updates, self._updated_bytes = vars(self.use(lambda model: model.read())), [], 0

    def _with_patience(self, attempt: Callable[[], T]) -> T:
        """Try again while the server is away. If it never had the model, the address is probably wrong, so fail."""
        lost = None
        while True:
            try:
                return attempt()
            except LOST:
                self._served, now = None, time.monotonic()
                lost = lost or now
                if self.client.closed or not self._contents or now - lost > self.patience:
                    raise
            time.sleep(_PAUSE_SECONDS)


def _same_labels_and_known(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether a new upload can take its labels and known triples from the old one."""
    return (
        all(_rows(new.get(table)) == _rows(old.get(table)) for table in ("entities", "relations"))
        and new["inverse_relations"] == old["inverse_relations"]
        and all(_same_keys(new.get(field), old.get(field)) for field in _LABELS_AND_KNOWN)
    )


def _rows(table: Gaussian | None) -> Any:
    return table and table.mean.shape[:1]


def _same_keys(new: Any, old: Any) -> bool:
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(map(_same_keys, new, old))
    return new is old or (not isinstance(new, tuple) and not isinstance(old, tuple) and np.array_equal(new, old))


def _bytes(value: Any) -> int:
    """The size of the arrays within some arguments."""
    if isinstance(value, Gaussian):
        value = value.mean, value.spread
    if isinstance(value, dict | tuple):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 0)
