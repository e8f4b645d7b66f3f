"""`gausscore compare`: two models on the same test set, with each metric's paired difference."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import gausscore
from gausscore import Comparison, Metrics
from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.connection import MODEL_HELP, Device, Remote, model_file, open_model
from gausscore_server.cli.destination import check_paths
from gausscore_server.cli.evaluation.items import ItemOptions, ItemReport, ItemTest
from gausscore_server.cli.evaluation.options import UNFILTERED, Confidence, Known, Ks, Raw, Side, Test, Ties, parse_ks
from gausscore_server.cli.evaluation.pairing import NamedModel, Overlap, shared_lookup
from gausscore_server.cli.options import SkipUnknown, panel
from gausscore_server.cli.output import AsJson, counted, note, print_json, print_table, progress, say
from gausscore_server.cli.reading import FileOptions, reading
from gausscore_server.formats.tabular.triples import read_triples

_TITLES = {"mrr": "MRR", "map": "MAP", "ndcg": "nDCG", "mean_rank": "Mean rank"}
_option = panel("For tables of items")


@dataclass(frozen=True)
class PairedItemOptions:
    """`ItemOptions` for two models, each of which may have queries of its own."""

    queries: Annotated[list[Path] | None, _option("The queries' Gaussians: once for both, or once for each.")] = None
    query_labels: Annotated[list[Path] | None, _option("The labels of those queries, likewise.")] = None
    where: Annotated[list[str] | None, _option("Rank among items with these tags.", metavar="TAGS")] = None
    where_not: Annotated[list[str] | None, _option("Leave out items with these tags.", metavar="TAGS")] = None

    def for_each(self) -> list[ItemOptions]:
        given = [paths or [] for paths in (self.queries, self.query_labels)]
        if max(map(len, given)) > 2:
            raise InvalidArgument("give --queries and --query-labels once for both models, or once for each")
        queries, labels = ([paths[end] if paths else None for end in (0, -1)] for paths in given)
        return [ItemOptions(*pair, self.where, self.where_not) for pair in zip(queries, labels, strict=True)]


def compare(
    model_a: Annotated[str, typer.Argument(metavar="MODEL_A", help=MODEL_HELP)],
    model_b: Annotated[str, typer.Argument(metavar="MODEL_B", help="The model to compare it with.")],
    *,
    test: Test,
    known: Known = None,
    raw: Raw = False,
    side: Side = "both",
    ties: Ties = "realistic",
    ks: Ks = "1,3,10",
    confidence: Confidence = 0.95,
    skip_unknown: SkipUnknown = False,
    shared: Annotated[
        bool, typer.Option("--shared", help="Rank among the entities that both models have; implies --skip-unknown.")
    ] = False,
    as_json: AsJson = False,
    device: Device = "auto",
    items: PairedItemOptions,
    files: FileOptions,
    remote: Remote,
) -> None:
    """Rank the same test set with two models, and report each metric's difference, its interval and a p-value."""
    known, for_items = known or [], items.for_each()
    check_paths([model_file(model_a, remote), model_file(model_b, remote), test, *known, remote.token_file])
    check_paths([*(items.queries or []), *(items.query_labels or [])])
    if not 0 < confidence < 1:
        raise InvalidArgument(f"--confidence is {confidence}; it must be between 0 and 1")
    run = _Run(test, known, files, raw, skip_unknown or shared, {"ties": ties, "ks": parse_ks(ks)})
    with open_model(model_a, remote, device) as first, open_model(model_b, remote, device) as second:
        a, b = NamedModel(model_a, first, first.info()), NamedModel(model_b, second, second.info())
        if a.info.relations and items != PairedItemOptions():
            raise InvalidArgument(f"{model_a} has relations; --queries and --where are for tables of items")
        if not a.info.relations and (shared or side != "both"):
            raise InvalidArgument(f"{model_a} is a table of items; --shared and --side are for models with relations")
        overlap = Overlap.of(a, b, side == "relation")
        noun = "relations" if side == "relation" else "entities"
        if any(overlap.lone) and not (shared and len(overlap.shared)):
            remedy = "; --shared ranks among those that both have" if a.info.relations and len(overlap.shared) else ""
            raise InvalidArgument(f"the models have different {noun}: {overlap.describe(a, b)}{remedy}")
        if any(overlap.lone):
            note(f"left out of the candidates: {overlap.describe(a, b)}")
        results, skipped = run.triples(a, b, overlap, side) if a.info.relations else run.items(a, b, overlap, for_items)
    comparison = gausscore.compare(*results, confidence=confidence)
    models = [
        {"name": each.name, "version": result.version, f"unshared_{noun}": len(lone)}
        for each, result, lone in zip((a, b), results, overlap.lone, strict=True)
    ]
    if as_json:
        print_json({**comparison.as_dict(), "a": models[0], "b": models[1], "skipped": skipped, "ties": ties})
    else:
        _print_comparison(comparison, models, "test triples" if a.info.relations else "queries", skipped)


@dataclass(frozen=True)
class _Run:
    """What both models are evaluated on. The methods give the two results, and how much was skipped."""

    test: Path
    known: list[Path]
    files: FileOptions
    raw: bool
    skip_unknown: bool
    options: dict[str, Any]

    def triples(self, a: NamedModel, b: NamedModel, overlap: Overlap, side: str) -> tuple[list[Any], dict[str, int]]:

        with reading(self.files, shared_lookup(a, b)) as reader, progress("Reading triples"):
            test, *known = (read_triples(reader, path, self.skip_unknown) for path in (self.test, *self.known))
        if not len(test.ids):
            raise InvalidArgument(f"{self.test} has no triples whose labels both models have")
        if not all(keys.is_labelled for keys in (test, *known) if len(keys.ids)):
            _require_same_ids(overlap, Overlap.of(a, b, side != "relation"))
        options = {**self.options, "side": side, "filtered": not self.raw}
        options["known"] = [keys.as_written() for keys in known if len(keys.ids)] or None
        options["candidates"], reports = overlap.shared if any(overlap.lone) else None, []
        for each in (a, b):
            with progress(f"Ranking with {each.name}") as advance:
                reports.append(each.model.evaluate(test.as_written(), on_progress=advance, **options))
        if not self.raw and np.any(reports[0].both.candidates != reports[1].both.candidates):
            note("the models know different triples; pass all that either knows as --known, so that both filter alike")
        elif not (self.raw or known or a.info.known_triples):
            note(UNFILTERED)
        return reports, {"test": len(test.skipped), "known": sum(len(keys.skipped) for keys in known)}

    def items(
        self, a: NamedModel, b: NamedModel, overlap: Overlap, own: list[ItemOptions]
    ) -> tuple[list[Any], dict[str, int]]:
        if self.files.ids:
            _require_same_ids(overlap)
        test_set = ItemTest(self.test, self.known, self.files, self.raw, self.skip_unknown)
        ours, theirs = (
            test_set.evaluate(each.model, each.info, options, per_row=True, **self.options)
            for each, options in zip((a, b), own, strict=True)
        )
        skipped = {"queries": ours.metrics.skipped_rows, "relevant": ours.metrics.skipped_positives}
        return [ours.metrics, _in_order(theirs, ours.names)], skipped


def _require_same_ids(*overlaps: Overlap) -> None:
    if not all(each.has_same_ids for each in overlaps):
        raise InvalidArgument("the files hold ids, but the models give their labels different ids; use labels")


def _in_order(report: ItemReport, names: list[str]) -> Metrics:
    """A report's metrics, with its rows in the order of these queries."""
    places, found = {name: place for place, name in enumerate(report.names)}, report.metrics
    if lone := sorted(places.keys() ^ set(names)):
        raise InvalidArgument(
            f"the models have different queries: only one has {quote(lone[0])}, of {len(lone):,} such"
        )
    order = [places[name] for name in names]
    assert found.ranks is not None and found.candidates is not None and found.per_row
    per_row = {name: values[order] for name, values in found.per_row.items()}
    return replace(found, ranks=found.ranks[order], candidates=found.candidates[order], per_row=per_row)


def _print_comparison(found: Comparison, models: list[dict[str, Any]], unit: str, skipped: dict[str, int]) -> None:
    rows = []
    for name, each in found.metrics.items():
        metric, at, k = name.partition("@")
        digits = ",.1f" if name == "mean_rank" else ".4f"
        gaps = (f"{value:+{digits}}" for value in (each.difference, *each.interval))
        title = _TITLES.get(metric, metric.title()) + at + k
        p_value = f"{each.p_value:.2g}" if each.p_value >= 1e-9 else "<1e-09"
        rows.append([title, f"{each.a:{digits}}", f"{each.b:{digits}}", *gaps, p_value])
    print_table(["Metric", ">A", ">B", ">A - B", f">{found.confidence * 100:g}% from", ">to", ">p"], rows)
    say()
    for letter, model in zip("AB", models, strict=True):
        say(f"{letter} is {model['name']}, version {model['version']}")
    say(f"Paired t-tests on {found.pairs:,} {unit}; the p-values are two-sided, and not adjusted for their number")
    nouns = {"test": ["test triple"], "known": ["known triple"], "queries": ["query", "queries"]}
    if counts := [counted(count, *nouns.get(name, ["relevant item"])) for name, count in skipped.items() if count]:
        say(f"Skipped: {' and '.join(counts)}")
