"""Classification and comparison on several ranks give what one process gives."""

from tests.commands import gausscore
from tests.graphs import Graph


def test_classify_and_compare_give_the_same_on_every_server(sharded, client, tmp_path):
    graph, results = Graph.random(entities=2100, labelled=True, inverse_relations=True), []
    sets = [graph.triple_keys(graph.triples(40, seed)) for seed in range(4)]
    (test := tmp_path / "test.txt").write_text("".join("\t".join(triple) + "\n" for triple in sets[0]), "utf-8")
    for each in (sharded, client):
        Graph.random(1, entities=2100, labelled=True).put(each, "rival")
        probabilities = graph.put(each, "spread").classify(*sets).probabilities.tolist()
        comparison = gausscore("compare", "spread", "rival", "--server", each.target, "--test", test, "--json").json
        results.append((probabilities, comparison))
    assert results[0] == results[1]
