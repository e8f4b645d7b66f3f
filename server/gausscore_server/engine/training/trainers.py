"""A server's trainers by name: making them, their leases, and serving their snapshots. Only the event loop calls it."""

import logging
import time
from typing import Any

from gausscore.errors import FailedPrecondition, NotFound, ResourceExhausted, quote
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.engine.store.budget import Claim, MemoryBudget
from gausscore_server.engine.store.registry import Registry, Resident, check_name
from gausscore_server.engine.store.store import Store
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.engine.training.graph import Graph
from gausscore_server.engine.training.session import Counters, Session
from gausscore_server.models.model import Model
from gausscore_server.ops.steps import Steps
from gausscore_server.training.settings import TrainingSettings
from gausscore_server.training.trainer import Trainer, footprint

log = logging.getLogger(__name__)


class Trainers:
    def __init__(self, registry: Registry, store: Store, budget: MemoryBudget, telemetry: Telemetry) -> None:
        self._registry, self._store, self._budget = registry, store, budget
        self._sessions: dict[str, Session] = {}
        self._starting = 0
        self._counters = Counters(
            telemetry.counter("training_steps", "Steps that trainers have taken."),
            telemetry.counter("training_triples", "Triples in those steps."),
        )
        telemetry.gauge("trainers", "Trainers.", lambda: len(self._sessions))
        telemetry.gauge("trainer_bytes", "The memory of all trainers.", self._total_bytes)

    def check_place(self, name: str) -> None:
        """Refuse a trainer before any work is done for it."""
        check_name(name)
        limits = self._budget.limits
        if not limits.max_trainers:
            raise FailedPrecondition("this server does not train (--max-trainers is 0)")
        if len(self._sessions.keys() - {name}) + self._starting >= limits.max_trainers:
            raise ResourceExhausted(f"the server's trainers are at {limits.cite('max_trainers')}; close one")

    async def create(
        self, ticket: Ticket, name: str, graph: Graph, start: Model | None, chosen: dict[str, Any]
    ) -> Session:
        """Make a trainer with the `chosen` settings, and the graph's defaults for the others."""
        self.check_place(name)
        settings = TrainingSettings.for_graph(graph.size, start, **chosen)
        ticket.reserve_long_job()
        self._starting += 1
        try:
            with self._budget.claims() as claim:
                trainer = await ticket.offload_steps(self._set_up(claim, graph, settings, start))
        finally:
            self._starting -= 1
        self.remove(name, "it was replaced")
        session = self._sessions[name] = Session(name, trainer, graph, start, self._budget, self._counters)
        log.info("started a trainer", extra={"trainer": name, **graph.size._asdict()})
        return session

    def get(self, name: str) -> Session:
        if (session := self._sessions.get(name)) is None:
            causes = "it was closed, its lease ran out, or its server was restarted"
            raise NotFound(f"the server has no trainer {quote(name)}: {causes}", "trainer")
        session.used = time.monotonic()
        return session

    async def snapshot(
        self, ticket: Ticket, session: Session, name: str, temporary: bool, earlier: Model | None, replaces: str | None
    ) -> Resident:
        """Serve a copy of a trainer's tables, or the tables of an `earlier` snapshot."""
        check_name(name)
        source = earlier.catalogue if earlier else session.graph
        tables, known = await (session.share(ticket, earlier) if earlier else session.copy(ticket))
        scoring = earlier.catalogue.settings if earlier else session.trainer.settings.scoring
        labels = source.entities.labels, source.relations.labels
        return await self._store.put_tables(
            name, scoring, tables, labels, known, temporary, replaces, source.tags, source.entities.removed
        )

    def discard(self, names: list[str]) -> None:
        """Remove those of these models that are temporary."""
        for name in names:
            if (resident := self._registry.residents.get(name)) and resident.storage == "temporary":
                self._registry.remove(name, "its trainer's caller let go of it")

    def remove(self, name: str, reason: str) -> None:
        if session := self._sessions.pop(name, None):
            session.is_closed = True
            log.info("ended a trainer", extra={"trainer": name, "steps": session.trainer.steps, "reason": reason})

    def expire(self, lease_seconds: float) -> None:
        for session in list(self._sessions.values()):
            if not session.is_busy and time.monotonic() - session.used > lease_seconds:
                self.remove(session.name, "its lease ran out")

    def _set_up(self, claim: Claim, graph: Graph, settings: TrainingSettings, start: Model | None) -> Steps[Trainer]:
        size, needs = graph.size, footprint(graph.size, settings)
        tables = 8 * (size.entities + size.relations * settings.scoring.rows_per_relation) * settings.dimension
        claim.check_tables(tables)
        claim.take(needs.device, f"a trainer of {size.entities:,} entities in {settings.dimension} dimensions")
        claim.take_host(needs.setup, "setting up the trainer")
        return (yield from Trainer.create(self._budget.backend, graph.triples, size, settings, start))

    def _total_bytes(self) -> int:
        return sum(session.nbytes for session in list(self._sessions.values()))
