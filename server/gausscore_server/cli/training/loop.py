"""The loop of `gausscore train`: epochs, validations that take a small share of the time, and early stopping."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gausscore import Model, Trainer, TrainerInfo
from gausscore_server.cli.output import progress
from gausscore_server.cli.training.splits import HeldOut, Result

# Costs are counted in ranked candidates, never in seconds, so that a seed gives the same model on a busy machine.
_SAMPLED_COST, _ALL_COST = 10, 3  # of one negative in training, if negatives are drawn and if they are all entities
_ROW_COST, _CALL_COST = 300, 2_000_000  # of one entity in a snapshot, and of a validation's calls
_SHARE = 0.25  # of the training's time that validation may add
_FEWEST_TRIPLES, _MOST_TRIPLES = 500, 5000
_FEWEST_VALIDATIONS = 4
_PATIENT_VALIDATIONS, _PATIENT_EPOCHS = 3, 20
_LATEST_FIRST_STOP = 200


class Schedule(NamedTuple):
    """Rank this many validation `triples` after `every` so many epochs, until `patience` epochs bring no gain."""

    triples: int
    every: int
    patience: int
    earliest: int
    """No run stops before this epoch."""

    @staticmethod
    def of(info: TrainerInfo, valid: int, patience: int | None) -> "Schedule":
        epochs, negatives = info.settings.epochs, info.settings.negatives
        training = _ALL_COST * info.entities
        if negatives != "all":
            training = min(training, _SAMPLED_COST * negatives)
        budget = _SHARE * training * info.triples  # for each epoch
        longest = max(1, epochs // _FEWEST_VALIDATIONS)
        triples = min(valid, max(_FEWEST_TRIPLES, min(_MOST_TRIPLES, int(budget * longest / info.entities))))
        cost = (triples + _ROW_COST) * info.entities + _CALL_COST
        every = min(math.ceil(cost / budget), longest, patience or _PATIENT_EPOCHS)
        if patience:
            return Schedule(triples, every, patience, 0)
        # Much of the gain comes late, as the learning rate falls, so an early plateau is no reason to stop.
        patience = max(_PATIENT_VALIDATIONS * every, min(epochs // 3, _PATIENT_EPOCHS))
        return Schedule(triples, every, patience, min(2 * epochs // 3, _LATEST_FIRST_STOP))


@dataclass(frozen=True)
class Best:
    model: Model
    epoch: int
    result: Result


class Run:
    """A trainer's epochs, and the best snapshot so far."""

    def __init__(self, trainer: Trainer, valid: HeldOut | None, patience: int | None) -> None:
        self.info = trainer.info()
        self.best: Best | None = None
        self.history: list[dict[str, Any]] = []
        self.stopped = "interrupted"
        """Or "early", or "finished"."""
        self._trainer, self._valid = trainer, valid
        self._schedule = Schedule.of(self.info, len(valid.ids) if valid else 0, patience)
        self._sample = (
            valid.sample(self._schedule.triples) if valid and len(valid.ids) > self._schedule.triples else valid
        )
        self._gained = 0  # the last epoch that raised the validation MRR

    def train(self, check: Callable[..., None]) -> None:
        """`check` is called a few times a second, and may raise to stop the run."""
        epochs = self.info.settings.epochs
        with progress("Training") as advance:

            def show(done: int, total: int) -> None:
                check()
                advance(len(self.history) * total + done, epochs * total)

            for epoch in range(1, epochs + 1):
                self.history.append({"epoch": epoch, "loss": self._trainer.epoch(on_progress=show).loss})
                if epoch % self._schedule.every and epoch < epochs:
                    continue
                line = f"epoch {epoch}/{epochs}: loss {self.history[-1]['loss']:.4f}{self._validate(epoch, check)}"
                print(line, file=sys.stderr, flush=True)
                if self.best and max(self._gained + self._schedule.patience, self._schedule.earliest) <= epoch < epochs:
                    self.stopped = "early"
                    return
        self.stopped = "finished"

    def _validate(self, epoch: int, check: Callable[..., None]) -> str:
        """Rank the validation triples, and return what to say of that. Of equally good snapshots, the later is kept."""
        if self._sample is None:
            return ""
        model = self._trainer.snapshot()
        result = self._sample.rank(model, self._valid, check)
        self.history[-1]["valid_mrr"] = result.mrr
        if not self.best or result.mrr > self.best.result.mrr:
            self._gained = epoch
        if not self.best or result.mrr >= self.best.result.mrr:
            self.best = Best(model, epoch, result)
        return f", validation MRR {result.mrr:.4f}{', the best so far' * (self._gained == epoch)}"
