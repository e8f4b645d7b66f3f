"""`gausscore classify`: how well a model tells true triples from false ones, and each triple's probability."""

from pathlib import Path
from typing import Annotated

import typer

from gausscore import Classification
from gausscore.errors import InvalidArgument
from gausscore_server.cli.connection import Device, ModelArgument, Remote, model_file, open_model
from gausscore_server.cli.destination import Output, Overwrite, check_paths, save_and_print
from gausscore_server.cli.options import SkipUnknown
from gausscore_server.cli.output import AsJson, counted, note, print_table, progress, say
from gausscore_server.cli.reading import FileOptions, model_lookup, reading
from gausscore_server.formats.tabular.triples import read_triples


def classify(
    model: ModelArgument,
    *,
    valid: Annotated[Path, typer.Option(help="True triples to fit the thresholds and the calibration on.")],
    valid_false: Annotated[Path, typer.Option(help="False triples to fit them on.")],
    test: Annotated[Path, typer.Option(help="True triples to classify.")],
    test_false: Annotated[Path, typer.Option(help="False triples to classify.")],
    skip_unknown: SkipUnknown = False,
    output: Annotated[Path | None, typer.Option(help="Save each test triple's probability in this CSV file.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    device: Device = "auto",
    files: FileOptions,
    remote: Remote,
) -> None:
    """Tell true triples from false ones, and report accuracy, F1, ROC AUC and calibration."""
    paths = {"valid": valid, "valid_false": valid_false, "test": test, "test_false": test_false}
    inputs = [model_file(model, remote), *paths.values(), remote.token_file]
    check_paths(inputs)
    destination = Output(output, inputs, overwrite) if output else None

    with open_model(model, remote, device) as handle:
        info, sets = handle.info(), {}
        if not info.relations:
            raise InvalidArgument(f"{model} is a table of items; only a model with relations can classify triples")
        with reading(files, model_lookup(handle, info)) as reader, progress("Reading triples"):
            for name, path in paths.items():
                is_true = not name.endswith("false")
                sets[name] = read_triples(reader, path, skip_unknown, is_true)
                if not len(sets[name].ids):
                    whose = " whose labels the model has" if len(sets[name].skipped) else ""
                    raise InvalidArgument(f"{path} has no {'true' if is_true else 'false'} triples{whose}")
        by_label = all(keys.is_labelled for keys in sets.values())
        with progress("Scoring") as advance:
            triples = (keys.as_written() if by_label else keys.ids for keys in sets.values())
            result = handle.classify(*triples, on_progress=advance)
    skipped = {name: len(keys.skipped) for name, keys in sets.items()}
    if result.contradictions:
        note(f"{counted(result.contradictions, 'triple')} given as both true and false counted once as each")
    json = as_json and {**result.as_dict(), "skipped": skipped}
    save_and_print(destination, result.save_probabilities, json, lambda: _print_figures(result, sum(skipped.values())))


def _print_figures(result: Classification, skipped: int) -> None:
    figures = result.accuracy, result.f1, result.roc_auc, result.brier_score, result.calibration_error
    print_table([">Accuracy", ">F1", ">ROC AUC", ">Brier score", ">Calibration error"], [[f"{x:.4f}" for x in figures]])
    say()
    true = int(result.truth.sum())
    say(f"{true:,} true and {len(result.truth) - true:,} false test triples, model version {result.version}")
    say(
        f"Relations with a rule of their own: {len(result.by_relation):,}."
        f" Test triples of other relations, which follow the overall rule: {result.fallback_triples:,}"
    )
    if skipped:
        say(f"Skipped for an unknown label: {counted(skipped, 'triple')}")
