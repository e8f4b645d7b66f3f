"""Room on the device for new models, claimed before they are allocated."""

import contextlib
import threading
from collections.abc import Iterator

from gausscore.errors import InvalidArgument, ResourceExhausted
from gausscore_server.engine.limits import Limits
from gausscore_server.kernels.interface import Backend
from gausscore_server.models.building import Builder


class MemoryBudget:
    """A CPU grants any allocation, and kills the process later. So loads in progress count as if they were done."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend, self.limits = backend, limits
        self._claims: dict[Claim, int] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def claims(self) -> Iterator["Claim"]:
        """A claim that lasts for one load. Running out of memory within it fails that load alone."""
        claim = Claim(self)
        with self._lock:
            self._claims[claim] = 0
        try:
            yield claim
        except MemoryError:
            raise ResourceExhausted(f"{self.backend.name} ran out of memory for this model") from None
        finally:
            with self._lock:
                del self._claims[claim]

    def grant(self, claim: "Claim", size: int) -> None:
        if 0 < self.limits.max_model_bytes < size:
            raise InvalidArgument(f"the model's tables take {size:,} bytes, over {self.limits.cite('max_model_bytes')}")
        with self._lock:
            free = max(0, self.backend.memory()[1] - sum(self._claims.values()))
            if size > free:
                raise ResourceExhausted(
                    f"the model's tables take {size:,} bytes, and {self.backend.name} has {free:,} free"
                )
            if claim in self._claims:
                self._claims[claim] = size


class Claim:
    def __init__(self, room: MemoryBudget) -> None:
        self._room = room

    def take(self, size: int) -> None:
        self._room.grant(self, size)

    def allocate(self, builder: Builder) -> None:
        """Give a builder its tables."""
        self.take(builder.nbytes)
        builder.tables = {name: self._room.backend.allocate(*shape) for name, shape in builder.shapes.items()}
