"""Servers of two and three ranks. Each rank imports torch, so the tests share them."""

import pytest

from tests.shards import faults
from tests.shards.ranks import PRIVATE_STORE, Ranks


@pytest.fixture(scope="session")
def two():
    with Ranks(2) as running:
        yield running


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    """With a models `folder`, and a folder of `faults`."""
    folder, switches = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("faults")
    with Ranks(3, folder, env={**PRIVATE_STORE, "FAULTS": str(switches)}, command=faults.COMMAND) as running:
        running.folder, running.faults = folder, switches
        yield running


@pytest.fixture(params=["two", "three"])
def sharded(request):
    """A client of each."""
    with request.getfixturevalue(request.param).client() as connected:
        yield connected
