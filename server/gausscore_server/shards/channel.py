"""Commands from rank 0 and the other ranks' replies, over torch.distributed.

An exchange is two collectives: a scatter and a gather of one frame for each rank. Where a message is longer,
its remainder follows point to point. Frames always go by Gloo, since a rank that waited for its next command in
NCCL would spin on its GPU; on GPUs, the remainders of a scan's messages go by NCCL.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from gausscore_server.shards.messages import FRAME_BYTES, Bytes, length, read, write


class Route(NamedTuple):
    """A process group, and where the tensors that it carries must lie."""

    group: Any
    device: str = "cpu"


class Channel:
    """For one thread at a time. Once a method has raised, the ranks are out of step for good."""

    def __init__(self, frames: Route, remainders: Route | None = None) -> None:
        self._group, self._remainders = frames.group, remainders or frames
        self._peers = range(1, dist.get_world_size()) if dist.get_rank() == 0 else [0]
        self._inbox = np.zeros((dist.get_world_size(), FRAME_BYTES), np.uint8)
        self._slots = list(torch.from_numpy(self._inbox))
        self.collectives = self.transfers = self.sent = self.received = 0

    def send_commands(self, commands: dict[int, Any]) -> None:
        """On rank 0. A rank without a command gets None."""
        messages = {peer: write(commands.get(peer)) for peer in self._peers}
        frames = [self._slots[0], *(torch.from_numpy(message[:FRAME_BYTES]) for message in messages.values())]
        dist.scatter(self._slots[0], frames, 0, self._group)
        self._send_remainders(messages)

    def receive_command(self) -> Any:
        dist.scatter(self._slots[0], None, 0, self._group)
        return self._receive_remainders()[0]

    def send_reply(self, reply: Any) -> None:
        message = write(reply)
        dist.gather(torch.from_numpy(message[:FRAME_BYTES]), None, 0, self._group)
        self._send_remainders({0: message})

    def receive_replies(self) -> dict[int, Any]:
        """On rank 0."""
        dist.gather(self._slots[0], self._slots, 0, self._group)
        return self._receive_remainders()

    def _send_remainders(self, messages: dict[int, Bytes]) -> None:
        group, device = self._remainders
        remainders = {peer: remainder.to(device) for peer, remainder in _remainders_of(messages).items()}
        self._finish([dist.isend(remainder, peer, group) for peer, remainder in remainders.items()])
        self.sent += sum(map(len, messages.values()))

    def _receive_remainders(self) -> dict[int, Any]:
        """The messages whose frames are in the inbox."""
        group, device = self._remainders
        messages = {peer: np.empty(length(self._inbox[peer]), np.uint8) for peer in self._peers}
        for peer, message in messages.items():
            message[:FRAME_BYTES] = self._inbox[peer]
        remainders = _remainders_of(messages)
        staged = remainders
        if device != "cpu":
            staged = {peer: torch.empty_like(remainder, device=device) for peer, remainder in remainders.items()}
        self._finish([dist.irecv(remainder, peer, group) for peer, remainder in staged.items()])
        if staged is not remainders:
            for peer, remainder in remainders.items():
                remainder.copy_(staged[peer])  # which waits for NCCL's stream
        self.received += sum(map(len, messages.values()))
        return {peer: read(message) for peer, message in messages.items()}

    def _finish(self, transfers: list[Any]) -> None:
        for transfer in transfers:
            transfer.wait()
        self.collectives += 1
        self.transfers += len(transfers)


def _remainders_of(messages: dict[int, Bytes]) -> dict[int, torch.Tensor]:
    return {peer: torch.from_numpy(each[FRAME_BYTES:]) for peer, each in messages.items() if len(each) > FRAME_BYTES}
