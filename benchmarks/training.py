"""What a training job waits for: a validation, the pause of a background one, and an upload."""

import time

import numpy as np
import torch

from benchmarks import peers, wn18rr
from benchmarks.measure import best_of, compare, duration, has_wn18rr, heading, row, verdict
from benchmarks.sink import sink
from gausscore import Gaussian, Validator
from gausscore.pykeen import Evaluator
from tests.servers import Server

RANDOM = np.random.default_rng(0)


def table(count, dimension):
    mean, variance = RANDOM.random((2, count, dimension), np.float32)
    return Gaussian(mean, np.add(variance, 0.1, out=variance))


def at_most(work, ours, peer_name, peer, limit):
    goal = verdict(f"at most {limit}x", ours <= limit * peer)
    row(work, duration(ours), f"{peer_name}, {duration(peer)}", f"{ours / peer:.2f}x the time", goal)


def drop_in(client):
    model, (train, valid) = wn18rr.pykeen_model(), (torch.from_numpy(wn18rr.triples(s)) for s in ("train", "valid"))

    def validate(evaluator):
        options = {"use_tqdm": False, "additional_filter_triples": train}
        return evaluator.evaluate(model, valid, **options).get_metric("mrr")

    peer, expected, name = peers.pykeen_evaluation(model, valid, train)
    for place, server in (("a remote", client), ("an embedded", None)):
        ours, mrr = best_of(lambda server=server: validate(Evaluator(server)), repeats=3)  # so all is uploaded
        assert abs(mrr - expected) < 1e-4
        compare(f"Validating WN18RR with the drop-in evaluator, on {place} server", ours, name, peer, 15)


def pause(client, count, dimension):
    """The median of several pauses, beside that of as many plain copies."""
    entities, relations = table(count, dimension), table(11, dimension)
    weights = [torch.from_numpy(part) for each in (entities, relations) for part in (each.mean, each.spread)]
    pauses, copies = [], []
    with Validator(client, [[0, 0, 1]], similarity="kl") as validator:
        for _ in range(9):
            start = time.perf_counter()
            report = validator.submit(Gaussian(*weights[:2]), Gaussian(*weights[2:]))
            pauses.append(time.perf_counter() - start)
            assert report.result().both.candidates.tolist() == [count] * 2
            copies.append(best_of(lambda: [part.clone() for part in weights], repeats=1, warm=False)[0])
    size = sum(part.nbytes for part in weights) / 1e6
    at_most(
        f"The pause to validate {size:,.0f} MB in the background", np.median(pauses), "a copy", np.median(copies), 2
    )


def upload(client):
    entities, relations = table(1_000_000, 128), table(11, 128)
    with sink() as send:
        peer, arrived = best_of(lambda: send(entities.mean.base), repeats=3)

    def put():
        model = client.put_model("upload", entities=entities, relations=relations, similarity="kl", temporary=True)
        return model, model.score(0, 0, 1)

    ours, (model, _) = best_of(put, repeats=3)
    assert arrived == entities.mean.nbytes + entities.spread.nbytes
    assert np.array_equal(model.embeddings(entities=[999_999]).variance, entities.spread[-1:])
    client.delete_model("upload")
    at_most("Uploading a 1 GB model until it serves", ours, "bare gRPC", peer, 3)


if __name__ == "__main__":
    heading("Training")
    with Server() as server, server.client() as client:
        if has_wn18rr("the drop-in evaluator"):
            drop_in(client)
        pause(client, 40_943, 50)
        pause(client, 250_000, 128)
        upload(client)
