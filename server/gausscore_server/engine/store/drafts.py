"""A new version of a model while it is built, before anything serves it."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gausscore_server.engine.scheduling.workers import Lane, Workers, until_done
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.warming import warm
from gausscore_server.index.changed.table import with_removed
from gausscore_server.kernels.interface import Backend, Table
from gausscore_server.models import id_sets
from gausscore_server.models.building import Builder, Column
from gausscore_server.models.change import Change, apply
from gausscore_server.models.file import ModelWriter, load_model
from gausscore_server.models.known import Known
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Model
from gausscore_server.models.tags import TagKeys, Tags
from gausscore_server.models.triple_keys import TripleKeys
from gausscore_server.models.updating import Update, resolve
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps


class Draft:
    """A whole model on its way in. One block is taken in on a worker thread while the next arrives."""

    def __init__(
        self,
        name: str,
        temporary: bool,
        builder: Builder,
        writer: ModelWriter | None,
        workers: Workers,
        backend: Backend,
    ) -> None:
        self.name, self.temporary, self.builder, self.writer = name, temporary, builder, writer
        self._workers, self._backend = workers, backend
        self._adding: asyncio.Future[None] | None = None

    async def add(self, column: Column, rows: range, values: Array) -> None:
        await self.drain()
        self._adding = asyncio.ensure_future(self._workers.run(partial(self._add, column, rows, values), Lane.STORE))

    async def drain(self) -> None:
        """Wait for the last block, and raise its error if it had one."""
        try:
            if self._adding:
                await self._adding
        finally:
            await self.stop()

    async def stop(self) -> None:
        """Wait until no worker uses the draft, even if this task is cancelled."""
        if self._adding:
            await until_done(self._adding)
        self._adding = None

    def adopt(self, tables: dict[str, Table]) -> Steps[None]:
        """Take finished tables as they are, in place of blocks. Their rows are read to be checked, hashed and saved."""
        for column in self.builder.columns:
            for rows in self.builder.blocks(column):
                yield
                self._add(column, rows, tables[column.table].gather(np.arange(rows.start, rows.stop))[column.part])
        self.builder.tables = tables

    def finish(
        self,
        entity_labels: Labels | None,
        relation_labels: Labels | None,
        known: Sequence[TripleKeys] | Known,
        tags: Sequence[TagKeys] | Tags = (),
    ) -> Steps[Model]:
        catalogue = yield from self.builder.finish(entity_labels, relation_labels, known, tags)
        model = yield from _served(Model(catalogue, self.builder.tables), self._backend)
        if self.writer:
            yield from self.writer.finish(catalogue)
        return model

    def _add(self, column: Column, rows: range, values: Array) -> None:
        stored = self.builder.add(column, rows, values)
        if self.writer:
            self.writer.add(column, stored)


def loaded_model(path: Path, budget: MemoryBudget) -> Steps[Model]:
    """The model in a file, without the updates in its journal."""
    with budget.claims() as claim:
        model = yield from load_model(path, claim.allocate)
        return (yield from _served(model, claim.backend))


def _served(model: Model, backend: Backend) -> Steps[Model]:
    """A model whose tables have just been written, with its removed rows hidden from scans, and warmed."""
    removed = id_sets.to_ids(model.catalogue.entities.removed)
    table = yield from with_removed(model.tables["entities"], backend, removed)
    return warm(Model(model.catalogue, {**model.tables, "entities": table}))


def updated_model(old: Model, update: Update, budget: MemoryBudget) -> Steps[tuple[Model, Change]]:
    """The next version of a model, and the change that makes it."""
    with budget.claims() as claim:
        claim.take_host(update.host_bytes, "the update")
        change = yield from resolve(old, update)
    model = yield from changed_model(old, change, budget)
    return model, change


def changed_model(old: Model, change: Change, budget: MemoryBudget) -> Steps[Model]:
    with budget.claims() as claim:
        if change.rows:
            claim.check_tables(sum(8 * change.row_count(old, table) * old.dimension for table in old.tables))
        claim.take_host(change.host_bytes(old), "the update")
        if size := change.device_bytes(old):
            claim.take(size, "the changed rows")
        model = yield from apply(old, change, claim.backend)
        _ = model.version  # it is hashed on first use, which must not be on the event loop
        return model
