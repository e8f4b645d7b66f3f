"""A handle on a trainer, whose tables and optimiser stay on the server."""

import contextlib
import dataclasses
import os
import uuid
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from gausscore._calls import Call, operation
from gausscore._inputs import as_labels, as_selection, as_triples
from gausscore._model import AsyncModel, Handle, Model, ModelHandle, handle_ref
from gausscore._options import as_replaces, model_ref
from gausscore._requests import pack_keys, put_keys
from gausscore.errors import Error, FailedPrecondition
from gausscore.training import TrainerInfo, TrainerSettings, TrainingResult
from gausscore.v1 import training_service_pb2 as pb
from gausscore.v1.codec import Buffer, Packer
from gausscore.v1.messages import read_metrics
from gausscore.v1.methods import METHODS
from gausscore.v1.training import read_settings, write_settings

T = TypeVar("T")
TrainerHandle = TypeVar("TrainerHandle", bound="_Trainer[Any]")


class _Trainer(Generic[Handle]):
    """The server keeps the trainer until it is closed, or until nothing refers to this handle or its client closes."""

    settings: TrainerSettings
    """All its settings, with those that the server chose."""

    def __init__(
        self, client: Any, triples: Any, labels: dict[str, Any], start: Any, chosen: dict[str, Any], timeout: Any
    ) -> None:
        self.name = f"trainer-{uuid.uuid4().hex}"  # which, unlike `random`, no seed makes alike in two jobs
        self._client, self._process, self._is_closed = client, os.getpid(), False
        request, packer = pb.CreateTrainerRequest(name=self.name, settings=write_settings(chosen)), Packer()
        if start is not None:
            request.start.CopyFrom(handle_ref(start, "start"))
        pack_keys(packer, request.triples, as_triples(triples, "triples"), "triples")
        for field, given in labels.items():
            if given is not None:
                put_keys(packer, getattr(request, field), as_labels(given, field), field)
        creation = Call(METHODS["CreateTrainer"], request, _read_info, packer, timeout, long=True, sticky=True)
        self._pending: tuple[Call[TrainerInfo], object] | None = creation, start  # a snapshot needs its handle kept

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @operation
    def info(self, *, timeout: float | None = None) -> Call[TrainerInfo]:
        """The trainer's sizes and settings, and how far it has come. It does not wait for an epoch in progress."""
        request = pb.GetTrainerRequest(trainer=self._checked_name())
        return Call(METHODS["GetTrainer"], request, _read_info, None, timeout, sticky=True)

    @operation
    def epoch(
        self, *, on_progress: Callable[[int, int], object] | None = None, timeout: float | None = None
    ) -> Call[TrainingResult]:
        """Train on all triples once. The server shuffles them and draws the negatives.

        `on_progress(done, total)` counts triples. After an interrupted epoch, the next call finishes that one.
        """
        request = pb.TrainEpochRequest(trainer=self._checked_name())
        return Call(METHODS["TrainEpoch"], request, _read_result, None, timeout, True, True, on_progress)

    @operation
    def step(
        self, batch: Any, *, tail_negatives: Any = None, head_negatives: Any = None, timeout: float | None = None
    ) -> Call[TrainingResult]:
        """Take one step on (n, 3) triples of the trainer's entities and relations.

        Negatives are (K,) keys that all triples share, or (n, K). If there are any, only the sides that have some
        are trained. Otherwise the server draws them for both sides, as in an epoch.
        """
        request, packer = pb.TrainBatchRequest(trainer=self._checked_name()), Packer()
        pack_keys(packer, request.batch, as_triples(batch, "batch"), "batch")
        for field, keys in (("tail_negatives", tail_negatives), ("head_negatives", head_negatives)):
            if keys is not None:
                pack_keys(packer, getattr(request, field), as_selection(keys, field), field)
        return Call(METHODS["TrainBatch"], request, _read_result, packer, timeout, long=True, sticky=True)

    @operation
    def snapshot(self, name: str | None = None, *, timeout: float | None = None) -> Call[Handle]:
        """The model as it is now, as a temporary model with its labels and known triples.

        It stays for as long as you refer to the handle, even after the trainer is closed. With a `name`, it replaces
        the temporary model of that name, and stays until the client closes or deletes it.
        """
        request = self._snapshot_request(f"snapshot-{uuid.uuid4().hex}" if name is None else name, None)
        request.temporary = True

        def read(response: pb.SnapshotTrainerResponse, _: Buffer) -> Any:
            handle = self._client._written(response.model)
            handle._hold = self._client._holds.hold(handle.name) if name is None else None
            return handle

        return Call(METHODS["SnapshotTrainer"], request, read, None, timeout, long=True, sticky=True)

    @operation
    def publish(
        self,
        name: str,
        snapshot: ModelHandle[Any] | None = None,
        *,
        replaces: str | None = None,
        timeout: float | None = None,
    ) -> Call[Handle]:
        """Serve the model as it is now, or an earlier `snapshot` of it, in place of any model of that name.

        With `replaces`, it fails unless that model is still at that version or, for "", does not exist.
        """

        def read(response: pb.SnapshotTrainerResponse, _: Buffer, _kept: object = snapshot) -> Any:
            return self._client._written(response.model)

        request = self._snapshot_request(name, snapshot, replaces)
        return Call(METHODS["SnapshotTrainer"], request, read, None, timeout, long=True, sticky=True)

    def _snapshot_request(self, name: str, earlier: Any, replaces: str | None = None) -> pb.SnapshotTrainerRequest:
        return pb.SnapshotTrainerRequest(
            trainer=self._checked_name(),
            name=model_ref(name).name,
            snapshot=None if earlier is None else handle_ref(earlier, "snapshot"),
            replaces=as_replaces(replaces),
            discard=self._client._holds.take_released(),
        )

    def _checked_name(self) -> str:
        if self._is_closed:
            raise FailedPrecondition("the trainer is closed")
        if self._pending:
            raise FailedPrecondition("the trainer has not been made; use `async with client.trainer(...)`, or await it")
        return self.name

    def _started(self, info: TrainerInfo) -> None:
        self._pending, self.settings, leases = None, info.settings, self._client._leases
        renewal = Call(METHODS["GetTrainer"], pb.GetTrainerRequest(trainer=self.name), _read_info)
        leases.keep(self.name, info.lease_seconds, renewal)
        weakref.finalize(self, leases.drop, self.name)

    def _deletion(self, timeout: float | None) -> Call[None] | None:
        """The call that ends the trainer, if there is to be one. Only the process that made it ends it."""
        was_closed, self._is_closed = self._is_closed, True
        if was_closed or self._process != os.getpid() or self._client.closed:
            return None
        self._client._leases.drop(self.name)
        request = pb.DeleteTrainerRequest(trainer=self.name, discard=self._client._holds.take_released())
        return Call(METHODS["DeleteTrainer"], request, lambda *_: None, None, timeout, sticky=True)


class Trainer(_Trainer[Model]):
    """A model in training, from `Client.trainer`. The server takes its calls one at a time."""

    def _send(self, call: Call[T]) -> T:
        return self._client._send(call)  # type: ignore[no-any-return]

    def _open(self) -> "Trainer":
        assert self._pending
        self._started(self._send(self._pending[0]))
        return self

    def close(self, *, timeout: float | None = None) -> None:
        """Free the trainer's memory. If the server cannot be told, its lease runs out."""
        if call := self._deletion(timeout):
            with contextlib.suppress(Error):
                self._send(call)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncTrainer(_Trainer[AsyncModel]):
    """`Trainer` for asyncio. The server makes it when the handle is awaited, or entered by `async with`."""

    async def _send(self, call: Call[T]) -> T:
        return await self._client._send(call)  # type: ignore[no-any-return]

    def _open(self) -> "AsyncTrainer":
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Free the trainer's memory. If the server cannot be told, its lease runs out."""
        if call := self._deletion(timeout):
            with contextlib.suppress(Error):
                await self._send(call)

    def __await__(self) -> Generator[Any, None, "AsyncTrainer"]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> "AsyncTrainer":
        if self._pending:
            self._started(await self._send(self._pending[0]))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _read_info(response: Any, _: Buffer) -> TrainerInfo:
    values = {field.name: getattr(response.trainer, field.name) for field in dataclasses.fields(TrainerInfo)}
    return TrainerInfo(**{**values, "settings": TrainerSettings(**read_settings(response.trainer.settings))})


def _read_result(response: Any, _: Buffer) -> TrainingResult:
    result = response.result
    return TrainingResult(result.loss, read_metrics(result.metrics), result.steps, result.epochs, result.learning_rate)
