"""A call described without I/O, and how one description becomes a blocking method and an awaitable one."""

import functools
import types
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from gausscore.v1 import frames, messages, query_service_pb2
from gausscore.v1.codec import Assembly, Buffer, Packer
from gausscore.v1.methods import METHODS, Method

T = TypeVar("T")
P = ParamSpec("P")

STREAM = METHODS["Stream"]
# A stream of one message looks the same on the wire as a unary call, for which gRPC starts no threads.
_AS_UNARY = {METHODS[name]: replace(METHODS[name], streams_in=False) for name in ("UpdateModel", "TrainBatch")}


@dataclass(slots=True)
class Call(Generic[T]):
    """A request, and how to `read` its response and that response's payload into a result."""

    method: Method
    request: Any
    read: Callable[[Any, Buffer], T]
    packer: Packer | None = None
    timeout: float | None = None
    long: bool = False
    """It may take long or have a large response, so it has no default deadline, and its response is streamed."""
    sticky: bool = False
    """It goes to the one server that takes this client's writes, and not to just any replica."""
    on_progress: Callable[[int, int], object] | None = None

    def is_large(self) -> bool:
        return self.long or bool(self.packer and self.packer.size)

    def requests(self) -> Iterator[Any]:
        """The messages of a streamed request; its chunks are already serialised."""
        if self.packer and self.packer.size:
            self.request.payload.size = self.packer.size
        yield self.request
        yield from self.packer.chunks() if self.packer else ()

    def as_sent(self) -> "Call[T]":
        """This call as it travels alone. A large query needs the `Stream` method, which can carry chunks."""
        if self.method in _AS_UNARY and not (self.packer and self.packer.size):
            return replace(self, method=_AS_UNARY[self.method])
        return self.on_stream() if self.method.stream_field and self.is_large() else self

    def on_stream(self, number: int = 0, timeout: float | None = None) -> "Call[T]":
        """This unary call as one on the `Stream` method."""
        field = str(self.method.stream_field)
        request = query_service_pb2.StreamRequest(id=number, timeout_seconds=timeout or 0, **{field: self.request})

        def read(response: query_service_pb2.StreamResponse, buffer: Buffer) -> T:
            if response.HasField("failure"):
                raise messages.read_failure(response.failure)
            return self.read(getattr(response, field), buffer)

        return Call(STREAM, request, read, self.packer, self.timeout, self.long, self.sticky)


class Inbox:
    """Joins the messages of a response stream into responses with their payloads."""

    def __init__(self, on_progress: Callable[[int, int], object] | None = None) -> None:
        self._on_progress = on_progress
        self._response: Any = None
        self._assembly: Assembly | None = None
        self.latest: tuple[Any, Buffer] | None = None
        """The response that the latest message completed, if it did."""

    def add(self, message: Any) -> tuple[Any, Buffer] | None:
        self.latest = self._complete(message)
        return self.latest

    def _complete(self, message: Any) -> tuple[Any, Buffer] | None:
        if self._assembly:
            self._assembly.add(message if isinstance(message, memoryview) else message.payload.chunk)
            if self._assembly.missing:
                return None
            buffer, self._assembly = self._assembly.buffer, None
            return self._response, buffer
        if message.payload.size:
            self._response, self._assembly = message, Assembly(message.payload.size)
        elif not (hasattr(message, "progress") and message.HasField("progress")):
            return message, None
        elif self._on_progress:
            self._on_progress(message.progress.done, message.progress.total)
        return None


def serialise(message: Any) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()


def stub(channel: Any, method: Method) -> Any:
    """The callable for a method on a blocking or an asyncio channel."""
    kind, response = method.cardinality, method.response_class

    def parse(data: bytes) -> Any:
        return frames.unwrap(data) or response.FromString(data)

    return getattr(channel, kind)(method.path, serialise, parse if method.streams_out else response.FromString)


class Blocking(Protocol):
    """The owner of operations that block."""

    def _send(self, call: Call[T]) -> T: ...


class Awaiting(Protocol):
    """The owner of operations that are awaited."""

    async def _send(self, call: Call[T]) -> T: ...


class operation(Generic[P, T]):
    """Turns a method that describes a `Call` into one that sends it, by its owner's `_send`."""

    def __init__(self, describe: Callable[Concatenate[Any, P], Call[T]]) -> None:
        self.describe = describe

        @functools.wraps(describe)
        def method(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return owner._send(describe(owner, *args, **kwargs))

        self._method = method

    @overload
    def __get__(self, owner: Awaiting, kind: type | None = None) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, owner: Blocking, kind: type | None = None) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: object, kind: type | None = None) -> Callable[..., Any]: ...
    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self._method if owner is None else types.MethodType(self._method, owner)
