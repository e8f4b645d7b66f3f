"""Memory for models, their indexes and other long-lived arrays, claimed before it is allocated."""

import threading

from gausscore.errors import InvalidArgument, ResourceExhausted
from gausscore_server import memory_limit
from gausscore_server.engine.limits import Limits
from gausscore_server.kernels.interface import Backend
from gausscore_server.models.building import Builder

_UNCHECKED_BYTES = 4 << 20  # for less than this, asking the system what is free costs more than it protects


class MemoryBudget:
    """Grants the memory that is free, less what the open claims have been granted.

    Linux lets any allocation succeed, and kills the process later when the pages are written. So a claim stays open
    until its arrays are filled. From then on the system's own figures count them, however long they live.
    """

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend, self.limits = backend, limits
        self._claims: set[Claim] = set()
        self._lock = threading.Lock()

    def claims(self) -> "Claim":
        """An empty claim for one job, which is open within a `with` block."""
        return Claim(self)

    def grant(self, claim: "Claim", size: int, what: str, on_host: bool) -> None:
        with self._lock:
            if not on_host or claim.host_bytes + size > _UNCHECKED_BYTES:
                claims = self._claims.copy()  # other threads open and close theirs without the lock
                device, host = sum(each.device_bytes for each in claims), sum(each.host_bytes for each in claims)
                claimed = device + host if self.backend.name == "cpu" else host if on_host else device
                free = max(0, (memory_limit.memory().available if on_host else self.backend.memory()[1]) - claimed)
                if size > free:
                    place = "the host" if on_host else self.backend.name
                    raise ResourceExhausted(f"{what} would take {size:,} bytes, and {place} has {free:,} free")
            if on_host:
                claim.host_bytes += size
            else:
                claim.device_bytes += size


class Claim:
    """One job's share of the budget. Each call adds to it, or raises ResourceExhausted with `what` as the subject."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self.backend = budget, budget.backend
        self.device_bytes = self.host_bytes = 0

    def __enter__(self) -> "Claim":
        self._budget._claims.add(self)
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        """Running out of memory within the block fails that job alone."""
        self._budget._claims.remove(self)
        if isinstance(raised, MemoryError):
            raise ResourceExhausted(f"{self.backend.name} ran out of memory for this model") from None

    def take(self, size: int, what: str) -> None:
        """Claim memory on the device."""
        self._budget.grant(self, size, what, on_host=False)

    def take_host(self, size: int, what: str) -> None:
        """Claim memory on the host, which holds labels and indexes whatever the device is."""
        self._budget.grant(self, size, what, on_host=True)

    def take_tables(self, size: int) -> None:
        """Claim device memory for a model's tables."""
        self.check_tables(size)
        self.take(size, "the model's tables")

    def check_tables(self, size: int) -> None:
        """Refuse tables that are past the limit on one model."""
        limits = self._budget.limits
        if 0 < limits.max_model_bytes < size:
            raise InvalidArgument(f"the model's tables take {size:,} bytes, over {limits.cite('max_model_bytes')}")

    def allocate(self, builder: Builder) -> None:
        """Claim all that a builder will need, and give it its tables."""
        self.take_tables(builder.nbytes)
        self.take_buffers(builder)
        builder.tables = {name: self.backend.allocate(*shape) for name, shape in builder.shapes.items()}

    def take_buffers(self, builder: Builder) -> None:
        self.take_host(builder.host_bytes, "the model's labels, indexes and buffers")
