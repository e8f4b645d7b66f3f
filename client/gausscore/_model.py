"""A handle on a resident model: its queries, and the calls that read and change it."""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from gausscore._calls import Call, operation
from gausscore._classifying import Classifying
from gausscore._evaluations import ModelEvaluations
from gausscore._inputs import as_known_by_kind, as_rows
from gausscore._options import as_replaces, model_ref
from gausscore._replies import read_contents, read_gaussian, read_info
from gausscore._requests import put_gaussian, put_keys
from gausscore._streams import AsyncStream, BlockingStream
from gausscore._tags import as_key_list, put_tags, put_untag
from gausscore.classification import Classification
from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.results import ModelContents, ModelInfo
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1.codec import Buffer, Packer
from gausscore.v1.methods import METHODS

T = TypeVar("T")
Handle = TypeVar("Handle", bound="ModelHandle[Any]")


class ModelHandle(ModelEvaluations, Generic[Handle]):
    """A model's name and, if the handle is pinned, its version. Only a handle from a change knows its `storage`."""

    def __init__(self, transport: Any, name: str, version: str | None, storage: str | None = None) -> None:
        self.name, self.version, self.storage = name, version, storage
        self._transport = transport
        self._ref = model_ref(name, version)
        self._hold: object = None  # a trainer's snapshot stays for as long as some handle has its `Hold`

    @property
    def _sticky(self) -> bool:
        """Whether the client has changed this model, through any handle, and so must read it where it wrote it."""
        return self.name in self._transport.affinity.models

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, version={self.version!r})"

    @operation
    def info(self, *, timeout: float | None = None) -> Call[ModelInfo]:
        """The model's version, settings and sizes."""

        def read(response: pb.GetModelResponse, _: Buffer) -> ModelInfo:
            return read_info(response.model)

        return Call(METHODS["GetModel"], pb.GetModelRequest(model=self._ref), read, None, timeout, sticky=self._sticky)

    @operation
    def embeddings(
        self, *, entities: Any = None, relations: Any = None, timeout: float | None = None
    ) -> Call[Gaussian]:
        """The Gaussians of some entities, or of some relations. A relation that has an inverse is followed by it."""
        if (entities is None) == (relations is None):
            raise InvalidArgument("embeddings takes either entities or relations; `read` gives the whole model")
        request, packer = pb.GetEmbeddingsRequest(model=self._ref), Packer()
        name, keys = ("entities", entities) if relations is None else ("relations", relations)
        put_keys(packer, getattr(request, name), keys, name)

        def read(response: pb.GetEmbeddingsResponse, buffer: Buffer) -> Gaussian:
            return read_gaussian(response.gaussians, buffer)

        return Call(METHODS["GetEmbeddings"], request, read, packer, timeout, sticky=self._sticky)

    @operation
    def read(self, *, timeout: float | None = None) -> Call[ModelContents]:
        """The whole model, in float32, as it is served."""

        def read(response: pb.ReadModelResponse, buffer: Buffer) -> ModelContents:
            return read_contents(response.contents, buffer)

        request = pb.ReadModelRequest(model=self._ref)
        return Call(METHODS["ReadModel"], request, read, None, timeout, long=True, sticky=self._sticky)

    @operation
    def update(
        self,
        *,
        entities: tuple[Any, Gaussian] | None = None,
        relations: tuple[Any, Gaussian] | None = None,
        known: Any = None,
        add: bool = False,
        remove: Any = None,
        tag: Any = None,
        untag: Any = None,
        replaces: str | None = None,
        timeout: float | None = None,
    ) -> Call[Handle]:
        """Make one change, whole or not at all, and return a handle on the new version.

        Rows are given as (keys, Gaussian). With `add`, new labels make new rows; in a table without labels, so do ids
        that carry on from its end. `known` adds triples. `remove` takes out entities with their known triples; adding
        one again gives it its old id. `tag` and `untag` map names of tags to keys, and None in `untag` deletes a tag.
        The update fails unless the model is still at the version `replaces`, which is by default a pinned handle's own.
        """
        ref = model_ref(self.name, as_replaces(replaces, may_be_absent=False) or self.version)
        request, packer = pb.UpdateModelRequest(model=ref, add=bool(add)), Packer()
        for name, rows in (("entities", entities), ("relations", relations)):
            if rows is not None:
                keys, gaussian = as_rows(rows, name)
                put_keys(packer, getattr(request, name).keys, keys, name)
                put_gaussian(packer, getattr(request, name).gaussians, gaussian, name)
        if known is not None:
            put_known(packer, request.known, request.more_known, known)
        if remove is not None:
            put_keys(packer, request.remove, as_key_list(remove, "remove"), "remove")
        if tag is not None:
            put_tags(packer, request.tag, tag, "tag")
        if untag is not None:
            put_untag(packer, request, untag)

        def read(response: pb.UpdateModelResponse, _: Buffer) -> Any:
            info = read_info(response.model)
            self._transport.affinity.models.add(info.name)
            handle = type(self)(self._transport, info.name, info.version, info.storage)
            handle._hold = self._hold
            return handle

        return Call(METHODS["UpdateModel"], request, read, packer, timeout, long=True, sticky=True)

    @contextlib.contextmanager
    def _on_stream(self, stream: BlockingStream | AsyncStream) -> Iterator[Any]:
        handle: Any = copy.copy(self)
        handle._send = stream.send
        try:
            yield handle
        finally:
            del handle._send
            stream.close()


class Model(ModelHandle["Model"]):
    """A resident model, from `Client.model` or `Client.put_model`. Any number of threads may share it."""

    def _send(self, call: Call[T]) -> T:
        return self._transport.send(call)  # type: ignore[no-any-return]

    def classify(
        self,
        valid: Any,
        valid_false: Any,
        test: Any,
        test_false: Any,
        *,
        on_progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> Classification:
        """Fit thresholds and a calibration on true and false validation triples, and classify the test triples.

        Each argument is (n, 3) keys. `on_progress(done, total)` counts triples. This needs the `statistics` extra.
        """
        return Classifying(self, [valid, valid_false, test, test_false], on_progress, timeout).run()

    def stream(self) -> contextlib.AbstractContextManager["Model"]:
        """This model, with its queries sharing one gRPC stream, at about half the cost a call."""
        return self._on_stream(BlockingStream(self._transport))


class AsyncModel(ModelHandle["AsyncModel"]):
    """`Model` for asyncio. Awaiting the handle itself checks that the server holds the model."""

    async def _send(self, call: Call[T]) -> T:
        return await self._transport.send(call)  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, "AsyncModel"]:
        yield from self.info().__await__()
        return self

    async def classify(
        self,
        valid: Any,
        valid_false: Any,
        test: Any,
        test_false: Any,
        *,
        on_progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> Classification:
        """`Model.classify`. The fit runs on a thread, so the event loop stays free."""
        return await Classifying(self, [valid, valid_false, test, test_false], on_progress, timeout).run_async()

    @contextlib.asynccontextmanager
    async def stream(self) -> AsyncIterator["AsyncModel"]:
        """This model, with its queries sharing one gRPC stream, at about half the cost a call."""
        with self._on_stream(AsyncStream(self._transport)) as handle:
            yield handle


def handle_ref(handle: Any, field: str) -> pb.ModelRef:
    """The model that an argument names."""
    if not isinstance(handle, ModelHandle):
        raise InvalidArgument(f"{field} must be a handle from client.model, not {type(handle).__name__}", field)
    return model_ref(handle.name, handle.version)


def put_known(packer: Packer, first: Any, more: Any, known: Any) -> None:
    """Fill a request's known triples. A tensor holds ids or labels, so triples of both kinds need one of `more`."""
    parts = as_known_by_kind(known) or [np.empty((0, 3), np.int64)]
    for number, part in enumerate(parts):
        put_keys(packer, more.add() if number else first, part, "known")
