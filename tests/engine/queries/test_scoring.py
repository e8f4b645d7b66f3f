import numpy as np
import pytest
from hypothesis import strategies as st

from gausscore import Gaussian, InvalidArgument
from tests import oracle
from tests.graphs import GRAPHS, SEEDS, Graph, assert_close, for_all, is_interpreted


def test_scores_match_the_oracle_in_any_broadcast(device_client):
    axes = st.lists(st.sampled_from([1, 3]), max_size=3)

    @for_all(device_client, GRAPHS, SEEDS, st.tuples(axes, axes, axes))
    def _(graph, seed, shapes):
        random = np.random.default_rng(seed)
        h, r, t = (random.integers(count, size=shape) for count, shape in zip(graph.counts, shapes, strict=True))
        model = graph.put(device_client)
        scores = model.score(graph.keys(h), graph.keys(r, relations=True), graph.keys(t))
        graph.check(scores, h, r, t)
        assert scores.version == model.version


@pytest.mark.parametrize("kind", oracle.TRIPLE_KINDS)
def test_a_pair_has_the_same_bits_in_every_call_and_batch(device_client, kind):
    graph = Graph.random(entities=37, dimension=19, similarity=kind)
    graph.entities.variance[1] *= 1e9  # this query needs other arithmetic than its batch mates
    model, triples = graph.put(device_client), np.array([[0, 1, 5], [1, 0, 9], [2, 2, 2], [3, 0, 36], [4, 1, 1]])
    heads, relations, tails = triples.T
    scores = graph.served(model, triples, "tail")
    targets = scores[range(5), tails]
    assert np.array_equal(model.score(heads, relations, tails), targets)
    assert [model.score(*triple) for triple in triples[:2]] == list(targets[:2])
    best = model.top_k(heads=heads, relations=relations, k=37)
    assert np.array_equal(best.scores, np.take_along_axis(scores, np.array(best.ids), 1))
    inline = model.score_candidates(heads=oracle.rows(graph.entities, heads), relations=relations, candidates=range(37))
    assert np.array_equal(inline, scores)
    ranks = model.evaluate(triples, side="tail", filtered=False).tail.pessimistic_ranks
    assert np.array_equal(ranks, (scores >= targets[:, None]).sum(1))


@pytest.mark.parametrize("inverse", [False, True])
def test_heads_tails_and_relations_can_each_be_asked_for(device_client, inverse):
    graph = Graph.random(inverse_relations=inverse, similarity="expected_likelihood", scale=-2.0)
    model = graph.put(device_client)
    for side in ("head", "relation", "tail"):
        graph.served(model, graph.triples(3), side)


@pytest.mark.parametrize("inverse", [False, True])
def test_inline_gaussians_score_as_the_entities_they_copy(client, inverse):
    graph = Graph.random(inverse_relations=inverse)
    model, (h, r, t) = graph.put(client), graph.triples(4).T
    heads, tails = oracle.rows(graph.entities, h), oracle.rows(graph.entities, t)
    for ends in ((heads, t), (h, tails), (heads, tails)):
        graph.check(model.score(ends[0], r, ends[1]), h, r, t)
    graph.check(model.score(oracle.rows(graph.entities, 7), 1, [2, 3]), 7, 1, [2, 3])


@pytest.mark.parametrize("kind", oracle.PAIR_KINDS)
def test_a_table_of_items_answers_by_id_and_inline(device_client, kind):
    random, exact = np.random.default_rng(1), kind != "kl"
    items, new = oracle.gaussians(random, 20, 7), oracle.gaussians(random, 2, 1, 7)
    model = device_client.put_model("items", entities=items, similarity=kind, exact=exact)
    for asked, query in ((new, new), ([[3], [4]], oracle.rows(items, [[3], [4]]))):
        scores = model.score_items(asked, range(20))
        assert_close(scores, oracle.pair_scores(kind, query, items, exact), oracle.pair_tolerance(kind, query, items))
    best = model.top_k(items=[3, 4], k=5, exclude=[[3], [4]])
    assert [list(ids) for ids in best.ids] == [oracle.top_k(scores[i], 5, set(range(20)) - {3 + i}) for i in (0, 1)]


def _extreme(random, count, dimension, case):
    shape = (count, dimension)
    if case == "nearly equal means":
        return Gaussian(*np.float32([1000 + 0.001 * random.integers(4, size=shape), np.full(shape, 1e-6)]))
    low, high = {"tiny": (-12, -11), "huge": (11, 12), "mixed": (-12, 12)}[case]
    return Gaussian(*np.float32([random.normal(size=shape), 10 ** random.uniform(low, high, shape)]))


@pytest.mark.parametrize("case", ["tiny", "huge", "mixed", "nearly equal means"])
def test_extreme_values_stay_within_the_tolerance(device_client, case):
    random, is_slow = np.random.default_rng(2), is_interpreted(device_client)
    for dimension in [6] if is_slow else [1, 50, 4096]:
        entities, relations = (_extreme(random, count, dimension, case) for count in (5, 2))
        relations.mean[:] -= relations.mean.round() * (case == "nearly equal means")
        for kind in oracle.TRIPLE_KINDS:
            graph = Graph(entities, relations, kind)
            graph.served(graph.put(device_client), graph.triples(3), "tail")
        for kind in [] if is_slow else oracle.PAIR_KINDS:
            model = device_client.put_model("items", entities=entities, similarity=kind)
            query = oracle.rows(entities, [[0], [1]])
            expected = oracle.pair_scores(kind, query, entities), oracle.pair_tolerance(kind, query, entities)
            assert_close(model.score_items([[0], [1]], range(5)), *expected)


def test_candidate_lists_may_differ_in_length_repeat_and_be_empty(device_client):
    graph, lists = Graph.random(labelled=True), [[4, 4, 0], [], [11], range(12)]
    scores = graph.put(device_client).score_candidates(
        tails=[0, 1, 2, 3], relations="r1", candidates=[graph.keys(ids) for ids in lists]
    )
    for tail, (own, ids) in enumerate(zip(scores, lists, strict=True)):
        graph.check(own, np.array(ids, int), 1, tail, "head")


@pytest.mark.parametrize(
    "shapes",
    [
        [(300, 1, 1), (1, 3, 1), (1, 1, 400)],
        [(1, 400), (), (700, 1)],
        [(20, 1, 30), (20, 1, 1), (20, 500, 1)],
        [(280_000,), (280_000,), (280_000,)],
        [(), (), (280_000,)],
        [(70, 50, 1), (70, 1, 1), (70, 50, 9)],
    ],
)
def test_large_calls_give_the_bits_of_small_ones(client, shapes):
    graph, random = Graph.random(entities=50), np.random.default_rng(3)
    model = graph.put(client)
    cube = model.score(*np.ix_(*map(range, graph.counts)))
    graph.check(cube, *np.ix_(*map(range, graph.counts)))
    h, r, t = (random.integers(count, size=shape) for count, shape in zip(graph.counts, shapes, strict=True))
    assert np.array_equal(model.score(h, r, t), cube[h, r, t])


def test_long_candidate_lists_give_the_bits_of_short_ones(client):
    graph, random = Graph.random(dimension=64), np.random.default_rng(4)
    model, triples = graph.put(client), graph.triples(5)
    lists = [random.integers(12, size=size) for size in (400_000, 0, 3, 900_000, 50)]
    scores = model.score_candidates(heads=triples[:, 0], relations=triples[:, 1], candidates=lists)
    for own, row, ids in zip(scores, graph.served(model, triples, "tail"), lists, strict=True):
        assert np.array_equal(own, row[ids])


@pytest.mark.parametrize("is_inline", [False, True])
def test_many_short_candidate_lists_give_the_bits_of_few(client, is_inline):
    graph, random = Graph.random(), np.random.default_rng(5)
    model, (heads, relations, _) = graph.put(client), graph.triples(50_000).T
    cube, lengths = model.score(*np.ix_(*map(range, graph.counts))), random.choice([0, 0, 1, 2, 9], len(heads))
    tails = random.integers(12, size=lengths.sum())
    given, lists = oracle.rows(graph.entities, heads) if is_inline else heads, np.split(tails, lengths.cumsum()[:-1])
    scores = model.score_candidates(heads=given, relations=relations, candidates=lists)
    assert np.array_equal(np.concatenate(scores), cube[heads.repeat(lengths), relations.repeat(lengths), tails])


def test_empty_and_scalar_inputs_keep_their_shapes(client):
    model = Graph.random(labelled=True).put(client)
    assert model.score("é 1", "r0", "é 2").shape == model.score(1, 0, 2).shape == ()
    assert model.embeddings(entities="é 1").mean.shape == (5,)
    assert model.score([], [], []).shape == (0,)
    wide = np.zeros(100_000, int)
    assert model.score(wide[:, None, None], wide[:, None], []).shape == (100_000, 100_000, 0)
    assert model.score_candidates(heads=[], relations=[], candidates=[1]) == []
    assert [len(each) for each in model.score_candidates(heads=[0, 1], relations=0, candidates=[])] == [0, 0]
    assert model.top_k(heads=[], relations=0).ids == model.hard_negatives(np.empty((0, 3), int)).ids == []
    assert [len(ids) for ids in model.top_k(heads=0, relations=0, candidates=[]).ids] == [0]


def test_a_label_is_text_and_never_a_number(client):
    graph = Graph.random(entities=6, entity_labels=["nan", "NA", "null", "007", "7", ""])
    model = graph.put(client)
    graph.check(model.score(graph.entity_labels, 0, ""), np.arange(6), 0, 5)
    with pytest.raises(InvalidArgument, match="ids run from 0 to 5"):
        model.score(7, 0, 0)


ONES = np.ones(5)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.score([0, -1], 0, 0), r"heads\[1\] is -1; the model's entity ids run from 0 to 11"),
        (lambda m: m.score(0, 0, [[0], [12]]), r"tails\[1, 0\] is 12"),
        (lambda m: m.score(0, 3, 0), "relations is 3; the model's relation ids run from 0 to 2"),
        (lambda m: m.score("É 10", 0, 0), "no entity of the model; did you mean 'é 10'"),
        (lambda m: m.score([0, 1], 0, [0, 1, 2]), "do not broadcast"),
        (lambda m: m.score([0.0], 0, 0), "not float"),
        (lambda m: m.score([0, "é 1"], 0, 0), "not int and str"),
        (lambda m: m.score(Gaussian([0, np.nan, 0, 0, 0], ONES), 0, 0), r"heads.mean\[1\] is nan"),
        (lambda m: m.score(Gaussian(ONES, -ONES), 0, 0), r"heads.variance\[0\] is -1.0"),
        (lambda m: m.score(Gaussian(ONES[:4], 1.0), 0, 0), "4 dimensions; the model has 5"),
        (lambda m: m.score(Gaussian(ONES * 1e30, ONES), 0, 0), "no finite kl score"),
        (lambda m: m.score_items(0, 0), "two of heads, relations and tails"),
        (lambda m: m.top_k(heads=0), "two of heads, relations and tails"),
        (lambda m: m.top_k(heads=[[0]], relations=0), "one query or a vector"),
        (lambda m: m.top_k(heads=0, relations=0, k=0), "k is 0"),
        (lambda m: m.top_k(heads=[0, 1], relations=0, exclude=[[1], [2, 99]]), r"exclude\[1, 1\] is 99"),
        (lambda m: m.score_candidates(heads=[0, 1], relations=0, candidates=[[1]]), "1 lists for 2 queries"),
        (lambda m: m.hard_negatives([[0, 0, 1]], side="both"), "one of head, tail"),
    ],
)
def test_a_bad_query_is_told_what_is_wrong_and_where(client, ask, message):
    with pytest.raises(InvalidArgument, match=message):
        ask(Graph.random(labelled=True).put(client))


@pytest.mark.parametrize(
    ("shape", "index", "ask"),
    [
        ((2, 3), (1, 2), lambda m, heads: m.score(heads, 0, 0)),
        ((300, 40), (250, 7), lambda m, heads: m.score(heads, 0, 0)),
        ((4,), (2,), lambda m, heads: m.top_k(heads=heads, relations=0)),
        ((600,), (555,), lambda m, heads: m.top_k(heads=heads, relations=0)),
        ((9000,), (8765,), lambda m, heads: m.top_k(heads=heads, relations=0, candidates=[[1]] * 9000)),
    ],
)
def test_an_inline_gaussian_without_a_finite_score_is_named_in_small_and_in_sliced_calls(client, shape, index, ask):
    means = np.zeros((*shape, 5))
    means[index] = 1e30
    with pytest.raises(InvalidArgument, match="no finite kl score") as raised:
        ask(Graph.random().put(client), Gaussian(means, 1.0))
    assert (raised.value.field, raised.value.index) == ("queries", index)
    assert f"queries{list(index)} has" in str(raised.value)


@pytest.mark.parametrize("inverse", [False, True])
def test_triples_that_touch_changed_rows_score_as_in_a_model_that_always_had_them(device_client, inverse):
    graph, new = (Graph.random(seed, entities=200, inverse_relations=inverse) for seed in (0, 1))
    model, changed = graph.put(device_client), np.array([3, 150])
    model = model.update(entities=(changed, oracle.rows(new.entities, changed)))
    model = model.update(entities=([200], oracle.rows(new.entities, [0])), add=True)
    parts = [np.vstack([part, fresh[:1]]) for part, fresh in zip(*map(_parts, (graph, new)), strict=True)]
    for part, fresh in zip(parts, _parts(new), strict=True):
        part[changed] = fresh[changed]
    plain = Graph(Gaussian(*parts), graph.relations, inverse_relations=inverse).put(device_client, "plain")
    ends = np.array([0, 3, 7, 150, 200])
    heads, relations, tails = (each.ravel() for each in np.meshgrid(ends, range(3), ends))
    assert np.array_equal(model.score(heads, relations, tails), plain.score(heads, relations, tails))
    for asked in ({"tails": ends, "relations": 1}, {"heads": ends[:1], "relations": 1}, {"heads": ends, "tails": 3}):
        assert np.array_equal(*(each.top_k(**asked, k=3).scores for each in (model, plain)))


def _parts(graph):
    return graph.entities.mean, graph.entities.variance
