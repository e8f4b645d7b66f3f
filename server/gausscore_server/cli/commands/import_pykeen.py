"""`gausscore import pykeen`: a model file from a saved PyKEEN run."""

from pathlib import Path
from typing import Annotated

import typer

from gausscore.errors import InvalidArgument
from gausscore_server.cli.describing import Out, announce
from gausscore_server.cli.destination import ModelOutput, Overwrite
from gausscore_server.cli.output import AsJson, note, progress

_MODEL, _TRAINING = "trained_model.pkl", "training_triples"


def import_pykeen(
    saved_dir: Annotated[
        Path,
        typer.Argument(
            metavar="SAVED_DIR", help=f"The folder with {_MODEL} and {_TRAINING}/, or a file from save_model."
        ),
    ],
    out: Out,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Make a model file from a KG2E model that PyKEEN saved. None of the pickle's code is run."""
    model = saved_dir if saved_dir.is_file() else saved_dir / _MODEL
    if not model.is_file():
        problem = f"{saved_dir} has no {_MODEL}" if saved_dir.exists() else f"there is no folder {saved_dir}"
        raise InvalidArgument(f"{problem}; name the folder that PyKEEN's save_to_directory wrote")
    # Training triples that lie beside a model of another name may belong to another run.
    training = model.with_name(_TRAINING) if model.name == _MODEL and model.with_name(_TRAINING).is_dir() else None
    output = ModelOutput(out, [model, *(training.glob("*.*") if training else ())], overwrite)
    with output.writing() as path, progress(f"Writing {out}"):
        from gausscore_server.formats.tensors import pykeen

        catalogue = pykeen.import_pykeen(model, training, path, note)
    if not training:
        note(f"{saved_dir} has no {_TRAINING}/, so the model has no labels, and no known triples to filter by")
    announce(out, catalogue, as_json)
