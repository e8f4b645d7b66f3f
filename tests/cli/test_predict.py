"""`gausscore predict`, against answers worked out by hand."""

import pytest

from gausscore import Gaussian
from tests.commands import gausscore


def labels(outcome):
    return [answer["label"] for answer in outcome.json["answers"]]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("--head a --relation next -k 3", ["c", "a", "d"]),
        ("--head a --relation next -k 3 --keep-known", ["b", "c", "a"]),
        ("--tail d --relation next -k 99999999999999999999", ["c", "d", "b", "a", "Eastbourne"]),
        ("--head c --tail c", ["same", "next"]),
        ("--head 0 --relation 0 --ids -k 1", ["c"]),
    ],
)
def test_answers_come_best_first(line, query, expected):
    assert labels(gausscore("predict", *line, *query.split(), "--json")) == expected


def test_an_answer_has_its_rank_id_label_and_score(line, write):
    query = "predict", *line, "--head", "a", "--relation", "next", "--candidates", write("some.txt", "Eastbourne\nd\n")
    first, second = gausscore(*query, "--json").json["answers"]
    assert first == {"rank": 1, "id": 3, "label": "d", "score": pytest.approx(-(2.9**2) / 2)}
    assert second["label"] == "Eastbourne"
    assert gausscore(*query).out.splitlines()[2].split() == ["1", "d", "-4.2050"]


def test_an_items_neighbours_leave_it_out_and_their_labels_stay_text(client, server):
    items = ["x", "[bold red]y[/] :smile:", "\x1b[2Jz\n"]
    client.put_model(
        "items", entities=Gaussian([[0.0], [1], [3]], [1, 1, 1]), similarity="wasserstein", entity_labels=items
    )
    query = "predict", "items", "--server", server.target, "--item", "x"
    assert labels(gausscore(*query, "--json")) == items[1:]
    assert labels(gausscore(*query, "--keep-known", "--json")) == items
    table = gausscore(*query).out
    assert items[1] in table and r"\x1b[2Jz\n" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("--head a", "give two of --head, --relation and --tail"),
        ("--item a", "line has relations"),
        ("--head eastbourne --relation next", "--head is 'eastbourne', which is no entity of the model; did you mean"),
        ("--head a --relation nxt", "--relation is 'nxt', which is no relation"),
        ("--head a --relation 0 --ids", "--head is 'a'; with --ids"),
        ("--tail 5 --relation 0 --ids", "--tail is 5; the model's entity ids run from 0 to 4"),
    ],
)
def test_a_bad_query_names_its_option(line, query, message):
    assert message in gausscore("predict", *line, *query.split()).error
