"""Updates, removals and tags through a real server, against a plain NumPy copy of the model."""

import asyncio
import tracemalloc

import numpy as np
import pytest

import gausscore_server
from gausscore import AsyncClient, Gaussian, InvalidArgument
from tests import oracle
from tests.copies import Copy, follow_random_changes
from tests.graphs import Graph, is_interpreted

ROW = Gaussian(np.zeros((1, 5)), np.ones((1, 5)))


@pytest.mark.parametrize("labelled", [False, True])
def test_random_changes_leave_the_model_that_a_plain_copy_holds(device_client, labelled):
    graph = Graph.random(entities=20, known=150, labelled=labelled)
    follow_random_changes(device_client, graph, 2 if is_interpreted(device_client) else 25)


def test_changes_that_reach_many_pages_give_the_version_of_an_upload(client):
    graph = Graph.random(entities=64 * 1024 - 1, dimension=1, known=3000, labelled=True)
    plain, random = Copy(graph), np.random.default_rng(0)
    model = plain.put(client, "paged")
    while graph.counts[0] <= 64 * 1024:
        model = model.update(**plain.change(random))
    plain.check(model)
    assert plain.put(client, "uploaded").version == model.version


def test_a_small_update_copies_nothing_of_the_size_of_the_model():
    graph = Graph.random(entities=200_000, known=200_000, labelled=True)
    with gausscore_server.embedded(device="cpu") as client:
        model = graph.put(client, "shared").update(entities=([0], ROW))
        tracemalloc.start()
        try:
            model = model.update(entities=(["new"], ROW), add=True, known=[["new", "r0", "é 1"]])
            model.update(remove=[7], tag={"sale": ["new"]})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 8 * 200_000  # the size of the labels' offsets alone


def test_undoing_every_change_gives_back_the_first_version(client):
    graph = Graph.random(known=60, labelled=True)
    first = graph.put(client, "undone")
    changed = first.update(remove="é 3", tag={"sale": ["é 1"], "empty": []})
    assert changed.info().tags == {"empty": 0, "sale": 1}
    assert changed.update(untag={"empty": None}).version != changed.version
    row = oracle.rows(graph.entities, [3])
    back = client.model("undone").update(entities=(["é 3"], row), add=True, known=graph.known, untag={"sale": None})
    assert back.version == first.version


@pytest.fixture(scope="module")
def shop(client):
    graph = Graph.random(known=40, labelled=True)
    return graph.put(client, "shop", tags={"sale": [1, 3], "shoes": ["é 3", "é 4"]}).update(remove=["é 3"])


@pytest.mark.parametrize("key", [3, "é 3"])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, key: model.score(key, 0, 0),
        lambda model, key: model.score([0] * 50, 0, [key] * 50),
        lambda model, key: model.embeddings(entities=[key]),
        lambda model, key: model.top_k(heads=key, relations=0, k=1),
        lambda model, key: model.top_k(heads=0, relations=0, k=1, candidates=[key]),
        lambda model, key: model.score_candidates(heads=0, relations=0, candidates=[key]),
        lambda model, key: model.evaluate([[key, "r0", key] if key != 3 else [0, 0, key]]),
        lambda model, key: model.evaluate([[0, 0, 1]], candidates=[key]),
        lambda model, key: model.evaluate([[0, 0, 1]], tail_negatives=[[key]]),
        lambda model, key: model.update(entities=([key], ROW)),
        lambda model, key: model.update(known=[[key, "r0", key] if key != 3 else [key, 0, 0]]),
        lambda model, key: model.update(remove=[key]),
        lambda model, key: model.update(tag={"sale": [key]}),
        lambda model, key: model.update(untag={"sale": [key]}),
    ],
)
def test_naming_a_removed_entity_is_an_error_that_says_so(shop, call, key):
    with pytest.raises(InvalidArgument, match=r"3'?, which was removed from the model"):
        call(shop, key)


def test_a_removed_entity_is_unknown_to_look_ups_and_can_be_skipped(shop):
    assert shop.look_up(["é 3", "é 4"]).entities.tolist() == [-1, 4]
    assert "é 3" not in shop.look_up("é 3 ", suggest=True).near_entities
    report = shop.evaluate([[0, 0, 3], [0, 0, 1]], skip_unknown=True, filtered=False)
    assert (report.skipped.tolist(), report.tail.candidates.tolist()) == ([0], [11])


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"remove": ["é 1", "sock"]}, r"remove\[1\] is 'sock', which is no entity"),
        ({"remove": [1], "entities": ([1], ROW)}, "the same update also gives it new values"),
        ({"remove": [1], "tag": {"sale": [2, 1]}}, r"tag\['sale'\]\[1\] is 1, which was removed"),
        ({"remove": [0, 1, 2, *range(4, 12)]}, "that would remove every entity"),
        ({"remove": [[0, 1], [2, 4]]}, "it must be a list of keys"),
        ({"entities": ([3], ROW), "add": True}, "needs a label, not an id"),
        ({"tag": {"new": [1], "shoes": ["é 1", "sock"]}}, r"tag\['shoes'\]\[1\] is 'sock'"),
        ({"tag": {"new": np.ones(12, bool)}}, "flatnonzero"),
        ({"tag": {"": [1]}}, "a name must have 1 to 256 bytes"),
        ({"tag": {7: [1]}}, "names are text"),
        ({"tag": ["sale"]}, "must map the name of each tag to its keys"),
        ({"untag": {"sael": [1]}}, "'sael', which is no tag of the model"),
        ({"untag": {"sael": None}}, "'sael', which is no tag of the model"),
    ],
)
def test_a_bad_update_names_its_cause_and_changes_nothing(shop, update, message):
    with pytest.raises(InvalidArgument, match=message):
        shop.update(**update)
    assert shop.info().tags == {"sale": 1, "shoes": 1}


def test_an_upload_like_another_model_keeps_its_tags_and_removals_unless_it_gives_its_own(client, shop):
    tables = Graph.random(1)
    tables.entities.mean[3] = np.nan  # the row of a removed entity is ignored
    kept = tables.put(client, "alike", like=shop).read()
    assert (kept.removed.tolist(), kept.tags["shoes"].tolist()) == ([3], [4])
    own = tables.put(client, "alike", like=shop, removed=[3, 4]).read()
    assert (own.tags["shoes"].tolist(), np.isin(own.known[:, ::2], [3, 4]).any()) == ([], False)
    assert Graph.random(1).put(client, "alike", like=shop, removed=[], tags={}).read().tags is None


def test_a_trainer_keeps_the_tags_that_it_starts_from(client):
    start = Graph.random(labelled=True).put(client, "tagged start", tags={"sale": [1, 3]})
    with client.trainer([["é 0", "r0", "new"], ["é 1", "r1", "é 2"]], start=start) as trainer:
        contents = trainer.snapshot().read()
    assert (contents.tags["sale"].tolist(), contents.entity_labels[-1]) == ([1, 3], "new")


def test_tags_and_removals_too_large_for_one_message_come_back_whole(client):
    count = 300_000
    tags = {f"tag {i}": np.arange(i, count // 2, 2000) for i in range(2000)} | {"most": np.arange(count // 2)}
    items = Gaussian(np.zeros((count, 1), np.float16), np.ones((1, 1)))
    model = client.put_model("tagged", entities=items, similarity="kl", tags=tags, removed=np.arange(count // 2, count))
    contents = model.read()
    assert contents.tags.keys() == tags.keys()
    assert all(np.array_equal(contents.tags[name], ids) for name, ids in tags.items())
    assert np.array_equal(contents.removed, np.arange(count // 2, count))
    client.delete_model("tagged")


def test_the_asynchronous_client_changes_a_model_in_the_same_way(server, client):
    plain = Copy(Graph.random(known=30, labelled=True), {"a": {1, 2}}, {11})
    plain.graph.known = plain.graph.known[(plain.graph.known != 11).all(1)]

    async def change():
        async with AsyncClient(server.target) as connected:
            model = await plain.put(connected, "awaited")
            await model.update(**plain.change(np.random.default_rng(3)))

    asyncio.run(change())
    plain.check(client.model("awaited"))


def test_a_change_to_a_wide_table_gives_the_version_of_an_upload(client):
    """A page of such a table is read in several pieces."""
    graph = Graph.random(entities=1100, dimension=300)
    model = graph.put(client, "wide").update(entities=([1000], Gaussian(np.full((1, 300), 9.0), 2.0)))
    graph.entities.mean[1000], graph.entities.spread[1000] = 9, 2
    assert graph.put(client, "wide").version == model.version
    client.delete_model("wide")
