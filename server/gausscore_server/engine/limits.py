"""The limits that keep a server's memory and latency bounded. Each is an option of `gausscore serve`."""

from dataclasses import dataclass
from typing import Annotated

from gausscore_server import memory_limit

GIB = 1 << 30
_QUEUE_BYTES = min(6 * GIB, memory_limit.memory().total // 4)  # models need the rest of the memory


@dataclass(frozen=True)
class Limits:
    """Each field's annotation has its meaning, which is also the option's help, and its least value."""

    max_request_bytes: Annotated[int, "One request, but for an upload's tables.", 1] = 2 * GIB
    max_result_bytes: Annotated[int, "One result.", 1] = 2 * GIB
    max_queue_bytes: Annotated[int, "The memory of all calls in progress.", 1] = _QUEUE_BYTES
    max_queue_calls: Annotated[int, "Calls in progress.", 1] = 1024
    max_queue_seconds: Annotated[float, "Estimated work of waiting online calls.", 0] = 2.0
    max_long_jobs: Annotated[int, "Evaluations and other long calls.", 1] = 64
    max_models: Annotated[int, "Resident models.", 1] = 256
    max_trainers: Annotated[int, "Trainers; 0 turns training off.", 0] = 64
    max_model_bytes: Annotated[int, "One model's tables; 0 is whatever fits.", 0] = 0
    max_kept_bytes: Annotated[int, "The disk of the versions kept for rollback; 0 keeps none.", 0] = 16 * GIB
    stall_seconds: Annotated[float, "The wait for a caller's next message.", 0.1] = 30.0
    lease_seconds: Annotated[float, "How long an unused temporary model or trainer stays.", 0.1] = 60.0

    def cite(self, name: str) -> str:
        """A limit and its setting, for an error message."""
        return f"the limit of {getattr(self, name):,} (--{name.replace('_', '-')})"
