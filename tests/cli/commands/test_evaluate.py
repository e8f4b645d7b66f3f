"""`gausscore evaluate`, against ranks worked out by hand and PyKEEN's figures for WN18RR."""

import json
import unicodedata

import numpy as np
import pytest

from gausscore import Gaussian, Model
from tests.commands import gausscore


@pytest.fixture
def evaluate(line, write):
    """The tails of (a, next, ?) rank b, c, a, d, and the heads of (?, next, d) rank c, d, b, a."""
    return lambda *options, test="a next d\n": gausscore("evaluate", *line, "--test", write("test.txt", test), *options)


def ranks(outcome):
    return {side: outcome.json[side]["mean_rank"] for side in ("head", "tail") if side in outcome.json}


def test_two_commands_reproduce_pykeens_figures_for_wn18rr(wn18rr, tmp_path):
    model = tmp_path / "wn.safetensors"
    labels = "--entities", wn18rr / "entities.txt", "--relations", wn18rr / "relations.txt"
    known = "--known", wn18rr / "train.txt", "--known", wn18rr / "valid.txt"
    assert (
        gausscore("import", "tables", wn18rr / "tables.safetensors", model, "--similarity", "kl", *labels).status == 0
    )
    report = gausscore("evaluate", model, "--test", wn18rr / "test.txt", *known, "--json").json
    for side, expected in json.loads((wn18rr / "expected.json").read_text()).items():
        assert report[side]["mrr"] == pytest.approx(expected["mrr"], abs=2e-4)
        assert report[side]["mean_rank"] == pytest.approx(expected["mean_rank"], rel=1e-4)
        assert report[side]["hits"] == pytest.approx(expected["hits"], abs=5e-4)


def test_filtering_removes_the_models_triples_and_those_of_each_known_file(evaluate, write):
    assert ranks(evaluate("--raw", "--json")) == {"head": 4, "tail": 4}
    assert ranks(evaluate("--json")) == {"head": 4, "tail": 3}
    known = "--known", write("train.csv", "a,next,c\n"), "--known", write("valid.txt", "b\tnext\td\n")
    assert ranks(evaluate(*known, "--json")) == {"head": 3, "tail": 2}


def test_side_ties_and_ks_are_honoured(evaluate):
    for ties, rank in (("optimistic", 2), ("realistic", 2.5), ("pessimistic", 3)):  # a and c are equally near b
        outcome = evaluate("--side", "tail", "--ties", ties, "--ks", "2,5", "--json", test="b same c\n")
        assert ranks(outcome) == {"tail": rank}
        assert outcome.json["both"]["hits"] == {"2": rank <= 2, "5": 1}
    assert "--ks is '0,3'" in evaluate("--ks", "0,3").error


def test_candidates_for_the_run_a_side_or_a_relation_narrow_the_ranking(evaluate, write):
    everywhere, heads = write("all.txt", "c\nEastbourne\n"), write("heads.txt", "b\nc\n")
    typed = write("typed.csv", "relation,side,entity\nnext,tail,Eastbourne\nsame,both,a\n")
    assert ranks(evaluate("--candidates", everywhere, "--json")) == {"head": 2, "tail": 2}
    assert ranks(evaluate("--head-candidates", heads, "--json")) == {"head": 3, "tail": 3}
    assert ranks(evaluate("--candidates", everywhere, "--relation-candidates", typed, "--json")) == {
        "head": 2,
        "tail": 1,
    }

    for row, problem in (("next tail x", "'x', which is no entity"), ("nest head a", "'nest', which is no relation")):
        slip = write("slip.txt", f"same both a\n{row}\n")
        assert (
            f"{slip}, line 2: the key is {problem}"
            in evaluate("--tail-candidates", heads, "--relation-candidates", slip).error
        )


def test_each_triple_is_ranked_among_its_own_negatives(evaluate, write, tmp_path):
    test = "a next d\nb next c\n"
    np.save(tmp_path / "ids.npy", [[2, 4], [0, 4]])
    for negatives in (write("negatives.txt", "c Eastbourne\na Eastbourne\n"), tmp_path / "ids.npy"):
        assert ranks(evaluate("--tail-negatives", negatives, "--json", test=test)) == {"tail": (2 + 1) / 2}
    assert "has 2 rows; it needs one for each of the 1" in evaluate("--tail-negatives", tmp_path / "ids.npy").error


def test_the_tables_show_relations_types_and_intervals_and_ranks_are_saved(evaluate, tmp_path):
    outcome = evaluate("--by-relation", "--bootstrap", 50, "--confidence", 0.9, "--ranks", tmp_path / "ranks.csv")
    rows = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert "tail 0.3333 0.0000 1.0000 1.0000 3.0 -0.3333" in rows
    assert "90% from 0.2500 0.0000 0.0000 1.0000 4.0" in rows
    assert "next 1-N 1 0.2917 0.0000 0.5000 1.0000 3.5 0.2500 0.3333" in rows
    assert "1-N 1 0.2917 0.0000 0.5000 1.0000 3.5 0.2500 0.3333" in rows
    assert (tmp_path / "ranks.csv").read_text().splitlines()[1] == "a,next,d,4.0,5,3.0,4"


def test_an_unknown_label_is_an_error_with_its_file_line_and_near_matches(evaluate, write):
    good, bad = write("good.txt", "a next c\n"), write("bad.txt", "head relation tail\n\nb next c\nd next Eastborne\n")
    problem = "line 4: the tail is 'Eastborne', which is no entity of the model; did you mean 'Eastbourne'?"
    assert f"{bad}, {problem}" in evaluate("--known", bad).error
    assert f"{bad}, {problem}" in evaluate("--known", good, "--known", bad).error
    assert f"test.txt, {problem}" in evaluate(test=bad.read_text()).error


def test_skipping_unknown_labels_is_counted(evaluate, write):
    known = write("train.txt", "a next c\nx next c\na prior c\n")
    outcome = evaluate("--known", known, "--skip-unknown", "--json", test="a next d\na next z\n")
    assert (outcome.json["skipped"], ranks(outcome)) == ({"test": 1, "known": 2}, {"head": 4, "tail": 2})
    assert "skipped 1 triple with an unknown label, the first on line 2" in outcome.err


def test_ids_serve_on_request_and_for_a_model_without_labels(evaluate, client, server, write):
    assert ranks(evaluate("--ids", "--json", test="0 0 3\n")) == {"head": 4, "tail": 3}
    client.put_model(
        "bare", entities=Gaussian([[0.0], [1.0]], [1, 1]), relations=Gaussian([[1.0]], [1]), similarity="kl"
    )
    outcome = gausscore("evaluate", "bare", "--server", server.target, "--test", write("ids.txt", "1 0 0\n1 0 2\n"))
    assert "ids.txt, line 2: the tail is 2; the model's entity ids run from 0 to 1" in outcome.error


def test_saved_ranks_have_labels_and_replace_a_file_only_on_request(evaluate, write):
    old = write("ranks.csv", "my notes")
    assert "--overwrite" in evaluate("--ranks", old).error
    assert "which is no entity" in evaluate("--ranks", old, "--overwrite", test="a next z\n").error
    assert old.read_text() == "my notes"
    assert evaluate("--ranks", old, "--overwrite", "--skip-unknown", test="a next z\nb next c\n").status == 0
    assert [row.split(",")[:3] for row in old.read_text().splitlines()[1:]] == [["b", "next", "c"]]


@pytest.fixture
def looked_up(monkeypatch):
    """The labels of each look-up that a command makes."""
    calls, look_up = [], Model.look_up

    def spy(model, labels, **options):
        calls.append(list(labels))
        return look_up(model, labels, **options)

    monkeypatch.setattr(Model, "look_up", spy)
    return calls


def test_a_quoted_csv_takes_one_look_up_and_no_label_is_sent_twice(evaluate, write, looked_up):
    rows = "".join(f'"{"abcd"[i % 4]}","next","{"abcd"[i // 25]}"\n' for i in range(100))
    assert evaluate("--json", test=rows).json["triples"] == 100
    assert len(looked_up) == 1
    looked_up.clear()
    known = write("known.txt", "a\tnext\tb\n" * 200 + "a\tsame\tEastbourne\n")
    assert evaluate("--known", known, "--known", known, test=rows).status == 0
    sent = [label for call in looked_up for label in call]
    assert "Eastbourne" in sent and len(sent) == len(set(sent))


def put_towns(client, labels, offset=0.0):
    tables = {"entities": Gaussian([[0.0], [1.0], [3.0]], [1, 1, 1]), "relations": Gaussian([[offset]], [1])}
    client.put_model("towns", **tables, similarity="kl", entity_labels=labels, relation_labels=["in"])


def test_a_decomposed_label_in_a_file_matches_the_models_composed_one(client, server, write):
    put_towns(client, ["Lima", "Peru", "São Paulo"])
    test = write("nfd.txt", unicodedata.normalize("NFD", "Lima\tin\tSão Paulo\n"))
    assert ranks(gausscore("evaluate", "towns", "--server", server.target, "--test", test, "--json"))["tail"] == 3


@pytest.mark.parametrize(("labels", "status"), [(["Lima", "Peru", "Oslo"], 0), (["Oslo", "Peru", "Lima"], 1)])
def test_a_new_version_during_the_run_is_refused_only_if_it_moves_labels(
    client, server, write, monkeypatch, labels, status
):
    put_towns(client, ["Lima", "Peru", "Oslo"])
    evaluate = Model.evaluate

    def replace_first(model, *arguments, **options):
        put_towns(client, labels, offset=0.5)
        return evaluate(model, *arguments, **options)

    monkeypatch.setattr(Model, "evaluate", replace_first)
    outcome = gausscore("evaluate", "towns", "--server", server.target, "--test", write("test.txt", "Lima in Peru"))
    assert (outcome.status, "was replaced" in outcome.err) == (status, bool(status))


def test_paths_are_checked_before_any_work(evaluate, tmp_path):
    assert "there is no file" in evaluate("--known", tmp_path / "absent.txt").error
    assert "is a folder" in evaluate("--known", tmp_path).error
    assert "would overwrite the input" in evaluate("--ranks", tmp_path / "test.txt").error
    assert "there is no folder" in evaluate("--ranks", tmp_path / "absent" / "ranks.csv").error
    assert "has no triples" in evaluate(test="head,relation,tail\n").error
    assert "add --server" in gausscore("evaluate", "line", "--test", tmp_path / "test.txt").error


def test_relations_are_ranked_on_request(line, write, tmp_path):
    # From a to b, "next" beats "same", but the model knows (a, next, b). From c to d it wins too.
    command = "evaluate", *line, "--test", write("test.txt", "a\tsame\tb\nc\tsame\td\n"), "--side", "relation"
    report = gausscore(*command, "--ranks", tmp_path / "ranks.csv", "--json").json
    assert (report["relation"]["mrr"], report["both"]["mrr"], "tail" in report) == (0.75, 0.75, False)
    assert (tmp_path / "ranks.csv").read_text().split() == [
        "head,relation,tail,relation_rank,relation_candidates",
        "a,same,b,1.0,1",
        "c,same,d,2.0,2",
    ]
    assert gausscore(*command, "--raw", "--by-relation").out.splitlines()[2].split()[:2] == ["relation", "0.5000"]
    some = write("some.txt", "same\n")
    assert gausscore(*command, "--candidates", some, "--json").json["relation"]["mrr"] == 1
    assert "takes only --candidates" in gausscore(*command, "--tail-candidates", some).error
