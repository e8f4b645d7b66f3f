"""The HTTP front of a real server, called as a script would call it."""

import contextlib
import http.client
import json
import socket
import ssl

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gausscore import Tls
from tests import oracle
from tests.graphs import Graph
from tests.operating import eventually, logged
from tests.rpc.test_access import ADMIN, QUERY, identity
from tests.servers import Server

GRAPH = Graph.random(entities=40, known=30, labelled=True)
ASK = {"model": "kg", "queries": {"heads": ["é 1", "é 2"], "relations": "r0"}}
WIDE = {"model": "kg", "queries": {"heads": [[[0]]] * 1100, "relations": [[0]] * 1100}}


def port_of(server):
    return int(logged(server, "listening for HTTP")[0]["http_address"].rpartition(":")[2])


def send(server, path, body=None, method=None, context=None, **headers):
    """The status, the parsed body and the headers of the response."""
    kind, options = (http.client.HTTPSConnection, {"context": context}) if context else (http.client.HTTPConnection, {})
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): value for name, value in headers.items()}
    with contextlib.closing(kind("localhost", port_of(server), timeout=120, **options)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read()), response.headers


@pytest.fixture(scope="module")
def web():
    with Server("--http-port", 0, "--max-request-bytes", 3_500_000) as server, server.client() as client:
        server.model = GRAPH.put(client, "kg")
        yield server


def test_the_port_is_off_by_default(server):
    assert not logged(server, "listening for HTTP")


def test_scores_are_plain_numbers_that_read_back_as_the_same_float32(web):
    status, body, _ = send(web, "/v1/score", ASK | {"answers": [[3], [4], [5]]})
    GRAPH.check(np.float32(body["scores"]), [1, 2], 0, [[3], [4], [5]])
    assert (status, body["version"]) == (200, web.model.version)
    assert np.array_equal(np.float32(body["scores"]), web.model.score([1, 2], 0, [[3], [4], [5]]))


def test_top_k_has_a_list_for_each_query_whatever_their_lengths(web):
    candidates = [[3, 4, 5, 6], [7]]
    body = send(web, "/v1/top_k", ASK | {"k": 3, "candidates": candidates, "include_known": True})[1]
    best = web.model.top_k(heads=[1, 2], relations=0, k=3, candidates=candidates, exclude_known=False)
    assert [len(ids) for ids in body["ids"]] == [3, 1]
    assert body["ids"] == [ids.tolist() for ids in best.ids]
    assert body["labels"] == [[f"é {i}" for i in ids] for ids in body["ids"]]
    GRAPH.check(np.float32(body["scores"][0]), 1, 0, body["ids"][0])


@pytest.mark.parametrize("shape", [(40_000,), (2, 20_000), (20_000, 2), (20_000, 0)])
def test_a_large_result_keeps_its_shape_and_its_order(web, shape):
    answers = np.random.default_rng(0).integers(40, size=shape)
    ask = {"model": "kg", "queries": {"heads": 1, "relations": 0}, "answers": answers.tolist()}
    scores = np.float32(send(web, "/v1/score", ask)[1]["scores"])
    np.testing.assert_array_equal(scores, web.model.score(1, 0, answers), strict=True)


def test_top_k_gives_ten_answers_by_default(web):
    assert [len(ids) for ids in send(web, "/v1/top_k", ASK)[1]["ids"]] == [10, 10]


def test_a_new_gaussian_scores_as_the_same_row_does_by_id(web):
    row = {name: getattr(oracle.rows(GRAPH.entities, [1]), name).tolist() for name in ("mean", "variance")}
    ask = {"model": {"name": "kg", "version": web.model.version}, "candidates": ["é 3", "é 4"]}
    by_value, by_id = (
        send(web, "/v1/score_candidates", ask | {"queries": {"heads": heads, "relations": [0]}})[1]
        for heads in (row, [1])
    )
    assert by_value == by_id
    GRAPH.check(np.float32(by_id["scores"][0]), 1, 0, [3, 4])


def test_the_other_methods_that_only_read_are_there_too(web):
    ask = {"scores": [[3, 2, 1], [1, 2, 3]], "labels": [[True, False, False]] * 2, "ks": 2, "ties": "optimistic"}
    metrics = send(web, "/v1/metrics", ask)[1]["metrics"]
    assert (metrics["mean_rank"], metrics["hits"], metrics["totals"]["rows"]) == (2, {"2": 0.5}, 2)
    ask = {"model": "kg", "triples": GRAPH.triples(5).tolist(), "by_relation": True}
    report = send(web, "/v1/evaluate", ask)[1]["report"]
    assert [group["name"] for group in report["by_relation"]] == [f"r{r}" for r in np.unique(GRAPH.triples(5)[:, 1])]
    assert report["metrics"]["both"]["mrr"] == web.model.evaluate(GRAPH.triples(5)).both.mrr
    [model] = send(web, "/v1/list_models")[1]["models"]
    assert (model["name"], model["entities"], model["settings"]["similarity"]) == ("kg", 40, "kl")
    assert send(web, "/health")[:2] == send(web, "/health/liveness")[:2] == (200, {"status": "SERVING"})


@pytest.mark.parametrize(
    ("path", "body", "code", "message"),
    [
        ("/v1/top_k", b"{'model'", 400, "not valid JSON"),
        ("/v1/top_k", [1], 400, "the body must be an object"),
        ("/v1/top_k", ASK | {"top": 3}, 400, "no field 'top'; it takes model, queries, k"),
        ("/v1/top_k", ASK | {"k": "many"}, 400, "k has a value of the wrong kind"),
        ("/v1/top_k", ASK | {"k": 1, "exclude": [1, "é 1"]}, 400, "only numbers or only text"),
        ("/v1/top_k", ASK | {"k": 1, "exclude": [True, False]}, 400, "mask"),
        ("/v1/top_k", ASK | {"k": 1, "exclude": [2**63]}, 400, "64 bits"),
        ("/v1/top_k", ASK | {"k": 1, "exclude": ["é  1"]}, 400, "did you mean 'é 1'"),
        ("/v1/metrics", {"scores": [[1, 2], [3]]}, 400, "rectangular"),
        ("/v1/metrics", {"scores": [[1, 2]], "ties": "fair"}, 400, "ties must be one of"),
        ("/v1/score", {**ASK, "answers": [[0]] * 100_000}, 400, "the limit of 100,000 lists"),
        ("/v1/score", {**WIDE, "answers": [0]}, 400, "the result is over the limit of 4,194,304 bytes"),
        ("/v1/score", {**WIDE, "answers": []}, 400, "too many empty lists"),
        ("/v1/top_k", ASK | {"model": "other"}, 404, "no model 'other'"),
        ("/v1/top_k", ASK | {"model": {"name": "kg", "version": "old"}}, 409, "is at version"),
        ("/v1/top_k", None, 405, "takes a POST"),
        ("/v1/delete_model", {"model": "kg"}, 404, "try /v1/get_model"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failure_has_a_fitting_code_and_names_its_cause(web, path, body, code, message):
    status, failure, _ = send(web, path, body)
    assert (status, message in failure["message"]) == (code, True), failure


def test_a_body_past_the_limit_is_refused_before_it_is_sent(web):
    status, failure, _ = send(web, "/v1/top_k", b"", Content_Length=str(5 << 20))
    assert (status, "4,194,304 bytes" in failure["message"]) == (400, True)


def test_a_body_in_chunks_is_refused_once_their_total_is_past_the_servers_limit(web):
    with contextlib.closing(http.client.HTTPConnection("localhost", port_of(web))) as connection:
        connection.request("POST", "/v1/list_models", [b" " * 100_000] * 36, {"Content-Type": "application/json"})
        assert "--max-request-bytes" in json.loads(connection.getresponse().read())["message"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats(-9, 9) | st.sampled_from(["kg", "é 1", "r0", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["heads", "mean", "name"]), inner),
    max_leaves=6,
)


@settings(max_examples=100)
@given(st.sampled_from(["model", "queries", "k", "candidates", "exclude", "where", "where_not"]), JSON)
def test_no_json_makes_the_server_fail(web, field, value):
    assert send(web, "/v1/top_k", ASK | {"k": 1, field: value})[0] in (200, 400, 404)


def test_calls_are_counted_with_those_over_grpc_and_leave_nothing_reserved(web):
    before = web.metric("gausscore_calls_total", method="GetModel", status="NOT_FOUND")
    headers = send(web, "/v1/get_model", {"model": "other"}, X_Request_Id="mine")[2]
    assert web.metric("gausscore_calls_total", method="GetModel", status="NOT_FOUND") == before + 1
    assert headers["x-request-id"] == "mine"
    with socket.create_connection(("localhost", port_of(web))) as leaving:
        head = "POST /v1/top_k HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 99"
        leaving.sendall(head.encode() + b"\r\n\r\n{")
        eventually(lambda: web.metric("gausscore_calls_in_progress") == 1)
    eventually(lambda: web.metric("gausscore_calls_in_progress") == web.metric("gausscore_queue_bytes") == 0)


@pytest.mark.parametrize(
    "host", ["shop.example", "localhost.example:80", "127.0.0.1.example", "localhost,a.example", ""]
)
def test_a_page_that_points_its_own_domain_at_loopback_is_refused(web, host):
    assert send(web, "/v1/list_models", Host=host)[0] == 403


@pytest.mark.parametrize("host", ["localhost", "LocalHost:8080", "127.0.0.1:1", "[::1]:8080"])
def test_any_name_of_loopback_is_accepted(web, host):
    assert send(web, "/v1/list_models", Host=host)[0] == 200


def test_a_page_from_elsewhere_can_neither_post_a_form_nor_get_consent(web):
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"):
        assert send(web, "/v1/top_k", ASK | {"k": 1}, Content_Type=kind)[0] == 415
    status, _, headers = send(web, "/v1/top_k", method="OPTIONS", Origin="https://shop.example")
    assert (status, [name for name in headers if name.lower().startswith("access-control")]) == (405, [])


def test_it_has_the_servers_tokens_and_tls_and_follows_a_renewal(tmp_path):
    (certificate, key), renewed, caller = (identity(tmp_path, name) for name in ("old", "new", "caller"))

    def trusting(authority, *own):
        context = ssl.create_default_context(cafile=authority)
        if own:
            context.load_cert_chain(*own)
        return context

    tls = ["--tls-certificate", certificate, "--tls-key", key, "--tls-client-ca", caller[0]]
    with Server(
        "--host", "localhost", "--http-port", 0, "--query-token", QUERY, "--admin-token", ADMIN, *tls
    ) as server:
        with server.client(token=ADMIN, tls=Tls(certificate, *caller)) as admin:
            GRAPH.put(admin, "kg")
        context, token = trusting(certificate, *caller), {"Authorization": f"Bearer {QUERY}"}
        assert send(server, "/v1/top_k", ASK | {"k": 1}, context=context, **token)[0] == 200
        assert send(server, "/v1/list_models", context=context)[0] == 401
        assert send(server, "/v1/list_models", context=context, Authorization="Bearer wrong-token")[0] == 401
        assert send(server, "/health", context=context)[0] == 200
        for refused in (None, trusting(certificate)):
            with pytest.raises((OSError, http.client.HTTPException)):
                send(server, "/health", context=refused)
        for old, new in zip((certificate, key), renewed, strict=True):
            old.write_bytes(new.read_bytes())
        assert send(server, "/v1/list_models", context=trusting(renewed[0], *caller), **token)[0] == 200
