"""`gausscore import pykeen`: a model file from a saved PyKEEN run."""

from pathlib import Path
from typing import Annotated

import typer

from gausscore.errors import InvalidArgument
from gausscore_server.cli.files import check_paths
from gausscore_server.cli.imported import Out, announce
from gausscore_server.cli.output import AsJson, progress


def import_pykeen(
    saved_dir: Annotated[
        Path, typer.Argument(metavar="SAVED_DIR", help="The folder with trained_model.pkl and training_triples/.")
    ],
    out: Out,
    as_json: AsJson = False,
) -> None:
    """Make a model file from a KG2E model that PyKEEN saved. None of the pickle's code is run."""
    if not saved_dir.is_dir():
        raise InvalidArgument(f"{saved_dir} is no folder; name the one that PyKEEN's save_to_directory wrote")
    check_paths((path for pattern in ("*.pkl", "training_triples/*") for path in saved_dir.glob(pattern)), out)
    with progress(f"Writing {out}"):
        from gausscore_server.formats import pykeen

        catalogue = pykeen.import_pykeen(saved_dir, out)
    announce(out, catalogue, as_json)
