"""Sending a `Call` from a thread that waits for it. `_channels.py` and `_retries.py` make every decision."""

import contextlib
import itertools
import os
import threading
import time
from typing import Any, TypeVar

import grpc

from gausscore._calls import Call, Inbox, serialise
from gausscore._channels import Channel, Channels
from gausscore._forks import PING, gate, starting_grpc
from gausscore._retries import Failure, Retries, whole
from gausscore.errors import Cancelled

T = TypeVar("T")
CLOSING_SECONDS = 0.1
OVERDUE_SECONDS = 0.05  # after its deadline, a call that gRPC has not ended is cancelled


class BlockingTransport(Channels):
    @property
    def blocking(self) -> "BlockingTransport":
        return self

    def _owner(self) -> object:
        return os.getpid()

    def _open(self, sticky: bool, shuffle: bool) -> Any:
        with starting_grpc():
            return self.connection.open(grpc, sticky, shuffle)

    def send(self, call: Call[T], retries: Retries | None = None) -> T:
        retries, call = retries or Retries(call, self.connection), call.as_sent()
        while True:
            channel, wanted = self.route(call.sticky)
            try:
                if channel.needs_check(call):
                    self._check_health(self._ping(channel, retries.remaining()))
                arguments = self.connection.arguments(call.method, retries.remaining(), wanted)
                response, trailers = self._attempt(channel, call, arguments)
            except (grpc.RpcError, Failure) as error:
                time.sleep(self._failed(channel, wanted, retries, error))
            except (KeyboardInterrupt, SystemExit):
                self._retire(channel)
                raise
            else:
                self._succeeded(channel, wanted, trailers)
                return call.read(*response)

    def _retire(self, channel: Channel) -> None:
        """Stop using a channel on which a signal interrupted a call.

        grpcio may have counted that call without starting the thread that waits for it. Later calls would then hang,
        and so would closing the channel, which therefore happens on a thread that nobody waits for.
        """

        def close_when_idle() -> None:
            while channel.unanswered and not self.closed:  # other threads' calls
                time.sleep(CLOSING_SECONDS)
            channel.grpc.close()

        with self._lock():
            self._opened.discard(channel)
            if self._current.get((channel.owner, channel.sticky)) is channel:
                del self._current[channel.owner, channel.sticky]
        threading.Thread(target=close_when_idle, name="gausscore-close", daemon=True).start()

    def start(self, channel: Channel, stub: Any, request: Any, arguments: dict[str, Any]) -> Any:
        """Begin a call that this thread will wait for outside gRPC."""
        with gate:  # so that no fork comes between the two
            reply = self._invoke(getattr(stub, "future", stub), request, arguments)
            gate.follow(reply, channel.grpc)
        return reply

    def _invoke(self, stub: Any, request: Any, arguments: dict[str, Any]) -> Any:
        try:
            return stub(request, **arguments)
        except ValueError:
            self.check_open()  # another thread may have closed the channel
            raise

    def _ping(self, channel: Channel, timeout: float | None) -> Any:
        try:
            return self._ask(channel, channel.grpc.unary_unary(PING), b"", {"timeout": timeout})[0]
        except grpc.RpcError as error:
            return error

    def _attempt(self, channel: Channel, call: Call[T], arguments: dict[str, Any]) -> tuple[Any, Any]:
        """A call's response with its payload, and its trailers if it is a change."""
        method, stub, messages = call.method, channel.stub(call.method), call.requests()
        first, key = serialise(next(messages)), object()
        request = itertools.chain([first], messages) if method.streams_in else first
        channel.unanswered[key] = len(first) + (call.packer.size if call.packer else 0)
        try:
            if method.streams_out:
                response, reply = self._listen(channel, stub, request, arguments, Inbox(call.on_progress))
            else:
                message, reply = self._ask(channel, stub, request, arguments)
                response = whole(message), None
            return response, reply.trailing_metadata() if method.needs_admin else None
        finally:
            del channel.unanswered[key]

    def _ask(self, channel: Channel, stub: Any, request: Any, arguments: dict[str, Any]) -> tuple[Any, Any]:
        """The one message that answers a request, and gRPC's record of the call."""
        if isinstance(request, bytes) and not channel.may_be_full():
            with gate:  # waiting inside gRPC saves a thread, which is much of a small call's cost
                return self._invoke(stub.with_call, request, arguments)  # type: ignore[no-any-return]
        reply, timeout = self.start(channel, stub, request, arguments), arguments["timeout"]
        try:
            return reply.result(timeout and timeout + OVERDUE_SECONDS), reply
        except (grpc.FutureTimeoutError, grpc.FutureCancelledError):
            raise Failure(Cancelled("the call was cancelled")) from None
        finally:
            reply.cancel()  # after an interrupt, the server can stop working

    def _listen(
        self, channel: Channel, stub: Any, request: Any, arguments: dict[str, Any], inbox: Inbox
    ) -> tuple[Any, Any]:
        """The response that a stream of messages makes up, and gRPC's record of the call."""
        reply, timer = self.start(channel, stub, request, arguments), None
        try:
            if arguments["timeout"] and channel.may_be_full():
                timer = threading.Timer(arguments["timeout"] + OVERDUE_SECONDS, reply.cancel)
                timer.daemon = True
                timer.start()
            for message in reply:
                inbox.add(message)
            return whole(inbox.latest), reply
        finally:
            reply.cancel()
            if timer:
                timer.cancel()

    def close(self) -> None:
        for channel in self._release():
            if channel.may_be_full():  # then closing may wait until the connection times out
                closing = threading.Thread(target=channel.grpc.close, name="gausscore-close", daemon=True)
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    closing.start()
                    closing.join(CLOSING_SECONDS)
            else:
                channel.grpc.close()
