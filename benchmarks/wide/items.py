"""The work on a shop, which is a table of items: filters, approximate search, evaluation and changes."""

import numpy as np

import gausscore
from benchmarks.wide.graphs import top_k
from benchmarks.wide.interfaces import Cases, Ways, wait

case = CASES = Cases()
FILTERS = {
    "no filter": ({}, ""),
    "a filter that keeps most": ({"where": ["in_stock"]}, "--where in_stock"),
    "a filter of several tags": (
        {"where": ["in_stock", ["category-0", "category-1"]], "where_not": ["sale"]},
        "--where in_stock --where category-0,category-1 --where-not sale",
    ),
    "`recall=0.99`": ({"recall": 0.99}, "--recall 0.99"),
    "`recall=0.99` and a filter": ({"recall": 0.99, "where": ["in_stock"]}, "--recall 0.99 --where in_stock"),
}


def add_searches(name, options, flags):
    @case(f"`top_k` of items, one query, {name}")
    def _(inputs):
        if "recall" in options:
            inputs.learn_recall(options)
        return top_k(inputs.shop(), {"items": inputs.users(1)}, **options)

    @case(f"`top_k` of items, a batch or `predict` from a file, {name}")
    def _(inputs):
        if "recall" in options:
            inputs.learn_recall(options)
        model, items = inputs.shop(), inputs.item_labels[inputs.draw(inputs.items, inputs.size.queries)]
        command = f"predict @{model} --queries {inputs.file('items', items[:, None])} --output out.csv --overwrite"
        return top_k(model, {"items": items}, f"{command} {flags}", **options)


for name, (options, flags) in FILTERS.items():
    add_searches(name, options, flags)


def interactions(inputs):
    """Users with about 5 relevant and 50 seen items each, as arguments and as the command's options."""
    count, random = inputs.size.queries, inputs.random
    lengths = np.minimum(random.geometric([1 / 5, 1 / 50], (count, 2)), inputs.items // 4)
    lists = [np.split(inputs.item_labels[random.choice(inputs.items, a + b, replace=False)], [a]) for a, b in lengths]
    users, (relevant, seen) = inputs.users(count), zip(*lists, strict=True)
    np.savez(inputs.interfaces.folder / "users.npz", mean=users.mean, variance=users.variance)
    test, known = (
        inputs.file(name, ((str(user), item) for user, items in enumerate(each) for item in items), "user\titem\n")
        for name, each in (("relevant", relevant), ("seen", seen))
    )
    return users, list(relevant), list(seen), f"--queries users.npz --test {test} --known {known} --ks 10,100"


@case("`evaluate_items`")
def _(inputs):
    model, (users, relevant, seen, flags) = inputs.shop(), interactions(inputs)
    body = {"model": model, "queries": {"items": users}, "relevant": relevant, "exclude": seen, "ks": [10, 100]}
    return Ways(
        lambda client: client.model(model).evaluate_items(users, relevant, exclude=seen, ks=[10, 100]),
        ("evaluate_items", body),
        f"evaluate @{model} {flags}",
    )


@case("`evaluate_items` with a filter")
def _(inputs):
    model, (users, relevant, seen, flags) = inputs.shop(), interactions(inputs)
    return Ways(
        lambda client: client.model(model).evaluate_items(users, relevant, exclude=seen, where="in_stock"),
        command=f"evaluate @{model} {flags} --where in_stock",
    )


@case("`compare` two shops")
def _(inputs):
    def evaluate(client, name):
        return wait(client.model(name).evaluate_items(users, relevant, exclude=seen, ks=[10, 100], per_row=True))

    a, b, (users, relevant, seen, flags) = inputs.shop(), inputs.shop("rival-shop"), interactions(inputs)
    return Ways(
        lambda client: gausscore.compare(evaluate(client, a), evaluate(client, b)), command=f"compare @{a} @{b} {flags}"
    )


@case("`put_model`, a shop with labels and tags")
def _(inputs):
    arguments = inputs.shop_arguments()
    return Ways(lambda client: client.put_model("uploaded", **arguments))


@case("`info`, a shop with tags")
def _(inputs):
    model = inputs.shop()
    return Ways(lambda client: client.model(model).info(), ("get_model", {"model": model}), "models", on_files=False)


def add_updates(amount, count):
    def keys(inputs):
        return inputs.item_labels[inputs.random.choice(inputs.items, count(inputs.size), replace=False)]

    @case(f"`update` a shop: the rows of {amount}")
    def _(inputs):
        model, rows = inputs.shop("live-shop"), inputs.users(count(inputs.size))
        return Ways(lambda client: client.model(model).update(entities=(keys(inputs), rows)))

    @case(f"`update` a shop: the tags of {amount}")
    def _(inputs):
        model = inputs.shop("live-shop")
        return Ways(lambda client: client.model(model).update(tag={"sale": keys(inputs)}, untag={"sale": keys(inputs)}))

    @case(f"`update` a shop: remove {amount}, and add it again")
    def _(inputs):
        def remove_and_add(client):
            wait(client.model(model).update(remove=(removed := keys(inputs))))
            wait(client.model(model).update(entities=(removed, rows), add=True))

        model, rows = inputs.shop("live-shop"), inputs.users(count(inputs.size))
        return Ways(remove_and_add)


add_updates("one item", lambda size: 1)
add_updates("a tenth of it", lambda size: size.rows)


@case("`rollback`")
def _(inputs):
    model = inputs.shop("rolled-back")
    inputs.interfaces.client.put_model(model, **inputs.shop_arguments())
    return Ways(lambda client: client.rollback(model), command=f"rollback {model}", on_files=False)
