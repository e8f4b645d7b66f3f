"""`gausscore predict`: the best answers to one query, or to a file of them."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gausscore import Model, ModelInfo, TopK
from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.connection import Device, ModelArgument, Remote, model_file, open_model
from gausscore_server.cli.destination import Output, Overwrite, check_paths
from gausscore_server.cli.options import Recall, SkipUnknown, tag_groups
from gausscore_server.cli.output import AsJson, counted, note, print_json, print_table, progress, say
from gausscore_server.cli.reading import FileOptions, check_labels_kept, model_lookup, reading
from gausscore_server.models.unknown import unknown_label

_BATCH_QUERIES, _BATCH_ANSWERS = 1 << 12, 1 << 18
_ANSWERS = {
    ("head", "relation"): "tail",
    ("relation", "tail"): "head",
    ("head", "tail"): "relation",
    ("item",): "item",
}


def predict(
    model: ModelArgument,
    *,
    head: Annotated[str | None, typer.Option(help="With --relation, asks for tails; with --tail, relations.")] = None,
    relation: Annotated[str | None, typer.Option(help="The relation.")] = None,
    tail: Annotated[str | None, typer.Option(help="With --relation, asks for heads.")] = None,
    item: Annotated[str | None, typer.Option(help="In a model without relations, asks for similar items.")] = None,
    k: Annotated[int, typer.Option("-k", min=1, help="How many answers.")] = 10,
    candidates: Annotated[Path | None, typer.Option(help="Choose among these, one a line.")] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TAGS", help="Choose among entities with this tag, or any of a,b,c. Repeat it for all of."
        ),
    ] = None,
    where_not: Annotated[
        list[str] | None, typer.Option(metavar="TAGS", help="Leave out entities with this tag, or any of a,b,c.")
    ] = None,
    keep_known: Annotated[
        bool, typer.Option("--keep-known", help="Include the model's known answers, or the item itself.")
    ] = False,
    recall: Recall = None,
    queries: Annotated[Path | None, typer.Option(help="Answer each row of this file, into --output.")] = None,
    output: Annotated[Path | None, typer.Option(help="A .csv or .parquet file for the answers to --queries.")] = None,
    overwrite: Overwrite = False,
    skip_unknown: SkipUnknown = False,
    as_json: AsJson = False,
    device: Device = "auto",
    files: FileOptions,
    remote: Remote,
) -> None:
    """Show the best tails, heads, relations or items for one query, or save them for many."""
    named = {"head": head, "relation": relation, "tail": tail, "item": item}
    given = {name: text for name, text in named.items() if text is not None}
    if (queries or output) and (given or not (queries and output)):
        raise InvalidArgument("--queries and --output go together, in place of --head, --relation, --tail and --item")
    if not queries and tuple(given) not in _ANSWERS:
        raise InvalidArgument("give two of --head, --relation and --tail; or, for a model without relations, --item")
    inputs = [candidates, queries, model_file(model, remote), remote.token_file]
    check_paths(inputs)
    destination = Output(output, inputs, overwrite) if output else None
    with open_model(model, remote, device) as handle:
        options = {"where": tag_groups(where), "where_not": tag_groups(where_not), "recall": recall}
        search = _Search(handle, handle.info(), files, k, candidates, keep_known, options)
        if queries and destination:
            counts = search.save(queries, destination, skip_unknown)
            if as_json:
                print_json({**counts, "output": str(output), "versions": sorted(search.versions)})
            else:
                say(f"Wrote the answers to {counted(counts['queries'], 'query', 'queries')} to {output}")
        else:
            if search.info.relations and item is not None:
                raise InvalidArgument(f"{model} has relations; give two of --head, --relation and --tail")
            if not search.info.relations and item is None:
                raise InvalidArgument(f"{model} has no relations; give --item")
            query = {name: _as_key(handle, search.info, name, text, files.ids) for name, text in given.items()}
            (best,) = search.answer(_ANSWERS[tuple(query)], [{name: [key] for name, key in query.items()}])
            _print_answers(query, best, as_json)
    if search.info.known_triples and not keep_known and not as_json:
        note("answers that the model already knows are left out; --keep-known includes them")


@dataclass
class _Search:
    """What the options ask of every query, and the versions that have answered so far."""

    model: Model
    info: ModelInfo
    files: FileOptions
    k: int
    candidates: Path | None
    keep_known: bool
    options: dict[str, Any]
    """Further arguments of `top_k`."""
    versions: set[str] = field(default_factory=set)

    def answer(self, asked: str, batches: Iterable[dict[str, Any]], skip_unknown: bool = False) -> Iterator[TopK]:
        """The best answers to each batch of queries, which has a column of keys for each given role."""
        lookup, among = None, None
        if self.candidates:
            from gausscore_server.formats.tabular.lists import read_candidates

            lookup = model_lookup(self.model, self.info, _is_labelled(self.info, asked))
            with reading(self.files, lookup) as reader:
                among = read_candidates(reader, self.candidates, table=int(asked == "relation"))
        for queries in batches:
            best = self.model.top_k(
                **{f"{name}s": keys for name, keys in queries.items()},
                k=self._most_answers,
                candidates=among,
                exclude=np.array(queries["item"], object)[:, None] if asked == "item" and not self.keep_known else None,
                exclude_known=not self.keep_known,
                skip_unknown=skip_unknown,
                **self.options,
            )
            self.versions.add(best.version)
            yield best
        if lookup:
            check_labels_kept(lookup, self.info, self.versions)

    @property
    def _most_answers(self) -> int:
        return min(self.k, max(self.info.entities, self.info.relations))

    def save(self, path: Path, output: Output, skip_unknown: bool) -> dict[str, int]:
        """Write the answers to a file of queries. Returns how many were asked, skipped and left without an answer."""
        from gausscore_server.cli.prediction.answer_files import answer_writer
        from gausscore_server.cli.prediction.query_spool import QuerySpool
        from gausscore_server.formats.tabular.queries import read_queries

        done = unanswered = 0
        with output.writing() as temporary, tempfile.TemporaryFile(dir=temporary.parent) as file:
            with reading(self.files, model_lookup(self.model, self.info)) as reader, progress("Reading queries"):
                spool = QuerySpool(file, read_queries(reader, path, skip_unknown))
            if not spool.count:
                raise InvalidArgument(f"every query in {path} has a label that the model lacks")
            batches = spool.batches(min(max(_BATCH_ANSWERS // self._most_answers, 1), _BATCH_QUERIES))
            as_parquet = output.path.suffix.lower() == ".parquet"
            with answer_writer(temporary, as_parquet) as write, progress("Answering") as advance, spool.naming_rows():
                for best in self.answer(_ANSWERS[tuple(spool.roles)], batches, skip_unknown):
                    unanswered += write(spool.latest, best)
                    advance(done := done + len(best.ids), spool.count)
        if len(self.versions) > 1:
            note(f"the model changed meanwhile, so the answers come from {len(self.versions):,} of its versions")
        if unanswered:
            note(f"{counted(unanswered, 'query', 'queries')} had no answer, and so no row in {output.path}")
        return {"queries": done, "skipped": spool.skipped, "unanswered": unanswered}


def _print_answers(query: dict[str, int | str], best: TopK, as_json: bool) -> None:
    asked = _ANSWERS[tuple(query)]
    labels = best.labels[0].tolist() if best.labels else [None] * len(best.ids[0])
    answers = list(enumerate(zip(best.ids[0].tolist(), labels, best.scores[0], strict=True), 1))
    if as_json:
        rows = [
            {"rank": n, "id": key, "label": label, "score": float(str(score))} for n, (key, label, score) in answers
        ]
        print_json({"query": query, "side": asked, "version": best.version, "answers": rows})
        return
    print_table(
        [">Rank", asked.title(), ">Score"],
        ([n, key if label is None else label, f"{score:.4f}"] for n, (key, label, score) in answers),
    )


def _is_labelled(info: ModelInfo, name: str) -> bool:
    return info.has_relation_labels if name == "relation" else info.has_entity_labels


def _as_key(model: Model, info: ModelInfo, name: str, text: str, ids: bool | None) -> int | str:
    """An option's value as a label or an id that the model has."""
    noun, count = ("relation", info.relations) if name == "relation" else ("entity", info.entities)
    if _is_labelled(info, name) and not ids:
        found = model.look_up([text])
        if (found.relations if name == "relation" else found.entities)[0] >= 0:
            return text
        near = model_lookup(model, info).suggest(text, int(name == "relation"))
        raise InvalidArgument(f"--{name} is {unknown_label(text, noun, near)}")
    if not text.isdecimal() or len(text) > 18:
        raise InvalidArgument(f"--{name} is {quote(text)}; with --ids, or for a model without labels, it must be an id")
    if int(text) >= count:
        raise InvalidArgument(f"--{name} is {text}; the model's {noun} ids run from 0 to {count - 1}")
    return int(text)
