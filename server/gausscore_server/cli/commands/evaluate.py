"""`gausscore evaluate`: ranking metrics for a file of test triples, or of queries and their relevant items."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from gausscore.errors import InvalidArgument
from gausscore_server.cli.connection import Device, ModelArgument, Remote, model_file, open_model
from gausscore_server.cli.destination import Output, Overwrite, check_paths, save_and_print
from gausscore_server.cli.evaluation.candidates import CandidateFiles
from gausscore_server.cli.evaluation.items import ItemOptions, ItemTest
from gausscore_server.cli.evaluation.options import UNFILTERED, Confidence, Known, Ks, Raw, Side, Test, Ties, parse_ks
from gausscore_server.cli.evaluation.report import print_report
from gausscore_server.cli.options import SkipUnknown
from gausscore_server.cli.output import AsJson, note, progress
from gausscore_server.cli.reading import FileOptions, check_labels_kept, model_lookup, reading
from gausscore_server.formats.tabular.triples import read_triples


def evaluate(
    model: ModelArgument,
    *,
    test: Test,
    known: Known = None,
    raw: Raw = False,
    side: Side = "both",
    ties: Ties = "realistic",
    ks: Ks = "1,3,10",
    by_relation: Annotated[
        bool, typer.Option("--by-relation", help="Add metrics for each relation and each relation type.")
    ] = False,
    bootstrap: Annotated[int, typer.Option(min=0, help="Add confidence intervals from this many resamples.")] = 0,
    confidence: Confidence = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of the resampling.")] = 0,
    skip_unknown: SkipUnknown = False,
    ranks: Annotated[Path | None, typer.Option(help="Save each triple's or query's ranks in this CSV file.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    device: Device = "auto",
    candidates: CandidateFiles,
    items: ItemOptions,
    files: FileOptions,
    remote: Remote,
) -> None:
    """Rank test triples or relevant items, and report metrics such as MRR, Hits@k and nDCG."""
    cutoffs, known = parse_ks(ks), known or []
    inputs = [model_file(model, remote), test, *known, *candidates.paths(), *items.paths(), remote.token_file]
    check_paths(inputs)
    output = Output(ranks, inputs, overwrite) if ranks else None

    with open_model(model, remote, device) as handle:
        info = handle.info()
        if not info.relations:
            if side != "both" or by_relation or bootstrap or any(candidates.paths()):
                problem = "takes no --side, --by-relation, --bootstrap, candidates or negatives"
                raise InvalidArgument(f"{model} is a table of items, which {problem}")
            test_set = ItemTest(test, known, files, raw, skip_unknown)
            found = test_set.evaluate(handle, info, items, ks=cutoffs, ties=ties, per_row=bool(output))
            return save_and_print(output, found.save_ranks, as_json and found.as_dict(), found.show)
        if items != ItemOptions():
            raise InvalidArgument(f"{model} has relations; --queries and --where are for a table of items")
        lookup = model_lookup(handle, info)
        with reading(files, lookup) as reader, progress("Reading triples"):
            triples = read_triples(reader, test, skip_unknown)
            if not len(triples.ids):
                reason = f": all {len(triples.skipped):,} have a label that the model lacks"
                raise InvalidArgument(f"{test} has no triples{f' to evaluate{reason}' if len(triples.cells) else ''}")
            filters, skipped_known = [], 0
            for path in known:
                keys = read_triples(reader, path, skip_unknown)
                if not len(keys.cells):
                    reader.notes.append(f"{path} has no triples")
                filters += [keys.ids] if len(keys.ids) else []
                skipped_known += len(keys.skipped)
            arguments = candidates.read(reader, triples, side == "relation")
        with progress("Ranking") as advance:
            report = handle.evaluate(
                triples.ids,
                known=filters or None,
                filtered=not raw,
                side=side,
                ties=ties,
                ks=cutoffs,
                by_relation=by_relation,
                bootstrap=bootstrap,
                confidence=confidence,
                seed=seed,
                on_progress=advance,
                **arguments,
            )
        check_labels_kept(lookup, info, {report.version})
    report = dataclasses.replace(
        report, triples=triples.as_written(), skipped=triples.skipped, skipped_known=skipped_known
    )
    if not (raw or filters or info.known_triples or candidates.head_negatives or candidates.tail_negatives):
        note(UNFILTERED)
    save_and_print(output, report.save_ranks, as_json and report.as_dict(), lambda: print_report(report, confidence))
