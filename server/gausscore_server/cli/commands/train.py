"""`gausscore train`: from files of triples to a labelled model."""

import contextlib
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gausscore import Trainer
from gausscore.errors import Cancelled, Error, InvalidArgument, quote
from gausscore_server.cli.connection import Device, Remote
from gausscore_server.cli.destination import Overwrite, check_paths
from gausscore_server.cli.options import panel
from gausscore_server.cli.output import AsJson, note, progress
from gausscore_server.cli.reading import FileOptions
from gausscore_server.cli.training.interrupts import Interrupted, sigterm_as_interrupt, stop_requests
from gausscore_server.cli.training.loop import Run
from gausscore_server.cli.training.splits import read_splits
from gausscore_server.cli.training.summary import Summary
from gausscore_server.cli.training.targets import FileTarget, ServerTarget

Similarity = Literal["kl", "expected_likelihood"]
Loss = Literal["infonce", "bpr"]
_option = panel("Training; what you leave out is chosen to suit the graph")


@dataclass(frozen=True)
class Choices:
    """The options that are a trainer's settings."""

    similarity: Annotated[Similarity | None, _option("kl or expected_likelihood.", metavar="NAME")] = None
    dimension: Annotated[int | None, _option("The length of each mean.", min=1, metavar="N")] = None
    epochs: Annotated[
        int | None, _option("The most epochs; the learning rate falls over them.", min=1, metavar="N")
    ] = None
    batch: Annotated[int | None, _option("Triples in each step.", min=1, metavar="N")] = None
    negatives: Annotated[str | None, _option("Wrong answers for each query.", metavar="N|all")] = None
    own_negatives: Annotated[bool, _option("Draw them for each query apart, which is slower.", "--own-negatives")] = (
        False
    )
    fixed_variance: Annotated[bool, _option("Learn only means: the TransE baseline.", "--fixed-variance")] = False
    no_inverse_relations: Annotated[
        bool, _option("Give each relation one row, with no second for heads.", "--no-inverse-relations")
    ] = False
    loss: Annotated[Loss | None, _option("infonce or bpr.", metavar="NAME")] = None
    temperature: Annotated[float | None, _option("What InfoNCE divides scores by.")] = None
    learning_rate: Annotated[float | None, _option("Adam's highest learning rate.")] = None
    weight_decay: Annotated[float | None, _option("How fast the means shrink towards zero.")] = None
    seed: Annotated[int | None, _option("The same seed gives the same model; 0 by default.", min=0, metavar="N")] = None

    def arguments(self) -> dict[str, Any]:
        """Those of `Client.trainer`."""
        chosen = asdict(self)
        chosen["shared_negatives"] = not chosen.pop("own_negatives")
        chosen["inverse_relations"] = not chosen.pop("no_inverse_relations")
        if self.negatives not in (None, "all"):
            if not (self.negatives.isdecimal() and len(self.negatives) < 19):
                raise InvalidArgument(f"--negatives is {quote(self.negatives)}; it must be a whole number, or all")
            chosen["negatives"] = int(self.negatives)
        return chosen


def train(
    triples: Annotated[Path, typer.Argument(metavar="TRAIN", help="The triples to learn from.")],
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="The file to write, NAME.safetensors or, with --server, a name there."),
    ],
    *,
    valid: Annotated[Path | None, typer.Option(help="Triples that choose the best epoch, and when to stop.")] = None,
    test: Annotated[Path | None, typer.Option(help="Triples to rank once, at the end.")] = None,
    patience: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many epochs without a better validation MRR.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    device: Device = "auto",
    choices: Choices,
    files: FileOptions,
    remote: Remote,
) -> None:
    """Train a model on a file of triples. Ctrl-C saves the best model so far."""
    inputs, chosen = [triples, valid, test, remote.token_file], choices.arguments()
    check_paths(inputs)
    if patience and not valid:
        raise InvalidArgument("--patience needs --valid, as only validation triples can show when to stop")
    target = (
        ServerTarget(model, remote, overwrite) if remote.server else FileTarget(Path(model), inputs, overwrite, device)
    )
    with sigterm_as_interrupt(), target.connect() as client:
        splits = read_splits(triples, valid, test, files)
        if not valid:
            note("without --valid, all planned epochs run, and the last one is kept")
        with progress("Setting up the tables"):
            trainer = client.trainer(splits.train, **splits.labels, **chosen)
        with trainer:
            summary = _train_and_save(trainer, Run(trainer, splits.valid, patience), target)
        try:
            if splits.test and summary.run.stopped != "interrupted":
                with progress("Ranking the test triples") as advance:
                    summary.test = splits.test.rank(summary.snapshot, splits.valid, advance)
        finally:  # the model is saved, whatever becomes of its test
            summary.print_json() if as_json else summary.print_text()
        with contextlib.suppress(Error):  # its lease would run out, but a server would list it until then
            client.delete_model(summary.snapshot.name)
    if summary.run.stopped == "interrupted":
        raise Cancelled(f"interrupted; the best model so far is {summary.place}")


def _train_and_save(trainer: Trainer, run: Run, target: FileTarget | ServerTarget) -> Summary:
    start = time.monotonic()
    with stop_requests() as check:
        try:
            run.train(check)
        except Interrupted:
            note("saving the best model so far; press Ctrl-C again to give it up")
        seconds = time.monotonic() - start
        with progress("Saving"):
            snapshot = run.best.model if run.best else trainer.snapshot()
            place = target.save(trainer, snapshot, run.stopped != "interrupted")
    return Summary(target.kind, place, snapshot, snapshot.info(), run, seconds)
