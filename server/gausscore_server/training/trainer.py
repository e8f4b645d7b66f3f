"""A model in training: its steps and epochs, and its rows for a snapshot."""

import math
from typing import NamedTuple

import numpy as np

from gausscore.errors import FailedPrecondition
from gausscore.metrics import Metrics
from gausscore_server.kernels.interface import Backend
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.kernels.trainable import HITS, Batch, Ids, Parameters, Totals, batch_bytes, parameter_bytes
from gausscore_server.models import id_sets
from gausscore_server.models.model import Model
from gausscore_server.ops.gaussians import Array, Gaussians
from gausscore_server.ops.steps import Steps
from gausscore_server.training import optimiser
from gausscore_server.training.initial import initialise
from gausscore_server.training.sampler import Sampler, check_triples, id_counts, widths
from gausscore_server.training.settings import GraphSize, TrainingSettings


class Progress(NamedTuple):
    """What a step or an epoch saw, before its updates. The metrics rank each answer among its query's negatives."""

    loss: float  # the mean over the queries
    metrics: Metrics
    steps: int  # the trainer's, so far
    epochs: int
    learning_rate: float  # of the last step


class Footprint(NamedTuple):
    """The bytes that a trainer takes."""

    device: int  # the tables, the optimiser's state, and the arrays of an epoch's step
    host: int  # the triples
    setup: int  # on the host, during `create` alone


def footprint(size: GraphSize, settings: TrainingSettings) -> Footprint:
    """What `Trainer.create` and the epochs after it will take. It raises if an epoch's step would be past a limit."""
    rows = size.entities + size.relations * settings.scoring.rows_per_relation
    device = parameter_bytes(rows, settings.dimension) + step_bytes(size, settings, min(settings.batch, size.triples))
    return Footprint(device, 12 * size.triples + 4 * size.entities, 8 * size.entities * settings.dimension)


def step_bytes(
    size: GraphSize, settings: TrainingSettings, triples: int, tails: Array | None = None, heads: Array | None = None
) -> int:
    """What a step on this many triples takes on the device, with the caller's negatives if there are any.

    The trainer keeps that memory until a step of another shape replaces it.
    """
    given = [ids for ids in (tails, heads) if ids is not None]
    if not given:
        return batch_bytes(2 * triples, *id_counts(size, settings, triples), settings.dimension)
    (own, shared), queries = widths(*given), len(given) * triples
    return batch_bytes(queries, queries * (1 + own), len(given) * shared, settings.dimension)


class Trainer:
    """Mutable tables on a device, and the triples that they learn. Its generators must run one at a time.

    Any of them may be abandoned between slices. A step has then either changed nothing, or it counts as taken, and the
    next call finishes its update first. So no caller sees half a step.
    """

    def __init__(
        self, parameters: Parameters, triples: Ids, size: GraphSize, settings: TrainingSettings, start: Model | None
    ) -> None:
        """Use `create`, which also writes the rows."""
        self.size, self.settings = size, settings
        self.steps = self.epochs = 0
        self.place = 0
        """How many triples the current epoch has got through."""
        removed = start.catalogue.entities.removed if start else None
        present = id_sets.to_ids(removed.flip(0, size.entities)).astype(np.int32) if removed else None
        self._parameters, self._sampler = parameters, Sampler(triples, size, settings, present)
        self._variances = optimiser.variance_range(start)
        self._objective = optimiser.objective(settings, self._variances)
        self._seen, self._rate = 0, settings.learning_rate
        self._update: Steps[bool] | None = None
        self._failure = ""

    @staticmethod
    def create(
        backend: Backend, triples: Array, size: GraphSize, settings: TrainingSettings, start: Model | None = None
    ) -> Steps["Trainer"]:
        """A trainer of (n, 3) ids. The rows of `start` keep their ids, and `size` counts them and the new ones.

        Run it on a worker: its first slice may compile kernels. Contiguous int32 triples are kept without a copy.
        """
        ids = check_triples(triples, size)
        relations = size.relations * settings.scoring.rows_per_relation
        parameters = backend.parameters(size.entities, relations, settings.dimension)
        yield from initialise(parameters, ids, size, settings, start)
        return Trainer(parameters, ids, size, settings, start)

    def step(
        self, triples: Array, tails: Array | None = None, heads: Array | None = None, pace: Pace = FULL_PACE
    ) -> Steps[Progress]:
        """One step on the caller's (n, 3) ids, with the negative tails and heads that `Sampler.given` describes."""
        yield from self.settle()
        batch = yield from self._sampler.given(triples, tails, heads, self.steps)
        totals = yield from self._begin(batch, len(triples), pace)
        yield from self.settle()
        return self._report(totals, len(batch.anchors))

    def epoch(self, pace: Pace = FULL_PACE) -> Steps[Progress]:
        """Steps through all the triples in a new order, or through the rest of an epoch that was abandoned."""
        yield from self.settle()
        count, first, epoch, sums = self.size.triples, self.place, self.epochs, Totals(*[0.0] * len(Totals._fields))
        steps = -(-count // self.settings.batch)
        most = -(-count // steps)  # equal steps, as a small last one would move the rows as far as a full one
        while self.epochs == epoch:
            places = slice(self.place, min(self.place + most, count))
            triples = yield from self._sampler.triples(epoch, places)
            batch = yield from self._sampler.draw(triples, self.steps)
            totals = yield from self._begin(batch, len(triples), pace)
            finished, self.place = divmod(places.stop, count)
            self.epochs += finished
            sums = Totals(*map(sum, zip(sums, totals, strict=True)))
            yield from self.settle()
        return self._report(sums, 2 * (count - first))

    def settle(self) -> Steps[None]:
        """Finish the last step's update, and raise if training has diverged. Call it before `read`."""
        while self._update:  # unlike `yield from`, this loop does not close the update when it is closed itself
            try:
                next(self._update)
            except StopIteration as stop:
                self._update = None
                if not stop.value:
                    self._diverge("its means have grown without bound")
            except Exception:
                self._update, self._failure = None, f"step {self.steps} failed during its update; start again"
                raise
            else:
                yield
        if self._failure:
            raise FailedPrecondition(self._failure)

    def read(self, table: str, rows: range) -> Gaussians:
        """Copies of a run of rows of "entities" or "relations". With inverses, relation r has rows 2r and 2r + 1."""
        return Gaussians(*self._parameters.read(table, rows))

    def _begin(self, batch: Batch, triples: int, pace: Pace) -> Steps[Totals]:
        """Take a batch's gradients, and count the step. Its update is left for `settle`."""
        totals = yield from self._parameters.differentiate(batch, self._objective, pace)
        self._rate = optimiser.learning_rate(self.settings, self._seen / self.size.triples)
        self.steps, self._seen = self.steps + 1, self._seen + triples
        if math.isfinite(sum(totals)):
            options = optimiser.optimiser(self.size, self.settings, self._variances, self._rate)
            self._update = self._parameters.update(options, pace)
        else:
            self._diverge("its loss is not finite")
        return totals

    def _diverge(self, sign: str) -> None:
        advice = f"start again with a learning_rate below {self.settings.learning_rate:g}"
        if self.settings.weight_decay > 1:  # a step may then shrink a mean past zero
            advice += f", or a weight_decay below {self.settings.weight_decay:g}"
        self._failure = f"training diverged at step {self.steps}: {sign}; {advice}"

    def _report(self, totals: Totals, queries: int) -> Progress:
        metrics = Metrics(
            ties="realistic",
            rows=queries,
            rank_sum=totals.rank,
            reciprocal_rank_sum=totals.reciprocal_rank,
            chance_rank_sum=queries + totals.negatives / 2,
            hit_sums=dict(zip(HITS, (totals.hits_1, totals.hits_3, totals.hits_10), strict=True)),
            positives=queries,
            positive_score_sum=totals.positive_score,
            negatives=int(totals.negatives),
            negative_score_sum=totals.negative_score,
        )
        return Progress(totals.loss / queries, metrics, self.steps, self.epochs, self._rate)
