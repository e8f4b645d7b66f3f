"""`gausscore evaluate` for a table of items: its options, its files, and its report."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from gausscore import Gaussian, Metrics, Model, ModelInfo
from gausscore.errors import InvalidArgument
from gausscore.results import write_csv
from gausscore_server.cli.options import panel, tag_groups
from gausscore_server.cli.output import counted, note, print_table, progress, say
from gausscore_server.cli.reading import FileOptions, check_labels_kept, model_lookup, reading
from gausscore_server.formats.tabular.label_maps import read_labels
from gausscore_server.formats.tabular.lookup import Lookup
from gausscore_server.formats.tabular.pairs import Pairs, read_pairs
from gausscore_server.formats.tabular.reader import Reader
from gausscore_server.formats.tensors.tables import read_gaussians

_option = panel("For a table of items")
Ids = NDArray[np.int64]


@dataclass(frozen=True)
class ItemOptions:
    """The options that only a model without relations takes."""

    queries: Annotated[
        Path | None, _option("The queries' Gaussians: tensors named mean, and variance, log_variance or std.")
    ] = None
    query_labels: Annotated[Path | None, _option("The labels of those queries, one a line.")] = None
    where: Annotated[
        list[str] | None,
        _option("Rank among items with this tag, or any of a,b,c. Repeat it for all of.", metavar="TAGS"),
    ] = None
    where_not: Annotated[
        list[str] | None, _option("Leave out items with this tag, or any of a,b,c.", metavar="TAGS")
    ] = None

    def paths(self) -> list[Path | None]:
        return [self.queries, self.query_labels]


@dataclass(frozen=True)
class ItemReport:
    """The metrics, and each query's key as its file has it."""

    metrics: Metrics
    names: list[str]

    def as_dict(self) -> dict[str, Any]:
        return {**self.metrics.as_dict(), "ties": self.metrics.ties, "version": self.metrics.version}

    def save_ranks(self, path: Path) -> None:
        """A CSV file with a row for each query that was ranked."""
        found = self.metrics
        assert found.ranks is not None
        columns: dict[str, Any] = {"rank": found.ranks, "candidates": found.candidates, **(found.per_row or {})}
        ranked = np.flatnonzero(~np.isnan(found.ranks))
        names = [self.names[row] for row in ranked]
        write_csv(path, {"query": names, **{name: values[ranked].tolist() for name, values in columns.items()}})

    def show(self) -> None:
        found = self.metrics
        at_k = found.recall, found.precision, found.ndcg, found.mrr_at, found.hits
        rows = ([f"{k:,}", *(f"{each[k]:.4f}" for each in at_k)] for k in found.hits)
        print_table([">k", ">Recall", ">Precision", ">nDCG", ">MRR", ">Hits"], rows)
        say()
        say(f"MAP {found.map:.4f}, MRR {found.mrr:.4f}, mean rank of the best relevant item {found.mean_rank:,.1f}")
        ranked = counted(found.rows, "query", "queries")
        say(f"{ranked}, {counted(found.positives, 'relevant item')}, {found.ties} ranks, model version {found.version}")
        if found.skipped_rows:
            say(f"Queries skipped for having no relevant item among their candidates: {found.skipped_rows:,}")
        if found.skipped_positives:
            say(f"Relevant items skipped for being unknown or no candidates: {found.skipped_positives:,}")


@dataclass(frozen=True)
class ItemTest:
    """The files of relevant and of seen items, and how to read them."""

    test: Path
    known: list[Path]
    files: FileOptions
    raw: bool
    skip_unknown: bool

    def evaluate(self, model: Model, info: ModelInfo, options: ItemOptions, **arguments: Any) -> ItemReport:
        """`arguments` are further ones of `Model.evaluate_items`."""
        lookup, known = model_lookup(model, info), [] if self.raw else self.known
        with reading(self.files, lookup) as reader, progress("Reading interactions"):
            gaussians, of_queries, names = _read_queries(reader, options)
            pairs = read_pairs(reader, self.test, of_queries, self.skip_unknown, is_graded=True)
            seen = [read_pairs(reader, path, of_queries, self.skip_unknown, is_graded=False) for path in known]
        asked, excluded = np.arange(len(names)), [(each.queries, each.items) for each in seen]
        if gaussians is None:  # the queries are items, and each is left out of its own answers
            asked, firsts = np.unique(pairs.queries, return_index=True)
            asked, names = asked[asked >= 0], pairs.cells.take(firsts[asked >= 0]).column(0).to_pylist()
            excluded += [] if self.raw else [(asked, asked)]
        rows = _rows_of_each(asked, pairs.queries, pairs.items)
        if not any(map(len, rows)):
            problem = f"has no rows to evaluate: all {len(pairs.cells):,} have an unknown label"
            raise InvalidArgument(f"{self.test} {problem}")
        if excluded:
            owners, items = map(np.concatenate, zip(*excluded, strict=True))
            arguments["exclude"] = [items[own] for own in _rows_of_each(asked, owners, items)]
        if pairs.grades is not None:
            arguments["grades"] = [pairs.grades[own] for own in rows]
        arguments |= {"where": tag_groups(options.where), "where_not": tag_groups(options.where_not)}
        try:
            with progress("Ranking") as advance:
                relevant = [pairs.items[own] for own in rows]
                found = model.evaluate_items(gaussians or asked, relevant, on_progress=advance, **arguments)
        except InvalidArgument as error:
            if error.field == "relevant" and error.index:
                query, place, *_ = *error.index, 0
                raise pairs.cells.error(rows[query][place], str(error)) from None
            raise
        check_labels_kept(lookup, info, {found.version or ""})
        if not (self.raw or known):
            note("no query's seen items were left out; pass the training interactions as --known")
        return ItemReport(_with_unknown(found, pairs), names)


def _read_queries(reader: Reader, options: ItemOptions) -> tuple[Gaussian | None, Lookup | None, list[str]]:
    """The Gaussians of --queries, how a file's keys are found among them, and their names."""

    if not options.queries:
        if options.query_labels:
            raise InvalidArgument("--query-labels names the rows of --queries; give that too")
        return None, None, []
    gaussians = read_gaussians(options.queries, "query")
    count, plain = len(gaussians.mean), Reader(replace(reader.layout, columns=None))
    plain.notes = reader.notes
    labels = read_labels(plain, options.query_labels, count) if options.query_labels else None
    return gaussians, Lookup.of((count, 0), [labels, None]), labels or list(map(str, range(count)))


def _rows_of_each(asked: Ids, queries: Ids, items: Ids) -> list[Ids]:
    """For each of the sorted `asked` queries, its rows with a known item, in the order of the file."""
    order = np.flatnonzero(items >= 0)
    order = order[queries[order].argsort(kind="stable")]
    starts, stops = (queries[order].searchsorted(asked, side).tolist() for side in ("left", "right"))
    return [order[start:stop] for start, stop in zip(starts, stops, strict=True)]


def _with_unknown(found: Metrics, pairs: Pairs) -> Metrics:
    """Add the queries and the relevant items that were skipped for an unknown label, and so never sent."""
    is_unknown = (pairs.queries < 0) | (pairs.items < 0)
    positives = np.count_nonzero(is_unknown if pairs.grades is None else is_unknown & (pairs.grades > 0))
    rows = found.skipped_rows + len(np.unique(pairs.cells.codes[pairs.queries < 0, 0]))
    return replace(found, skipped_rows=rows, skipped_positives=found.skipped_positives + int(positives))
