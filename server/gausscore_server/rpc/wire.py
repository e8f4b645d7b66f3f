"""Reading and writing the messages of one RPC, with a time limit on every wait for the caller."""

import asyncio
import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from gausscore.errors import Cancelled, DeadlineExceeded, InvalidArgument
from gausscore.v1 import frames
from gausscore.v1.codec import CHUNK_BYTES


class TimeLimit:
    """Fails its block with DeadlineExceeded after `seconds`, of which some may be `used` up already.

    At zero seconds there is no limit. `asyncio.wait_for` would do the same, but at the cost of a task for each wait.
    """

    __slots__ = ("_delay", "_expired", "_problem", "_seconds", "_setting", "_timer")

    def __init__(self, seconds: float, problem: str, setting: str, used: float = 0.0) -> None:
        self._seconds, self._problem, self._setting = seconds, problem, setting
        self._delay = max(0.0, seconds - used) if 0 < seconds < 1e8 else 1e8
        self._expired = False

    def __enter__(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._delay, self._expire, asyncio.current_task())

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        self._timer.cancel()
        if self._expired and isinstance(raised, asyncio.CancelledError):
            raise DeadlineExceeded(f"{self._problem} within {self._seconds:g} s ({self._setting})") from None

    def _expire(self, task: Any) -> None:
        self._expired = task.cancel()


class Wire:
    """The messages of one RPC."""

    def __init__(self, context: Any, request_class: Any, stall_seconds: float) -> None:
        self.context, self._request_class, self._stall_seconds = context, request_class, stall_seconds
        self._waited, self._received = 0.0, 0  # since the last whole mebibyte of a payload

    def parse(self, data: bytes) -> Any:
        """The first message of a call, from which the time limit of its payload counts."""
        self._waited, self._received = 0.0, 0
        return self._parse(data)

    async def read_request(self) -> bytes:
        return await self._read("the request", 0.0)

    async def chunk(self) -> memoryview:
        """The next chunk of a payload.

        The time limit is for each mebibyte, not for each message. Otherwise a caller could hold its memory for ever,
        by sending a byte now and then.
        """
        start = time.monotonic()
        data = await self._read("the next mebibyte of the payload", self._waited)
        chunk = frames.unwrap(data) or memoryview(self._parse(data).payload.chunk)
        self._waited, self._received = self._waited + time.monotonic() - start, self._received + len(chunk)
        if self._received >= CHUNK_BYTES:
            self._waited, self._received = 0.0, 0
        return chunk

    async def write(self, message: bytes) -> None:
        with TimeLimit(self._stall_seconds, "the caller took no message", "--stall-seconds"):
            try:
                await self.context.write(message)
            except grpc.aio.InternalError:  # how a write fails when it is the first to find the connection gone
                raise Cancelled("the caller has left") from None

    async def _read(self, due: str, waited: float) -> bytes:
        with TimeLimit(self._stall_seconds, f"{due} did not come", "--stall-seconds", waited):
            data = await self.context.read()
        if not isinstance(data, bytes):
            raise InvalidArgument(f"the stream ended before {due}")
        return data

    def _parse(self, data: bytes) -> Any:
        try:
            return self._request_class.FromString(data)
        except DecodeError:
            raise InvalidArgument(f"a message is not a valid {self._request_class.DESCRIPTOR.name}") from None
