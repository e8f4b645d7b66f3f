"""A process's place among the ranks that torchrun started."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    local_size: int
    """The ranks on this machine."""

    @staticmethod
    def find() -> "RankInfo | None":
        """None for a process on its own, whether or not torchrun started it."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        info = RankInfo(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        return info if info.size > 1 else None

    @property
    def on_one_machine(self) -> bool:
        return self.local_size == self.size
