"""A new version of a model while it is built, before anything serves it."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gausscore_server.engine.scheduling.workers import Lane, Workers, until_done
from gausscore_server.engine.store.budget import Claim
from gausscore_server.engine.store.warming import warm
from gausscore_server.kernels.interface import Backend, Table
from gausscore_server.models.building import Builder, Column
from gausscore_server.models.file import ModelWriter, load_model
from gausscore_server.models.known import Known
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Model
from gausscore_server.models.triple_keys import TripleKeys
from gausscore_server.models.updating import Update, apply_patches, plan_patches, rewrite_file
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps


class Draft:
    """A whole model on its way in. One block is taken in on a worker thread while the next arrives."""

    def __init__(
        self, name: str, temporary: bool, builder: Builder, writer: ModelWriter | None, workers: Workers, backend: Backend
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
        self, entity_labels: Labels | None, relation_labels: Labels | None, known: Sequence[TripleKeys] | Known
    ) -> Steps[Model]:
        catalogue = yield from self.builder.finish(entity_labels, relation_labels, known)
        model = warm(Model(catalogue, self.builder.tables))
        if self.writer:
            yield from self.writer.finish(catalogue)
        return model

    def _add(self, column: Column, rows: range, values: Array) -> None:
        stored = self.builder.add(column, rows, values)
        if self.writer:
            self.writer.add(column, stored)


def loaded_model(path: Path, claim: Claim) -> Steps[Model]:
    return warm((yield from load_model(path, claim.allocate)))


def updated_model(old: Model, update: Update, claim: Claim, writer: ModelWriter | None) -> Steps[Model]:
    """The next version of a model. With a `writer`, its file is written too, from the old version's file."""
    claim.take_host(update.host_bytes(old), "the update")
    patches = yield from plan_patches(old, update)
    claim.take_tables(sum(8 * patch.count * old.dimension for patch in patches.values()))
    model = warm((yield from apply_patches(old, patches, update.known)))
    if writer:
        yield from rewrite_file(writer, old, model, patches)
    return model
