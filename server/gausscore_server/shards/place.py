"""A process's place among the ranks that torchrun started."""

import os
from dataclasses import dataclass

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.devices import has_gpu


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    local_size: int
    """The ranks on this machine."""

    @staticmethod
    def find() -> "Place | None":
        """None for a process on its own, whether or not torchrun started it."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        place = Place(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        return place if place.size > 1 else None

    @property
    def on_one_machine(self) -> bool:
        return self.local_size == self.size

    def device(self, wanted: str) -> str:
        """This rank's device, when every rank is asked for `wanted`."""
        if wanted == "cuda" or (wanted == "auto" and has_gpu()):
            return f"cuda:{self.local_rank}"
        if wanted.startswith("cuda:") and self.local_size > 1:
            raise InvalidArgument(
                f"device is {wanted!r}, but each of this machine's {self.local_size} ranks needs a GPU of its own;"
                " use cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        return wanted
