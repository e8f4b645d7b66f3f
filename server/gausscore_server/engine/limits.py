"""The limits that keep a server's memory and latency bounded. Each is an option of `gausscore serve`."""

from dataclasses import dataclass

from gausscore_server import memory_limit

GIB = 1 << 30


@dataclass(frozen=True)
class Limits:
    max_request_bytes: int = 2 * GIB
    """One request's tensors. The tables of an upload stream in, and do not count."""
    max_result_bytes: int = 2 * GIB
    """One result."""
    max_queue_bytes: int = min(6 * GIB, memory_limit.memory().total // 4)
    """The requests, results and temporary arrays of all calls in progress. Models need the rest of the memory."""
    max_queue_calls: int = 1024
    """Calls in progress."""
    max_queue_seconds: float = 2.0
    """The estimated work of the online calls that wait."""
    max_long_jobs: int = 64
    """Evaluations and other long calls in progress."""
    max_models: int = 256
    """Resident models."""
    max_trainers: int = 64
    """Trainers."""
    max_model_bytes: int = 0
    """One model's tables in float32; at 0, whatever fits the device."""
    max_kept_bytes: int = 16 * GIB
    """The disk of all versions that are kept for rollback; at 0, none is kept."""
    stall_seconds: float = 30.0
    """How long a caller may take to send, or to accept, the next message or mebibyte of a call."""
    lease_seconds: float = 60.0
    """How long a temporary model or a trainer stays without a call."""

    def cite(self, name: str) -> str:
        """A limit and its setting, for an error message."""
        return f"the limit of {getattr(self, name):,} (--{name.replace('_', '-')})"
