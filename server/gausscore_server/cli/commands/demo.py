"""`gausscore demo`: train a small model, serve it, and show what it answers."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
import uvloop

from gausscore import Client, Model
from gausscore_server.cli import atlas
from gausscore_server.cli.commands.bench import LOAD_COLUMNS, Workload, load_row, measure
from gausscore_server.cli.connection import Device, private_server
from gausscore_server.cli.destination import Overwrite, RepeatableOutput
from gausscore_server.cli.evaluation.report import print_report
from gausscore_server.cli.output import print_table, progress, say

_NAME = "atlas"
_LOADS = {"1 caller": (1, False), "32 callers": (32, False), "32 callers, one stream": (32, True)}


def demo(
    save: Annotated[Path | None, typer.Option(help="Also write the model to this .safetensors file.")] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Train a small model of cities and countries, serve it, and show its answers, metrics and latencies."""
    output = RepeatableOutput(save, overwrite=overwrite) if save else None
    learned, held_out = atlas.facts()
    activity = "Starting a private gRPC server; the first run compiles its kernels"
    with TemporaryDirectory() as folder, private_server(activity, folder=folder, device=device) as client:
        handle = _train(client, learned)
        if output:
            with output.writing() as path:
                shutil.copyfile(Path(folder, f"{_NAME}.safetensors"), path)
        info = handle.info()
        say(f"Trained Gaussians for {info.entities} places and languages on {len(learned)} facts.")
        say(f"Serving it over gRPC on {info.device}.")
        _heading("Queries whose answers were held out of training")
        _show_answers(handle, held_out[::2])
        _heading(f"All {len(held_out)} held-out facts, each ranked among all entities")
        print_report(handle.evaluate(held_out))
        _heading("Top 10 for one query a call, with client and server in this one process")
        _show_latencies(client.target)
    say()
    if save:
        say(f"Next: gausscore predict {save} --head Kyoto --relation language --keep-known")
    else:
        say("Next: keep this model with `gausscore demo --save atlas.safetensors`, or `gausscore train` your own.")


def _train(client: Client, facts: list[atlas.Fact]) -> Model:
    with progress("Training; the first run compiles more kernels"), client.trainer(facts) as trainer:
        for _ in range(trainer.settings.epochs):
            trainer.epoch()
        return trainer.publish(_NAME)


def _heading(text: str) -> None:
    typer.secho(f"\n{text}\n", bold=True)


def _show_answers(model: Model, facts: list[atlas.Fact]) -> None:
    heads, relations, truths = zip(*facts, strict=True)
    best = model.top_k(heads=heads, relations=relations, k=2)
    answers = zip(heads, relations, truths, best.labels or (), best.scores, strict=True)
    print_table(
        ["Query", "Best answer", ">Score", "Runner-up", ">Score", "Right?"],
        (
            [f"{relation} of {head}", first, f"{high:.1f}", second, f"{low:.1f}", "yes" if first == truth else "no"]
            for head, relation, truth, (first, second), (high, low) in answers
        ),
    )


def _show_latencies(target: str) -> None:
    rows = []
    for title, (callers, stream) in _LOADS.items():
        workload = Workload(callers=callers, stream=stream, seconds=0.5, warmup=0.1)
        _, load, _ = uvloop.run(measure({"target": target}, _NAME, workload))
        rows.append([title, *load_row(load)[:4]])
    print_table(["Load", *LOAD_COLUMNS[:4]], rows)
