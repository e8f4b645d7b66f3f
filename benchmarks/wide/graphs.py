"""The work on a knowledge graph: queries, evaluation, training and changes."""

import shutil

import numpy as np

import gausscore
from benchmarks.tables import random_gaussians
from benchmarks.wide.inputs import DIMENSION
from benchmarks.wide.interfaces import Cases, Ways, wait

case = CASES = Cases()


def top_k(model, queries, command=None, k=10, **options):
    return Ways(
        lambda client: client.model(model).top_k(**queries, k=k, **options),
        ("top_k", {"model": model, "queries": queries, "k": k, **options}),
        command,
    )


@case("`put_model`, a graph with labels and triples")
def _(inputs):
    arguments = inputs.graph_arguments()
    return Ways(lambda client: client.put_model("uploaded", **arguments))


@case("`read`, a graph")
def _(inputs):
    model = inputs.graph()
    return Ways(lambda client: client.model(model).read())


@case("`top_k`, one query")
def _(inputs):
    head = inputs.entity_labels[1]
    return top_k(
        inputs.graph(), {"heads": [head], "relations": [0]}, f"predict @{inputs.graph()} --ids --head 1 --relation 0"
    )


@case("`top_k`, one query, a tenth of all entities")
def _(inputs):
    k = inputs.size.entities // 10
    command = f"predict @{inputs.graph()} --ids --head 1 --relation 0 -k {k}"
    return top_k(inputs.graph(), {"heads": [1], "relations": [0]}, command, k=k)


@case("`top_k`, a batch, or `predict` from a file")
def _(inputs):
    queries = inputs.test()[0][:, :2]
    command = f"predict @{inputs.graph()} --queries {inputs.file('queries', queries)} --output out.csv --overwrite"
    return top_k(inputs.graph(), {"heads": queries[:, 0], "relations": queries[:, 1]}, command)


@case("`top_k` of relations, or `predict` from a file")
def _(inputs):
    ends = inputs.test(count=inputs.size.rows)[0][:, ::2]
    command = f"predict @{inputs.graph()} --queries {inputs.file('ends', ends)} --output out.parquet --overwrite"
    return top_k(inputs.graph(), {"heads": ends[:, 0], "tails": ends[:, 1]}, command)


@case("`top_k` within 50 candidates each")
def _(inputs):
    heads, relations, _ = inputs.triples(inputs.size.rows).T
    candidates = inputs.draw(inputs.size.entities, (len(heads), 50))
    return top_k(inputs.graph(), {"heads": heads, "relations": relations}, candidates=candidates)


@case("`hard_negatives`")
def _(inputs):
    model, triples = inputs.graph(), inputs.triples(inputs.size.queries)
    return Ways(lambda client: client.model(model).hard_negatives(triples))


@case("`score`, by label")
def _(inputs):
    model, triples = inputs.graph(), inputs.labelled(inputs.triples(inputs.size.rows))
    body = {"model": model, "queries": {"heads": triples[:, 0], "relations": triples[:, 1]}, "answers": triples[:, 2]}
    return Ways(lambda client: client.model(model).score(triples), ("score", body))


@case("`score_candidates`, 50 each")
def _(inputs):
    model, (heads, relations, _) = inputs.graph(), inputs.triples(inputs.size.rows).T
    queries, candidates = {"heads": heads, "relations": relations}, inputs.draw(inputs.size.entities, (len(heads), 50))
    return Ways(
        lambda client: client.model(model).score_candidates(**queries, candidates=candidates),
        ("score_candidates", {"model": model, "queries": queries, "candidates": candidates}),
    )


@case("`look_up`")
def _(inputs):
    model, labels = inputs.graph(), inputs.entity_labels[inputs.draw(inputs.size.entities, inputs.size.rows)]
    return Ways(lambda client: client.model(model).look_up(labels), ("look_up", {"model": model, "labels": labels}))


@case("`embeddings`")
def _(inputs):
    model, ids = inputs.graph(), inputs.draw(inputs.size.entities, inputs.size.rows)
    return Ways(
        lambda client: client.model(model).embeddings(entities=ids),
        ("get_embeddings", {"model": model, "entities": ids}),
    )


@case("`evaluate`")
def _(inputs):
    model, (triples, file) = inputs.graph(), inputs.test()
    return Ways(
        lambda client: client.model(model).evaluate(triples),
        ("evaluate", {"model": model, "triples": triples}),
        f"evaluate @{model} --test {file}",
    )


@case("`evaluate` with known triples, by relation, with a bootstrap")
def _(inputs):
    model, (triples, file), known = inputs.graph(), inputs.test(), inputs.train
    return Ways(
        lambda client: client.model(model).evaluate(triples, known=known, by_relation=True, bootstrap=1000),
        command=f"evaluate @{model} --test {file} --known {inputs.train_file} --by-relation --bootstrap 1000",
    )


@case("`evaluate` among 50 negatives each")
def _(inputs):
    model, (triples, file) = inputs.graph(), inputs.test(count=inputs.size.rows)
    negatives = inputs.draw(inputs.size.entities, (len(triples), 50))
    np.save(inputs.interfaces.folder / "negatives.npy", negatives)
    return Ways(
        lambda client: client.model(model).evaluate(triples, tail_negatives=negatives),
        ("evaluate", {"model": model, "triples": triples, "tail_negatives": negatives}),
        f"evaluate @{model} --test {file} --tail-negatives negatives.npy",
    )


@case("`evaluate` relations")
def _(inputs):
    model, (triples, file) = inputs.graph(), inputs.test(count=inputs.size.rows)
    return Ways(
        lambda client: client.model(model).evaluate(triples, side="relation"),
        ("evaluate", {"model": model, "triples": triples, "side": "relation"}),
        f"evaluate @{model} --test {file} --side relation --ranks ranks.csv --overwrite",
    )


@case("`compare` two graphs")
def _(inputs):
    a, b, (triples, file) = inputs.graph(), inputs.graph("rival"), inputs.test()
    return Ways(
        lambda client: gausscore.compare(*(wait(client.model(name).evaluate(triples)) for name in (a, b))),
        command=f"compare @{a} @{b} --test {file}",
    )


@case("`classify`")
def _(inputs):
    options = ["valid", "valid-false", "test", "test-false"]
    model, (sets, files) = (
        inputs.graph(),
        zip(*(inputs.test(n, inputs.size.queries // 3) for n in options), strict=True),
    )
    named = " ".join(f"--{option} {file}" for option, file in zip(options, files, strict=True))
    return Ways(lambda client: client.model(model).classify(*sets), command=f"classify @{model} {named}")


@case("`train` for one epoch, and publish")
def _(inputs):
    def train(client):
        trainer = wait(client.trainer(triples, dimension=24, negatives=48, epochs=1))
        wait(trainer.epoch())
        wait(trainer.publish("trained"))
        wait(trainer.close())

    triples, options = inputs.train, "--dimension 24 --negatives 48 --epochs 1 --overwrite"
    return Ways(train, command=f"train {inputs.train_file} @trained-by-command {options}")


@case("`train`: go on from a model, take 20 steps, and make a snapshot")
def _(inputs):
    def train(client):
        trainer = wait(client.trainer(batch, start=client.model(model)))
        for _ in range(20):
            wait(trainer.step(batch))
        wait(trainer.snapshot())
        wait(trainer.close())

    model, batch = inputs.graph(), inputs.test()[0]
    return Ways(train)


@case("`update` a graph: one new entity with two triples")
def _(inputs):
    def add(client):
        label = f"new {inputs.random.integers(1 << 60)}"
        known = [(label, relation, other), (other, relation, label)]
        return client.model(model).update(entities=([label], row), add=True, known=known)

    model, row = inputs.graph("live"), random_gaussians(1, DIMENSION)
    relation, other = inputs.relation_labels[0], inputs.entity_labels[0]
    return Ways(add)


@case("`update` a graph: many triples")
def _(inputs):
    model = inputs.graph("live")
    return Ways(lambda client: client.model(model).update(known=inputs.triples(inputs.size.rows)))


@case("`import tables`, with labels and triples")
def _(inputs):
    given = inputs.graph_arguments()
    tables = {"entity": given["entities"], "relation": given["relations"]}
    tensors = {f"{noun}_{part}": getattr(rows, part) for noun, rows in tables.items() for part in ("mean", "variance")}
    np.savez(inputs.interfaces.folder / "tables.npz", **tensors)
    entities, relations = (inputs.file(noun, given[f"{noun}_labels"][:, None]) for noun in tables)
    files = f"--entities {entities} --relations {relations} --known {inputs.train_file}"
    return Ways(command=f"import tables tables.npz imported.safetensors --similarity kl {files}", on_server=False)


@case("`serve` a graph: start, load it, and stop")
def _(inputs):
    folder = inputs.interfaces.folder
    (folder / "alone").mkdir(exist_ok=True)
    shutil.copyfile(folder / "models" / f"{inputs.graph()}.safetensors", folder / "alone" / "kg.safetensors")
    return Ways(command="serve alone", on_server=False)
