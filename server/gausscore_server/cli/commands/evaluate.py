"""`gausscore evaluate`: link-prediction metrics for a file of test triples."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.candidate_files import CandidateFiles
from gausscore_server.cli.connection import Device, ModelArgument, Remote, open_model
from gausscore_server.cli.files import check_paths
from gausscore_server.cli.key_files import KeyReader, Layout, blame
from gausscore_server.cli.output import AsJson, counted, note, print_json, progress
from gausscore_server.cli.report import print_report


class Side(str, enum.Enum):
    both = "both"
    head = "head"
    tail = "tail"


class Ties(str, enum.Enum):
    realistic = "realistic"
    optimistic = "optimistic"
    pessimistic = "pessimistic"
    expected = "expected"


def evaluate(
    model: ModelArgument,
    *,
    test: Annotated[Path, typer.Option(help="The triples to rank.")],
    known: Annotated[
        list[Path] | None, typer.Option(help="True triples to filter by, besides the model's own; repeatable.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Keep other true answers among the candidates.")] = False,
    side: Annotated[Side, typer.Option(help="The end of each triple to rank.")] = Side.both,
    ties: Annotated[
        Ties, typer.Option(metavar="POLICY", help="Among equal scores: realistic, optimistic, pessimistic or expected.")
    ] = Ties.realistic,
    ks: Annotated[str, typer.Option(metavar="K,K,…", help="The cut-offs of Hits@k.")] = "1,3,10",
    by_relation: Annotated[
        bool, typer.Option("--by-relation", help="Add metrics for each relation and each relation type.")
    ] = False,
    bootstrap: Annotated[int, typer.Option(min=0, help="Add confidence intervals from this many resamples.")] = 0,
    confidence: Annotated[float, typer.Option(help="The intervals' coverage.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of the resampling.")] = 0,
    skip_unknown: Annotated[
        bool, typer.Option("--skip-unknown", help="Skip and count triples with a label that the model lacks.")
    ] = False,
    ranks: Annotated[Path | None, typer.Option(help="Save each triple's ranks in this CSV file.")] = None,
    as_json: AsJson = False,
    device: Device = "auto",
    candidates: CandidateFiles,
    layout: Layout,
    remote: Remote,
) -> None:
    """Rank test triples, and report MRR, Hits@k and mean rank."""
    cutoffs, known = _parse_ks(ks), known or []
    own_file = None if remote.server or not Path(model).is_file() else Path(model)
    check_paths([own_file, test, *known, *candidates.paths(), remote.token_file], ranks)
    with open_model(model, remote, device) as handle:
        info = handle.info()
        if not info.relations:
            raise InvalidArgument(f"{model} is a table of items; only a model with relations can rank triples")
        reader = KeyReader.for_model(handle, layout, info.has_entity_labels and info.has_relation_labels)
        with progress("Reading triples"):
            triples = reader.triples(test)
            if not len(triples.keys):
                raise InvalidArgument(f"{test} has no triples")
            filters = [file for file in map(reader.triples, known) if len(file.keys)]
            arguments, files = candidates.read(reader, triples)
        files["triples"] = triples
        files |= {f"known[{i}]" if len(filters) > 1 else "known": file for i, file in enumerate(filters)}
        with blame(files, "--skip-unknown skips such rows"), progress("Ranking") as advance:
            report = handle.evaluate(
                triples.keys,
                known=[file.keys for file in filters] or None,
                filtered=not raw,
                side=side.value,
                ties=ties.value,
                ks=cutoffs,
                skip_unknown=skip_unknown,
                by_relation=by_relation,
                bootstrap=bootstrap,
                confidence=confidence,
                seed=seed,
                on_progress=advance,
                **arguments,
            )
    if len(filters) < len(known):
        note(f"{next(path for path in known if path not in {file.path for file in filters})} has no triples")
    if len(report.skipped):
        count, first = counted(len(report.skipped), "triple"), triples.lines[report.skipped[0]]
        note(f"{test}: skipped {count} with an unknown label, the first on line {first}")
    if not (raw or filters or info.known_triples or candidates.head_negatives or candidates.tail_negatives):
        note("only the test triples filter these ranks; pass the training and validation triples as --known")
    try:
        if ranks:
            report.save_ranks(ranks)
    finally:  # a full disk must not cost the result of a long run
        if as_json:
            print_json(report.as_dict())
        else:
            print_report(report, confidence)


def _parse_ks(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and len(part) < 19 and int(part) for part in parts):
        raise InvalidArgument(f"--ks is {quote(text)}; it must be whole numbers from 1 up, as in 1,3,10")
    return list(map(int, parts))
