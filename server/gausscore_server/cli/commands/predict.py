"""`gausscore predict`: the best answers to one query."""

from pathlib import Path
from typing import Annotated

import typer

from gausscore import Model, ModelInfo
from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.connection import Device, ModelArgument, Remote, open_model
from gausscore_server.cli.files import check_paths
from gausscore_server.cli.output import AsJson, note, print_json, print_table
from gausscore_server.cli.reading import FileOptions, check_labels_kept, model_lookup, reading
from gausscore_server.models.unknown import unknown_label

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
    keep_known: Annotated[
        bool, typer.Option("--keep-known", help="Include the model's known answers, or the item itself.")
    ] = False,
    ids: Annotated[
        bool | None, typer.Option("--ids/--no-ids", help="Whether numbers are ids, even if the model has labels.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="That of the candidates, if not UTF-8.", show_default=False)] = "utf-8",
    as_json: AsJson = False,
    device: Device = "auto",
    remote: Remote,
) -> None:
    """Show the best tails, heads, relations or items for one query."""
    named = {"head": head, "relation": relation, "tail": tail, "item": item}
    given = {name: text for name, text in named.items() if text is not None}
    if not (asked := _ANSWERS.get(tuple(given))):
        raise InvalidArgument("give two of --head, --relation and --tail; or, for a model without relations, --item")
    check_paths([candidates])
    with open_model(model, remote, device) as handle:
        info = handle.info()
        if info.relations and asked == "item":
            raise InvalidArgument(f"{model} has relations; give two of --head, --relation and --tail")
        if not info.relations and asked != "item":
            raise InvalidArgument(f"{model} has no relations; give --item")
        query = {name: _as_key(handle, info, name, text, ids) for name, text in given.items()}
        lookup = among = None
        if candidates:
            from gausscore_server.formats.tabular import read_candidates

            lookup = model_lookup(handle, info, _is_labelled(info, asked))
            with reading(FileOptions(encoding=encoding, ids=ids), lookup) as reader:
                among = read_candidates(reader, candidates, table=int(asked == "relation"))
        best = handle.top_k(
            **{f"{name}s": [key] for name, key in query.items()},  # type: ignore[arg-type]
            k=min(k, max(info.entities, info.relations)),
            candidates=among,
            exclude=[query["item"]] if asked == "item" and not keep_known else None,
            exclude_known=not keep_known,
        )
        if lookup:
            check_labels_kept(lookup, info, best.version)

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
    if info.known_triples and not keep_known:
        note("answers that the model already knows are left out; --keep-known includes them")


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
