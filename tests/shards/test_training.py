"""Training needs all rows on one device."""

import pytest

import gausscore


def test_a_sharded_server_refuses_to_train(two):
    with two.client() as client, pytest.raises(gausscore.FailedPrecondition, match="a sharded server cannot train"):
        client.trainer([[0, 0, 1]])
