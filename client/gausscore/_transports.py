"""Sending a `Call`: the only code that differs between the blocking client and the asyncio one."""

import asyncio
import os
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor

from gausscore._calls import STREAM_FIELDS, Call, Inbox, stub, translate
from gausscore._connection import Connection
from gausscore.errors import Cancelled, Internal
from gausscore.v1.messages import streaming

T = TypeVar("T")


class _Transport:
    """Channels, opened on first use in each process or event loop, as neither can use another's."""

    _api: Any

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._closed = False
        self._channels: dict[tuple[object, bool], Any] = {}
        self._stubs: dict[tuple[object, bool, MethodDescriptor], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.connection,)

    def _owner(self) -> object:
        raise NotImplementedError

    def stub(self, method: MethodDescriptor, home: bool) -> Any:
        if self._closed:
            raise Cancelled("the client is closed")
        owner = self._owner()
        if (owner, home, method) not in self._stubs:
            if (owner, home) not in self._channels:
                self._channels.setdefault((owner, home), self.connection.open(self._api, home))
            self._stubs[owner, home, method] = stub(self._channels[owner, home], method)
        return self._stubs[owner, home, method]

    def _start(self, call: Call[T]) -> tuple[Call[T], Any]:
        """The call as it travels, and what its stub returns."""
        if call.method.name in STREAM_FIELDS and call.is_large():
            call = call.on_stream()
        request = call.requests() if streaming(call.method)[0] else call.request
        return call, self.stub(call.method, call.home)(
            request, **self.connection.arguments(self.connection.deadline(call))
        )

    def _release(self) -> list[Any]:
        self._closed = True
        return [channel for (owner, _), channel in self._channels.items() if owner == self._owner()]


class BlockingTransport(_Transport):
    _api = grpc

    def _owner(self) -> object:
        return os.getpid()

    def send(self, call: Call[T]) -> T:
        try:
            call, reply = self._start(call)
            if not streaming(call.method)[1]:
                return call.read(reply, None)
            inbox, response = Inbox(call.on_progress), None
            try:
                for message in reply:
                    response = inbox.add(message)
            finally:
                reply.cancel()  # after an interrupt, the server can stop working
        except grpc.RpcError as error:
            raise translate(error, self.connection.target) from None
        return _read(call, response)

    def close(self) -> None:
        for channel in self._release():
            channel.close()


class AsyncTransport(_Transport):
    _api = grpc.aio

    def _owner(self) -> object:
        return asyncio.get_running_loop()

    async def send(self, call: Call[T]) -> T:
        try:
            call, reply = self._start(call)
            if not streaming(call.method)[1]:
                return call.read(await reply, None)
            inbox, response = Inbox(call.on_progress), None
            try:
                async for message in reply:
                    response = inbox.add(message)
            finally:
                reply.cancel()
        except grpc.RpcError as error:
            raise translate(error, self.connection.target) from None
        return _read(call, response)

    async def close(self) -> None:
        for channel in self._release():
            await channel.close()


def _read(call: Call[T], response: Any) -> T:
    if response is None:
        raise Internal("the server ended the call without a whole response")
    return call.read(*response)
