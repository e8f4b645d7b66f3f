"""`gausscore predict`: the best answers to one query."""

from pathlib import Path
from typing import Annotated

import typer

from gausscore import ModelInfo
from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.connection import Device, ModelArgument, Remote, open_model
from gausscore_server.cli.files import UTF8, check_paths
from gausscore_server.cli.key_files import KeyReader, Layout, blame
from gausscore_server.cli.output import AsJson, note, print_json, print_table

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
    ids: Annotated[bool, typer.Option("--ids", help="Keys are integer ids, even if the model has labels.")] = False,
    encoding: Annotated[str, typer.Option(help="That of the candidates, if not UTF-8.", show_default=False)] = UTF8,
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
        query = {
            name: text if _is_labelled(info, name) and not ids else _as_id(name, text) for name, text in given.items()
        }
        reader = KeyReader.for_model(handle, Layout(encoding=encoding, ids=ids), _is_labelled(info, asked))
        files = {"candidates": reader.entities(candidates)} if candidates else {}
        try:
            with blame(files):
                best = handle.top_k(
                    **{f"{name}s": [key] for name, key in query.items()},  # type: ignore[arg-type]
                    k=min(k, max(info.entities, info.relations)),
                    candidates=files["candidates"].keys if files else None,
                    exclude=[query["item"]] if asked == "item" and not keep_known else None,
                    exclude_known=not keep_known,
                )
        except InvalidArgument as error:
            if (name := (error.field or "").removesuffix("s")) not in query or error.index is None:
                raise
            raise InvalidArgument(f"--{name} is {str(error).partition(' is ')[2]}") from None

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


def _as_id(name: str, text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise InvalidArgument(f"--{name} is {quote(text)}; with --ids, or for a model without labels, it must be an id")
    return int(text)
