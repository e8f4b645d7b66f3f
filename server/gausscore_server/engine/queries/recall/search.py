"""Answering a top-k call at the depth that its recall needs, and checking some of its queries afterwards."""

import asyncio
import logging
import time
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gausscore_server.engine.queries.recall.calibration import DEPTHS, EXACT, Calibration, can_be_shown
from gausscore_server.engine.queries.recall.checks import check, sample
from gausscore_server.engine.queries.search import Found, Search
from gausscore_server.engine.queries.top_k import top_k
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.engine.scheduling.scheduler import Scheduler
from gausscore_server.engine.store.indexes import while_served
from gausscore_server.engine.store.registry import Registry
from gausscore_server.engine.telemetry import Samples, Telemetry
from gausscore_server.index.changed.table import base_of
from gausscore_server.index.table import CLUSTERS, MOST_SPARSITY, sparsity
from gausscore_server.kernels.interface import Table

log = logging.getLogger(__name__)

_MOST_K = 1024
_ENOUGH = 512  # checked queries, after which checks become less frequent
_RECORDED = 1024  # checked queries, over which the exported recall is a mean
_CHECKED_VALUES = 1 << 16  # of the queries in one check


class _Schedule(NamedTuple):
    share: float  # of the queries, that are checked
    most: int  # queries in one check
    rest: float  # the pause after a check, as a multiple of its duration


# While there is little evidence, answers cost more than they need to, so checks are then far more frequent.
_USUAL, _LEARNING = _Schedule(share=1 / 16, most=32, rest=15), _Schedule(share=1, most=256, rest=1)


@dataclass
class _Kind:
    """The searches of one table that have the same side, a similar k, and filters that keep a similar share."""

    calibration: Calibration
    due: float = 0.0  # queries that are owed a check
    not_before: float = 0.0


@dataclass
class _Record:
    kinds: dict[Hashable, _Kind] = field(default_factory=dict)
    checked: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_RECORDED))
    """The recall that each of the latest checked queries was given, and the recall that it asked for."""


def _clusters_could_help(search: Search) -> bool:
    is_wide = search.candidates is None and search.batch.side != "relation"
    return is_wide and search.k <= _MOST_K and sparsity(search.allowed) <= MOST_SPARSITY


class ApproximateSearch:
    """Only the event loop may call it. One check runs at a time, as a long job that no caller waits for."""

    def __init__(self, scheduler: Scheduler, registry: Registry, telemetry: Telemetry) -> None:
        self._scheduler, self._registry, self._meters = scheduler, registry, telemetry.method("RecallCheck")
        self._records, self._random = weakref.WeakKeyDictionary[Table, _Record](), np.random.default_rng(0)
        self._checking: asyncio.Task[None] | None = None
        self._not_before = 0.0  # so that the checks of all kinds together take at most half of the time
        queries = telemetry.counter("recall_queries", "Queries that stated a recall.", ["search"])
        self._exact, self._approximate, self._checked = map(queries.labels, ("exact", "approximate", "checked"))
        meaning = "The mean recall of each lasting model's latest checked queries."
        telemetry.gauges("recall", meaning, ["model"], lambda: self._means(0))
        telemetry.gauges("recall_target", "The mean that those queries asked for.", ["model"], lambda: self._means(1))

    async def top_k(self, recall: float, ticket: Ticket, search: Search, label_bytes: int) -> Found:
        may_miss = can_be_shown(recall, search.k) and _clusters_could_help(search)
        kind = self._kind_of(search) if may_miss else None
        level = kind.calibration.level(recall) if kind else EXACT
        found = await top_k(ticket, replace(search, depth=DEPTHS[level]) if level < EXACT else search, label_bytes)
        (self._approximate if level < EXACT else self._exact).inc(len(search.batch))
        if kind:
            self._consider_check(kind, search, level, recall)
        elif may_miss:  # after the search, so that the screen, which is built sooner, has its turn first
            ticket.indexes.expect(search.batch.model, CLUSTERS, len(search.batch))
        return found

    async def stop(self) -> None:
        if self._checking:
            self._checking.cancel()
            await asyncio.gather(self._checking, return_exceptions=True)

    def _kind_of(self, search: Search) -> _Kind | None:
        """None while the table has no clusters."""
        if CLUSTERS not in (table := base_of(search.batch.table)).index_bytes:
            return None
        kinds = (self._records.get(table) or self._records.setdefault(table, _Record())).kinds
        key = search.batch.side, search.k.bit_length(), sparsity(search.allowed)
        return kinds.get(key) or kinds.setdefault(key, _Kind(Calibration(search.k)))

    def _consider_check(self, kind: _Kind, search: Search, level: int, recall: float) -> None:
        share, most, rest = _LEARNING if len(kind.calibration) < _ENOUGH else _USUAL
        count = len(search.batch)
        kind.due = min(kind.due + share * count, most)
        if kind.due < 1 or not count or self._checking or time.monotonic() < max(kind.not_before, self._not_before):
            return
        size = min(int(kind.due), count, max(1, _CHECKED_VALUES // search.batch.model.dimension))
        kind.due -= size
        if some := sample(search, self._random.choice(count, size, replace=False)):
            self._checking = asyncio.create_task(self._check(kind, some, level, recall, rest))

    async def _check(self, kind: _Kind, search: Search, level: int, recall: float, rest: float) -> None:
        start, table = time.monotonic(), base_of(search.batch.table)
        steps = while_served(self._registry, table, check(search, self._scheduler.pace))
        try:
            if outcome := await self._scheduler.run_long(steps, self._meters):
                codes, misses = outcome
                kind.calibration.add(codes, misses, level)
                given = 1 - misses[:, level] if level < EXACT else np.ones(len(codes))
                self._records.setdefault(table, _Record()).checked.extend((each, recall) for each in given.tolist())
                self._checked.inc(len(codes))
        except Exception:
            log.exception("the recall of some queries could not be checked")
        now = time.monotonic()
        self._checking, self._not_before, kind.not_before = None, now + (now - start), now + rest * (now - start)

    def _means(self, column: int) -> Samples:
        for resident in list(self._registry.residents.values()):
            record = self._records.get(base_of(resident.model.tables["entities"]))
            if record and (checked := list(record.checked)) and resident.storage != "temporary":
                yield [resident.name], sum(each[column] for each in checked) / len(checked)
