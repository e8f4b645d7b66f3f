"""A model small enough to rank by hand, on the shared server."""

import pytest

from gausscore import Gaussian


@pytest.fixture(scope="module")
def line(client, server):
    """The arguments that name a model of five towns on a line, at 0, 1, 2, 4 and 8.

    With equal variances a triple's score falls with (head − tail − relation)². "next" is −1.1, so the
    tails of (a, next, ?) come in the order b, c, a, d, e; "same" is 0. It knows (a, next, b).
    """
    client.put_model(
        "line",
        entities=Gaussian([[0.0], [1.0], [2.0], [4.0], [8.0]], [[0.5]] * 5),
        relations=Gaussian([[-1.1], [0.0]], [[1.0]] * 2),
        similarity="kl",
        entity_labels=["a", "b", "c", "d", "Eastbourne"],
        relation_labels=["next", "same"],
        known=[["a", "next", "b"]],
    )
    return "line", "--server", server.target


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write
