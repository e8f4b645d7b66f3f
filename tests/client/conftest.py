import asyncio
import inspect

import pytest

import gausscore
from tests.client.replicas import Replica


@pytest.fixture
def replicas():
    """Two replicas, not yet started."""
    pair = Replica(), Replica()
    yield pair
    for replica in pair:
        replica.stop()


@pytest.fixture(params=["Client", "AsyncClient"])
def connect(request):
    """Makes each kind of client in turn. `connect.wait(client.method())` is the result with either kind."""
    loop, clients = asyncio.new_event_loop(), []

    def make(target, **options):
        clients.append(getattr(gausscore, request.param)(target, **options))
        return clients[-1]

    make.wait = lambda result: loop.run_until_complete(result) if inspect.iscoroutine(result) else result
    yield make
    for client in clients:
        make.wait(client.close())
    loop.close()
